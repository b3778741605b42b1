"""Gemma 4's per-layer embeddings: each layer adds a small embedding of its own of each token.

Under tensor parallelism every rank computes these whole, since their matrices are small.
"""

import math

from common.engine.layers.branch import Branch
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import Workspace
from common.engine.ops.interface import Columns, Rows
from common.model.spec import ModelSpec
from common.model.tensors import Matrix, Vectors, linear_part
from common.model.weight_names import LAYER_EMBEDDING


def _all_inputs(spec: ModelSpec, space: Workspace) -> Columns:
    width = len(spec.layers) * spec.layer_input_size
    return Columns(space.rows("layer inputs", width), 0, width)


class LayerInputs:
    """Makes all the layers' inputs, from the tokens and their embeddings in the residual."""

    @staticmethod
    def tensors(spec: ModelSpec) -> Tensors:
        width, hidden = len(spec.layers) * spec.layer_input_size, spec.hidden_size
        table = linear_part(LAYER_EMBEDDING, spec.vocab_size, width)
        projection = linear_part("model.per_layer_model_projection", width, hidden)
        return {
            "layer embedding": Matrix((table,), multiplied=False),
            "layer projection": Matrix((projection,), scale=1 / math.sqrt(hidden)),
            "layer norm": Vectors(
                ("model.per_layer_projection_norm.weight",), spec.layer_input_size
            ),
        }

    def __init__(self, spec: ModelSpec, parameters: Parameters, space: Workspace) -> None:
        self._spec, self._space, self._inputs = spec, space, _all_inputs(spec, space)
        self._table, self._gain = (
            parameters.weight("layer embedding"),
            parameters.constant("layer norm"),
        )
        self._project = parameters.whole_linear("layer projection")
        self._embedded = self._inputs._replace(rows=space.rows("layer rows", self._inputs.width))

    def look_up(self, tokens: list[int]) -> None:
        scale = math.sqrt(self._spec.layer_input_size)
        self._space.ops.embed(self._table, tokens, scale, self._embedded.rows)

    def write(self, rows: int) -> None:
        """For the tokens that were last looked up."""
        spec, space, ops = self._spec, self._space, self._space.ops
        ops.to_operand(space.residual, space.normed, rows)
        self._project.write(space.normed, self._inputs.rows, rows)
        ops.norm_heads(
            self._inputs.rows, self._gain, spec.final_norm.eps, 0, len(spec.layers), rows
        )
        ops.combine("add", self._inputs, self._embedded, rows)
        ops.combine("times", self._inputs, space.number(math.sqrt(0.5)), rows)

    def keep_rows(self, rows: list[int]) -> None:
        self._space.ops.keep_rows(self._inputs.rows, rows)


class LayerInput:
    """Adds one layer's input to the residual, through a gate."""

    @staticmethod
    def tensors(site: Site) -> Tensors:
        prefix, size, hidden = site.names.layer, site.model.layer_input_size, site.model.hidden_size
        return {
            "input gate": Matrix((site.part(f"{prefix}.per_layer_input_gate", size, hidden),)),
            "input out": Matrix((site.part(f"{prefix}.per_layer_projection", hidden, size),)),
            **Branch.tensors(site, "input", "", f"{prefix}.post_per_layer_input_norm"),
        }

    def __init__(self, site: Site, parameters: Parameters, space: Workspace) -> None:
        size = site.model.layer_input_size
        self._ops, self._branch = space.ops, Branch(site, parameters, space, "input")
        self._to_gate, self._out = map(parameters.whole_linear, ("input gate", "input out"))
        self._input = Columns(_all_inputs(site.model, space).rows, site.index * size, size)
        self._gate, self._gated = (
            Columns(space.rows(own, size), 0, size) for own in ("input gate", "gated input")
        )
        self._operand = space.operand("gated input", size)

    def add(self, residual: Rows, rows: int) -> None:
        ops = self._ops
        self._to_gate.write(self._branch.read(rows), self._gate.rows, rows)
        ops.combine("copy", self._gated, self._input, rows)
        ops.combine("times_gelu", self._gated, self._gate, rows)
        ops.to_operand(self._gated.rows, self._operand, rows)
        self._out.add(self._operand, self._branch.open(residual, rows), rows)
        self._branch.close(residual, rows)
