"""A prompt in which any tokens are computed, and the rest keep their passages' stored KV.

It drives a decoder directly, so that it can try rules that no worker has. The KV must be bfloat16.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.corpora.passages import passage_sequence
from common.engine.core.chunk import ScheduledChunk
from common.engine.ops.interface import Floats
from common.engine.runner.decoder import Decoder
from common.engine.runner.kv_shift import KvShift, Pieces
from common.kv.blocks import BLOCK_TOKENS, blocks_covering

Mask = NDArray[np.bool_]  # for each position
Kv = NDArray[np.uint16]  # one layer's, as [token][keys or values][head][dimension]

_DEVIATION_LAYER = 1  # the first whose KV depends on earlier tokens


def _widened(kv: Kv) -> Floats:
    return np.left_shift(kv, 16, dtype=np.uint32).view(np.float32)


def read_pieces(decoder: Decoder, layers: Sequence[int], blocks: int) -> Pieces:
    pages = list(range(blocks))
    data = decoder.pages.read([layer for layer in layers for _ in pages], pages * len(layers))
    return np.frombuffer(data, np.uint8).reshape(len(layers), blocks, -1)


def encode_alone(decoder: Decoder, head: Sequence[int], passage: Sequence[int]) -> Pieces:
    tokens = passage_sequence(head, passage)
    blocks = len(tokens) // BLOCK_TOKENS
    decoder.queue([ScheduledChunk(tokens, 0, list(range(blocks)), 0)])
    decoder.ops.run()
    return read_pieces(decoder, range(decoder.layout.pieces), blocks)


class BlendedPrompt:
    def __init__(
        self,
        decoder: Decoder,
        head: list[int],
        passages: list[list[int]],
        question: list[int],
        encoded: Callable[[list[int]], Pieces],
    ) -> None:
        self.head, self.tokens = head, [*head, *chain(*passages), *question]
        bounds = accumulate(map(len, passages), initial=len(head))
        self.spans = [range(*pair) for pair in pairwise(bounds)]
        self._decoder, self._pages = decoder, list(range(decoder.capacity.pages))
        layout, shift = decoder.layout.kv, KvShift(decoder.spec, decoder.layout)
        self._piece_shape = (2, layout.kv_heads, BLOCK_TOKENS, layout.head_dim)
        shape = (layout.layers, len(self.tokens), 2, layout.kv_heads, layout.head_dim)
        self._stored = np.zeros(shape, np.uint16)
        for span, passage in zip(self.spans, passages, strict=True):
            source = encoded(passage)
            moved = shift.move(source, 0, source.shape[1], span.start - len(head))
            for stored, pieces in zip(self._stored, moved, strict=True):
                stored[span.start : span.stop] = self._by_token(pieces)[len(head) :][: len(span)]

    def logits(self, computed: Mask, reply: list[int]) -> Floats:
        """A row for each token of `reply`, given those before it."""
        tokens, kept = self.tokens + reply[:-1], np.flatnonzero(~computed)
        edges = np.flatnonzero(np.diff(np.r_[False, computed, [True] * len(reply[:-1]), False]))
        chunks = [
            ScheduledChunk(tokens[start:end], start, self._pages, len(reply) * (end == len(tokens)))
            for start, end in edges.reshape(-1, 2).tolist()
        ]
        for layer in self._decoder.forward(chunks):
            # The stored KV goes in last, since to store a token may clear the slot after it.
            kv = self._read(layer, len(tokens))
            kv[kept] = self._stored[layer, kept]
            self._write(layer, kv)
        return self._decoder.ops.to_numpy(self._decoder.logits, len(reply)).copy()

    @cached_property
    def deviation(self) -> Floats:
        """CacheBlend's measure: each token's squared error in the values of an early layer."""
        chunk = ScheduledChunk(self.tokens, 0, self._pages, 0)
        next(layer for layer in self._decoder.forward([chunk]) if layer == _DEVIATION_LAYER)
        exact = self._read(_DEVIATION_LAYER, len(self.tokens))[: len(self.tokens)]
        errors = _widened(exact[:, 1]) - _widened(self._stored[_DEVIATION_LAYER, :, 1])
        squares: Floats = np.square(errors).sum((1, 2))
        return squares

    def attention(self) -> Floats:
        """The question's attention to each token, over all heads, on the KV that `logits` left."""
        decoder, start, end = self._decoder, self.spans[-1].stop, len(self.tokens)
        spec, (_, kv_heads, _, width) = decoder.spec.attentions[0], self._piece_shape
        qkv = decoder._space.rows("qkv", (spec.heads + 2 * kv_heads) * width)
        is_later = np.arange(end) > np.arange(start, end)[:, None]
        total = np.zeros(end, np.float32)
        for layer in decoder.forward([ScheduledChunk(self.tokens[start:], start, self._pages, 0)]):
            keys = _widened(self._read(layer, end)[:end, 0]).transpose(1, 2, 0)
            queries = decoder.ops.to_numpy(qkv, end - start)[:, : spec.heads * width]
            queries = queries.reshape(end - start, kv_heads, -1, width).transpose(2, 1, 0, 3)
            scores = np.where(is_later, -np.inf, queries @ keys / width**0.5)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            total += (weights / weights.sum(-1, keepdims=True)).sum((0, 1, 2))
        return total

    def _by_token(self, pieces: NDArray[Any]) -> Kv:
        blocks = pieces.view(np.uint16).reshape(-1, *self._piece_shape)
        return np.concatenate(blocks.transpose(0, 3, 1, 2, 4))

    def _read(self, layer: int, tokens: int) -> Kv:
        self._decoder.ops.run()
        return self._by_token(read_pieces(self._decoder, [layer], blocks_covering(tokens))[0])

    def _write(self, layer: int, kv: Kv) -> None:
        blocks = kv.reshape(-1, BLOCK_TOKENS, *kv.shape[1:]).transpose(0, 2, 3, 1, 4)
        pages = self._pages[: len(blocks)]
        self._decoder.pages.write([layer] * len(pages), pages, blocks.tobytes())
