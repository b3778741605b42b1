"""The router's histograms. Everything else that it exports comes from its status."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import HistogramMetricFamily, Metric

from kvrelay.v1.inference_pb2 import Trace

FIRST_TOKEN_STAGES = ("queue", "prefill", "transfer", "first_step")

_WAITS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_GAPS = (0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_DURATIONS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280)

_registry = CollectorRegistry()


def _histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return Histogram(name, meaning, labels, "kvrelay", "", "seconds", _registry, buckets=buckets)


_first_token = _histogram("time_to_first_token", "From arrival to the first token.", _WAITS)
_by_stage = _histogram("first_token_stage", "Each part of that time.", _WAITS, "stage")
_stages = {f"{stage}_ms": _by_stage.labels(stage) for stage in FIRST_TOKEN_STAGES}
durations = _histogram("request_duration", "From arrival to a finished reply's end.", _DURATIONS)


class _TokenGaps:
    """A histogram without prometheus_client's locks, which are dear when paid for every token."""

    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(_GAPS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_GAPS, seconds)] += 1
        self._sum += seconds

    def metric(self) -> Metric:
        bounds = [*(str(float(bound)) for bound in _GAPS), "+Inf"]
        return HistogramMetricFamily(
            "kvrelay_inter_token_latency_seconds",
            "From one token of a reply to the next.",
            list(zip(bounds, accumulate(self._counts), strict=True)),
            self._sum,
        )


token_gaps = _TokenGaps()


def observe_first_token(trace: Trace) -> None:
    seconds = [getattr(trace, name) / 1000 for name in _stages]
    for histogram, stage_seconds in zip(_stages.values(), seconds, strict=True):
        histogram.observe(stage_seconds)
    _first_token.observe(sum(seconds))


def collect() -> Iterable[Metric]:
    return [*_registry.collect(), token_gaps.metric()]
