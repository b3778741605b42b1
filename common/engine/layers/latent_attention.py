"""DeepSeek's multi-head latent attention, in its absorbed form.

The checkpoint has a matrix that expands each token's latent to keys and values. Here its keys' half
is applied to the queries, and its values' half to attention's result, so only the latent is cached.
"""

import math
from dataclasses import replace

from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Batch, Operand, Rows
from common.model.spec import LatentAttentionSpec, NormSpec
from common.model.tensors import ByHead, Matrix, Part, linear_part

# transformers' DeepSeek models use this for their inner norms, whatever config.json says.
_INNER_NORM = NormSpec(1e-6)


class LatentAttention:
    """A row of `qkv` has each head's query and then the token's own vector, all `head_dim` wide."""

    @staticmethod
    def tensors(spec: LatentAttentionSpec, site: Site) -> Tensors:
        names, hidden = site.names, site.model.hidden_size
        prefix = site.name(names.attention)
        tensors: Tensors = {
            **_absorbed_matrices(spec, prefix, hidden, absorbed=names.absorbed),
            "attention_out": site.to_residual(names.attention_out, spec.heads * spec.value_dim),
            "latent_norm": Norm.tensors(_INNER_NORM, f"{prefix}.kv_a_layernorm", spec.rank),
        }
        if rank := spec.query_rank:
            tensors["query_down"] = Matrix((linear_part(f"{prefix}.q_a_proj", rank, hidden),))
            tensors["query_norm"] = Norm.tensors(_INNER_NORM, f"{prefix}.q_a_layernorm", rank)
        return tensors

    def __init__(
        self,
        spec: LatentAttentionSpec,
        site: Site,
        parameters: Parameters,
        space: Workspace,
        kv: KvSlot,
    ) -> None:
        self._ops, self._pages, self._layer = space.ops, kv.pages, kv.layer
        self._scale = spec.scale or 1 / math.sqrt(spec.head_dim)
        self._rope = space.rope_table(spec.rope, spec.rope_dim)
        self._compressor = _QueryCompressor(spec, parameters, space) if spec.query_rank else None
        self._to_latent = parameters.linear("latent")
        self._latent_norm = Norm(_INNER_NORM, parameters, "latent_norm")
        self._latent_column = spec.heads * spec.head_dim + spec.rope_dim
        self._to_rotated = parameters.linear("query_rotated")
        self._to_plain = parameters.linear("query_plain")
        self._absorb_keys = parameters.linear("query_latent")
        self._to_values, self._out = parameters.linear("values"), parameters.linear("attention_out")
        self._qkv = space.rows("qkv", (spec.heads + 1) * spec.head_dim)
        self._plain = space.operand("plain queries", spec.heads * spec.key_dim)
        self._attended = space.operand("attended", spec.heads * spec.head_dim)
        self._values = space.operand("values", spec.heads * spec.value_dim)

    def store(self, x: Operand, batch: Batch, rows: int) -> None:
        self._to_latent.write(x, self._qkv, rows)
        self._latent_norm.apply_to_heads(self._qkv, self._latent_column, 1, rows)
        if self._compressor:
            x = self._compressor.compress(x, rows)
        self._to_rotated.write(x, self._qkv, rows)
        self._to_plain.activate(x, self._plain, rows)
        self._absorb_keys.write(self._plain, self._qkv, rows)
        self._ops.rope_and_store(self._qkv, self._rope, self._pages, self._layer, batch)

    def keep_rows(self, rows: list[int]) -> None:
        self._ops.keep_rows(self._qkv, rows)

    def add(self, residual: Rows, batch: Batch, rows: int) -> None:
        self._ops.attend(self._qkv, self._pages, self._layer, batch, self._scale, 0, self._attended)
        self._to_values.activate(self._attended, self._values, rows)
        self._out.add(self._values, residual, rows)


class _QueryCompressor:
    """The low-rank projection that some models make their queries from."""

    def __init__(self, spec: LatentAttentionSpec, parameters: Parameters, space: Workspace) -> None:
        self._down = parameters.linear("query_down")
        self._norm = Norm(_INNER_NORM, parameters, "query_norm")
        self._small = space.rows("small query", spec.query_rank)
        self._normed = space.operand("small query", spec.query_rank)

    def compress(self, x: Operand, rows: int) -> Operand:
        self._down.write(x, self._small, rows)
        self._norm.write(self._small, self._normed, rows)
        return self._normed


def _expansions(
    spec: LatentAttentionSpec, prefix: str, *, absorbed: bool
) -> tuple[tuple[Part, ...], Part]:
    """The parts that take each head's query to the latent, and the latent to the values."""
    heads, rank, key, value = spec.heads, spec.rank, spec.key_dim, spec.value_dim
    if absorbed:
        to_latent = linear_part(f"{prefix}.k_b_proj", heads * rank, key)
        return (to_latent,), linear_part(f"{prefix}.v_b_proj", heads * value, rank)

    def expansion(*rows: range) -> Part:
        return linear_part(f"{prefix}.kv_b_proj", heads * (key + value), rank, *rows)

    starts = range(0, heads * (key + value), key + value)
    keys = tuple(replace(expansion(range(at, at + key)), transposed=True) for at in starts)
    return keys, expansion(*(range(at + key, at + key + value) for at in starts))


def _absorbed_matrices(
    spec: LatentAttentionSpec, prefix: str, hidden: int, *, absorbed: bool
) -> Tensors:
    heads, rank, width = spec.heads, spec.rank, spec.head_dim
    rope, key, value = spec.rope_dim, spec.key_dim, spec.value_dim

    def rotated(first: int) -> list[range]:
        """The rows of a rotated part, reordered so that rope pairs its two halves."""
        if spec.interleaved:
            return [range(first, first + rope, 2), range(first + 1, first + rope, 2)]
        return [range(first, first + rope)]

    def query_rows(*rows: range) -> tuple[Part]:
        name = f"{prefix}.q_b_proj" if spec.query_rank else f"{prefix}.q_proj"
        return (linear_part(name, heads * (key + rope), spec.query_rank or hidden, *rows),)

    query_starts = range(0, heads * (key + rope), key + rope)
    absorb_keys, to_values = _expansions(spec, prefix, absorbed=absorbed)
    to_latent = linear_part(
        f"{prefix}.kv_a_proj_with_mqa", width, hidden, *rotated(rank), range(rank)
    )
    return {
        "query_plain": Matrix(query_rows(*(range(at, at + key) for at in query_starts))),
        "query_rotated": Matrix(
            query_rows(*(rows for at in query_starts for rows in rotated(at + key))),
            by_head=ByHead(heads, output_stride=width),
        ),
        "query_latent": Matrix(
            absorb_keys,
            by_head=ByHead(heads, input_stride=key, output_first=rope, output_stride=width),
        ),
        "latent": Matrix((to_latent,), by_head=ByHead(1, output_first=heads * width)),
        "values": Matrix(
            (to_values,),
            by_head=ByHead(heads, input_first=rope, input_stride=width, output_stride=value),
        ),
    }
