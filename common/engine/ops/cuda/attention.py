"""The interface of an attention back end, and kvrelay's own implementation in Triton."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from common.engine.ops.cuda.batch import MOST_PARTIALS, SEGMENT_TOKENS, Sequences
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.kernels import attention as kernels
from common.engine.ops.cuda.pages import DevicePages, LayerKv
from common.kv.layout import KvLayout

NO_WINDOW = 1 << 30
_LEAST_SIDE = 16  # the smallest matrix side that a tensor core multiplies
# The streams' segments are spread over about this many programs for each multiprocessor.
_STREAM_PROGRAMS = 16
_HOPPER_SHARED_BYTES = 227 << 10
_MERGED_VALUES = 512  # how many output values one program of `merge_segments` handles


class Attention(Protocol):
    name: str

    def __call__(
        self,
        qkv: Tensor,
        pages: DevicePages,
        layer: int,
        sequences: Sequences,
        scale: float,
        window: int,
        out: Tensor,
    ) -> None:
        """`qkv` and `out` hold only these sequences' rows. Queries come first in a `qkv` row."""


class PagedAttention:
    def __init__(self, device: Device, *, one_shape: bool = False) -> None:
        """With `one_shape`, streams use the prompts' tall query tile in place of a short one."""
        self._device, self._one_shape = device, one_shape
        self.name = "kvrelay's paged attention" + " in one shape" * one_shape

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
        are_streams, group = sequences.partial_starts is not None, heads // layout.kv_heads
        by_tma = device.has_tma and sequences.first_blocks is None and _fits_tma(layout)
        short_tile = are_streams and not self._one_shape
        constants = _kernel_constants(layout, short_tile, by_tma, device.shared_bytes)
        slices = layout.kv_heads * cdiv(layout.head_dim, constants["SLICE"])
        tiles = cdiv(sequences.most_queries * group, constants["ROWS"])
        partials, splits = None, 1
        if are_streams:
            partials = qkv.new_empty(MOST_PARTIALS, heads, layout.head_dim + kernels.TRAILER.value)
            splits = _STREAM_PROGRAMS * device.processors // (count * slices * tiles)
            splits = min(max(splits, 2), 32, cdiv(window, SEGMENT_TOKENS) + 1)
        described = (
            _describe(pages.layers[layer], constants) if by_tma and not short_tile else (None, None)
        )
        device.launch(
            kernels.attend,
            (slices * tiles * splits, count),
            *(qkv, out, partials, *pages.layers[layer]),
            *(sequences.table, sequences.query_starts, sequences.lengths, sequences.partial_starts),
            *(sequences.first_blocks, sinks, *described),
            *(qkv.stride(0), sequences.table.stride(0), float(scale), window, splits),
            GROUP=group,
            CAUSAL=sequences.causal,
            **constants,
            **device.early,
        )
        if are_streams:
            width = next_power_of_2(layout.head_dim)
            merged = max(1, _MERGED_VALUES // width)
            device.launch(
                kernels.merge_segments,
                (cdiv(heads, merged), count),
                *(partials, out, sequences.lengths, sequences.partial_starts, sinks, heads, window),
                DIM=layout.head_dim,
                WIDTH=width,
                HEADS=merged,
                **device.early,
            )


def _fits_tma(layout: KvLayout) -> bool:
    return layout.dtype == "bfloat16" and layout.head_dim in (64, 128, 256)


def _describe(kv: LayerKv, constants: dict[str, Any]) -> Sequence[TensorDescriptor | None]:
    """The tiles of keys and of values."""
    slots, keys = kv.heads.flatten(0, 1).flatten(1), constants["KEYS"]
    return [TensorDescriptor.from_tensor(slots, [keys, constants[own]]) for own in ("DIM", "SLICE")]


@cache
def _kernel_constants(
    layout: KvLayout, short_tile: bool, by_tma: bool, shared_bytes: int
) -> dict[str, Any]:
    """The attention kernel's compile-time constants.

    Only `KEYS` and the cut into `FRONT` and `BACK` affect a result's bits, so those depend on the
    head size and the card's architecture alone, and never on the batch.
    """
    dim = layout.head_dim
    padded = max(next_power_of_2(dim), _LEAST_SIDE)
    front, back = padded, 0
    if padded > max(dim, 256):  # padding a head this wide would overflow shared memory
        front, back = padded // 2, max(next_power_of_2(dim - padded // 2), _LEAST_SIDE)
    keys, tall = (64, 128) if padded <= 128 else (32, 64) if padded == 256 else (16, 32)
    if dim < padded <= 128:  # the masks of a padded head need registers too
        keys = 32
    if by_tma and dim == 128:
        tall = 64  # two programs then share a multiprocessor, and one multiplies while one weighs
    rows, values = _LEAST_SIDE if short_tile else tall, min(padded, 128)
    if padded >= 256 and shared_bytes >= _HOPPER_SHARED_BYTES:
        keys, tall = 2 * keys, 2 * tall
        rows, values = (_LEAST_SIDE, 256 if back else front) if short_tile else (tall, 128)
    room = shared_bytes - 2 * rows * (front + back) - 4096
    return {
        "KV_HEADS": layout.kv_heads,
        "DIM": dim,
        "LATENT": layout.latent,
        "FRONT": front,
        "BACK": back,
        "SLICE": values,
        "ROWS": rows,
        "KEYS": keys,
        "num_warps": max(4, rows // 16),
        "num_stages": min(3, room // (2 * keys * (front + back + values))),
    }
