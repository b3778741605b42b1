"""The mixers that carry a state from token to token: the gated delta rule, Mamba-2, and LFM2's
short convolution.

Under tensor parallelism the ranks share the two projections, which have nearly all the weights.
Each rank runs the whole recurrence between them, and keeps the whole state.
"""

import math
from itertools import accumulate, pairwise

import numpy as np

from common.engine.core.cache_groups import history_floats
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Batch, Columns, Operand, RecurrenceShape, Rows
from common.model.spec import (
    GatedDeltaSpec,
    Mamba2Spec,
    RecurrenceSpec,
    RecurrentSpec,
    ShortConvolutionSpec,
)
from common.model.tensors import Matrix, Part, Vectors, linear_part

_L2_EPS = 1e-6  # transformers uses this for the delta rule's queries and keys, whatever the config


def _shared_tensors(
    spec: RecurrentSpec, site: Site, parts: tuple[Part, ...], width: int, convolution: str
) -> Tensors:
    """`convolution` is the name of its module, and `width` that of the last projection's input."""
    has_bias = bool(parts[0].bias)
    name = f"{site.name(site.names.recurrent)}.{convolution}"
    is_biased = spec.convolution_bias if isinstance(spec, Mamba2Spec) else has_bias
    names = (f"{name}.weight", f"{name}.bias" if is_biased else "")
    return {
        "recurrent_in": site.split(Matrix(parts)),
        "convolution": Vectors(names, spec.channels, taps=spec.taps),
        "recurrent_out": site.to_residual(f"{site.names.recurrent}.out_proj", width, bias=has_bias),
    }


def _head_constants(spec: RecurrenceSpec, prefix: str, skip: str = "") -> Vectors:
    return Vectors((f"{prefix}.A_log", f"{prefix}.dt_bias", skip), spec.heads)


class _Recurrent:
    """`store` does all but the last projection, and leaves that one's input in `_mixed`."""

    def __init__(
        self, widths: tuple[int, int], parameters: Parameters, space: Workspace, kv: KvSlot
    ) -> None:
        """`widths` are those of the first projection's output, and of the last one's input."""
        self._ops, self._states, self._layer = space.ops, kv.pages, kv.layer
        self._project = parameters.linear("recurrent_in")
        self._out = parameters.linear("recurrent_out")
        self._taps = parameters.constant("convolution")
        self._projected = space.rows("projected", widths[0])
        self._mixed = space.rows("mixed", widths[1])
        self._operand, self._width = space.operand("mixed", widths[1]), widths[1]

    def _convolve(self, first_column: int, legs: Batch, *, silu: bool = True) -> None:
        self._ops.convolve(
            self._projected, first_column, self._taps, silu, self._states, self._layer, legs
        )

    def _columns(self, first: int) -> Columns:
        """Of the projection, as many as `_mixed` has."""
        return Columns(self._projected, first, self._width)

    def keep_rows(self, rows: list[int]) -> None:
        self._ops.keep_rows(self._mixed, rows)

    def add(self, residual: Rows, legs: Batch, rows: int) -> None:
        self._ops.to_operand(self._mixed, self._operand, rows)
        self._out.add_whole(self._operand, residual, rows)


class GatedDelta(_Recurrent):
    """Its projection's columns are the queries, keys, values, gate, steps and strengths."""

    @staticmethod
    def tensors(spec: GatedDeltaSpec, site: Site) -> Tensors:
        prefix, hidden = site.name(site.names.recurrent), site.model.hidden_size
        if site.names.by_key_head:
            parts = _parts_by_key_head(spec, prefix, hidden)
        else:
            widths = {"qkv": spec.channels, "z": spec.width, "a": spec.heads, "b": spec.heads}
            parts = tuple(
                linear_part(f"{prefix}.in_proj_{name}", width, hidden)
                for name, width in widths.items()
            )
        return _shared_tensors(spec, site, parts, spec.width, "conv1d") | {
            "heads": _head_constants(spec, prefix),
            "recurrent_norm": Vectors((f"{prefix}.norm.weight",), spec.value_dim),
        }

    def __init__(
        self, spec: GatedDeltaSpec, site: Site, parameters: Parameters, space: Workspace, kv: KvSlot
    ) -> None:
        keys, steps = spec.key_heads * spec.key_dim, spec.channels + spec.width
        super().__init__((steps + 2 * spec.heads, spec.width), parameters, space, kv)
        self._spec, self._eps = spec, site.layer.norm.eps
        self._shape = RecurrenceShape(
            *(spec.heads, spec.key_heads, spec.key_dim, spec.value_dim),
            *(0, keys, 2 * keys, steps, steps + spec.heads, history_floats(spec)),
        )
        self._heads, self._gain = map(parameters.constant, ("heads", "recurrent_norm"))
        # With these gains, an RMS norm leaves a key of length 1 and a query of 1 / sqrt(key_dim).
        gains = {0: 1 / spec.key_dim, keys: 1 / math.sqrt(spec.key_dim)}
        self._l2_gains = {
            first: space.ops.constant(np.full((1, spec.key_dim), gain, np.float32))
            for first, gain in gains.items()
        }

    def store(self, x: Operand, legs: Batch, rows: int) -> None:
        ops, spec, projected, mixed = self._ops, self._spec, self._projected, self._mixed
        self._project.write_whole(x, projected, rows)
        self._convolve(0, legs)
        for first, gain in self._l2_gains.items():
            ops.norm_heads(projected, gain, _L2_EPS / spec.key_dim, first, spec.key_heads, rows)
        ops.recur(projected, self._shape, self._heads, self._states, self._layer, legs, mixed)
        ops.norm_heads(mixed, self._gain, self._eps, 0, spec.heads, rows)
        ops.combine("times_silu", Columns(mixed, 0, spec.width), self._columns(spec.channels), rows)


