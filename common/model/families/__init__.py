"""From each family's config.json to a ModelSpec."""

from collections.abc import Callable

from common.machine.errors import StartupError
from common.model.families import dense, experts, gemma, gpt, hybrid, vision
from common.model.families.llama import llama, text_of
from common.model.families.refusal import unknown_family
from common.model.options import Config
from common.model.spec import ModelSpec

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": llama,
    "mistral": dense.mistral,
    "qwen2": dense.qwen2,
    "qwen3": dense.qwen3,
    "granite": dense.granite,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "mixtral": experts.mixtral,
    "qwen3_moe": experts.qwen3_moe,
    "granitemoe": experts.granite_moe,
    "deepseek_v2": experts.deepseek_v2,
    "deepseek_v3": experts.deepseek_v3,
    "idefics3": vision.idefics3,
    "smollm3": dense.smollm3,
    "olmo2": dense.olmo2,
    "olmo3": dense.olmo3,
    "phi3": dense.phi3,
    "ministral3": dense.ministral3,
    "glm4_moe": experts.glm4_moe,
    "minimax_m2": experts.minimax_m2,
    "gpt_oss": experts.gpt_oss,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "qwen3_5_text": hybrid.qwen3_5,
    "qwen3_5_moe_text": hybrid.qwen3_5_moe,
    "qwen3_next": hybrid.qwen3_next,
    "granitemoehybrid": hybrid.granite_hybrid,
    "nemotron_h": hybrid.nemotron_h,
    "lfm2": hybrid.lfm2,
}
# Checkpoints in which one of those text models has a vision encoder.
WITH_IMAGES: dict[str, Callable[[Config], ModelSpec]] = {
    "gemma3": vision.gemma3,
    "qwen3_5": vision.qwen3_5,
    "qwen3_5_moe": vision.qwen3_5_moe,
}
# Multimodal checkpoints, of which only the text model is served.
TEXT_ONLY: dict[str, Callable[[Config], ModelSpec]] = {
    "mistral3": dense.mistral3,
    "gemma4": text_of(gemma.gemma4, tied=True),
}


def read_spec(config: Config) -> ModelSpec:
    """Reads config.json, and refuses by name any option that the layers would get wrong."""
    family, readers = config.get("model_type"), FAMILIES | WITH_IMAGES | TEXT_ONLY
    if not isinstance(family, str) or family not in readers:
        raise unknown_family(config, readers)
    try:
        spec = readers[family](config)
    except KeyError as missing:
        raise StartupError(f"the model's config.json lacks {missing}") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"the model's config.json has a wrong value: {error}") from None
    if not spec.attentions:
        raise StartupError("this model has no attention layer, and kvrelay needs at least one")
    return spec
