"""What became of each request: counted, logged, traced, and kept for the status page."""

import asyncio
import logging
import re
import secrets
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import kvrelay
from common.telemetry import scope, tracing
from kvrelay.v1.inference_pb2 import Trace, Usage
from router_svc.observe import latencies
from router_svc.observe.request_trace import RequestTrace
from router_svc.observe.usage import Tokens, UsageCounts

log = logging.getLogger(__name__)

_KEPT_RECORDS = 512
_STAGES = (*latencies.FIRST_TOKEN_STAGES, "decode")
_SUCCESS_COUNTERS = {
    "generate": "replies",
    "score": "scores",
    "verify": "verifications",
    "embedding": "encoder_requests.embedding",
    "rerank": "encoder_requests.rerank",
}
# The kinds that generate nothing, and what the log says was done.
_DONE = {"score": "scored", "verify": "verified", "embedding": "embedded", "rerank": "reranked"}
# An error's outcome is that of the first entry that it matches.
_FAILURES: dict[type[BaseException] | tuple[type[BaseException], ...], str] = {
    (asyncio.CancelledError, GeneratorExit, kvrelay.DeadlineExceededError): "cancelled",
    (kvrelay.InvalidRequestError, kvrelay.NotFoundError): "invalid",
    kvrelay.OverloadedError: "overloaded",
    kvrelay.UnavailableError: "unavailable",
    BaseException: "internal",
}
_REASON_CHARACTERS = 300
# In "field: our words: more", the last part comes from a template or a library and may quote the
# request, so it is not logged.
_OWN_WORDS = re.compile(r"(\S+: )?.*?(?=: |$)", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)(['"])(\\.|(?!\1).)*\1?""")

_logged: WeakSet[BaseException] = WeakSet()


def _reason(error: kvrelay.Error) -> str:
    """The error as one short line for the log, with none of the request's text."""
    text = _QUOTED.sub("'...'", str(error)[:_REASON_CHARACTERS])
    if isinstance(error, kvrelay.InvalidRequestError) and (match := _OWN_WORDS.match(text)):
        text = match[0]
    return "".join(character if character.isprintable() else " " for character in text)


@contextmanager
def logging_refusal() -> Iterator[None]:
    """Logs the refusal of a request that has no record yet. No error is logged twice."""
    try:
        yield
    except kvrelay.Error as error:
        if error not in _logged:
            _logged.add(error)
            fields = {"outcome": "refused", "reason": _reason(error)}
            log.info("refused: %s", fields["reason"], extra={"fields": fields})
        raise


class Record:
    """One request's outcome, counts and times. It has none of the request's text."""

    def __init__(self, kind: str, tenant: str, model: str, counters: Counter[str]) -> None:
        self.request_id, self.trace_id = scope.current().request_id, scope.current().trace_id
        self.record_id = secrets.token_hex(8)
        self.kind, self.tenant, self.model, self.outcome = kind, tenant, model, "running"
        self.started, self.arrived = time.time(), time.monotonic()
        self.usage, self._proto = Usage(), Trace()
        self._traces: Collection[RequestTrace] = ()
        self.seconds, self.reason = 0.0, ""
        self._counters = counters

    def follow(self, prompt_tokens: int, traces: Collection[RequestTrace]) -> None:
        """`traces` is a live view of the request's traces, with the leading choice's first."""
        self.usage.prompt_tokens, self._traces = prompt_tokens, traces

    def succeed(self, usage: Usage, trace: Trace) -> None:
        self.usage.CopyFrom(usage)
        self._proto.CopyFrom(trace)
        self.outcome, self.seconds = "ok", time.monotonic() - self.arrived
        self._counters[_SUCCESS_COUNTERS[self.kind]] += 1

    def fail(self, error: BaseException) -> None:
        self._catch_up()
        self.outcome = next(name for kind, name in _FAILURES.items() if isinstance(error, kind))
        if isinstance(error, kvrelay.Error):
            self.reason = _reason(error)
            _logged.add(error)

    @property
    def leading_trace(self) -> RequestTrace | None:
        return next(iter(self._traces), None)

    @property
    def first_token_ms(self) -> float:
        """The time to the first token or, without one, how long the request has waited."""
        self._catch_up()
        return float(sum(getattr(self._proto, f"{s}_ms") for s in latencies.FIRST_TOKEN_STAGES))

    @property
    def tokens(self) -> Tokens:
        """What it used. A request that ended before its first token used nothing."""
        generated = sum(trace.tokens for trace in self._traces)
        if self.outcome != "ok" and not generated:
            return Tokens()
        return Tokens(self.usage.prompt_tokens, self.usage.cached_tokens, generated)

    def _catch_up(self) -> None:
        """Brings the figures of a running request up to date from its traces."""
        if self.outcome == "running":
            self.seconds = time.monotonic() - self.arrived
            leader = self.leading_trace
            self._proto = leader.snapshot() if leader else Trace(queue_ms=self.seconds * 1000)
            self.usage.completion_tokens = sum(trace.tokens for trace in self._traces)
            if leader:
                self.usage.cached_tokens = leader.cached_so_far(self.usage.prompt_tokens)

    def fields(self) -> dict[str, Any]:
        gap = max((trace.longest_gap for trace in self._traces), default=0.0)
        fields = {
            "request_id": self.request_id,
            "kind": self.kind,
            "tenant": self.tenant,
            "model": self.model,
            "outcome": self.outcome,
            "first_token_ms": self.first_token_ms,
            "total_ms": self.seconds * 1000,
            "longest_gap_ms": gap * 1000,
            **{
                field.name: getattr(message, field.name)
                for message in (self.usage, self._proto)
                for field in message.DESCRIPTOR.fields
            },
        }
        return {k: round(v, 1) if isinstance(v, float) else v for k, v in fields.items()}


def _log(fields: dict[str, Any]) -> None:
    line = "request {request_id}: {prompt_tokens} prompt tokens ({cached_tokens} cached), "
    line += _DONE.get(fields["kind"], "{completion_tokens} generated")
    if fields["outcome"] != "ok":
        line += "; {outcome} after {total_ms:.0f} ms"
    elif fields["kind"] in _DONE:
        line += " in {total_ms:.0f} ms"
    else:
        line += "; first token in {first_token_ms:.0f} ms"
    line += (
        " (queue {queue_ms:.0f}, prefill {prefill_ms:.0f}, transfer {transfer_ms:.0f}, "
        "first step {first_step_ms:.0f})"
    )
    if fields["completion_tokens"] > 1:
        line += "; longest gap {longest_gap_ms:.0f} ms"
    if "reason" in fields:
        line += ": {reason}"
    log.info("%s", line.format(**fields), extra={"fields": fields})


def _export_spans(record: Record, fields: dict[str, Any]) -> None:
    tracing.annotate(**fields)
    began = record.leading_trace.arrived if record.leading_trace else record.arrived
    for stage in _STAGES:
        if seconds := fields[f"{stage}_ms"] / 1000:
            tracing.past_span(stage, began, began + seconds)
            began += seconds


class Recorder:
    def __init__(self, counters: Counter[str]) -> None:
        self._counters, self.usage = counters, UsageCounts()
        self._running: set[Record] = set()
        self._ended: deque[Record] = deque(maxlen=_KEPT_RECORDS)

    def records(self) -> list[Record]:
        return [*self._ended, *self._running]

    @contextmanager
    def record(self, kind: str, request_id: str, tenant: str, model: str = "") -> Iterator[Record]:
        """`model` is the served name, never the request's own text. It is empty if none matched."""
        with scope.changed(request_id=request_id), tracing.span(kind):
            self._running.add(record := Record(kind, tenant, model, self._counters))
            try:
                yield record
            except BaseException as error:
                # A client may leave as soon as it has the last message.
                if record.outcome == "running":
                    record.fail(error)
                raise
            finally:
                self._running.discard(record)
                self._ended.append(record)
                self._report(record)

    def _report(self, record: Record) -> None:
        self.usage.add(record.model, record.tenant, record.outcome, record.tokens)
        if record.outcome != "ok":
            self._counters[f"failures.{record.outcome}"] += 1
        elif record.kind in ("generate", "score"):  # an encoder's tokens are never cached
            self._counters["prompt_tokens"] += record.usage.prompt_tokens
            self._counters["cached_tokens"] += record.usage.cached_tokens
            if record.kind == "generate":
                latencies.durations.observe(record.seconds)
        fields = record.fields()
        _log(fields | {"reason": record.reason} if record.reason else fields)
        if record.trace_id:
            _export_spans(record, fields)
