"""Which of the files that `add` finds are read: its `include` and `exclude` patterns."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

Patterns: TypeAlias = str | Sequence[str]


def _variants(patterns: Patterns) -> list[str]:
    """As in a shell, ./ at the start and / at the end change nothing, and **/ may be no folder."""
    listed = [patterns] if isinstance(patterns, str) else patterns
    plain = [pattern.removeprefix("./").rstrip("/") for pattern in listed]
    return [*plain, *(pattern.replace("**/", "") for pattern in plain)]


def _any_matches(names: Iterable[str], patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


class FileFilter:
    """`names` are the ways to name a file or a folder, and the folders that it was found in."""

    def __init__(self, include: Patterns = (), exclude: Patterns = ()) -> None:
        self._include, self._exclude = _variants(include), _variants(exclude)

    def excludes(self, names: Iterable[str]) -> bool:
        return _any_matches(names, self._exclude)

    def takes(self, names: Sequence[str]) -> bool:
        is_included = not self._include or _any_matches(names, self._include)
        return is_included and not self.excludes(names)
