"""The router's histograms. Everything else that it exports comes from its status."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import Metric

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
token_gaps = _histogram("inter_token_latency", "From one token of a reply to the next.", _GAPS)
durations = _histogram("request_duration", "From arrival to a finished reply's end.", _DURATIONS)


def observe_first_token(trace: Trace) -> None:
    seconds = [getattr(trace, name) / 1000 for name in _stages]
    for histogram, stage_seconds in zip(_stages.values(), seconds, strict=True):
        histogram.observe(stage_seconds)
    _first_token.observe(sum(seconds))


def collect() -> Iterable[Metric]:
    return _registry.collect()
