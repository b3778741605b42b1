"""Checked access to the tokenizer's entries in a GGUF file's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

from common.machine.errors import StartupError

T = TypeVar("T")
PREFIX = "tokenizer.ggml."


class TokenType(IntEnum):
    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def unusable(cause: str) -> StartupError:
    return StartupError(
        f"cannot use the GGUF file's tokenizer: {cause}; pass --tokenizer with the hub id or "
        "folder of the model that the file was made from"
    )


@dataclass(frozen=True)
class TokenizerMetadata:
    """Types are compared exactly, because a bool would pass for an int."""

    entries: Mapping[str, Any]

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.entries.get(key)
        if value is not None and type(value) is not kind:
            raise unusable(f"{key} should be of type {kind.__name__}, not {type(value).__name__}")
        return value

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(PREFIX + name, bool)
        return default if value is None else value

    def array(self, name: str, *kinds: type, length: int | None = None) -> list[Any]:
        key = PREFIX + name
        values = self.get(key, list)
        if values is None:
            raise unusable(f"it lacks {key}")
        if not set(map(type, values)) <= set(kinds):
            raise unusable(f"{key} should hold only values of type {kinds[0].__name__}")
        if length is not None and len(values) != length:
            raise unusable(f"{key} has {len(values):,} values for {length:,} tokens")
        return values


@dataclass(frozen=True)
class Tokens:
    """The vocabulary, without the padding that makes it as long as the embedding."""

    texts: list[str]
    types: list[int]
    ids: dict[str, int]
    listed: int  # how many the file lists, padding included
    roles: dict[str, int]  # the ids of "bos", "eos" and so on


# GGUF's spelling of each role, and transformers'.
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unknown": "unk",
    "padding": "pad",
    "seperator": "sep",
    "mask": "mask",
}


def _roles(metadata: TokenizerMetadata, count: int, defaults: Mapping[str, int]) -> dict[str, int]:
    roles = {role: token for role, token in defaults.items() if token < count}
    for name, role in _ROLES.items():
        key = f"{PREFIX}{name}_token_id"
        token = metadata.get(key, int)
        if token in (-1, 2**32 - 1):  # older converters wrote "none" as -1, in either type
            roles.pop(role, None)
        elif token is not None:
            if not 0 <= token < count:
                raise unusable(f"{key} is {token:,}, but there are {count:,} tokens")
            roles[role] = token
    return roles


def _types(metadata: TokenizerMetadata, count: int) -> list[int]:
    if PREFIX + "token_type" not in metadata.entries:
        return [TokenType.NORMAL] * count
    types = metadata.array("token_type", int, length=count)
    if unknown := set(types) - set(TokenType):
        raise unusable(f"{PREFIX}token_type holds the unknown type {min(unknown)}")
    return types


def read_tokens(metadata: TokenizerMetadata, default_roles: Mapping[str, int]) -> Tokens:
    listed = metadata.array("tokens", str)
    types, roles = _types(metadata, len(listed)), _roles(metadata, len(listed), default_roles)
    # Older converters gave padding other types, so it is also known by its name.
    count, needed = len(listed), max(roles.values(), default=-1) + 1
    while count > needed and (
        types[count - 1] == TokenType.UNUSED or listed[count - 1] == f"[PAD{count - 1}]"
    ):
        count -= 1
    if not count:
        raise unusable("it has no tokens")
    # An empty token cannot be looked up, so it gets the name that llama.cpp gives it.
    texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(listed[:count])]
    ids = {text: token for token, text in enumerate(texts)}
    if len(ids) < count:
        first, text = next(entry for entry in enumerate(texts) if ids[entry[1]] != entry[0])
        raise unusable(f"tokens {first} and {ids[text]} are both {text[:64]!r}")
    return Tokens(texts, types[:count], ids, len(listed), roles)
