"""A block's KV is a pure function of the tokens up to its end, so a chained hash names it."""

import hashlib
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile

BLOCK_TOKENS = 16
HASH_BYTES = 16

_TOKENS = struct.Struct(f"<{BLOCK_TOKENS}I")


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=HASH_BYTES).digest()


def chain_root(system_fingerprint: str, salt: bytes) -> bytes:
    return _digest(b"kvrelay block v1\0" + system_fingerprint.encode() + b"\0" + salt)


def extend_chain(
    hashes: list[bytes], root: bytes, tokens: Sequence[int], marks: Mapping[int, bytes] = {}
) -> list[bytes]:
    """Appends the hash of each full block of `tokens` that `hashes` lacks.

    `marks` gives, by block index, extra bytes to hash. They stand for whatever decides a block's KV
    besides its tokens, such as an image tile.
    """
    for block in range(len(hashes), len(tokens) // BLOCK_TOKENS):
        packed = _TOKENS.pack(*tokens[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS])
        hashes.append(_digest((hashes[-1] if hashes else root) + packed + marks.get(block, b"")))
    return hashes


def features_hash(root: bytes, tile_digest: bytes) -> bytes:
    return _digest(b"kvrelay features v1\0" + root + tile_digest)


def tail_hash(block_hash: bytes, group: int) -> bytes:
    """The name of a block's part in a tail group."""
    return _digest(b"kvrelay tail v1\0%c%b" % (group, block_hash))


def blocks_covering(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def reusable_blocks(tokens: int) -> int:
    """How many of a prompt's blocks may come from a cache.

    The last token's block may not, since that token must be computed to get its logits.
    """
    return (tokens - 1) // BLOCK_TOKENS


def prefix_length(hashes: Iterable[bytes], has: Callable[[bytes], bool]) -> int:
    return sum(1 for _ in takewhile(has, hashes))
