"""The objects inside a dialect's body. None drops a key that could change a reply."""

from functools import cache
from typing import Any, ClassVar, get_args

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError

from common.api.bodies import Strict

# For a list, so that one of many bad entries costs no more than its first.
FAIL_FAST = Field(fail_fast=True)
BY_TYPE = Field(discriminator="type")


class Shape(Strict):
    """A null is left out, and so is an unknown key that is empty, false or `ignored`."""

    # Clients send a reply back with what the server and their libraries added to it.
    ignored: ClassVar[frozenset[str]] = frozenset(
        (
            *("id", "status", "phase", "annotations", "citations", "logprobs", "caller"),
            *("parsed", "parsed_arguments", "parsed_output", "provider_specific_fields"),
            *("cache_control", "prompt_cache_breakpoint"),
        )
    )

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        known, ignored = _keys(cls), cls.ignored
        return {
            key: item
            for key, item in value.items()
            if item is not None
            and (key in known or not (key in ignored or item is False or item in ("", [], {})))
        }

    def as_sent(self) -> dict[str, Any]:
        """As `model_dump` without nulls, but it does not copy a schema, which may be deep."""
        fields = type(self).model_fields
        return {fields[key].alias or key: _as_sent(item) for key, item in self if item is not None}


def _as_sent(value: object) -> object:
    if isinstance(value, list):
        return list(map(_as_sent, value))
    return value.as_sent() if isinstance(value, Shape) else value


@cache
def _keys(shape: type[Shape]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in shape.model_fields.items())


def only(*shapes: type[Shape], default: str = "") -> BeforeValidator:
    """Refuses, by its name, an object of a `type` that none of the shapes has."""
    kinds = [kind for shape in shapes for kind in get_args(shape.model_fields["type"].annotation)]

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if (kind := value.get("type") or default) not in kinds:
            is_named = kind and isinstance(kind, str)
            found = f"type {kind[:100]} is not supported" if is_named else "it needs a type"
            context = {"problem": f"{found}; kvrelay takes only {', '.join(kinds)} here"}
            raise PydanticCustomError("unsupported_type", "{problem}", context)
        return value | {"type": kind}

    return BeforeValidator(check)
