"""From a GGUF file's metadata to a generation_config.json: end tokens and sampling defaults."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from common.model.gguf.config import Architecture, architecture_of
from common.model.gguf.header import Header
from common.model.gguf.metadata import Keys, is_number

# A file has room for only three end tokens, and most name one. llama.cpp also stops at these.
_END_MARKERS = frozenset(
    (
        *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
        *("<|end|>", "<end_of_turn>", "<end_of_utterance>"),
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    )
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def listed(metadata: Mapping[str, Any], key: str) -> list[Any]:
    """One of the tokenizer's arrays. It is empty if the file has none."""
    keys = Keys(metadata, "tokenizer.ggml.")
    return list(keys.get(key, [], "an array", lambda value: isinstance(value, list)))


def _end_tokens(metadata: Mapping[str, Any], architecture: Architecture) -> list[int]:
    keys = Keys(metadata, "tokenizer.ggml.")
    named = [
        keys.get(key, None, "an integer", lambda value: type(value) is int)
        for key in ("eos_token_id", "eot_token_id", "eom_token_id")
        if key in keys
    ]
    tokens = zip(listed(metadata, "tokens"), listed(metadata, "token_type"), strict=False)
    usual = _END_MARKERS.difference(architecture.not_ends)
    marked = (
        token
        for token, (text, kind) in enumerate(tokens)
        if text in architecture.ends or (text in usual and kind == TokenType.CONTROL)
    )
    return list(dict.fromkeys((*named, *marked)))


def read_generation_config(header: Header) -> dict[str, Any]:
    keys = Keys(header.metadata, "general.sampling.")
    settings = {
        # llama.cpp takes a negative value to mean the same as 0.
        name: max(0, keys.get(key, None, "a number", is_number))
        for key, name in _SAMPLING.items()
        if key in keys
    }
    # The others keep their names, so that the router can say that it does not apply them.
    others = {keys.prefix + key: value for key, value in keys.unread().items()}
    ends = _end_tokens(header.metadata, architecture_of(header))
    return settings | others | {"eos_token_id": ends}
