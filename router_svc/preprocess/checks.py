"""Limits on a request, and checks that name the field at fault."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import orjson
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from common.api.limits import MAX_MESSAGES
from kvrelay import InvalidRequestError

MAX_CHOICES = 128
MAX_JSON_DEPTH = 64
MAX_FORM_CHARACTERS = 1 << 20  # of all tools, of a structured output, or of template variables


def require(condition: object, field: str, rule: str) -> None:
    """The refusal reads "FIELD RULE", as in "top_p must be from 0 to 1"."""
    if not condition:
        raise InvalidRequestError(f"{field} {rule}", field)


def check_ids(ids: Iterable[int], field: str, vocab_size: int) -> None:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        rule = f"has the token id {extreme}, outside the vocabulary of 0 to {vocab_size - 1:,}"
        require(0 <= extreme < vocab_size, field, rule)


def refuse_unknown_fields(message: Message, *, nested: bool, top_field: str = "") -> None:
    """An unknown field may be a newer client's option, and ignoring it would change the reply."""
    if len(unknown := UnknownFieldSet(message)):
        raise InvalidRequestError(
            f"field {unknown[0].field_number} of {message.DESCRIPTOR.name} is not supported, "
            "or has the wrong type; this router may be older than its client",
            top_field,
        )
    # ListFields would be simpler, but it copies every text out of the message.
    for field in message.DESCRIPTOR.fields if nested else ():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            value = getattr(message, field.name)
            present = value if field.is_repeated else [value] * message.HasField(field.name)
            for inner in islice(present, MAX_MESSAGES):  # a longer list is refused for its length
                refuse_unknown_fields(inner, nested=True, top_field=top_field or field.name)


def check_size(characters: int, field: str) -> None:
    rule = f"may have at most {MAX_FORM_CHARACTERS:,} characters"
    require(characters <= MAX_FORM_CHARACTERS, field, rule)


def read_object(text: str, field: str, what: str) -> dict[str, Any]:
    """Parses a JSON object of limited size and depth. `what` names its part of the field."""
    check_size(len(text), field)
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"{field}: {what} is not valid JSON: {error}", field) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{field}: {what} must be a JSON object", field)
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for values in inner for item in values if isinstance(item, dict | list)]
        if not level:
            return value
    raise InvalidRequestError(f"{field}: {what} may nest at most {MAX_JSON_DEPTH} deep", field)
