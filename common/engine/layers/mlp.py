"""The dense feed-forward."""

from collections.abc import Sequence

from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import Workspace
from common.engine.ops.interface import Operand, Rows
from common.model.spec import MlpSpec
from common.model.tensors import Matrix


class Mlp:
    @staticmethod
    def tensors(spec: MlpSpec, site: Site, names: Sequence[str] = ()) -> Tensors:
        """`names` are those of the gate, up and down matrices, if not the layer's usual ones."""
        gate, up, down = names or (site.names.gate, site.names.up, site.names.down)
        is_gated = spec.activation == "swiglu"
        parts = tuple(
            site.part(name, spec.size, site.model.hidden_size, bias=not is_gated)
            for name in ((gate, up) if is_gated else (up,))
        )
        return {
            "up": site.split(Matrix(parts, spec.activation)),
            "down": site.to_residual(down, spec.size, bias=not is_gated),
        }

    def __init__(self, spec: MlpSpec, site: Site, parameters: Parameters, space: Workspace) -> None:
        self._up, self._down = parameters.linear("up"), parameters.linear("down")
        self._activated = space.operand("activated", len(site.shard.share(spec.size)))

    def add(self, x: Operand, residual: Rows, rows: int) -> None:
        self._up.activate(x, self._activated, rows)
        self._down.add(self._activated, residual, rows)
