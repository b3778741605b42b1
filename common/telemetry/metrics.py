"""Prometheus metrics. They are made from statuses at each scrape, so serving pays nothing."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from common.telemetry.counters import COUNTERS, DISK_CAPACITY, DISK_USED, WORKERS, counter_spec
from kvrelay.v1.cluster_pb2 import MemoryUse, WorkerStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_GAUGES = {
    "info": "Always 1. Its labels say what the process runs.",
    "ready": "1 if the process takes new work; 0 while it starts or drains, or once it is lost.",
    "active_requests": "Requests accepted and not finished, queued ones included.",
    "queued_requests": "Requests in a router's queue, or waiting for a worker's pages.",
    "queued_tokens": "Prompt tokens in a router's queue, or that a worker has yet to compute.",
    "kv_pages": "A worker's pages: in_use, reserved for KV that is yet to come, cached, or free.",
    "kv_pages_peak": "The most pages that were ever in use or reserved at once.",
    "kv_usage_ratio": "The share of a worker's pages that are in use, and not merely reserved.",
    "kv_used_bytes": "KV that is held or cached.",
    "kv_capacity_bytes": "The budget for KV.",
    "weights_requests": "Requests on each version of its weights that a worker has loaded.",
    "weights_failures": "Versions of its weights that a worker should have, and could not load.",
    "adapters_in_memory": "LoRA adapters that a worker has in memory.",
    "adapter_used_bytes": "Their size.",
    "adapter_capacity_bytes": "The budget for them.",
    "memory_allocated_bytes": "Memory that the process has: resident, or in a GPU's tensors.",
    "memory_free_bytes": "Memory left on the device, within the container's limit.",
    "memory_peak_bytes": "The most memory that the process ever had.",
}
_INFO = (
    *("version", "model", "revision", "quantization"),
    *("backend", "isa", "kv_dtype", "system_fingerprint"),
)


class Metrics:
    """One scrape. Every sample is labelled with the role and id of the process that it is about."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._process: dict[str, str] = {}

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    async def text(self) -> bytes:
        """Formats on a thread, or streams would wait for a large MoE's thousands of samples."""
        return await asyncio.to_thread(generate_latest, self)

    def add(
        self, status: WorkerStatus, memory: Iterable[MemoryUse], families: Iterable[Metric] = ()
    ) -> None:
        """Adds one process: its status, its memory, and any metric `families` of its own."""
        self._process = {"role": status.role, "worker": status.id}
        self._gauge("ready", status.state == "ready")
        if status.state == "lost":
            return
        self._gauge("info", 1, **{name: getattr(status, name) for name in _INFO})
        for name in ("active_requests", "queued_requests", "queued_tokens"):
            self._gauge(name, getattr(status, name))
        self._add_counters(status)
        self._add_kv(status)
        self._add_weights(status)
        if status.HasField("adapter_cache"):
            self._gauge("adapters_in_memory", len(status.adapter_cache.digests))
            self._gauge("adapter_used_bytes", status.adapter_cache.bytes_used)
            self._gauge("adapter_capacity_bytes", status.adapter_cache.bytes_total)
        for use in memory:
            for name in ("allocated_bytes", "free_bytes", "peak_bytes"):
                self._gauge(f"memory_{name}", getattr(use, name), device=use.device)
        self._add_experts(status)
        for family in families:
            merged = self._family(family.name, family.documentation, family.type)
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    merged.add_sample(sample.name, self._process | sample.labels, sample.value)

    def _add_counters(self, status: WorkerStatus) -> None:
        zeros = {
            f"{name}.{value}" if value else name: 0.0
            for name, spec in COUNTERS.items()
            for value in spec.values.get(status.role, ())
        }
        for key, count in (zeros | dict(status.counters)).items():
            if key not in (DISK_USED, DISK_CAPACITY):
                name, _, value = key.partition(".")
                spec = counter_spec(name)
                labels = {spec.label: value} if value else {}
                self._counter(re.sub(r"\W", "_", name), spec.help, count, labels)

    def _add_kv(self, status: WorkerStatus) -> None:
        if status.kv_bytes_total:
            tier = "pages" if status.role in WORKERS else "memory"
            self._gauge("kv_used_bytes", status.kv_bytes_used, tier=tier)
            self._gauge("kv_capacity_bytes", status.kv_bytes_total, tier=tier)
        if DISK_CAPACITY in status.counters:
            self._gauge("kv_used_bytes", status.counters[DISK_USED], tier="disk")
            self._gauge("kv_capacity_bytes", status.counters[DISK_CAPACITY], tier="disk")
        if pages := status.pages.total:
            for state in ("in_use", "reserved", "cached", "free"):
                self._gauge("kv_pages", getattr(status.pages, state), state=state)
            self._gauge("kv_pages_peak", status.pages.peak)
            self._gauge("kv_usage_ratio", status.pages.in_use / pages)

    def _add_weights(self, status: WorkerStatus) -> None:
        if status.HasField("weights_state"):
            self._gauge("weights_failures", len(status.weights_state.failures))
        for version in status.weights_state.versions:
            labels = {"model": status.model, "weights": version.source.weights}
            self._gauge("weights_requests", version.active_requests, **labels)

    def _add_experts(self, status: WorkerStatus) -> None:
        ranks = Counter(load.layer for load in status.expert_loads)
        for load in status.expert_loads:
            place = {"layer": str(load.layer), "rank": str(load.rank)}
            for expert, tokens in enumerate(load.tokens):
                # Where ranks share a layer, each has a 0 for every expert of the others.
                if tokens or ranks[load.layer] == 1:
                    labels = place | {"expert": str(expert)}
                    self._counter("expert_tokens", "Tokens routed to an expert.", tokens, labels)

    def _family(self, name: str, meaning: str, kind: str) -> Metric:
        if name not in self._families:
            self._families[name] = Metric(name, meaning, kind)
        return self._families[name]

    def _gauge(self, name: str, value: float, /, **labels: str) -> None:
        family = self._family(f"kvrelay_{name}", _GAUGES[name], "gauge")
        family.add_sample(family.name, self._process | labels, value)

    def _counter(self, name: str, meaning: str, value: float, labels: dict[str, str]) -> None:
        family = self._family(f"kvrelay_{name}", meaning, "counter")
        family.add_sample(f"{family.name}_total", self._process | labels, value)
