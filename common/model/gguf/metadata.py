"""Typed access to a GGUF file's metadata, which notes the keys that nobody has read."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from common.machine.errors import StartupError

_LARGEST_SIZE = 1 << 24  # beyond it, a float32 cannot tell one position from the next


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


class Keys:
    """The keys that begin with `prefix`. Without a default, a key is required."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix
        self._values = {
            key.removeprefix(prefix): value
            for key, value in metadata.items()
            if key.startswith(prefix)
        }
        self._unread = dict(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
        self._unread.pop(key, None)
        if key not in self and default is None:
            raise StartupError(f"its metadata lacks {self.prefix}{key}")
        if key in self and not is_valid(value := self._values[key]):
            raise StartupError(
                f"it sets {self.prefix}{key} to {value!r:.60}; kvrelay needs {wanted}"
            )
        return self._values.get(key, default)

    def size(self, key: str, default: int | None = None, most: int = _LARGEST_SIZE) -> int:
        """A count. It may be 0 only if that is its default."""
        least = int(default != 0)
        wanted = f"an integer from {least} to {most:,}"
        return int(self.get(key, default, wanted, lambda n: type(n) is int and least <= n <= most))

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. As in llama.cpp, 0 stands for the default."""
        value = self.get(
            key,
            default,
            "a positive number",
            lambda x: is_number(x) and (x > 0 or (x == 0 and default is not None)),
        )
        return float(value or default or 0)

    def numbers(self, key: str, count: int) -> list[float]:
        def is_valid(values: object) -> bool:
            return isinstance(values, list) and len(values) == count and all(map(is_number, values))

        return list(self.get(key, None, f"{count} numbers", is_valid))

    def counts(self, key: str, length: int, default: int | None = None) -> list[int]:
        """A list of counts or flags. A single one stands for a list of it."""

        def is_valid(found: object) -> bool:
            values = found if isinstance(found, list) else [found] * length
            in_range = (isinstance(own, int) and 0 <= own <= _LARGEST_SIZE for own in values)
            return len(values) == length and all(in_range)

        found = self.get(key, default, f"a count, or {length} of them", is_valid)
        return list(map(int, found if isinstance(found, list) else [found] * length))

    def choice(self, key: str, *supported: Any) -> Any:
        """One of `supported`, of which the first is the default."""
        return self.get(
            key, supported[0], " or ".join(map(repr, supported)), supported.__contains__
        )

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._unread.pop(key, None)

    def unread(self) -> dict[str, Any]:
        return dict(self._unread)

    def refuse_unread(self) -> None:
        """An option that nobody read may change the result, unless it is zero or empty."""
        for key, value in self._unread.items():
            if any(value) if isinstance(value, list) else value:
                raise StartupError(
                    f"it sets {self.prefix + key!r:.100} to {value!r:.60}, which kvrelay does not "
                    "follow for this architecture"
                )
