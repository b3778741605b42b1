"""From a GGUF file's metadata to the tokenizer files that transformers loads."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing

from common.model.gguf.tokenizer_metadata import (
    PREFIX,
    TokenizerMetadata,
    Tokens,
    TokenType,
    read_tokens,
    unusable,
)
from common.model.gguf.tokenizer_models import TOKENIZER_MODELS

_TEMPLATE_KEY = "tokenizer.chat_template"
_MARKER = re.compile(r"<.+>|\[.+\]")
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_CONFIG = {
    "tokenizer_class": "TokenizersBackend",
    # For some families, Qwen2 among them, AutoTokenizer overrules tokenizer_class with a class that
    # replaces the pre-tokenizer. It does not if there is an auto_map. No code is loaded from it.
    "auto_map": {"AutoTokenizer": [None, "TokenizersBackend"]},
    # The patterns are right already. Without this, transformers warns that Mistral's are not.
    "fix_mistral_regex": False,
    "clean_up_tokenization_spaces": False,
}


def _named_tokens(tokens: Tokens) -> dict[str, int]:
    """The roles that templates may use.

    transformers hides a named token in replies, and some files pad with an ordinary one like "!".
    """
    return {
        role: token
        for role, token in tokens.roles.items()
        if tokens.types[token] in _SPECIAL_TYPES or _MARKER.fullmatch(tokens.texts[token])
    }


def _added_tokens(metadata: TokenizerMetadata, tokens: Tokens) -> list[AddedToken]:
    """The tokens that are matched whole in a text. Replies show those that are not special."""
    named = set(_named_tokens(tokens).values())
    # Phi-3's markers swallow the spaces after them. GGUF has no place for that, so llama.cpp goes
    # by the model's name too.
    is_phi3 = re.search("phi-?3", metadata.get("general.name", str) or "", re.IGNORECASE)
    added = []
    for token, (text, kind) in enumerate(zip(tokens.texts, tokens.types, strict=True)):
        special = kind in _SPECIAL_TYPES or token in named
        if special or kind == TokenType.USER_DEFINED:
            rstrip = bool(is_phi3) and text not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(text, special=special, normalized=False, rstrip=rstrip))
    return added


def _post_processor(
    metadata: TokenizerMetadata, tokens: Tokens, bos_by_default: bool
) -> TemplateProcessing:
    wanted = {
        "bos": metadata.flag("add_bos_token", bos_by_default),
        "eos": metadata.flag("add_eos_token", False),
    }
    special = []
    for role in filter(wanted.get, wanted):
        if role not in tokens.roles:
            raise unusable(f"it adds {role.upper()} to each text but lacks {PREFIX}{role}_token_id")
        token = tokens.roles[role]
        special.append({"id": role, "ids": [token], "tokens": [tokens.texts[token]]})
    single = ["bos"] * wanted["bos"] + ["$A"] + ["eos"] * wanted["eos"]
    return TemplateProcessing(single=single, special_tokens=special)


def _chat_templates(metadata: TokenizerMetadata) -> dict[str, str]:
    named = sorted(key for key in metadata.entries if key.startswith(_TEMPLATE_KEY + "."))
    keys = {"default": _TEMPLATE_KEY} | {key[len(_TEMPLATE_KEY) + 1 :]: key for key in named}
    return {name: text for name, key in keys.items() if (text := metadata.get(key, str))}


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """The content of each file by its name, or none if the GGUF file has no tokenizer."""
    checked = TokenizerMetadata(metadata)
    name = checked.get(PREFIX + "model", str)
    if name in ("none", "no_vocab") or (name is None and PREFIX + "tokens" not in metadata):
        return {}
    if name is None:
        raise unusable(f"it lacks {PREFIX}model")
    if name not in TOKENIZER_MODELS:
        known = ", ".join(TOKENIZER_MODELS)
        raise unusable(f"{PREFIX}model is {name[:64]!r}, and kvrelay reads only {known}")
    model = TOKENIZER_MODELS[name]
    tokens = read_tokens(checked, model.default_roles)
    tokenizer, bos_by_default = model.build(checked, tokens)
    tokenizer.add_tokens(_added_tokens(checked, tokens))
    tokenizer.post_processor = _post_processor(checked, tokens, bos_by_default)

    files = {"tokenizer.json": tokenizer.to_str()}
    named = {f"{role}_token": tokens.texts[token] for role, token in _named_tokens(tokens).items()}
    config: dict[str, object] = {**_CONFIG, **named}
    templates = _chat_templates(checked)
    if list(templates) == ["default"]:
        files["chat_template.jinja"] = templates["default"]
    elif templates:  # in the config, because a name from the file is not safe as a file's name
        config["chat_template"] = [{"name": n, "template": text} for n, text in templates.items()]
    files["tokenizer_config.json"] = json.dumps(config, indent=2)
    return {file: text.encode() for file, text in files.items()}
