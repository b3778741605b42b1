"""What came back for one request, and whether it met the targets."""

from dataclasses import dataclass, field

from kvrelay_cli.bench.settings import Targets
from kvrelay_cli.bench.workload import Request


@dataclass(slots=True)
class Reply:
    """Times are `time.perf_counter()` seconds. A cancelled reply has no `ended` and no `error`."""

    request: Request
    due: float  # latency counts from here, however late the request was sent
    send_lag: float = 0.0
    first: float | None = None
    last: float = 0.0
    gaps: list[float] = field(default_factory=list)
    ended: float | None = None
    error: str | None = None  # a kind, such as http_429
    detail: str = ""
    # From the usage event; None where the server doesn't say.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    fallbacks: int | None = None

    @property
    def completed(self) -> bool:
        return self.ended is not None and self.error is None

    @property
    def token_events(self) -> int:
        return 0 if self.first is None else len(self.gaps) + 1

    def add_token(self, now: float) -> None:
        if self.first is None:
            self.first = now
        else:
            self.gaps.append(now - self.last)
        self.last = now

    def miss(self, targets: Targets, now: float) -> str | None:
        """Why this request is sure to miss the targets; None if it met them or still may."""
        if self.error:
            return self.error
        if ((now if self.first is None else self.first) - self.due) * 1000 > targets.ttft_ms:
            return "slow_first_token"
        # The 99th percentile is within the target if at most one gap in a full hundred is over.
        gaps = len(self.gaps) if self.completed else self.request.output_len - 1
        limit = targets.itl_ms / 1000
        if sum(gap > limit for gap in self.gaps) > gaps // 100:
            return "slow_token_gap"
        return None
