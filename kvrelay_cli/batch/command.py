"""`kvrelay batch`'s entry point, which imports the rest only when it runs."""

from contextlib import closing
from dataclasses import asdict

import typer

from common.machine.errors import StartupError
from kvrelay_cli.batch.settings import Batch
from kvrelay_cli.connection import Connection
from kvrelay_cli.talking import RequestFlags


def batch(settings: Batch, flags: RequestFlags, connection: Connection) -> None:
    """Answer a file of requests, in order. Run it again to answer only what is missing."""
    from kvrelay_cli.batch.run import run_batch  # pydantic and rich would slow every command

    defaults = {name: value for name, value in asdict(flags).items() if value is not None}
    # The defaults enter each result's id, so one that is not given must be left out.
    asked = {"return_receipt": settings.return_receipt, "logprobs_mode": settings.logprobs_mode}
    defaults |= {name: value for name, value in asked.items() if value}
    try:
        with closing(connection.routers()) as routers:
            failures = run_batch(routers, settings, defaults)
    except OSError as error:
        path = error.filename or settings.output or "standard output"
        raise StartupError(f"cannot use {path}: {error.strerror}") from None
    raise typer.Exit(1 if failures else 0)
