"""From a GGUF file's rope keys to the `rope_parameters` of a config.json."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from common.machine.errors import StartupError
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys
from common.model.spec import LongScaling, Rope

DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, worked out for each frequency
_LONG_DIVISORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("long", "short")}


def _stored_divisors(header: Header, count: int, name: str = DIVISORS) -> list[float]:
    tensor = header.tensors.get(name)
    if tensor and (tensor.type_name, tensor.shape) == ("F32", (count,)):
        values = np.frombuffer(tensor.source.read(tensor.offset, 4 * count), np.float32)
        if np.isfinite(values).all() and (values > 0).all():
            return list(values.tolist())
    raise StartupError(f"its {name} is not {count} positive numbers of type F32")


def _yarn(keys: Keys, factor: float) -> dict[str, Any]:
    keys.choice("rope.scaling.yarn_ext_factor", 1.0, -1.0)
    context = keys.size("context_length")
    original = keys.size("rope.scaling.original_context_length", context)
    if factor * original > 1 << 24:
        raise StartupError(f"its rope.scaling.factor, {factor}, makes an impossible context")
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": keys.number("rope.scaling.yarn_attn_factor", 0),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": keys.choice("rope.scaling.yarn_truncate", True, False),
    }


def _theta(keys: Keys, key: str, default: float) -> float:
    if (theta := keys.number(key, default)) <= 1:
        raise StartupError(f"it sets {keys.prefix}{key} to {theta}, which is too small")
    return theta


def local_rope(keys: Keys, default_theta: float) -> dict[str, Any]:
    """The rope of sliding layers, where that is never scaled."""
    return {"rope_theta": _theta(keys, "rope.freq_base_swa", default_theta)}


def long_rope(keys: Keys, header: Header, rope_dim: int, gain: float) -> dict[str, Any]:
    return {
        **{own: _stored_divisors(header, rope_dim // 2, at) for own, at in _LONG_DIVISORS.items()},
        "rope_type": "longrope",
        "original_max_position_embeddings": keys.size("rope.scaling.original_context_length"),
        "attention_factor": gain,
    }


def rope_tensors(rope: Rope) -> Iterable[str]:
    """The tensors whose values this rope has taken in, if the file has them."""
    return _LONG_DIVISORS.values() if isinstance(rope.scaling, LongScaling) else (DIVISORS,)


def rope_parameters(keys: Keys, header: Header, rope_dim: int, gain: float = 1.0) -> dict[str, Any]:
    """`gain` is the value of rope.scaling.attn_factor that the caller accounts for."""
    theta = _theta(keys, "rope.freq_base", 10_000)
    kind = keys.choice("rope.scaling.type", "linear", "none", "yarn")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1))
    keys.choice("rope.scaling.attn_factor", gain)
    keys.ignore("rope.scaling.finetuned", "rope.scaling.original_context_length")
    if kind == "yarn":
        if DIVISORS in header.tensors:
            raise StartupError(f"it has both yarn scaling and {DIVISORS}; kvrelay follows only one")
        return {"rope_theta": theta} | _yarn(keys, factor)
    factor, count = factor if kind == "linear" else 1.0, rope_dim // 2
    if DIVISORS not in header.tensors and factor == 1:
        return {"rope_theta": theta}
    divisors = _stored_divisors(header, count) if DIVISORS in header.tensors else [1.0] * count
    return {
        "rope_theta": theta,
        "rope_type": "divided",
        "divisors": [factor * divisor for divisor in divisors],
    }
