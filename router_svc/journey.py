"""What has happened to one request so far."""

import logging
import time
from collections import Counter
from dataclasses import dataclass

from common.telemetry import tracing
from kvrelay import ServerError
from kvrelay.v1.inference_pb2 import Trace
from router_svc import latencies
from router_svc.member import Member

log = logging.getLogger(__name__)

_MOST_DEATHS = 3
_STAGES = ("queue_ms", "prefill_ms", "transfer_ms", "first_step_ms", "decode_ms")


@dataclass(frozen=True)
class Held:
    """Where the times of a request's transfers can be asked for, and what they count from."""

    store: Member
    request_key: str
    opened_ms: float


class Journey:
    def __init__(
        self, request_id: str, arrived: float, counters: Counter[str], deadline: float | None
    ) -> None:
        self.arrived, self._deadline = arrived, deadline
        self.trace = Trace()
        self._request_id, self._counters = request_id, counters
        self._stage, self._stage_began = 0, arrived
        self._deaths = 0
        self.cached_at_first: int | None = None  # tokens, when pages were first reserved
        self.fill_unreported = self.restarted = False
        self.held: Held | None = None
        self.tokens, self.longest_gap, self._last_token = 0, 0.0, 0.0

    @property
    def timeout(self) -> float | None:
        """For a call to a worker. It outlasts the client's, or its end would look like a fault."""
        return None if self._deadline is None else self._deadline - time.monotonic() + 1.0

    def cached_tokens(self, prompt_tokens: int) -> int:
        trace = self.trace
        not_decoded = max(0, prompt_tokens - trace.decode_prompt_tokens)
        if trace.fallbacks or trace.resumes or self.fill_unreported or self.restarted:
            # Workers that were lost took their counts with them.
            return min(self.cached_at_first or 0, not_decoded)
        return max(0, not_decoded - trace.prefilled_tokens)

    def cached_so_far(self, prompt_tokens: int) -> int:
        """The workers' own counts come only with the first token and with prefill's report."""
        trace = self.trace
        if self.tokens and (trace.prefilled_tokens or not trace.prefill_worker):
            return self.cached_tokens(prompt_tokens)
        return min(self.cached_at_first or 0, prompt_tokens)

    def end_stage(self, name: str) -> None:
        """Stages end once, in order. One that is passed over took no time."""
        if _STAGES.index(name) >= self._stage:
            now = time.monotonic()
            setattr(self.trace, name, (now - self._stage_began) * 1000)
            self._stage, self._stage_began = _STAGES.index(name) + 1, now

    def so_far(self) -> Trace:
        """Its trace, as if the stage that it is in ended now."""
        trace = Trace()
        trace.CopyFrom(self.trace)
        if self._stage < len(_STAGES):
            name = _STAGES[self._stage]
            if name == "prefill_ms" and not trace.prefill_worker:
                name = "transfer_ms"
            setattr(trace, name, (time.monotonic() - self._stage_began) * 1000)
        return trace

    def hold_opened(self, store: Member, request_key: str) -> None:
        if not self.tokens:
            self.held = Held(store, request_key, (time.monotonic() - self.arrived) * 1000)

    def count_token(self) -> None:
        now = time.monotonic()
        if self.tokens:
            latencies.token_gaps.observe(gap := now - self._last_token)
            self.longest_gap = max(self.longest_gap, gap)
        else:
            latencies.observe_first_token(self.trace)
        self.tokens, self._last_token = self.tokens + 1, now
        self._counters["generated_tokens"] += 1

    def fall_back(self, cause: str) -> None:
        self.trace.fallbacks += 1
        self._counters[f"fallbacks.{cause}"] += 1
        tracing.event("fallback", cause=cause)
        log.warning("request %s: recomputing KV (%s)", self._request_id, cause)

    def resume(self) -> None:
        self.trace.resumes += 1
        self._counters["resumes"] += 1
        tracing.event("resume")

    def pause(self) -> None:
        self.restarted = True
        self._counters["pauses"] += 1
        tracing.event("pause")

    def progressed(self) -> None:
        self._deaths = 0

    def worker_died(self) -> None:
        """A request that keeps killing workers must not get to all of them."""
        self._deaths += 1
        if self._deaths >= _MOST_DEATHS:
            raise ServerError(
                f"{_MOST_DEATHS} workers in a row died under this request; it is not retried"
            )
