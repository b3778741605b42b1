"""The two queues between the engine's thread and the thread of its sequences' owners."""

import queue
from collections.abc import Callable

Call = Callable[[], None]


class Mailbox:
    def __init__(self, deliver: Callable[[list[Call]], None]) -> None:
        """`deliver` makes the owners' thread run these calls, in order."""
        self._deliver = deliver
        self._commands: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._outbox: list[Call] = []

    def send(self, command: Call) -> None:
        """Any thread may send a command. The engine's thread runs them in order, between steps."""
        self._commands.put(command)

    # The rest are for the engine's thread.

    def run_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def wait_for_command(self) -> Call:
        return self._commands.get()

    def post(self, call: Call) -> None:
        """The owners' thread will run this after the next `flush`."""
        self._outbox.append(call)

    def flush(self) -> None:
        """Wakes the owners' thread, once for all that has been posted."""
        if self._outbox:
            self._deliver(self._outbox)
            self._outbox = []
