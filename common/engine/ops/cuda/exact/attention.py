"""Paged attention with the native ops' bits."""

import numpy as np
from torch import Tensor
from triton import cdiv, next_power_of_2

from common.engine.ops.cuda.attention import NO_WINDOW, PagedAttention
from common.engine.ops.cuda.batch import MOST_PARTIALS, Sequences
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.exact.kernels import attention as kernels
from common.engine.ops.cuda.kernels.elementary import LANES, LOG2_E
from common.engine.ops.cuda.pages import DevicePages

_STREAM_PROGRAMS = 8  # the streams' segments are spread over this many for each multiprocessor
_TILE_VALUES = 4096  # how many output values one program keeps in its registers
_MOST_ROWS = 32


class ChainedAttention(PagedAttention):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.name = "the CPU's order of attention"

    def __call__(
        self,
        qkv: Tensor,
        pages: DevicePages,
        layer: int,
        sequences: Sequences,
        scale: float,
        window: int,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        device, layout, count = self._device, pages.layout, len(sequences.lengths)
        heads, window = out.shape[1] // layout.head_dim, window or NO_WINDOW
        group, width = heads // layout.kv_heads, max(next_power_of_2(layout.head_dim), LANES.value)
        tile = _tile(width, group if sequences.partial_starts is not None else None)
        rows, partials, splits = tile["ROWS"], None, 1
        if sequences.partial_starts is not None:
            most = MOST_PARTIALS * kernels.SEGMENTS_PER_PARTIAL.value
            partials = qkv.new_empty(most, heads, layout.head_dim + kernels.TRAILER.value)
            programs = count * layout.kv_heads * cdiv(group, rows)
            splits = min(cdiv(_STREAM_PROGRAMS * device.processors, programs), 64)
            splits = min(splits, cdiv(window, kernels.SEGMENT.value) + 1)
        scratch = qkv.new_empty(len(out), heads, splits, kernels.SEGMENT.value)
        device.launch(
            kernels.attend_chained,
            (layout.kv_heads * cdiv(sequences.most_queries * group, rows) * splits, count),
            *(qkv, out, partials, scratch, sinks if partials is None else None),
            *pages.layers[layer],
            *(sequences.table, sequences.query_starts, sequences.lengths, sequences.partial_starts),
            *(sequences.first_blocks, qkv.stride(0), sequences.table.stride(0)),
            *(float(np.float32(scale) * np.float32(LOG2_E.value)), window, splits),
            KV_HEADS=layout.kv_heads,
            GROUP=group,
            DIM=layout.head_dim,
            WIDTH=width,
            LATENT=layout.latent,
            CAUSAL=sequences.causal,
            **tile,
            **device.early,
        )
        if partials is not None:
            merged = max(1, 512 // width)
            device.launch(
                kernels.merge_chained,
                (cdiv(heads, merged), count),
                *(partials, out, sinks, sequences.lengths, sequences.partial_starts, heads, window),
                DIM=layout.head_dim,
                WIDTH=width,
                HEADS=merged,
                **device.early,
            )


def _tile(width: int, stream_queries: int | None) -> dict[str, int]:
    """Each sum is one thread's chain, so none of this changes a bit."""
    rows = min(_TILE_VALUES // width, _MOST_ROWS, next_power_of_2(stream_queries or _MOST_ROWS))
    return {
        "ROWS": rows,
        "DEPTH": 16,
        "KEYS": 16,
        "num_warps": 8 if rows * width > 1024 else 4,
        "num_stages": 3 if width <= 256 else 1,
    }
