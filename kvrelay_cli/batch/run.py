"""Answers entries side by side, and writes their results in order."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import grpc
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import kvrelay
from common.api.openai.gathering import exceeded_limit, reply_too_large
from common.api.openai.replies import Replies
from common.api.openai.requests import Body
from common.machine.errors import StartupError
from kvrelay.protocol.routers import RouterPool
from kvrelay.v1.inference_pb2 import GenerateRequest, ScoreRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from kvrelay_cli.batch.entries import Entry, open_batch
from kvrelay_cli.batch.output import Output, OutputFile, open_output
from kvrelay_cli.batch.results import Origin, Result, failure, success
from kvrelay_cli.batch.settings import Batch

T = TypeVar("T")

# Results are written in order, so one long reply makes later results wait in memory. New requests
# go on being sent until this many results for each thread, or this many bytes, are waiting.
_AHEAD_PER_THREAD = 8
_AHEAD_BYTES = 256 << 20
_RETRY_SECONDS = 1.0
_OUTAGE_SECONDS = 60.0
_REPORT_SECONDS = 10.0
# These fail one request. Any other error would meet every request, so it ends the run.
_REQUEST_ERRORS = (kvrelay.InvalidRequestError, kvrelay.NotFoundError, kvrelay.ServerError)


def _gather(
    channel: grpc.Channel, request: GenerateRequest, replies: Replies, first_index: int
) -> None:
    call = InferenceStub(channel).Generate(request)
    try:
        for response in call:
            response.index += first_index
            replies.gather(response)
    finally:
        call.cancel()


class _Answerer:
    """Turns an entry into its result. The pool's threads share it."""

    def __init__(self, routers: RouterPool, model: str | None, pinned: str) -> None:
        """`pinned` is the system_fingerprint that the batch names, if it does."""
        self._routers, self._model, self._pinned = routers, model, pinned
        self._was_reached = False
        self.stopping = threading.Event()

    def answer(self, entry: Entry) -> Result:
        try:
            body, kind = entry.parse(self._model)
            with body.naming_errors():
                replies = self._wait_out(partial(self._generate, kind, body, entry.id))
                return success(entry, replies.whole())
        except _REQUEST_ERRORS as error:
            return failure(entry, error)

    def successor(self, earlier: Origin) -> Origin:
        """What would now make the replies that `earlier` made."""
        if self._pinned:
            return earlier._replace(fingerprint=self._pinned)
        if self._model and not earlier.is_adapter:
            return earlier._replace(fingerprint=self._fingerprint(self._model))
        try:
            fingerprint = self._fingerprint(earlier.model)
        except kvrelay.NotFoundError:  # a model may be served under another name by now
            fingerprint = "gone" if earlier.is_adapter else self._fingerprint("")
        return earlier._replace(fingerprint=fingerprint)

    def _fingerprint(self, model: str) -> str:
        """A short score is the cheapest call that tells."""
        request = ScoreRequest(model=model, prompt_token_ids=[0, 0])
        score = partial(self._routers.call, lambda on: InferenceStub(on).Score, request, None)
        return str(self._wait_out(score).system_fingerprint)

    def _generate(self, kind: type[Replies], body: Body, request_id: str) -> Replies:
        """If a stream breaks, the whole body starts again on the next router."""
        attempts = self._routers.attempts(None)
        while True:
            replies = kind(body)
            try:
                for index in range(body.prompt_count):
                    request = body.to_request(index)
                    request.request_id = request_id
                    if limit := exceeded_limit(request, body.prompt_count, 0):
                        raise reply_too_large(limit)
                    _gather(self._routers.channel(attempts), request, replies, index * body.n)
                return replies
            except grpc.RpcError as error:
                time.sleep(attempts.failed(error, request))

    def _wait_out(self, call: Callable[[], T]) -> T:
        """Repeats the call through any overload, or a restart of a cluster that had answered."""
        deadline = None
        while True:
            try:
                response = call()
                self._was_reached = True
                return response
            except (kvrelay.OverloadedError, kvrelay.UnavailableError) as error:
                is_outage = isinstance(error, kvrelay.UnavailableError)
                deadline = (deadline or time.monotonic() + _OUTAGE_SECONDS) if is_outage else None
                if deadline and (not self._was_reached or time.monotonic() > deadline):
                    raise
                if self.stopping.wait(_RETRY_SECONDS):
                    raise


