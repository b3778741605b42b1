"""From an mmproj file's metadata to the vision half of an Idefics3 model's configuration."""

from typing import Any

from common.machine.errors import StartupError
from common.model.gguf.architectures.shared import MOST_LAYERS, Config
from common.model.gguf.generation import listed
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys

_IMAGE, _FENCE = "<image>", "<fake_token_around_image>"
_LONGEST_EDGE = 16_384


def image_token(header: Header, text: Config) -> int | None:
    """The token that stands for an image, if this may be the language model of an Idefics3."""
    tokens = listed(header.metadata, "tokens")
    is_idefics = text["model_type"] == "llama" and _FENCE in tokens and _IMAGE in tokens
    return tokens.index(_IMAGE) if is_idefics else None


def projects_to(projector: Header, text: Config) -> bool:
    """Whether this file has an Idefics3 encoder that makes rows of the language model's width."""
    found = (
        projector.metadata.get(f"clip.{key}") for key in ("projector_type", "vision.projection_dim")
    )
    return tuple(found) == ("idefics3", text["hidden_size"])


def with_vision(text: Config, projector: Header, token: int) -> tuple[Config, dict[str, Any]]:
    """Returns the whole model's config.json, and its preprocessor_config.json."""
    clip, keys = Keys(projector.metadata, "clip."), Keys(projector.metadata, "clip.vision.")
    clip.get("use_gelu", None, "True", bool)
    tile, deviations = keys.size("image_size"), keys.numbers("image_std", 3)
    if not all(deviations):
        raise StartupError("its clip.vision.image_std has a zero")
    config = {
        "model_type": "idefics3",
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "image_token_id": token,
        "scale_factor": keys.size("projector.scale_factor"),
        "vision_config": {
            "hidden_size": keys.size("embedding_length"),
            "intermediate_size": keys.size("feed_forward_length"),
            "num_hidden_layers": keys.size("block_count", most=MOST_LAYERS),
            "num_attention_heads": keys.size("attention.head_count"),
            "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
            "image_size": tile,
            "patch_size": keys.size("patch_size"),
        },
    }
    processor = {
        # Older files lack this key. The published models all have four tiles across.
        "size": {"longest_edge": keys.size("preproc_image_size", 4 * tile, _LONGEST_EDGE)},
        "max_image_size": {"longest_edge": tile},
        "image_mean": keys.numbers("image_mean", 3),
        "image_std": deviations,
    }
    keys.ignore("projection_dim")
    keys.refuse_unread()
    return config, processor
