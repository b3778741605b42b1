"""Several models in one command: the settings of each, from the flags and --more-models."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from common.cluster.settings import Flag, ModelSettings
from common.machine.errors import StartupError

SettingsT = TypeVar("SettingsT")
Entry = dict[str, Any]

MOST_MODELS = 64
# What an entry may set. A router passes over the workers' flags, so one file serves both commands.
_ROUTER_KEYS = (
    *("model", "revision", "served_model_name", "tokenizer", "max_model_len"),
    *("chat_template", "lora_modules", "max_queued_requests", "queue_timeout"),
    *("min_prefill_tokens", "ttft_target_ms", "roles", "routing"),
)
_WORKER_KEYS = (
    *("quantization", "prefill_workers", "decode_workers", "kv_cache_memory", "kv_cache_dtype"),
    *("speculate", "max_num_seqs", "pipeline_parallel_size", "tensor_parallel_size"),
)
# These flags name files of the first model, or make sense only for it.
_NOT_INHERITED = (
    *("revision", "served_model_name", "tokenizer", "chat_template", "lora_modules", "plan"),
    *("embedding_model", "rerank_model", "corpus_key_layers"),
)


@dataclass(frozen=True)
class MoreModels:
    other_models: Annotated[
        list[str] | None, Flag("More models, each served under this name.", positional=True)
    ] = None
    more_models: Annotated[
        str | None,
        Flag("More models with flags of their own: a JSON list of objects, or a file with one."),
    ] = None

    def entries(self) -> list[Entry]:
        entries = [{"model": model} for model in self.other_models or ()]
        entries += _read(self.more_models) if self.more_models else []
        if len(entries) >= MOST_MODELS:
            raise StartupError(f"a router serves at most {MOST_MODELS} models")
        return entries


def _read(flag: str) -> list[Entry]:
    try:
        is_inline = flag.lstrip().startswith(("[", "{"))
        entries = json.loads(flag if is_inline else Path(flag).expanduser().read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read --more-models {flag}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"--more-models is not valid JSON: {error}") from None
    example = '[{"model": "OWNER/NAME", "max_model_len": 4096}]'
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise StartupError(f"--more-models must be a list of objects, such as {example}")
    for entry in entries:
        if not entry.get("model"):
            raise StartupError(f"each entry of --more-models needs a model, as in {example}")
        if unknown := [key for key in entry if key not in _ROUTER_KEYS + _WORKER_KEYS]:
            known = ", ".join(_ROUTER_KEYS + _WORKER_KEYS)
            raise StartupError(f"--more-models cannot set {unknown[0]!r}; it can set {known}")
    return entries


def _checked(key: str, annotation: Any, value: object) -> object:
    from pydantic import Field, TypeAdapter, ValidationError  # which is slow to import

    kind, flag = get_args(annotation)
    limited: Any = Annotated[kind, Field(ge=flag.min, le=flag.max)]
    try:
        return TypeAdapter(limited).validate_python(value, strict=True)
    except ValidationError as error:
        rule = error.errors()[0]["msg"].removeprefix("Input ")
        raise StartupError(f"--more-models: {key} {rule}, and is {value!r}") from None


def settings_for(entry: Entry, first: SettingsT) -> SettingsT:
    """A further model's settings of one kind. What its entry leaves out is as for the first."""
    settings: Any = first
    changes = {}
    for field in fields(settings):
        names_a_drafter = field.name == "speculate" and settings.speculate != "ngram"
        if field.name in entry:
            changes[field.name] = _checked(field.name, field.type, entry[field.name])
        elif field.name in _NOT_INHERITED or names_a_drafter:
            changes[field.name] = field.default
    own: SettingsT = replace(settings, **changes)
    return own


def router_entry(*settings: Any) -> Entry:
    """The entry that gives a router these settings."""
    values = {key: value for group in settings for key, value in vars(group).items()}
    return {key: values[key] for key in _ROUTER_KEYS}


def check_names(models: list[ModelSettings]) -> None:
    names = [name for model in models for name in model.names]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise StartupError(
            f"two models are named {repeated[0]!r}; give one a served_model_name in --more-models"
        )
