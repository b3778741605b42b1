"""A decoder whose blocks also carry the last layer's output, for a draft head to read."""

from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from common.engine.core.cache_groups import block_layout
from common.engine.core.chunk import ScheduledChunk, logit_rows
from common.engine.ops.interface import Floats, Ops
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.grouped_pages import GroupedPages
from common.kv.blocks import BLOCK_TOKENS
from common.kv.layout import HiddenLayout
from common.model.spec import ModelSpec
from common.model.weights import Weights


class HiddenPages:
    """The pages of the hidden states' cache group. They are kept in their wire layout."""

    def __init__(self, layout: HiddenLayout, count: int) -> None:
        self._pieces = np.zeros((count, layout.pieces, layout.piece_bytes), np.uint8)
        values = self._pieces.reshape(count, -1)[:, : layout.state_bytes].view(ml_dtypes.bfloat16)
        self._states = values.reshape(count, BLOCK_TOKENS, layout.width)

    def store(self, pages: list[int], start: int, states: Floats) -> None:
        self._states[_slots(pages, range(start, start + len(states)))] = states

    def load(self, pages: list[int], positions: range) -> Floats:
        states: Floats = self._states[_slots(pages, positions)].astype(np.float32)
        return states

    def read(self, layers: list[int], pages: list[int]) -> bytes:
        return self._pieces[pages, layers].tobytes()

    def write(self, layers: list[int], pages: list[int], data: bytes) -> None:
        piece_bytes = self._pieces.shape[2]
        self._pieces[pages, layers] = np.frombuffer(data, np.uint8).reshape(-1, piece_bytes)


def _slots(pages: list[int], positions: range) -> tuple[list[int], list[int]]:
    """Each position's page, and its place in that page."""
    places = [position % BLOCK_TOKENS for position in positions]
    return [pages[position // BLOCK_TOKENS] for position in positions], places


class HiddenDecoder(Decoder):
    _keeps_all_rows = True

    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops, capacity: Capacity) -> None:
        super().__init__(spec, weights, ops, capacity)
        self.is_eager = True
        self.layout = block_layout(spec, ops.kv_dtype, hidden_states=True)
        assert self.layout.hidden
        self.hidden = HiddenPages(self.layout.hidden, capacity.pages)
        self.pages = GroupedPages(self.layout, [self.kv_pages, self.hidden])

    def _write_output(self, chunks: Sequence[ScheduledChunk], rows: int) -> Iterator[int]:
        states = self.ops.to_numpy(self._space.residual, rows)
        for chunk in chunks:
            self.hidden.store(chunk.pages, chunk.start, states[: len(chunk.tokens)])
            states = states[len(chunk.tokens) :]
        yield self.layout.pieces - 1
        self.ops.keep_rows(self._space.residual, wanted := logit_rows(chunks))
        self._queue_head(len(wanted))
