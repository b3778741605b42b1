"""The exchanges that the linear layer and the experts need under tensor parallelism."""

import torch
from torch import Tensor

from common.engine.layers.workspace import Buffers
from common.engine.ops.interface import Experts, Operand, Ops, Rows, Weight
from common.engine.sharding.links import Links
from common.engine.sharding.tensors import put, take
from common.model.shards import even_parts
from common.model.spec import ExpertsSpec


class LinkedGroup:
    """A TensorGroup of the ranks in one pipeline stage."""

    def __init__(self, ops: Ops, links: Links, hidden_size: int, step_tokens: int) -> None:
        self._ops, self._links, self._hidden_size = ops, links, hidden_size
        self._buffers = Buffers(ops, step_tokens)

    def gather(self, part: Operand, width: int, rows: int) -> Operand:
        ops, own = self._ops, self._part_buffer(width)
        widened, whole = self._buffers.rows("whole", width), self._buffers.operand("whole", width)
        ops.to_rows(part, own, rows)
        put(ops, self._gather_columns(own, width, rows), widened)
        ops.to_operand(widened, whole, rows)
        return whole

    def write_product(
        self, x: Operand, weight: Weight, widths: tuple[int, ...], out: Rows, rows: int
    ) -> None:
        links = self._links
        shares = [list(map(len, even_parts(width, links.grid.columns))) for width in widths]
        by_rank = list(zip(*shares, strict=True))
        own = self._buffers.rows("part", sum(by_rank[links.shard.column]))
        self._ops.linear(x, weight, own, rows)
        gathered = links.gather(take(self._ops, own, rows), [rows * sum(own) for own in by_rank])
        pairs = zip(gathered, by_rank, strict=True)
        parts = zip(
            *(torch.split(own.reshape(rows, -1), list(cuts), 1) for own, cuts in pairs), strict=True
        )
        put(self._ops, torch.hstack([share for part in parts for share in part]), out)

    def add_product(self, x: Operand, weight: Weight, residual: Rows, rows: int) -> None:
        ops, own = self._ops, self._part_buffer(self._hidden_size)
        ops.linear(x, weight, own, rows)
        product = self._gather_columns(own, self._hidden_size, rows)
        put(ops, take(ops, residual, rows) + product, residual)

    def add_experts(
        self, x: Operand, scores: Rows, spec: ExpertsSpec, held: Experts, residual: Rows, rows: int
    ) -> None:
        ops, per_token = self._ops, spec.routing.per_token
        chosen = self._buffers.rows("chosen", per_token)
        width = spec.latent or self._hidden_size
        own_terms = self._buffers.rows("terms", width, per_token)
        ops.expert_terms(x, scores, held, chosen, own_terms, rows)
        terms = self._gather_terms(take(ops, chosen, rows), own_terms, spec.count, width)
        total = take(ops, residual, rows)
        for term in terms.swapaxes(0, 1):  # in the order in which one process adds them
            total += term
        put(ops, total, residual)

    def _part_buffer(self, width: int) -> Rows:
        return self._buffers.rows("part", len(self._links.shard.share(width)))

    def _gather_columns(self, own: Rows, width: int, rows: int) -> Tensor:
        sizes = [rows * len(part) for part in even_parts(width, self._links.grid.columns)]
        parts = self._links.gather(take(self._ops, own, rows), sizes)
        return torch.hstack([part.reshape(rows, -1) for part in parts])

    def _gather_terms(self, chosen: Tensor, own_terms: Rows, experts: int, width: int) -> Tensor:
        """[row][choice][output]. Every rank makes the same choices, so only results are sent."""
        links = self._links
        parts = even_parts(experts, links.grid.columns)
        masks = [(part.start <= chosen) & (chosen < part.stop) for part in parts]
        counts = [int(mask.sum()) for mask in masks]
        own = take(self._ops, own_terms, counts[links.shard.column])
        gathered = links.gather(own, [count * width for count in counts])
        terms = chosen.new_empty(*chosen.shape, width)
        for mask, values in zip(masks, gathered, strict=True):
            terms[mask] = values.reshape(-1, width)
        return terms
