"""Verifies each reply of a file, reports on them in order, and exits with the worst result."""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import Annotated

import typer

import kvrelay
from common.cluster.settings import Flag
from common.machine.errors import StartupError
from kvrelay_cli.connection import Connection
from kvrelay_cli.verify.files import SavedReply, read_replies

REPRODUCED, DIFFERS, UNCHECKED = 0, 1, 2
# These concern one reply. Any other error would meet every reply, so it ends the run.
_REPLY_ERRORS = (kvrelay.InvalidRequestError, kvrelay.NotFoundError, kvrelay.ServerError)
_SAME_WORKER = "a worker that made it also checked it, so a fault of that worker's could not show"

Outcome = kvrelay.Verification | kvrelay.Error


@dataclass(frozen=True)
class VerifySettings:
    reply_file: Annotated[
        str,
        Flag("A reply, a stream, a receipt or a batch's results; - is stdin.", positional=True),
    ]
    concurrency: Annotated[int, Flag("Replies in flight at once.", min=1, max=1024)] = 8


def _check(client: kvrelay.Client, saved: SavedReply) -> Outcome:
    if isinstance(saved.reply, kvrelay.Error):
        return saved.reply
    try:
        return client.verify(saved.reply)
    except _REPLY_ERRORS as error:
        return error


def _check_in_order(
    client: kvrelay.Client, replies: Iterable[SavedReply], concurrency: int
) -> Iterator[tuple[str, Outcome]]:
    pool, running = ThreadPoolExecutor(concurrency), deque[tuple[str, Future[Outcome]]]()
    try:
        for saved in chain(replies, [None]):
            if saved:
                running.append((saved.name, pool.submit(_check, client, saved)))
            while len(running) > (2 * concurrency if saved else 0):
                name, outcome = running.popleft()
                yield name, outcome.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # closing the client ends the rest


def _describe(outcome: Outcome) -> tuple[int, str]:
    if isinstance(outcome, kvrelay.Error):
        return UNCHECKED, f"could not be checked: {outcome}"
    if not (found := outcome.difference):
        text = f"reproduced: {outcome.tokens:,} tokens of {outcome.model} on {outcome.worker}"
        return REPRODUCED, text + (
            "" if outcome.compared_text else "; there was no text to compare"
        )
    place = f" in choice {found.choice}" if found.choice else ""
    if found.position is not None:
        place += f" at {'prompt ' * (found.kind == 'prompt')}token {found.position}"
    return DIFFERS, f"differs{place}: {found.detail}"


def verify(settings: VerifySettings, connection: Connection) -> None:
    """Draw a saved reply's tokens again. Exit 0: reproduced; 1: it differs; 2: not checked."""
    counts, same_worker = Counter[int](), False
    try:
        replies = read_replies(settings.reply_file)
        if not (first := list(islice(replies, 2))):
            raise StartupError(f"{settings.reply_file} has no replies")
        with connection.client() as client:
            for name, outcome in _check_in_order(
                client, chain(first, replies), settings.concurrency
            ):
                status, text = _describe(outcome)
                counts[status] += 1
                same_worker |= isinstance(outcome, kvrelay.Verification) and outcome.same_worker
                if len(first) == 1 or status != REPRODUCED:
                    print(text if len(first) == 1 else f"{name}: {text}", flush=True)
        if len(first) > 1:
            print(
                f"{counts[REPRODUCED]:,} reproduced, {counts[DIFFERS]:,} differ, "
                f"{counts[UNCHECKED]:,} could not be checked"
            )
    except (StartupError, kvrelay.Error) as error:  # which would otherwise exit with 1
        counts[UNCHECKED] += 1
        print(f"kvrelay: could not be checked: {error}", file=sys.stderr)
    if same_worker:
        print(f"note: {_SAME_WORKER}", file=sys.stderr)
    raise typer.Exit(DIFFERS if counts[DIFFERS] else max(counts))
