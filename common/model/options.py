"""Reads config.json's options. An option that the decoder would get wrong is refused by name."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from common.machine.errors import StartupError
from common.model.spec import (
    DividedScaling,
    LinearScaling,
    Llama3Scaling,
    LongScaling,
    Rope,
    YarnScaling,
)

Config = Mapping[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_NEWER_KINDS = {"attention": FULL, "mamba": LINEAR}


def require(config: Config, option: str, *supported: object) -> None:
    if config.get(option, supported[0]) not in supported:
        raise StartupError(
            f"this model sets {option} to {config[option]!r}; kvrelay supports only "
            + " or ".join(map(repr, supported))
        )


def size(config: Config, option: str, default: int | None = None, multiple: int = 1) -> int:
    value = config[option] if default is None else config.get(option) or default
    if type(value) is not int or value < 1 or value % multiple:
        kind = "integer" if multiple == 1 else f"multiple of {multiple}"
        raise StartupError(
            f"the model's config.json sets {option} to {value!r}; it must be a positive {kind}"
        )
    return value


def rope_options(config: Config) -> Config:
    # transformers 4 wrote rope_theta and rope_scaling; 5 writes rope_parameters.
    options: Config = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return options


def yarn_gain(factor: float, weight: float) -> float:
    # Decimal's logarithm is the same on every machine, whereas math.log depends on the C library.
    return 1 + 0.1 * weight * float(Decimal(factor).ln()) if factor > 1 else 1.0


def _yarn(options: Config, context: int) -> YarnScaling:
    original = size(options, "original_max_position_embeddings", context)
    factor = float(options.get("factor") or context / original)
    gain = yarn_gain(factor, 1)
    if options.get("mscale") and options.get("mscale_all_dim"):
        gain = yarn_gain(factor, options["mscale"]) / yarn_gain(factor, options["mscale_all_dim"])
    return YarnScaling(
        factor,
        original,
        attention_factor=float(options.get("attention_factor") or gain),
        beta_fast=float(options.get("beta_fast") or 32),
        beta_slow=float(options.get("beta_slow") or 1),
        truncate=bool(options.get("truncate", True)),
    )


def read_rope(config: Config, context: int) -> Rope:
    options = rope_options(config)
    require({**config, **options}, "partial_rotary_factor", 1.0, None)
    theta = float(options.get("rope_theta") or config.get("rope_theta") or 10_000)
    match kind := options.get("rope_type", options.get("type", "default")):
        case "default":
            return Rope(theta)
        case "yarn":
            return Rope(theta, _yarn(options, context))
        case "llama3":
            names = ("factor", "low_freq_factor", "high_freq_factor")
            factor, low, high = (float(options[name]) for name in names)
            original = size(options, "original_max_position_embeddings")
            return Rope(theta, Llama3Scaling(factor, low, high, original))
        case "linear":
            return Rope(theta, LinearScaling(float(options["factor"])))
        case "divided":  # our own name, for what a GGUF file has
            return Rope(theta, DividedScaling(tuple(map(float, options["divisors"]))))
    why = ", which changes cached keys as a text grows" if kind in ("dynamic", "longrope") else ""
    raise StartupError(
        f"this model uses {kind} rope scaling{why}; only linear, llama3 and yarn work"
    )


def read_long_scaling(options: Config, context: int, rope_dim: int) -> LongScaling:
    original = size(options, "original_max_position_embeddings")
    long, short = (tuple(map(float, options[f"{kind}_factor"])) for kind in ("long", "short"))
    if not len(long) == len(short) == rope_dim // 2:
        raise ValueError(f"long_factor and short_factor must each have {rope_dim // 2} values")
    factor = max(1.0, float(options.get("factor") or context / original))
    gain = (1 + Decimal(factor).ln() / Decimal(original).ln()).sqrt()
    return LongScaling(long, short, original, float(options.get("attention_factor") or gain))


def layer_kinds(config: Config, usual: Sequence[str], *allowed: str) -> list[str]:
    """Each layer's entry in `layer_types`, or else in `usual`, under transformers 5's names."""
    kinds = [_NEWER_KINDS.get(kind, kind) for kind in config.get("layer_types") or usual]
    if len(kinds) != len(usual) or set(kinds) - set(allowed):
        raise ValueError(f"layer_types must be {' or '.join(allowed)} for each layer")
    return kinds


def every_nth_is_full(layers: int, nth: int, others: str) -> list[str]:
    return [others if (layer + 1) % nth else FULL for layer in range(layers)]


def read_partial_rope(options: Config, context: int, head_dim: int) -> tuple[Rope, int]:
    """Reads a rope that may cover only part of a head.

    Returns the rope, and how many dimensions it rotates, or 0 if it rotates the whole head.
    """
    share = options["partial_rotary_factor"]
    if (rotated := int(head_dim * share)) % 2 or not 0 < rotated <= head_dim:
        raise StartupError(
            f"this model's rope covers {share} of a head of {head_dim}; kvrelay needs that to be a "
            "positive, even number of dimensions"
        )
    rope = read_rope({"rope_parameters": {**options, "partial_rotary_factor": 1.0}}, context)
    return rope, rotated % head_dim
