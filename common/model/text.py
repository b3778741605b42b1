"""Digests of a model's vocabulary, chat template and defaults, for processes to compare."""

import hashlib
import json
from functools import lru_cache
from typing import Any

from common.machine.errors import StartupError
from common.model.files import ModelFiles
from common.model.generation import configured_end_tokens, generation_config
from common.model.spec import ModelSpec
from common.model.tokenizer_files import TEMPLATES_FOLDER


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _vocabulary(tokenizer: dict[str, Any], vocab_size: int) -> list[tuple[int, str]]:
    """What each of the model's token ids stands for, however the file is laid out."""
    pieces = tokenizer["model"]["vocab"]
    if isinstance(pieces, dict):
        by_id = {token: piece for piece, token in pieces.items()}
    else:  # a unigram model lists its pieces with their scores
        by_id = {token: piece for token, (piece, _) in enumerate(pieces)}
    by_id |= {added["id"]: added["content"] for added in tokenizer.get("added_tokens") or ()}
    return sorted(entry for entry in by_id.items() if entry[0] < vocab_size)


@lru_cache(2)  # parsing holds the GIL, and an update seldom brings another tokenizer
def _read_vocabulary(tokenizer_json: bytes, vocab_size: int) -> tuple[str, int]:
    """Its digest, and its size without added tokens."""
    tokenizer = json.loads(tokenizer_json)
    return _digest(_vocabulary(tokenizer, vocab_size)), len(tokenizer["model"]["vocab"])


def _chat_template(files: ModelFiles) -> object:
    names = ("chat_template.jinja", f"{TEMPLATES_FOLDER}/tool_use.jinja")
    if templates := b"".join(files.read(name) or b"" for name in names):
        return templates.decode(errors="replace").replace("\r\n", "\n")
    configs = ("tokenizer_config.json", "chat_template.json")
    found = (files.json(name, required=False).get("chat_template") for name in configs)
    return next(filter(None, found), None)


def _defaults(files: ModelFiles, spec: ModelSpec) -> object:
    generation = generation_config(files)
    ignored_prefixes = ("_", "transformers_version")
    settings = {
        name: value for name, value in generation.items() if not name.startswith(ignored_prefixes)
    }
    return settings, configured_end_tokens(files), spec.context


def text_digests(files: ModelFiles, spec: ModelSpec) -> dict[str, str]:
    """The fields of a TextDigests message, or none if the model has no tokenizer."""
    if files.tokenizer_json is None:
        return {}
    try:
        vocabulary, size = _read_vocabulary(files.tokenizer_json, spec.vocab_size)
    except (LookupError, TypeError, ValueError) as error:
        path = files.text_files.location / "tokenizer.json"
        raise StartupError(f"cannot read {path}: {error}; fetch it again") from None
    if files.tokenizer and size > spec.vocab_size:
        raise StartupError(
            f"--tokenizer has {size:,} tokens, and this model only {spec.vocab_size:,}; name the "
            "model that it was made from"
        )
    return {
        "vocabulary": vocabulary,
        "chat_template": _digest(_chat_template(files.text_files)),
        "defaults": _digest(_defaults(files, spec)),
    }
