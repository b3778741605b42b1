"""What stands for a tenant on a store's disk."""

from hashlib import sha256


def tenant_digest(tenant: str) -> str:
    return sha256(tenant.encode()).hexdigest()[:32]
