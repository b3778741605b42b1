"""The ops as Triton kernels, with bfloat16 products and a float32 residual.

Only `run`, `rest`, `sample` and `to_numpy` wait for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.ops.cuda.adapters import AdapterOps
from common.engine.ops.cuda.attention import Attention, PagedAttention
from common.engine.ops.cuda.batch import DeviceBatch, PaddedBatch, upload_batch
from common.engine.ops.cuda.device import PROGRAM_VALUES, Device
from common.engine.ops.cuda.kernels import rowwise
from common.engine.ops.cuda.kernels.combine import combine
from common.engine.ops.cuda.pages import DevicePages, DeviceStates, LayerKv
from common.engine.ops.cuda.products import ProductOps
from common.engine.ops.cuda.recurrent import RecurrentOps
from common.engine.ops.cuda.sampling import Sampler
from common.engine.ops.cuda.tiles import TILES, Tile
from common.engine.ops.cuda.transfers import Stored, Unrecorded
from common.engine.ops.interface import Columns, Combination, Floats
from common.kv.layout import KvLayout, StateLayout

# When a step's tokens are all JUST_SAMPLED, each row embeds the token that was last sampled for it.
# That token is still on the device, so the step can be queued before the host knows it.
JUST_SAMPLED = -1


class CudaOps(ProductOps, RecurrentOps, AdapterOps):
    backend = "cuda"
    reproducible = False  # until the self-test has passed on this card
    out_of_memory: tuple[type[Exception], ...] = (torch.OutOfMemoryError,)

    def __init__(self, device: Device, threads: int, *, int8: bool = False) -> None:
        self.device, self.isa = device, device.isa
        self.kv_dtype = "int8" if int8 else "bfloat16"
        # The self-test may replace these three. Whatever `attention` is, `own_attention` serves
        # bidirectional tiles, sinks and the window group's pages.
        self.tiles: Sequence[Tile] = TILES
        self.own_attention = PagedAttention(device)
        self.attention: Attention = self.own_attention
        self._sampler = Sampler(device)
        self._padded_slots: Tensor | None = None  # the padded step's KV slots, during a capture
        # Layers whose KV writes were queued since the last `run` or `rest`, and have no event yet.
        self._unrecorded: Unrecorded = {}
        self._last_event = device.record_event()
        torch.set_num_threads(threads)

    def constant(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self.device.where)

    def rows(self, capacity: int, width: int) -> Tensor:
        return torch.empty(capacity, width, device=self.device.where)

    def operand(self, capacity: int, width: int) -> Tensor:
        return torch.empty(capacity, width, dtype=torch.bfloat16, device=self.device.where)

    def pages(self, layout: KvLayout | StateLayout, count: int) -> DevicePages | DeviceStates:
        if isinstance(layout, StateLayout):
            return DeviceStates(layout, count, self.device)
        return DevicePages(layout, count, self.device)

    def batch(self, chunks: Sequence[ScheduledChunk], *, causal: bool = True) -> DeviceBatch:
        return upload_batch(chunks, causal, self.device)

    def window_batch(self, chunks: Sequence[ScheduledChunk], window: int) -> DeviceBatch:
        return upload_batch(chunks, True, self.device, window)

    def capture(self, batch: PaddedBatch, queue: Callable[[], None]) -> Callable[[], None]:
        """Captures the ops that `queue` issues on this batch, and returns their graph's replay."""
        stored: Unrecorded = {}

        def queue_padded() -> None:
            unrecorded, self._padded_slots, self._unrecorded = self._unrecorded, batch.slots, stored
            try:
                queue()
            finally:
                self._padded_slots, self._unrecorded = None, unrecorded

        graph = self.device.capture(queue_padded)

        def replay() -> None:
            graph()
            self._unrecorded |= dict.fromkeys(stored)

        return replay

    def _indices(self, rows: list[int]) -> Tensor:
        if rows[0] == JUST_SAMPLED:
            # The tokens are clamped, because a row whose sampling failed has a negative one.
            return self._sampler.tokens.clamp(min=0)
        return self.device.upload(np.array(rows, np.int64))

    def _norm(
        self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: int, heads: int
    ) -> None:
        padded = next_power_of_2(gain.shape[1])
        vectors = max(1, PROGRAM_VALUES // padded)
        self.device.launch(
            rowwise.norm,
            (cdiv(rows * heads, vectors),),
            *(x, gain, out, float(eps), rows * heads, x.stride(0)),
            HEADS=heads,
            WIDTH=gain.shape[1],
            CENTRED=len(gain) > 1,
            VECTORS=vectors,
            PADDED=padded,
            num_warps=8,
            **self.device.early,
        )

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: int) -> None:
        self._norm(x, gain, eps, out, rows, 1)

    layer_norm = rms_norm  # `_norm` tells a layer norm by the bias in `gain`'s second row

    def norm_heads(
        self, x: Tensor, gain: Tensor, eps: float, first_column: int, heads: int, rows: int
    ) -> None:
        self._norm(x[:, first_column:], gain, eps, x[:, first_column:], rows, heads)

    def to_operand(self, x: Tensor, out: Tensor, rows: int) -> None:
        out[:rows] = x[:rows]

    def to_rows(self, x: Tensor, out: Tensor, rows: int) -> None:
        out[:rows] = x[:rows]

    def combine(self, how: Combination, x: Columns, y: Columns, rows: int) -> None:
        self._combine(how, x, y, rows, None)

    def scale_by_position(self, x: Tensor, width: int, factors: Tensor, batch: DeviceBatch) -> None:
        by_position = Columns(factors.view(-1, 1), 0, 1)
        self._combine("times", Columns(x, 0, width), by_position, batch.rows, batch.positions)

    def _combine(
        self, how: Combination, x: Columns, y: Columns, rows: int, y_rows: Tensor | None
    ) -> None:
        columns = min(next_power_of_2(x.width), PROGRAM_VALUES)
        self.device.launch(
            combine,
            (cdiv(rows, PROGRAM_VALUES // columns), cdiv(x.width, columns)),
            *(x.rows[:, x.first :], y.rows[:, y.first :], y_rows, rows, x.width),
            *(x.rows.stride(0), y.rows.stride(0) if len(y.rows) > 1 else 0),
            HOW=how,
            ONE_COLUMN=y.width == 1,
            ROWS=PROGRAM_VALUES // columns,
            COLUMNS=columns,
            num_warps=8,
            **self.device.early,
        )

    def _rope(
        self, x: Tensor, rope: Tensor, dim: int, batch: DeviceBatch, kv: LayerKv, *counts: int
    ) -> None:
        """`counts` has how many of a row's last heads are not rotated, and how many are stored."""
        heads, padded = x.shape[1] // dim, next_power_of_2(dim)
        vectors, (unrotated, stored) = max(1, PROGRAM_VALUES // padded), counts
        self.device.launch(
            rowwise.rope_and_store,
            (cdiv(batch.rows * heads, vectors),),
            *(x, rope, batch.positions, batch.slots, *kv, batch.rows),
            HEADS=heads,
            ROTATED_HEADS=heads - unrotated,
            STORED_HEADS=stored,
            DIM=dim,
            HALF=rope.shape[1] // 2,
            VECTORS=vectors,
            PADDED=padded,
            num_warps=8,
            **self.device.early,
        )

    def rotate(self, x: Tensor, rope: Tensor, head_dim: int, batch: DeviceBatch) -> None:
        self._rope(x, rope, head_dim, batch, LayerKv(x), 0, 0)

    def rope_and_store(
        self, qkv: Tensor, rope: Tensor, pages: DevicePages, layer: int, batch: DeviceBatch
    ) -> None:
        layout = pages.layout
        values = 0 if layout.latent else layout.kv_heads
        self._rope(qkv, rope, layout.head_dim, batch, pages.layers[layer], values, pages.heads)
        is_only_batch = (pages, layer) not in self._unrecorded
        self._unrecorded[pages, layer] = batch.stored_pages if is_only_batch else None

    def rope_rows_and_store(
        self, qkv: Tensor, rope: Tensor, pages: DevicePages, layer: int, batch: DeviceBatch
    ) -> None:
        rows = torch.arange(batch.rows, dtype=batch.positions.dtype, device=qkv.device)
        self.rope_and_store(qkv, rope, pages, layer, replace(batch, positions=rows))

    def attend(
        self,
        qkv: Tensor,
        pages: DevicePages,
        layer: int,
        batch: DeviceBatch,
        scale: float,
        window: int,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        for call in batch.calls:
            arguments = qkv[call.rows], pages, layer, call, scale, window, out[call.rows]
            if call.causal and call.first_blocks is None and sinks is None:
                self.attention(*arguments)
            else:
                self.own_attention(*arguments, sinks)

    def layer_norm_in_place(self, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError("only text encoders use this, and they run on the host")

    def keep_rows(self, x: Tensor, rows: list[int]) -> None:
        if rows and rows[-1] >= len(rows):
            x[: len(rows)] = x.index_select(0, self._indices(rows))

    def run(self) -> None:
        """Waits only for the work queued before the previous `run`, so the device is never idle.

        Readers of the later work do their own waiting: a transfer waits for its layer's event in
        `pages.stored`, and an op is ordered behind that work by the CUDA stream.
        """
        earlier, self._last_event = self._last_event, self.device.record_event()
        earlier.synchronize()  # first, since what it ends is forgotten below
        for (pages, layer), written in self._unrecorded.items():
            pages.stored[layer] = Stored(self._last_event, written)
        self._unrecorded.clear()

    def rest(self) -> None:
        self.device.record_event().synchronize()
        self._unrecorded.clear()

    def begin_sample(
        self, logits: Tensor, params: Sequence[SamplingParams]
    ) -> Callable[[], list[Sample]]:
        """Queues the sampling. The returned function waits for it, but for no later step."""
        return self._sampler.begin(logits, params)

    def sample(self, logits: Tensor, params: Sequence[SamplingParams]) -> list[Sample]:
        samples = self.begin_sample(logits, params)() if params else []
        self.rest()
        return samples

    def to_numpy(self, x: Tensor, rows: int) -> Floats:
        values = self.device.download(x[:rows])
        self.rest()  # a download of zero rows waits for nothing
        return values

    def from_numpy(self, values: Floats, out: Tensor, first_row: int = 0) -> None:
        out[first_row : first_row + len(values)] = self.device.upload(values)
