"""Multi-head and grouped-query attention, with or without a sliding window."""

import math
from dataclasses import replace
from itertools import accumulate

from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters
from common.engine.layers.projections import gate_part, qkv_parts
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Batch, Columns, Operand, Rows
from common.model.spec import AttentionSpec, NormSpec
from common.model.tensors import Matrix, Vectors


class Attention:
    """A row of `qkv` has this rank's query heads, then its key heads, then its value heads."""

    @staticmethod
    def tensors(spec: AttentionSpec, site: Site) -> Tensors:
        names, queries = site.names, spec.heads * spec.head_dim
        tensors: Tensors = {
            "qkv": site.split(Matrix(qkv_parts(spec, site))),
            "attention_out": site.to_residual(names.attention_out, queries, bias=spec.out_bias),
            **_HeadNorms.tensors(spec, site),
        }
        if spec.gated:
            tensors["attention_gate"] = site.split(Matrix((gate_part(spec, site),)))
        if spec.sinks:
            name = f"{site.name(names.attention)}.sinks"
            tensors["sinks"] = Vectors((name,), spec.heads, kept=site.shard.share(spec.heads))
        return tensors

    def __init__(
        self, spec: AttentionSpec, site: Site, parameters: Parameters, space: Workspace, kv: KvSlot
    ) -> None:
        # Under tensor parallelism, a rank has only its share of the heads.
        heads, kv_heads = (len(site.shard.share(count)) for count in (spec.heads, spec.kv_heads))
        self._spec, self._ops, self._pages, self._layer = spec, space.ops, kv.pages, kv.layer
        self._scale, self._width = spec.scale or 1 / math.sqrt(spec.head_dim), heads * spec.head_dim
        self._space, self._out = space, parameters.linear("attention_out")
        self._rope = space.rope_table(spec.rope, spec.rope_dim)
        self._query_scales = spec.query_scaling and space.query_scales(spec.query_scaling)
        self._qkv = space.rows("qkv", (heads + 2 * kv_heads) * spec.head_dim)
        self._attended = space.operand("attended", self._width)
        self._sinks = parameters.constant("sinks") if spec.sinks else None
        self._gate = _Gate(parameters, space, self._width) if spec.gated else None
        # A layer that shares KV makes only queries.
        self._made = self._qkv if spec.kv_of is None else space.rows("queries", self._width)
        is_gathered = spec.qk_norm_across_heads and site.shard.columns > 1
        self._heads = (_GatheredHeads if is_gathered else _HeadNorms)(spec, site, parameters, space)

    def store(self, x: Operand, batch: Batch, rows: int) -> None:
        ops, made = self._ops, self._made
        self._heads.write(x, made, rows)
        if self._gate:
            self._gate.read(x, rows)
        if self._query_scales is not None:
            ops.scale_by_position(made, self._width, self._query_scales, batch)
        if (angles := self._space.row_angles) is not None:
            ops.rope_rows_and_store(made, angles, self._pages, self._layer, batch)
        elif made is self._qkv:
            ops.rope_and_store(made, self._rope, self._pages, self._layer, batch)
        else:
            ops.rotate(made, self._rope, self._spec.head_dim, batch)
            ops.combine(
                "copy", Columns(self._qkv, 0, self._width), Columns(made, 0, self._width), rows
            )

    def keep_rows(self, rows: list[int]) -> None:
        self._ops.keep_rows(self._qkv, rows)
        if self._gate:
            self._ops.keep_rows(self._gate.gates.rows, rows)

    def add(self, residual: Rows, batch: Batch, rows: int) -> None:
        where, window = (self._pages, self._layer, batch), self._spec.window
        self._ops.attend(self._qkv, *where, self._scale, window, self._attended, self._sinks)
        if self._gate:
            self._gate.apply(self._attended, rows)
        self._out.add(self._attended, residual, rows)


class _Gate:
    def __init__(self, parameters: Parameters, space: Workspace, width: int) -> None:
        self._ops, self._project = space.ops, parameters.linear("attention_gate")
        self.gates, self._widened = (
            Columns(space.rows(own, width), 0, width) for own in ("gates", "attended")
        )

    def read(self, x: Operand, rows: int) -> None:
        self._project.write(x, self.gates.rows, rows)

    def apply(self, attended: Operand, rows: int) -> None:
        self._ops.to_rows(attended, self._widened.rows, rows)
        self._ops.combine("times_sigmoid", self._widened, self.gates, rows)
        self._ops.to_operand(self._widened.rows, attended, rows)


class _HeadNorms:
    """Makes the queries, keys and values, and applies whichever norms they have."""

    @staticmethod
    def tensors(spec: AttentionSpec, site: Site) -> Tensors:
        norm, tensors = replace(site.layer.norm, centred=False), Tensors()
        counts = {"q": spec.heads} | ({"k": spec.kv_heads} if spec.kv_of is None else {})
        for letter, heads in counts.items() if spec.qk_norm else ():
            name = f"{site.name(site.names.attention)}.{letter}_{site.names.head_norm}"
            width = spec.head_dim * (heads if spec.qk_norm_across_heads else 1)
            tensors[f"{letter}_norm"] = Norm.tensors(norm, name, width)
        if spec.value_norm and spec.kv_of is None:
            tensors["v_norm"] = Vectors(("",), spec.head_dim, plus=1.0)
        return tensors

    def __init__(
        self, spec: AttentionSpec, site: Site, parameters: Parameters, space: Workspace
    ) -> None:
        self._project, norm = parameters.linear("qkv"), NormSpec(site.layer.norm.eps)
        self._norms: list[
            tuple[Norm, int, int]
        ] = []  # with its first column, and how often it fits
        first = 0
        for letter, width in zip("qkv", self._widths(spec, site), strict=True):
            if (gain := parameters.vectors.get(key := f"{letter}_norm")) is not None:
                self._norms.append((Norm(norm, parameters, key), first, width // gain.shape[1]))
            first += width

    @staticmethod
    def _widths(spec: AttentionSpec, site: Site) -> list[int]:
        counts = (spec.heads, spec.kv_heads, spec.kv_heads)
        return [len(site.shard.share(heads)) * spec.head_dim for heads in counts]

    def write(self, x: Operand, out: Rows, rows: int) -> None:
        self._project.write(x, out, rows)
        self._apply(out, rows)

    def _apply(self, x: Rows, rows: int) -> None:
        for norm, first_column, heads in self._norms:
            norm.apply_to_heads(x, first_column, heads, rows)


class _GatheredHeads(_HeadNorms):
    """A norm across heads needs every rank's. Each rank then keeps its own heads."""

    def __init__(
        self, spec: AttentionSpec, site: Site, parameters: Parameters, space: Workspace
    ) -> None:
        super().__init__(spec, site, parameters, space)
        self._ops, widths = space.ops, self._widths(spec, site)
        self._whole = space.rows("whole qkv", sum(widths))
        starts = zip(accumulate(widths, initial=0), map(site.shard.share, widths), strict=False)
        self._own = [Columns(self._whole, at + share.start, len(share)) for at, share in starts]

    @staticmethod
    def _widths(spec: AttentionSpec, site: Site) -> list[int]:
        return [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]

    def write(self, x: Operand, out: Rows, rows: int) -> None:
        self._project.write_whole(x, self._whole, rows)
        self._apply(self._whole, rows)
        first = 0
        for own in self._own:
            self._ops.combine("copy", Columns(out, first, own.width), own, rows)
            first += own.width
