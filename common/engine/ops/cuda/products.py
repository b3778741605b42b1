"""The ops that read weights: embeddings, products and experts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from torch import Tensor

from common.engine.ops.cuda.activation import apply_activation
from common.engine.ops.cuda.bfloat16 import Bfloat16Weight
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.experts import DeviceExperts
from common.engine.ops.cuda.interface import Weight
from common.engine.ops.cuda.layout import is_packed
from common.engine.ops.cuda.mixed import LinkedWeight, TwoSidedWeight, without_activation
from common.engine.ops.cuda.quantized import QuantizedWeight
from common.engine.ops.cuda.tiles import Tile
from common.engine.ops.quantized_packing import links_of
from common.model.quantization.formats import Format
from common.model.quantized_parts import RowReader, part_format
from common.model.spec import Routing
from common.model.tensors import Matrix
from common.model.weights import Weights

_LOADING_THREADS = 4


class ProductOps(ABC):
    device: Device
    tiles: Sequence[Tile]
    _padded_slots: Tensor | None

    @abstractmethod
    def _indices(self, rows: list[int]) -> Tensor:
        """These numbers of rows or tokens, on the device."""

    def matrices(self, weights: Weights, wanted: Sequence[Matrix]) -> list[Weight]:
        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            return list(pool.map(lambda matrix: self._weight(matrix, weights), wanted))

    def _weight(self, matrix: Matrix, weights: Weights) -> Weight:
        matrix = replace(matrix, scale=matrix.read_scale(weights), learned_scale=None)
        if matrix.is_gated and _sides_differ(matrix, weights):
            sides = (replace(matrix, parts=(part,), activation="") for part in matrix.parts)
            return TwoSidedWeight(matrix, [self._link(own, weights) for own in sides], self.device)
        links = [self._link(link, weights) for link in links_of(matrix, weights.format)]
        return links[0] if len(links) == 1 else LinkedWeight(matrix, links, self.device)

    def _link(self, matrix: Matrix, weights: Weights) -> Weight:
        if self._packs(part_format(matrix.parts[0], weights.format)):
            return QuantizedWeight(matrix, weights, self.device)
        return self._float_weight(matrix, weights)

    def _packs(self, format: Format | None) -> bool:
        return is_packed(format)

    def _float_weight(self, matrix: Matrix, weights: Weights) -> Weight:
        return Bfloat16Weight(matrix, weights, self.device)

    def experts(
        self,
        ups: list[Weight],
        downs: list[Weight],
        routing: Routing,
        bias: list[float],
        first: int,
    ) -> DeviceExperts:
        return DeviceExperts((ups, downs), routing, bias, first, self.device)

    def embed(self, table: Weight, tokens: list[int], scale: float, out: Tensor) -> None:
        embedded = out[: len(tokens)].copy_(table.look_up(self._indices(tokens)))
        if scale != 1:
            embedded *= scale

    def embed_add(self, table: Weight, tokens: list[int], out: Tensor) -> None:
        out[: len(tokens)].add_(table.look_up(self._indices(tokens)))

    def linear(self, x: Tensor, weight: Weight, out: Tensor, rows: int) -> None:
        weight.multiply(x, out, rows, self.tiles)

    activate = linear  # the kernel rounds to the type of `out`

    def preactivate(self, x: Tensor, weight: Weight, out: Tensor, rows: int) -> None:
        """The float32 product before its activation. Gate and up outputs alternate."""
        without_activation(weight).multiply(x, out, rows, self.tiles)

    def apply_activation(self, x: Tensor, weight: Weight, out: Tensor, rows: int) -> None:
        """After `preactivate`, this gives the bits of `activate`."""
        apply_activation(self.device, x, weight.matrix, out, rows)

    def linear_add(self, x: Tensor, weight: Weight, out: Tensor, rows: int) -> None:
        weight.multiply(x, out, rows, self.tiles, add=True)

    def add_experts(
        self, x: Tensor, scores: Tensor, experts: DeviceExperts, out: Tensor, rows: int
    ) -> None:
        experts.add(experts.terms(x, scores[:rows], self.tiles, self._padded_slots)[1], out)

    def expert_terms(
        self,
        x: Tensor,
        scores: Tensor,
        experts: DeviceExperts,
        chosen: Tensor,
        terms: Tensor,
        rows: int,
    ) -> None:
        chosen[:rows], all_terms = experts.terms(x, scores[:rows], self.tiles)
        is_here = (experts.held.start <= chosen[:rows]) & (chosen[:rows] < experts.held.stop)
        here_first = is_here.flatten().byte().argsort(descending=True, stable=True)
        terms[: len(here_first)] = all_terms.flatten(0, 1)[here_first]


def _sides_differ(matrix: Matrix, weights: Weights) -> bool:
    """Whether a gate and its up matrix differ in format, or in the order of their columns."""
    gate, up = (part_format(matrix.parts[at], weights.format) for at in (0, -1))
    if gate != up or not (gate and gate.reordered):
        return gate != up
    read, half = RowReader(weights, matrix.parts).read, matrix.outputs // 2
    gate_order, up_order = (np.asarray(read(first, first + 1).order) for first in (0, half))
    return not np.array_equal(gate_order, up_order)
