"""A mixture of experts. Under tensor parallelism, each rank holds some of the experts whole."""

import math
from dataclasses import replace

from common.engine.layers.branch import Branch
from common.engine.layers.mlp import Mlp
from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import Workspace
from common.engine.ops.interface import Columns, Operand, Rows
from common.model.spec import GATED, ExpertsSpec, MlpAndExpertsSpec, MlpSpec
from common.model.tensors import Matrix, Part, Vectors, linear_part


class MixtureOfExperts:
    @staticmethod
    def tensors(spec: ExpertsSpec, site: Site) -> Tensors:
        router, hidden = site.name(site.names.router), site.model.hidden_size
        scores = linear_part(router, spec.count, hidden, bias=spec.bias)
        tensors: Tensors = {"router": Matrix((scores,))}
        block = router.rpartition(".")[0]
        if spec.routing.sigmoid:
            owner = block if site.names.bias_beside_router else router
            tensors["router_bias"] = Vectors((f"{owner}.e_score_correction_bias",), spec.count)
        for number in site.shard.share(spec.count):
            tensors[f"up {number}"], tensors[f"down {number}"] = _expert(spec, site, number)
        if spec.shared_size:
            tensors |= Mlp.tensors(_shared_mlp(spec), site, site.names.shared_names)
        if spec.shared_gate:
            tensors["shared_gate"] = Matrix(
                (linear_part(f"{block}.shared_expert_gate", 1, hidden),)
            )
        if width := spec.latent:
            tensors["to_latent"] = Matrix((linear_part(f"{block}.fc1_latent_proj", width, hidden),))
            tensors["from_latent"] = Matrix(
                (linear_part(f"{block}.fc2_latent_proj", hidden, width),)
            )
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
        self._latent = _Latent(spec.latent, parameters, space) if spec.latent else None
        self._shared = None
        if spec.shared_size:
            kind = _GatedMlp if spec.shared_gate else Mlp
            self._shared = kind(_shared_mlp(spec), site, parameters, space)

    def add(self, x: Operand, residual: Rows, rows: int) -> None:
        self.route(x, rows)
        if self._latent:
            self.add_routed(*self._latent.enter(x, rows), rows)
            self._latent.leave(residual, rows)
        else:
            self.add_routed(x, residual, rows)
        if self._shared:
            self._shared.add(x, residual, rows)

    def route(self, x: Operand, rows: int) -> None:
        self._router.write(x, self._scores, rows)

    def add_routed(self, x: Operand, out: Rows, rows: int) -> None:
        if self._group:
            self._group.add_experts(x, self._scores, self._spec, self._held, out, rows)
        else:
            self._ops.add_experts(x, self._scores, self._held, out, rows)

    def routed_tokens(self) -> list[int]:
        """How many tokens each expert has been given. Any thread may ask."""
        return self._held.routed_tokens()


class _GatedMlp(Mlp):
    def __init__(self, spec: MlpSpec, site: Site, parameters: Parameters, space: Workspace) -> None:
        super().__init__(spec, site, parameters, space)
        self._space, self._to_gate = space, parameters.whole_linear("shared_gate")
        self._gate = Columns(space.rows("shared gate", 1), 0, 1)
        width = site.model.hidden_size
        self._result = Columns(space.rows("shared", width), 0, width)

    def add(self, x: Operand, residual: Rows, rows: int) -> None:
        ops, result = self._space.ops, self._result
        self._to_gate.write(x, self._gate.rows, rows)
        ops.combine("copy", result, self._space.number(0), rows)
        super().add(x, result.rows, rows)
        ops.combine("times_sigmoid", result, self._gate, rows)
        ops.combine("add", result._replace(rows=residual), result, rows)


