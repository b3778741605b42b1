"""The pipe on which a supervised child shows that it is alive, and leaves its one-line error.

It is a pipe and not a file, so that a disk that fills or goes away cannot make a child look frozen.
"""

import os
from contextlib import suppress

DESCRIPTOR_VARIABLE = "KVRELAY_LIFELINE_FD"
HEARTBEAT = "\0"

_KEPT_BYTES = 8192


def tell_supervisor(text: str) -> bool:
    """False if this process has no supervisor, or it is not listening."""
    if descriptor := os.environ.get(DESCRIPTOR_VARIABLE):
        with suppress(OSError):
            os.write(int(descriptor), text.encode(errors="replace"))
            return True
    return False


class Lifeline:
    """The supervisor's end. The supervisor closes `child_end` once the child has inherited it."""

    def __init__(self) -> None:
        self._descriptor, self.child_end = os.pipe()
        for end in (self._descriptor, self.child_end):
            os.set_blocking(end, False)
        self._text = b""
        self.has_heartbeat = False

    def listen(self) -> bool:
        """Reads the pipe. True if anything has come since the last call."""
        heard = b""
        with suppress(BlockingIOError):
            while part := os.read(self._descriptor, _KEPT_BYTES):
                heard += part
        self.has_heartbeat |= HEARTBEAT.encode() in heard
        self._text = (self._text + heard.replace(HEARTBEAT.encode(), b""))[-_KEPT_BYTES:]
        return bool(heard)

    def last_line(self) -> str:
        self.listen()
        return self._text.decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        os.close(self._descriptor)
