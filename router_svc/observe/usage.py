"""Requests and tokens, by model and by tenant. Each request is counted when it ends."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, Metric

MOST_TENANTS = 256
OTHER = "_other"
OUTCOMES = ("ok", "cancelled", "invalid", "overloaded", "unavailable", "internal")


class Tokens(NamedTuple):
    prompt: int = 0
    cached: int = 0  # those of the prompt that no worker computed
    generated: int = 0


class UsageCounts:
    def __init__(self) -> None:
        self._tenants = set[str]()
        self._requests = Counter[tuple[str, str]]()
        self._model_tokens = Counter[tuple[str, str]]()
        self._tenant_tokens = Counter[tuple[str, str]]()

    def add(self, model: str, tenant: str, outcome: str, tokens: Tokens) -> None:
        # The first tenants keep their labels for good, so no series changes its meaning.
        if len(self._tenants) < MOST_TENANTS:
            self._tenants.add(tenant)
        tenant = tenant if tenant in self._tenants else OTHER
        self._requests[model, outcome] += 1
        for kind, count in zip(Tokens._fields, tokens, strict=True):
            self._model_tokens[model, kind] += count
            self._tenant_tokens[tenant, kind] += count

    def by_model(self, models: Sequence[str]) -> Iterator[Metric]:
        """The series of `models` are exported from 0, or `rate` would miss their first events."""
        requests = dict.fromkeys(product(models, OUTCOMES), 0) | self._requests
        tokens = dict.fromkeys(product(models, Tokens._fields), 0) | self._model_tokens
        yield _family("model_requests", "Requests that ended.", ("model", "outcome"), requests)
        yield _family("model_tokens", "Tokens of requests that ended.", ("model", "kind"), tokens)

    def by_tenant(self) -> Metric:
        meaning = f"Tokens by tenant. Past {MOST_TENANTS} tenants, the rest count as {OTHER}."
        return _family("tenant_tokens", meaning, ("tenant", "kind"), self._tenant_tokens)


def _family(
    name: str, meaning: str, labels: tuple[str, str], counts: Mapping[tuple[str, str], int]
) -> Metric:
    family = CounterMetricFamily(f"kvrelay_{name}", meaning, labels=labels)
    for values, count in counts.items():
        family.add_metric(values, count)
    return family
