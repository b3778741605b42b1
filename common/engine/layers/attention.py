"""Multi-head and grouped-query attention, with or without a sliding window."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Batch, Operand, Rows
from common.model.spec import AttentionSpec, NormSpec
from common.model.tensors import Matrix, Part


class Attention:
    @staticmethod
    def tensors(spec: AttentionSpec, site: Site) -> Tensors:
        names, queries = site.names, spec.heads * spec.head_dim
        to_queries, to_keys, to_values = _projections(spec, site)
        qkv = Matrix((to_queries, _without_idle_bias(spec, to_keys), to_values))
        tensors: Tensors = {
            "qkv": site.split(qkv),
            "attention_out": site.to_residual(names.attention_out, queries, bias=spec.out_bias),
        }
        for key in ("q_norm", "k_norm") if spec.qk_norm else ():
            name = f"{site.name(names.attention)}.{key}"
            tensors[key] = Norm.tensors(_head_norm(site), name, spec.head_dim)
        return tensors

    def __init__(
        self, spec: AttentionSpec, site: Site, parameters: Parameters, space: Workspace, kv: KvSlot
    ) -> None:
        # Under tensor parallelism, a rank has only its share of the heads.
        heads, kv_heads = (len(site.shard.share(count)) for count in (spec.heads, spec.kv_heads))
        self._ops, (self._pages, self._layer) = space.ops, kv
        self._scale, self._window = spec.scale or 1 / math.sqrt(spec.head_dim), spec.window
        self._project, self._out = parameters.linear("qkv"), parameters.linear("attention_out")
        self._rope = space.rope_table(spec.rope, spec.rope_dim)
        self._qkv = space.rows("qkv", (heads + 2 * kv_heads) * spec.head_dim)
        self._attended = space.operand("attended", heads * spec.head_dim)
        self._head_norms: list[tuple[Norm, int, int]] = []  # with its first column, and its heads
        if spec.qk_norm:
            self._head_norms = [
                (Norm(_head_norm(site), parameters, "q_norm"), 0, heads),
                (Norm(_head_norm(site), parameters, "k_norm"), heads * spec.head_dim, kv_heads),
            ]

    def store(self, x: Operand, batch: Batch, rows: int) -> None:
        self._project.write(x, self._qkv, rows)
        for norm, first_column, heads in self._head_norms:
            norm.apply_to_heads(self._qkv, first_column, heads, rows)
        self._ops.rope_and_store(self._qkv, self._rope, self._pages, self._layer, batch)

    def keep_rows(self, rows: list[int]) -> None:
        self._ops.keep_rows(self._qkv, rows)

    def add(self, residual: Rows, batch: Batch, rows: int) -> None:
        self._ops.attend(
            self._qkv, self._pages, self._layer, batch, self._scale, self._window, self._attended
        )
        self._out.add(self._attended, residual, rows)


def _head_norm(site: Site) -> NormSpec:
    return NormSpec(site.layer.norm.eps)


def _without_idle_bias(spec: AttentionSpec, keys: Part) -> Part:
    """Drops the keys' bias from the dimensions that a partial rope leaves alone.

    There it adds the same to all of a query's scores, so softmax ignores it. But in Pythia it is
    some 40 times the rest of the key, which would be lost when the key is stored as bfloat16.
    """
    if not spec.partial_rope or spec.qk_norm:
        return keys
    heads = keys.kept[0][:: spec.head_dim]
    idle = (range(first + spec.rope_dim, first + spec.head_dim) for first in heads)
    return replace(keys, unbiased=tuple(idle))


def _projections(spec: AttentionSpec, site: Site) -> tuple[Part, ...]:
    """The matrices that make the queries, the keys and the values, in that order."""
    names, hidden = site.names, site.model.hidden_size
    widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    if not names.fused_qkv:
        return tuple(
            site.part(f"{names.attention}.{letter}_proj", width, hidden, bias=spec.qkv_bias)
            for letter, width in zip("qkv", widths, strict=True)
        )
    fused = site.part(names.fused_qkv, sum(widths), hidden, bias=spec.qkv_bias)
    if names.qkv_by_head:
        heads = [range(at, at + spec.head_dim) for at in range(0, sum(widths), spec.head_dim)]
        return tuple(replace(fused, rows=tuple(heads[first::3])) for first in range(3))
    ends = accumulate(widths, initial=0)
    return tuple(replace(fused, outputs=range(*pair)) for pair in pairwise(ends))
