"""Requests and tokens, by model and by tenant. Each request is counted when it ends."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, Metric

MOST_MODELS, MOST_TENANTS = 64, 256
OTHER = "_other"
OUTCOMES = ("ok", "cancelled", "invalid", "overloaded", "unavailable", "internal")


class Tokens(NamedTuple):
    prompt: int = 0
    cached: int = 0  # those of the prompt that no worker computed
    generated: int = 0


class _BoundedLabel:
    """The first names to come keep their own label for good, so no series changes its meaning."""

    def __init__(self, most: int) -> None:
        self._most, self._names = most, set[str]()

    def of(self, name: str) -> str:
        if len(self._names) < self._most:
            self._names.add(name)
        return name if name in self._names else OTHER


class UsageCounts:
    def __init__(self) -> None:
        self._models, self._tenants = _BoundedLabel(MOST_MODELS), _BoundedLabel(MOST_TENANTS)
        self._requests = Counter[tuple[str, str]]()
        self._model_tokens = Counter[tuple[str, str]]()
        self._tenant_tokens = Counter[tuple[str, str]]()

    def add(self, model: str, tenant: str, outcome: str, tokens: Tokens) -> None:
        model, tenant = self._models.of(model), self._tenants.of(tenant)
        self._requests[model, outcome] += 1
        for kind, count in zip(Tokens._fields, tokens, strict=True):
            self._model_tokens[model, kind] += count
            self._tenant_tokens[tenant, kind] += count

    def metrics(self, models: Iterable[str]) -> Iterator[Metric]:
        """The series of `models` are exported from 0, or `rate` would miss their first events."""
        names = [self._models.of(name) for name in models]
        requests = dict.fromkeys(product(names, OUTCOMES), 0) | self._requests
        tokens = dict.fromkeys(product(names, Tokens._fields), 0) | self._model_tokens
        yield _family("model_requests", "Requests that ended.", ("model", "outcome"), requests)
        yield _family("model_tokens", "Tokens of requests that ended.", ("model", "kind"), tokens)
        meaning = f"The same by tenant. Past {MOST_TENANTS} tenants, the rest count as {OTHER}."
        yield _family("tenant_tokens", meaning, ("tenant", "kind"), self._tenant_tokens)


def _family(
    name: str, meaning: str, labels: tuple[str, str], counts: Mapping[tuple[str, str], int]
) -> Metric:
    family = CounterMetricFamily(f"kvrelay_{name}", meaning, labels=labels)
    for values, count in counts.items():
        family.add_metric(values, count)
    return family
