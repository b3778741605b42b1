"""What has happened to one job of a request so far: its workers, its times and its mishaps."""

import logging
import time
from collections import Counter
from dataclasses import dataclass

from common.telemetry import tracing
from kvrelay.v1 import inference_pb2 as pb
from router_svc.cluster.member import Member
from router_svc.observe import latencies

log = logging.getLogger(__name__)

_STAGES = ("queue_ms", "prefill_ms", "transfer_ms", "first_step_ms", "decode_ms")


@dataclass(frozen=True)
class OpenedHold:
    """The store keeps the times of a hold's transfers, counted from when the hold was opened."""

    store: Member
    request_key: str
    opened_ms: float  # after the request arrived


class RequestTrace:
    """`proto` is the part that the client gets. The rest feeds metrics and the request's record."""

    def __init__(self, request_id: str, arrived: float, counters: Counter[str]) -> None:
        self.request_id, self.arrived = request_id, arrived
        self.proto = pb.Trace()
        self.hold: OpenedHold | None = None  # the last that was opened before the first token
        self.cached_at_first: int | None = None  # tokens that were cached at the first reservation
        self.fill_unreported = False  # the reply ended before prefill said what it had computed
        self.restarted = False  # it was submitted again, for a reason that is not a resume
        self.tokens, self.longest_gap = 0, 0.0
        self._counters = counters
        self._stage, self._stage_began = 0, arrived
        self._last_token_at = 0.0

    def cached_tokens(self, prompt_tokens: int) -> int:
        """How many of the prompt's tokens no worker had to compute."""
        proto = self.proto
        not_computed_by_decode = max(0, prompt_tokens - proto.decode_prompt_tokens)
        if proto.fallbacks or proto.resumes or self.fill_unreported or self.restarted:
            # The workers' counts are incomplete, so go by what was cached at the start.
            return min(self.cached_at_first or 0, not_computed_by_decode)
        return max(0, not_computed_by_decode - proto.prefilled_tokens)

    def cached_so_far(self, prompt_tokens: int) -> int:
        """The same, for a request that is still running.

        The workers' own counts come only with the first token and with prefill's report.
        """
        if self.tokens and (self.proto.prefilled_tokens or not self.proto.prefill_worker):
            return self.cached_tokens(prompt_tokens)
        return min(self.cached_at_first or 0, prompt_tokens)

    def end_stage(self, name: str) -> None:
        """Stages end once, in order. A stage that is passed over took no time."""
        if _STAGES.index(name) >= self._stage:
            now = time.monotonic()
            setattr(self.proto, name, (now - self._stage_began) * 1000)
            self._stage, self._stage_began = _STAGES.index(name) + 1, now

    def snapshot(self) -> pb.Trace:
        """A copy of `proto`, as if the current stage ended at this moment."""
        proto = pb.Trace()
        proto.CopyFrom(self.proto)
        if self._stage < len(_STAGES):
            name = _STAGES[self._stage]
            if name == "prefill_ms" and not proto.prefill_worker:
                name = "transfer_ms"
            setattr(proto, name, (time.monotonic() - self._stage_began) * 1000)
        return proto

    def hold_opened(self, store: Member, request_key: str) -> None:
        if not self.tokens:
            self.hold = OpenedHold(store, request_key, (time.monotonic() - self.arrived) * 1000)

    def count_token(self) -> None:
        now = time.monotonic()
        if self.tokens:
            latencies.token_gaps.observe(gap := now - self._last_token_at)
            self.longest_gap = max(self.longest_gap, gap)
        else:
            latencies.observe_first_token(self.proto)
        self.tokens, self._last_token_at = self.tokens + 1, now
        self._counters["generated_tokens"] += 1

    def fall_back(self, cause: str) -> None:
        """Counts KV that had to be computed again, or by another worker than was planned."""
        self.proto.fallbacks += 1
        self._counters[f"fallbacks.{cause}"] += 1
        tracing.event("fallback", cause=cause)
        log.warning("request %s: recomputing KV (%s)", self.request_id, cause)

    def resume(self) -> None:
        """Counts a move to another worker, after a loss or for a drain."""
        self.proto.resumes += 1
        self._counters["resumes"] += 1
        tracing.event("resume")

    def pause(self) -> None:
        """Counts the loss of its worker by a client that had stopped reading."""
        self.restarted = True
        self._counters["pauses"] += 1
        tracing.event("pause")
