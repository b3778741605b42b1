"""Fills requests with token ids."""

import hashlib
import secrets

import numpy as np

from kvrelay_cli.bench.settings import RESERVED_IDS
from kvrelay_cli.bench.workload import Request


class Prompts:
    """The content of one run. It ignores the seed, so that no cache has seen it before."""

    def __init__(self, vocab_size: int) -> None:
        self.ids = range(RESERVED_IDS, vocab_size - RESERVED_IDS)
        self._salt = secrets.token_hex(16)

    def tokens(self, request: Request) -> list[int]:
        shared = bytearray()
        for piece, end in request.piece_ends():
            # SHAKE's shorter outputs are prefixes of its longer ones, so a cut piece still matches.
            source = hashlib.shake_128(f"{self._salt}:{piece}".encode())
            shared += source.digest(4 * end - len(shared))
        unique = secrets.token_bytes(4 * request.input_len - len(shared))
        words = np.frombuffer(shared + unique, dtype=np.uint32)
        tokens: list[int] = (words % len(self.ids) + self.ids.start).tolist()
        return tokens
