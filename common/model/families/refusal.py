"""Says what kvrelay lacks for an architecture that it does not serve."""

from collections.abc import Iterable

from common.machine.errors import StartupError
from common.model.options import Config

# Options that, when they are set, show a kind of layer that kvrelay does not have.
_LACKING = {
    "is_encoder_decoder": "an encoder with cross-attention",
    "cross_attention_layers": "cross-attention",
    "type_vocab_size": "a way to generate from a text encoder, which --embedding-model is for",
    "alibi": "ALiBi positions",
    "attn_logit_softcapping": "a soft cap on attention's scores",
    "attention_chunk_size": "chunked attention",
    "index_topk": "sparse attention with an indexer",
    "time_step_rank": "Mamba-1 layers",
    "mamba_dt_rank": "Mamba-1 layers",
    "lru_width": "RG-LRU layers",
    "linear_attn_config": "Kimi's delta attention",
    "altup_num_inputs": "AltUp's several residual streams",
    "mask_token_id": "masked or diffusion decoding",
}


def unknown_family(config: Config, served: Iterable[str]) -> StartupError:
    text = config.get("text_config")
    options = {**config, **(text if isinstance(text, dict) else {})}
    kinds = [f"{what} ({option})" for option, what in _LACKING.items() if options.get(option)]
    lacking = " and ".join(kinds) or "a function that reads its config.json and names its tensors"
    return StartupError(
        f"the {config.get('model_type')!r} architecture is not supported: kvrelay lacks {lacking}. "
        f"docs/models.md shows how to add a family. kvrelay serves: {', '.join(served)}"
    )
