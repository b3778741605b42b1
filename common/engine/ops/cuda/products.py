"""The ops that read weights: embeddings, products and experts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.experts import DeviceExperts
from common.engine.ops.cuda.tiles import Tile
from common.engine.ops.cuda.weights import DeviceWeight
from common.model.spec import Routing
from common.model.tensors import Matrix
from common.model.weights import Weights

_LOADING_THREADS = 4


class _Weight(DeviceWeight):
    def _arranged(self, by_output: Tensor) -> Tensor:
        moved = by_output.to(self._device.where)
        return torch.stack(moved.chunk(2), 1).flatten(0, 1) if self.matrix.is_gated else moved


class ProductOps(ABC):
    device: Device
    tiles: Sequence[Tile]
    _padded_slots: Tensor | None

    @abstractmethod
    def _indices(self, rows: list[int]) -> Tensor:
        """These numbers of rows or tokens, on the device."""

    def matrices(self, weights: Weights, wanted: Sequence[Matrix]) -> list[DeviceWeight]:
        def load(matrix: Matrix) -> DeviceWeight:
            matrix = replace(matrix, scale=matrix.read_scale(weights), learned_scale=None)
            return _Weight(matrix, weights, self.device)

        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            return list(pool.map(load, wanted))

    def experts(
        self,
        ups: list[DeviceWeight],
        downs: list[DeviceWeight],
        routing: Routing,
        bias: list[float],
        first: int,
    ) -> DeviceExperts:
        return DeviceExperts((ups, downs), routing, bias, first, self.device)

    def embed(self, table: DeviceWeight, tokens: list[int], scale: float, out: Tensor) -> None:
        embedded = out[: len(tokens)].copy_(table.values.index_select(0, self._indices(tokens)))
        if scale != 1:
            embedded *= scale

    def embed_add(self, table: DeviceWeight, tokens: list[int], out: Tensor) -> None:
        out[: len(tokens)].add_(table.values.index_select(0, self._indices(tokens)))

    def linear(self, x: Tensor, weight: DeviceWeight, out: Tensor, rows: int) -> None:
        weight.multiply(x, out, rows, self.tiles)

    activate = linear  # the kernel rounds to the type of `out`

    def linear_add(self, x: Tensor, weight: DeviceWeight, out: Tensor, rows: int) -> None:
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
