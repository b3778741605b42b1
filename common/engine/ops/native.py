"""The C++ ops, whose bits are fixed. The ops themselves are inherited from the extension."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
from numpy.typing import NDArray

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.ops import _native
from common.engine.ops.packing import packed_matrices
from common.kv.layout import KvLayout
from common.model.spec import Routing
from common.model.tensors import Matrix
from common.model.weights import Weights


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
        self._compress = compress and self.compressed_rows() > 0

    def matrices(self, weights: Weights, wanted: Sequence[Matrix]) -> list[_native.Weight]:
        packed = [
            _native.Weight(
                squares, matrix.read_bias(weights), matrix.scale, matrix.activation, matrix.by_head
            )
            for squares, matrix in zip(packed_matrices(weights, wanted), wanted, strict=True)
        ]
        if self._compress:
            pairs = zip(packed, wanted, strict=True)
            _native.compress_weights([weight for weight, matrix in pairs if matrix.multiplied])
        return packed

    def constant(self, values: NDArray[np.float32]) -> _native.Rows:
        rows = _native.Rows(*values.shape)
        rows.numpy()[:] = values
        return rows

    def rows(self, capacity: int, width: int) -> _native.Rows:
        return _native.Rows(capacity, width)

    def pages(self, layout: KvLayout, count: int) -> _native.Pages:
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
        return _native.Batch(
            [chunk.start for chunk in chunks],
            [len(chunk.tokens) for chunk in chunks],
            [chunk.pages for chunk in chunks],
            causal,
        )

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
