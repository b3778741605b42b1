"""Incremental detokenizing: from bytes to text that no later token can take back."""

import codecs
from collections.abc import Sequence


class _StopString:
    """Looks for one stop string. It may name a special token, though the reply's text hides it."""

    def __init__(self, string: str) -> None:
        self._string = string
        self._tail = ""  # the end of the text so far, if the stop string begins with it
        self._shown = b""  # for each character of the tail, 1 if it is in the reply's text

    @property
    def held(self) -> int:
        """How many characters at the end of the reply's text may begin the stop string."""
        return self._shown.count(1)

    def add(self, text: str, special: str) -> int | None:
        """If the stop string is found, returns how many characters to cut from the reply's end."""
        spelled = special if special in self._string else ""
        seen = self._tail + text + spelled
        shown = self._shown + b"\1" * len(text) + bytes(len(spelled))
        start, found = possible_start(seen, self._string), seen.find(self._string)
        self._tail, self._shown = seen[start:], shown[start:]
        return shown.count(1, found) if found >= 0 else None


class ReplyText:
    """Holds back an unfinished character, and whatever might be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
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
        cuts = [cut for stop in self._stops if (cut := stop.add(new, special)) is not None]
        if may_stop and cuts:
            self.stopped = True
            return text[: len(text) - max(cuts)]
        certain = len(text) - (0 if last else max(stop.held for stop in self._stops))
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
