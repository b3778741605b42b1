import logging
import os
from typing import NoReturn


class StartupError(Exception):
    """Something the operator must put right. It is shown as one line, with no traceback."""


def exit_now(problem: str = "") -> NoReturn:
    """For a rank of a group, whose threads may be waiting for another that will never answer."""
    if problem:
        logging.getLogger(__name__).error("%s", problem)
    logging.shutdown()  # writes the lines that are still waiting
    os._exit(bool(problem))
