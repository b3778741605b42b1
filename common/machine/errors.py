"""How a process ends when it cannot go on."""

import logging
import os
from typing import NoReturn


class StartupError(Exception):
    """Something the operator must put right. It is shown as one line, with no traceback."""


def exit_now(problem: str = "") -> NoReturn:
    """Exits without joining threads, which in a sharded worker may be waiting for a dead rank."""
    if problem:
        logging.getLogger(__name__).error("%s", problem)
    logging.shutdown()  # writes the lines that are still waiting
    os._exit(bool(problem))