class _Latent:
    """The projections into the narrower space in which the experts work, and back."""

    def __init__(self, width: int, parameters: Parameters, space: Workspace) -> None:
        self._into, self._back = map(parameters.whole_linear, ("to_latent", "from_latent"))
        self._space, self._operand = space, space.operand("latent", width)
        self._sum = Columns(space.rows("latent", width), 0, width)

    def enter(self, x: Operand, rows: int) -> tuple[Operand, Rows]:
        """The experts' input, and what they should add their results to."""
        ops = self._space.ops
        self._into.write(x, self._sum.rows, rows)
        ops.to_operand(self._sum.rows, self._operand, rows)
        ops.combine("copy", self._sum, self._space.number(0), rows)
        return self._operand, self._sum.rows

    def leave(self, residual: Rows, rows: int) -> None:
        self._space.ops.to_operand(self._sum.rows, self._operand, rows)
        self._back.add(self._operand, residual, rows)


class MlpAndExperts(MixtureOfExperts):
    """The MLP reads the layer's usual norm. The router and the experts each read their own."""

    @staticmethod
    def tensors(spec: MlpAndExpertsSpec, site: Site) -> Tensors:  # type: ignore[override]
        prefix, hidden = site.name(site.names.layer), site.model.hidden_size
        tensors = MixtureOfExperts.tensors(spec.experts, site)
        scales = Vectors((f"{prefix}.router.per_expert_scale",), spec.experts.count)
        for key, matrix in tensors.items():
            assert isinstance(matrix, Matrix)
            if key == "router":
                tensors[key] = replace(matrix, scale=1 / math.sqrt(hidden))
            elif key.startswith("down "):
                own = range(number := int(key.removeprefix("down ")), number + 1)
                tensors[key] = replace(matrix, learned_scale=replace(scales, kept=own))
        before, after = (f"{prefix}.{when}_feedforward_layernorm" for when in ("pre", "post"))
        return {
            **tensors,
            **Mlp.tensors(spec.mlp, site),
            "router_norm": Vectors((f"{prefix}.router.scale",), hidden),
            **Branch.tensors(site, "mlp", "", f"{after}_1"),
            **Branch.tensors(site, "experts", f"{before}_2", f"{after}_2"),
        }

    def __init__(
        self, spec: MlpAndExpertsSpec, site: Site, parameters: Parameters, space: Workspace
    ) -> None:
        super().__init__(spec.experts, site, parameters, space)
        self._space, self._mlp = space, Mlp(spec.mlp, site, parameters, space)
        self._router_norm = Norm(site.layer.norm, parameters, "router_norm")
        self._branches = [Branch(site, parameters, space, key) for key in ("mlp", "experts")]

    def add(self, x: Operand, residual: Rows, rows: int) -> None:
        """`residual` is not the layer's, which the router reads after the MLP's result is added."""
        space, (mlp, experts) = self._space, self._branches
        self._mlp.add(x, mlp.open(residual, rows), rows)
        mlp.close(residual, rows)
        self._router_norm.write(space.residual, space.normed, rows)
        self.route(space.normed, rows)
        self.add_routed(experts.read(rows), experts.open(residual, rows), rows)
        experts.close(residual, rows)


def _shared_mlp(spec: ExpertsSpec) -> MlpSpec:
    return MlpSpec(spec.shared_size, spec.activation)


def _expert(spec: ExpertsSpec, site: Site, number: int) -> tuple[Matrix, Matrix]:
    """One expert's gate and up matrices as one, and its down matrix."""
    width, size = spec.latent or site.model.hidden_size, spec.size
    *up_names, down_name = (name.format(site.index, number) for name in site.names.expert)

    def stacked(name: str, outputs: int, inputs: int) -> Part:
        bias = f"{name}_bias" if spec.bias else ""
        return Part(f"{name}.weight", (spec.count, outputs, inputs), index=number, bias=bias)

    if "{1}" in site.names.expert[0]:
        ups = tuple(linear_part(name, size, width, bias=spec.bias) for name in up_names)
        down = linear_part(down_name, width, size, bias=spec.bias)
    else:
        ups = (stacked(up_names[0], size * (2 if spec.activation in GATED else 1), width),)
        down = stacked(down_name, width, size)
    if site.names.interleaved_experts:
        ups = tuple(replace(ups[0], rows=(range(first, 2 * size, 2),)) for first in (0, 1))
    return Matrix(ups, spec.activation, clamp=spec.clamp), Matrix((down,))
