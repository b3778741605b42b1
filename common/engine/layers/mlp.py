"""The dense feed-forward."""

from collections.abc import Sequence
from dataclasses import replace

from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import Workspace
from common.engine.ops.interface import Operand, Rows
from common.model.spec import GATED, MlpSpec
from common.model.tensors import Matrix


class Mlp:
    @staticmethod
    def tensors(spec: MlpSpec, site: Site, names: Sequence[str] = ()) -> Tensors:
        """`names` are those of the gate, up and down matrices, if not the layer's usual ones."""
        gate, up, down = names or (site.names.gate, site.names.up, site.names.down)
        hidden, bias = site.model.hidden_size, spec.activation in ("gelu", "gelu_erf")
        if spec.activation not in GATED:
            parts = [site.part(up, spec.size, hidden, bias=bias)]
        elif gate == up:
            both = site.part(up, 2 * spec.size, hidden)
            parts = [replace(both, outputs=range(at, at + spec.size)) for at in (0, spec.size)]
        else:
            parts = [site.part(name, spec.size, hidden) for name in (gate, up)]
        return {
            "up": site.split(Matrix(tuple(parts), spec.activation)),
            "down": site.to_residual(down, spec.size, bias=bias),
        }

    def __init__(self, spec: MlpSpec, site: Site, parameters: Parameters, space: Workspace) -> None:
        self._up, self._down = parameters.linear("up"), parameters.linear("down")
        self._activated = space.operand("activated", len(site.shard.share(spec.size)))

    def add(self, x: Operand, residual: Rows, rows: int) -> None:
        self._up.activate(x, self._activated, rows)
        self._down.add(self._activated, residual, rows)