def _answer_in_order(
    answerer: _Answerer, entries: Iterable[Entry], concurrency: int, write: Callable[[Result], None]
) -> None:
    pool, waiting_bytes = ThreadPoolExecutor(concurrency), 0
    unwritten: deque[Future[Result]] = deque()
    running: set[Future[Result]] = set()

    def advance() -> None:
        nonlocal running, waiting_bytes
        done, running = wait(running, return_when=FIRST_COMPLETED)
        waiting_bytes += sum(len(future.result().line) for future in done if not future.exception())
        while unwritten and unwritten[0] not in running:
            write(result := unwritten.popleft().result())
            waiting_bytes -= len(result.line)

    try:
        for entry in entries:
            unwritten.append(pool.submit(answerer.answer, entry))
            running.add(unwritten[-1])
            while (
                len(running) >= concurrency
                or len(unwritten) >= concurrency * _AHEAD_PER_THREAD
                or waiting_bytes > _AHEAD_BYTES
            ):
                advance()
        while unwritten:
            advance()
    finally:
        answerer.stopping.set()
        pool.shutdown(wait=False, cancel_futures=True)  # closing the routers ends the rest


class _Tally:
    def __init__(self, output: Output, settings: Batch, total: int) -> None:
        self._output, self._settings, self.total = output, settings, total
        self.count, self.failures = len(output.kept), 0
        self.origins = set(output.kept.values())

    def add(self, result: Result) -> None:
        if result.problem:
            self.failures += 1
            print(result.problem, file=sys.stderr)
        elif result.origin:
            # A change in mid-run, such as new weights, does not stop it.
            self.note_origin(result.origin, must_match=False)
        self._output.add(result)
        self.count += 1

    def note_origin(self, origin: Origin, *, must_match: bool) -> None:
        if origin in self.origins:
            return
        if others := [own.fingerprint for own in self.origins if own.model == origin.model]:
            change = (
                f"system_fingerprint of {origin.model!r} is now {origin.fingerprint}, and was "
                f"{' and '.join(sorted(others))} for earlier results"
            )
            if must_match:
                raise StartupError(
                    f"{change}; choose another --output-file, or pass --allow-mixed-fingerprints"
                )
            print(f"{change}; --system-fingerprint keeps a batch to one", file=sys.stderr)
        self.origins.add(origin)

    def summary(self) -> str:
        text = f"{self.count:,} of {self.total:,} done, {self.failures:,} failed"
        if isinstance(self._output, OutputFile):
            text += f"; results are in {self._settings.output}"
            text += "; run it again to go on" if self.count < self.total else ""
        return text


@contextmanager
def _showing_progress(tally: _Tally) -> Iterator[Callable[[Result], None]]:
    """A bar on a terminal, and otherwise a line now and then."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console, reported = Console(stderr=True), time.monotonic()
    hidden = not sys.stderr.isatty()
    with Progress(*columns, console=console, disable=hidden, redirect_stdout=False) as bar:
        task = bar.add_task("requests", total=tally.total, completed=tally.count)

        def write(result: Result) -> None:
            nonlocal reported
            tally.add(result)
            bar.advance(task)
            if hidden and time.monotonic() - reported > _REPORT_SECONDS:
                print(f"{tally.count:,} of {tally.total:,} done", file=sys.stderr)
                reported = time.monotonic()

        yield write


def run_batch(routers: RouterPool, settings: Batch, defaults: dict[str, Any]) -> int:
    """Returns how many requests failed."""
    with (
        open_batch(settings.input_file, defaults) as batch,
        open_output(settings.output, batch) as output,
    ):
        tally = _Tally(output, settings, batch.count)
        answerer = _Answerer(routers, settings.model, defaults.get("system_fingerprint", ""))
        if tally.count:
            print(f"{tally.count:,} results are in {settings.output} already", file=sys.stderr)
            must_match = not settings.allow_mixed_fingerprints
            for earlier in {origin.model: origin for origin in sorted(tally.origins)}.values():
                tally.note_origin(answerer.successor(earlier), must_match=must_match)
        entries = (entry for entry in batch.entries() if entry.id not in output.kept)
        try:
            with _showing_progress(tally) as write:
                _answer_in_order(answerer, entries, settings.concurrency, write)
        finally:
            print(tally.summary(), file=sys.stderr)
    return tally.failures
