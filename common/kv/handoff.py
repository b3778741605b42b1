"""The root of a request's chain of block hashes, which the router and the workers must agree on."""

import hashlib

from common.kv.blocks import chain_root
from kvrelay.v1.store_pb2 import Handoff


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
