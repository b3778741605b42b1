"""The C++ ops, whose bits are fixed. The ops themselves are inherited from the extension."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from functools import cache
from itertools import accumulate, chain, pairwise

import numpy as np
from numpy.typing import NDArray

from common.engine.core.chunk import ScheduledChunk, attending
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.ops import _native
from common.engine.ops.adapter_packing import native_adapter
from common.engine.ops.interface import AdapterRun, Legs, Term, rows_by_adapter
from common.engine.ops.packing import Layout, SquaresLayout, layouts_of, packed_matrices
from common.engine.ops.quantized_packing import Bytes, strip_block
from common.kv.layout import KvLayout, StateLayout
from common.model.quantization.formats import Format
from common.model.spec import Routing
from common.model.tensors import Matrix
from common.model.weights import Weights


@cache  # the kernels compare formats by address
def _format(own: Format) -> _native.Format:
    codes, scales = (
        _native.FloatType[(name or "none").upper()] for name in (own.float_codes, own.scale_type)
    )
    offset = _native.Offset[(own.offset or "none").upper().replace(" ", "_")]
    return _native.Format(
        *(own.bits, codes, own.zero, list(own.table), strip_block(own), scales, offset),
        *(own.sub_block, own.sub_bits),
    )


def _weight(layout: Layout, packed: Bytes, weights: Weights) -> _native.Weight:
    matrix = layout.matrix
    if isinstance(layout, SquaresLayout):
        weight = _native.Weight(layout.squares(packed))
    else:
        (even, even_order), (odd, odd_order) = layout.sides(packed)
        if np.array_equal(even_order, odd_order):
            odd_order = even_order  # so that the two sides share their prepared inputs
        sides = zip(layout.formats, (even, odd), (even_order, odd_order), strict=True)
        weight = _native.Weight(
            [(_format(own), data, order if own.reordered else None) for own, data, order in sides],
            math.ceil(matrix.inputs / 16),
        )
    bias, scale = matrix.read_bias(weights), matrix.read_scale(weights)
    weight.finish_with(bias, scale, matrix.activation, matrix.by_head, matrix.clamp)
    return weight


def _is_compressible(layout: Layout) -> bool:
    return isinstance(layout, SquaresLayout) and layout.matrix.multiplied


class NativeOps(_native.Stream):
    backend = "native"
    reproducible = True
    out_of_memory: tuple[type[Exception], ...] = ()

    def __init__(
        self,
        kernels: str,
        threads: int,
        *,
        compress: bool = False,
        int8: bool = False,
        float32_inputs: bool = False,
    ) -> None:
        super().__init__(kernels, threads, float32_inputs)
        self.isa = kernels.partition("_")[0]
        self.kv_dtype = "int8" if int8 else "bfloat16"
        self.compress = compress  # whether matrices that are loaded from now on get a smaller copy

    def matrices(self, weights: Weights, wanted: Sequence[Matrix]) -> list[_native.Weight]:
        chains = [layouts_of(matrix, weights.format) for matrix in wanted]
        layouts = list(chain(*chains))
        links = [
            _weight(layout, packed, weights)
            for layout, packed in zip(layouts, packed_matrices(weights, layouts), strict=True)
        ]
        if self.compress and self.compressed_rows():
            pairs = zip(links, layouts, strict=True)
            _native.compress_weights([link for link, layout in pairs if _is_compressible(layout)])
        bounds = list(pairwise(accumulate(map(len, chains), initial=0)))
        for first, end in bounds:
            for at in range(first, end) if end - first > 1 else ():
                links[at].link(layouts[at].matrix.outputs, links[at + 1] if at + 1 < end else None)
        return [links[first] for first, _ in bounds]

    def adapter(self, terms: Sequence[Term | None]) -> _native.Adapter:
        return native_adapter(terms)

    def adapter_batch(self, runs: Sequence[AdapterRun]) -> _native.AdapterBatch:
        return _native.AdapterBatch(list(rows_by_adapter(runs).items()))

    def constant(self, values: NDArray[np.float32]) -> _native.Rows:
        rows = _native.Rows(*values.shape)
        rows.numpy()[:] = values
        return rows

    def rows(self, capacity: int, width: int) -> _native.Rows:
        return _native.Rows(capacity, width)

    def pages(self, layout: KvLayout | StateLayout, count: int) -> _native.Pages:
        if isinstance(layout, StateLayout):
            return _native.Pages(layout.pieces, count, 1, layout.floats, _native.KvKind.STATE)
        kind = _native.KvKind.LATENT if layout.latent else _native.KvKind.PLAIN
        kind = _native.KvKind.INT8 if layout.dtype == "int8" else kind
        return _native.Pages(layout.layers, count, layout.kv_heads, layout.head_dim, kind)

    def experts(
        self,
        ups: list[_native.Weight],
        downs: list[_native.Weight],
        routing: Routing,
        bias: list[float],
        first: int,
    ) -> _native.Experts:
        return _native.Experts(ups, downs, astuple(routing), bias, first)

    def batch(self, chunks: Sequence[ScheduledChunk], *, causal: bool = True) -> _native.Batch:
        return _native.Batch(*zip(*attending(chunks, causal), strict=True))

    def window_batch(self, chunks: Sequence[ScheduledChunk], window: int) -> _native.Batch:
        return self.batch(chunks)

    def state_batch(self, legs: Legs) -> Legs:
        return legs

    def sample(self, logits: _native.Rows, params: Sequence[SamplingParams]) -> list[Sample]:
        return [Sample(*fields) for fields in self.draw(logits, params)]

    def to_numpy(self, x: _native.Rows, rows: int) -> NDArray[np.float32]:
        self.run()
        return x.numpy()[:rows].copy()

    def from_numpy(
        self, values: NDArray[np.float32], out: _native.Rows, first_row: int = 0
    ) -> None:
        self.run()
        out.numpy()[first_row : first_row + len(values)] = values
