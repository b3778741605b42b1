"""Finds the tensors of each kind of feed-forward."""

from collections.abc import Callable, Sequence
from typing import Any

from common.model.gguf.finder import Finder
from common.model.gguf.header import StoredTensor
from common.model.gguf.views import cut, flat
from common.model.spec import GATED, ExpertsSpec, MlpAndExpertsSpec, MlpSpec


def mlp(
    find: Finder,
    spec: MlpSpec,
    stored: Sequence[str] = ("ffn_gate", "ffn_up", "ffn_down"),
    names: Sequence[str] = (),
) -> None:
    """`stored` and `names` each list the gate, up and down matrices."""
    gate, up, down = names or (find.names.gate, find.names.up, find.names.down)
    outputs, bias = spec.size, spec.activation in ("gelu", "gelu_erf")
    if spec.activation in GATED and gate == up:
        outputs *= 2
    elif spec.activation in GATED:
        find.take(stored[0], gate, outputs, find.hidden)
    find.take(stored[1], up, outputs, find.hidden, bias=bias)
    find.take(stored[2], down, find.hidden, spec.size, bias=bias)


def _unstacked(find: Finder, spec: ExpertsSpec, kind: str) -> list[list[StoredTensor]]:
    """Every expert's gate, if it has one, then every up, and every down: weights, or biases."""
    count, size, width = spec.count, spec.size, spec.latent or find.hidden

    def parts(name: str, rows: int, inputs: int, each: int = 1) -> list[StoredTensor]:
        stored, total = f"ffn_{name}_exps.{kind}", count * each * rows
        if kind == "bias":
            stack = find.pop_floats(stored, count, each * rows, seen_as=(total,))
        else:
            stack = flat(find.pop(stored, count, each * rows, inputs))
        return cut(stack, [rows] * (each * count))

    if spec.activation not in GATED:
        ups = [parts("up", size, width)]
    elif find.peek(f"ffn_gate_up_exps.{kind}"):
        both = parts("gate_up", size, width, each=2)
        ups = [both[::2], both[1::2]]
    else:
        ups = [parts("gate", size, width), parts("up", size, width)]
    return [*ups, parts("down", width, size)]


def _experts(find: Finder, spec: ExpertsSpec) -> None:
    names, hidden = find.names, find.hidden
    block = names.router.rpartition(".")[0]
    find.take("ffn_gate_inp", names.router, spec.count, hidden, bias=spec.bias)
    if spec.routing.sigmoid:
        owner = block if names.bias_beside_router else names.router
        find.add(f"{owner}.e_score_correction_bias", find.pop("exp_probs_b.bias", spec.count))
    for kind in ("weight", "bias") if spec.bias else ("weight",):
        for name, parts in zip(names.expert, _unstacked(find, spec, kind), strict=True):
            for number, part in enumerate(parts):
                find.add(f"{name.format(find.layer, number)}.{kind}", part)
    if spec.shared_size:
        stored = [f"ffn_{kind}_shexp" for kind in ("gate", "up", "down")]
        mlp(find, MlpSpec(spec.shared_size, spec.activation), stored, names.shared_names)
    if spec.shared_gate:
        find.take("ffn_gate_inp_shexp", f"{block}.shared_expert_gate", 1, hidden)
    if spec.latent:
        find.take("ffn_latent_down", f"{block}.fc1_latent_proj", spec.latent, hidden)
        find.take("ffn_latent_up", f"{block}.fc2_latent_proj", hidden, spec.latent)


def _mlp_and_experts(find: Finder, spec: MlpAndExpertsSpec) -> None:
    mlp(find, spec.mlp)
    _experts(find, spec.experts)
    own, count = find.names.layer, spec.experts.count
    find.add(f"{own}.router.scale", find.pop("ffn_gate_inp.scale", find.hidden))
    find.add(f"{own}.router.per_expert_scale", find.pop("ffn_down_exps.scale", count))
    for when, number in (("post", 1), ("pre", 2), ("post", 2)):
        name = f"{own}.{when}_feedforward_layernorm_{number}"
        find.take(f"{when}_ffw_norm_{number}", name, find.hidden)


FEED_FORWARDS: dict[type, Callable[[Finder, Any], None]] = {
    MlpSpec: mlp,
    ExpertsSpec: _experts,
    MlpAndExpertsSpec: _mlp_and_experts,
}
