"""What a model's own files say about generating with it."""

from typing import Any

from common.machine.errors import StartupError
from common.model.files import ModelFiles


def generation_config(files: ModelFiles) -> dict[str, Any]:
    given = files.json("generation_config.json", required=False)
    return {name: value for name, value in given.items() if value is not None}


def configured_end_tokens(files: ModelFiles) -> list[int]:
    """Either file may give one id, several, or none."""
    tokens: list[int] = []
    for name in ("generation_config.json", "config.json"):
        given = files.json(name, required=False).get("eos_token_id")
        ids = given if isinstance(given, list) else [] if given is None else [given]
        if not all(isinstance(token, int) for token in ids):
            raise StartupError(f"the model's {name} has a wrong eos_token_id: {given!r}")
        tokens += ids
    return tokens
