"""What a model's own files say about generating with it."""

from typing import Any

from common.machine.errors import StartupError
from common.model.files import ModelFiles


def generation_config(files: ModelFiles) -> dict[str, Any]:
    config = files.json("generation_config.json", required=False)
    return {name: value for name, value in config.items() if value is not None}


def configured_end_tokens(files: ModelFiles) -> list[int]:
    """The `eos_token_id`s of both config files. Either may give one id, several, or none."""
    tokens: list[int] = []
    for name in ("generation_config.json", "config.json"):
        configured = files.json(name, required=False).get("eos_token_id")
        ids = (
            configured
            if isinstance(configured, list)
            else []
            if configured is None
            else [configured]
        )
        if not all(isinstance(token, int) for token in ids):
            raise StartupError(f"the model's {name} has a wrong eos_token_id: {configured!r}")
        tokens += ids
    return tokens
