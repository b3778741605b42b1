"""Incremental detokenizing: from bytes to text that no later token can take back."""

import codecs
from collections.abc import Sequence


class _StopString:
    """Looks for one stop string. It may name a special token, though the reply's text hides it."""

    def __init__(self, string: str) -> None:
        self.string = string
        self._tail = ""  # the end of the text so far, if the stop string begins with it
        self._shown = b""  # for each character of the tail, 1 if it is in the reply's text

    @property
    def held(self) -> int:
        """How many characters at the end of the reply's text may begin the stop string."""
        return self._shown.count(1)

    def add(self, text: str, special: str) -> tuple[int, int] | None:
        """If it is found: how many of the reply's characters follow its start, and its end."""
        spelled = special if special in self.string else ""
        seen = self._tail + text + spelled
        shown = self._shown + b"\1" * len(text) + bytes(len(spelled))
        start, found = possible_start(seen, self.string), seen.find(self.string)
        self._tail, self._shown = seen[start:], shown[start:]
        if found < 0:
            return None
        return shown.count(1, found), shown.count(1, found + len(self.string))


class ReplyText:
    """Holds back an unfinished character, and whatever might be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, includes_stop: bool = False) -> None:
        """With `includes_stop`, the text ends after its stop string and not before it."""
        self.stopped, self.stop_string = False, ""
        self._includes_stop = includes_stop
        self._stops = [_StopString(stop) for stop in stops]
        self._unfinished = b""  # the start of a character
        self._held = ""

    def add(self, data: bytes, *, last: bool, may_stop: bool = True, special: str = "") -> str:
        """Returns the text that is now certain. A character cut short by the end is dropped.

        `special` is the name of a token that is left out of the text, for stop strings to match.
        """
        data = self._unfinished + data
        new, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        if not self._stops:
            return new
        text = self._held + new
        found = [(*cuts, stop.string) for stop in self._stops if (cuts := stop.add(new, special))]
        if may_stop and found:
            # The one that begins first wins, and of several such the shortest.
            from_start, from_end, self.stop_string = max(found)
            self.stopped = True
            return text[: len(text) - (from_end if self._includes_stop else from_start)]
        holds_nothing = last or self._includes_stop
        certain = len(text) - (0 if holds_nothing else max(stop.held for stop in self._stops))
        self._held = text[certain:]
        return text[:certain]


def possible_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` begins that is a start of `stop`; else `len(text)`."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
