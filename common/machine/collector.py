"""Keeps Python's garbage collector out of the way while a process starts."""

import gc

_USUAL_THRESHOLDS = gc.get_threshold()


def collect_rarely() -> None:
    """For start-up, when imports make many objects and little garbage."""
    gc.set_threshold(100_000)


def collect_as_usual() -> None:
    """Later collections skip every object so far. Walking them would take 100 ms each time."""
    gc.freeze()
    gc.set_threshold(*_USUAL_THRESHOLDS)
