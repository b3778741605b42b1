"""The root of a request's chain of block hashes, which the router and the workers must agree on."""

import hashlib

from common.kv.blocks import chain_root
from kvrelay.v1.adapters_pb2 import AdapterSource
from kvrelay.v1.store_pb2 import Handoff

_TAG_CHARACTERS = 16


def adapter_tag(adapter: AdapterSource | None) -> str:
    """What stands for an adapter's content in a fingerprint; empty for none."""
    return adapter.digest[:_TAG_CHARACTERS] if adapter else ""


def with_adapter(fingerprint: str, adapter: AdapterSource | None) -> str:
    """A model with an adapter is just another fingerprint, and so has blocks of its own."""
    return f"{fingerprint}.{tag}" if (tag := adapter_tag(adapter)) else fingerprint


def split_fingerprint(fingerprint: str) -> tuple[str, str]:
    """The workers' own fingerprint, and any adapter's tag."""
    base, _, tag = fingerprint.partition(".")
    return base, tag


def root_of(handoff: Handoff) -> bytes:
    """Blocks after a reused passage are approximate, so they are named apart from exact ones."""
    # A request's own salt never begins with 0xfd, so it cannot collide with the one made below.
    salt = handoff.salt
    if passages := handoff.reuse.grafts:
        layout = [
            (passage.start, passage.end, passage.first_block, passage.end_block)
            for passage in passages
        ]
        described = repr(("grafts v1", list(handoff.reuse.head), layout))
        salt = b"\xfd" + hashlib.sha256(described.encode()).digest() + salt
    return chain_root(handoff.system_fingerprint, salt)
