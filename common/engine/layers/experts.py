"""A mixture of experts. Under tensor parallelism, each rank holds some of the experts whole."""

from dataclasses import replace

from common.engine.layers.mlp import Mlp
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import Workspace
from common.engine.ops.interface import Operand, Rows
from common.model.spec import ExpertsSpec, MlpSpec
from common.model.tensors import Matrix, Part, Vectors, linear_part


class MixtureOfExperts:
    @staticmethod
    def tensors(spec: ExpertsSpec, site: Site) -> Tensors:
        router, hidden = site.name(site.names.router), site.model.hidden_size
        tensors: Tensors = {"router": Matrix((linear_part(router, spec.count, hidden),))}
        if spec.routing.sigmoid:
            tensors["router_bias"] = Vectors((f"{router}.e_score_correction_bias",), spec.count)
        for number in site.shard.share(spec.count):
            tensors[f"up {number}"], tensors[f"down {number}"] = _expert(spec, site, number)
        if spec.shared_size:
            names = [f"{site.names.shared_expert}.{name}_proj" for name in ("gate", "up", "down")]
            tensors |= Mlp.tensors(MlpSpec(spec.shared_size), site, names)
        return tensors

    def __init__(
        self, spec: ExpertsSpec, site: Site, parameters: Parameters, space: Workspace
    ) -> None:
        self._spec, self._ops, self._group = spec, space.ops, parameters.group
        self._router, self._scores = parameters.linear("router"), space.rows("scores", spec.count)
        held, bias = site.shard.share(spec.count), [0.0] * spec.count
        if spec.routing.sigmoid:
            (bias,) = parameters.vectors["router_bias"].tolist()
        self._held = space.ops.experts(
            [parameters.weight(f"up {number}") for number in held],
            [parameters.weight(f"down {number}") for number in held],
            replace(spec.routing, scale=spec.routing.scale * site.layer.residual_scale),
            bias,
            held.start,
        )
        self._shared = None
        if spec.shared_size:
            self._shared = Mlp(MlpSpec(spec.shared_size), site, parameters, space)

    def add(self, x: Operand, residual: Rows, rows: int) -> None:
        self._router.write(x, self._scores, rows)
        if self._group:
            self._group.add_experts(x, self._scores, self._spec, self._held, residual, rows)
        else:
            self._ops.add_experts(x, self._scores, self._held, residual, rows)
        if self._shared:
            self._shared.add(x, residual, rows)

    def routed_tokens(self) -> list[int]:
        """How many tokens each expert has been given. Any thread may ask."""
        return self._held.routed_tokens()


def _expert(spec: ExpertsSpec, site: Site, number: int) -> tuple[Matrix, Matrix]:
    """One expert's gate and up matrices as one, and its down matrix."""
    hidden, size = site.model.hidden_size, spec.size
    *up_names, down_name = (name.format(site.index, number) for name in site.names.expert)
    if len(up_names) == 2:
        ups = tuple(linear_part(name, size, hidden) for name in up_names)
        down = linear_part(down_name, hidden, size)
    else:  # all of the layer's experts are stacked in two tensors
        ups = (Part(f"{up_names[0]}.weight", (spec.count, 2 * size, hidden), index=number),)
        down = Part(f"{down_name}.weight", (spec.count, hidden, size), index=number)
    return Matrix(ups, "swiglu"), Matrix((down,))
