"""Whom a request is for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tenant:
    name: str  # empty where no keys are set
    is_admin: bool = False

    def salted(self, cache_salt: bytes) -> bytes:
        """The salt of this tenant's blocks, which no other tenant can share.

        UTF-8 never has the byte 0xff, so no cache_salt can pass for another tenant's prefix.
        """
        return b"\xff%b\xff%b" % (self.name.encode(), cache_salt) if self.name else cache_salt


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    deadline: float | None = None  # when the client gives up, on the monotonic clock