def _parts_by_key_head(spec: GatedDeltaSpec, prefix: str, hidden: int) -> tuple[Part, ...]:
    """Qwen3-Next stores each key head's queries, keys, values and gate together."""

    def parts(name: str, *widths: int) -> list[Part]:
        outputs = spec.key_heads * sum(widths)
        starts = range(0, outputs, sum(widths))
        return [
            linear_part(name, outputs, hidden, *(range(at + first, at + end) for at in starts))
            for first, end in pairwise(accumulate(widths, initial=0))
        ]

    heads, key = spec.heads // spec.key_heads, spec.key_dim
    strengths, steps = parts(f"{prefix}.in_proj_ba", heads, heads)
    values = heads * spec.value_dim
    return (*parts(f"{prefix}.in_proj_qkvz", key, key, values, values), steps, strengths)


class Mamba2(_Recurrent):
    """Its projection's columns are the gate, values, keys, queries and steps."""

    @staticmethod
    def tensors(spec: Mamba2Spec, site: Site) -> Tensors:
        prefix, outputs = site.name(site.names.recurrent), spec.width + spec.channels + spec.heads
        part = linear_part(f"{prefix}.in_proj", outputs, site.model.hidden_size, bias=spec.bias)
        return _shared_tensors(spec, site, (part,), spec.width, "conv1d") | {
            "heads": _head_constants(spec, prefix, f"{prefix}.D"),
            "recurrent_norm": Vectors((f"{prefix}.norm.weight",), spec.width),
        }

    def __init__(
        self, spec: Mamba2Spec, site: Site, parameters: Parameters, space: Workspace, kv: KvSlot
    ) -> None:
        width, steps = spec.width, spec.width + spec.channels
        super().__init__((steps + spec.heads, width), parameters, space, kv)
        self._shape = RecurrenceShape(
            *(spec.heads, spec.key_heads, spec.key_dim, spec.value_dim),
            *(2 * width + spec.key_heads * spec.key_dim, 2 * width, width, steps, -1),
            *(history_floats(spec), *spec.step_limits),
        )
        self._heads, self._eps = parameters.constant("heads"), site.layer.norm.eps
        # Each key head's part of the result has a norm of its own.
        gains = np.split(parameters.vectors["recurrent_norm"], spec.key_heads, axis=1)
        firsts = range(0, width, width // spec.key_heads)
        self._gains = dict(zip(firsts, map(space.ops.constant, gains), strict=True))

    def store(self, x: Operand, legs: Batch, rows: int) -> None:
        ops, projected, mixed = self._ops, self._projected, self._mixed
        self._project.write_whole(x, projected, rows)
        self._convolve(self._width, legs)
        ops.recur(projected, self._shape, self._heads, self._states, self._layer, legs, mixed)
        ops.combine("times_silu", Columns(mixed, 0, self._width), self._columns(0), rows)
        for first, gain in self._gains.items():
            ops.norm_heads(mixed, gain, self._eps, first, 1, rows)


class ShortConvolution(_Recurrent):
    """Its projection's columns are a gate before the convolution, one after it, and the input."""

    @staticmethod
    def tensors(spec: ShortConvolutionSpec, site: Site) -> Tensors:
        name, width = f"{site.names.recurrent}.in_proj", spec.channels
        part = site.part(name, 3 * width, site.model.hidden_size, bias=spec.bias)
        return _shared_tensors(spec, site, (part,), width, "conv")

    def __init__(
        self,
        spec: ShortConvolutionSpec,
        site: Site,
        parameters: Parameters,
        space: Workspace,
        kv: KvSlot,
    ) -> None:
        super().__init__((3 * spec.channels, spec.channels), parameters, space, kv)

    def store(self, x: Operand, legs: Batch, rows: int) -> None:
        ops, mixed = self._ops, Columns(self._mixed, 0, self._width)
        before, after, inputs = (self._columns(part * self._width) for part in range(3))
        self._project.write_whole(x, self._projected, rows)
        ops.combine("times", inputs, before, rows)
        self._convolve(inputs.first, legs, silu=False)
        ops.combine("copy", mixed, inputs, rows)
        ops.combine("times", mixed, after, rows)
