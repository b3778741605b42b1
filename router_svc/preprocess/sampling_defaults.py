"""The sampling that a model's generation_config.json asks for."""

import logging
from typing import Any

from common.machine.errors import StartupError
from kvrelay.v1.inference_pb2 import Sampling

log = logging.getLogger(__name__)

# The settings that have the same name in a Sampling, each with the value that changes nothing.
_NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "suppress_tokens": [],
}
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
# Settings that are read elsewhere, or cannot change a reply. The last two are for beam search.
_INERT = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"),
    *("cache_implementation", "cache_config", "return_dict_in_generate"),
    *("length_penalty", "early_stopping"),
)
# Settings that do nothing when they are 1. Any other does nothing when it is false, 0 or empty.
_NEUTRAL_AT_ONE = (
    *("do_sample", "num_beams", "num_beam_groups", "num_return_sequences", "typical_p"),
    *("encoder_repetition_penalty", "guidance_scale"),
)


def _is_dropped(name: str, value: object) -> bool:
    """Whether this setting would change a reply in transformers, and is not applied here."""
    if name in _NEUTRAL or name in _RENAMED or name in _INERT or name.startswith(("_", "output_")):
        return False
    return value != 1 if name in _NEUTRAL_AT_ONE else bool(value)


def sampling_defaults(generation: dict[str, Any]) -> Sampling:
    if dropped := [name for name, value in generation.items() if _is_dropped(name, value)]:
        log.warning("not applied, of the model's generation_config.json: %s", ", ".join(dropped))
    applied = {name: generation[name] for name in (*_NEUTRAL, *_RENAMED) if name in generation}
    defaults = Sampling()
    for name, value in (_NEUTRAL | applied).items():
        try:
            if name in ("max_new_tokens", "min_new_tokens") and value < 0:
                raise ValueError
            field_value: Any = (
                [value] if name == "stop_strings" and isinstance(value, str) else value
            )
            defaults.MergeFrom(Sampling(**{_RENAMED.get(name, name): field_value}))
        except (TypeError, ValueError):
            problem = f"the model's generation_config.json has a wrong {name}: {value!r}"
            raise StartupError(problem) from None
    return defaults
