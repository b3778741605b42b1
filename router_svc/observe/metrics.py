"""A router's metrics that do not follow from its own status."""

import time
from collections.abc import Iterator, Sequence
from statistics import fmean

from prometheus_client.core import GaugeMetricFamily, Metric

from common.kv.blocks import BLOCK_TOKENS
from kvrelay.v1.cluster_pb2 import ModelStatus, StatusResponse
from router_svc.observe import latencies
from router_svc.observe.usage import UsageCounts

_MODEL_GAUGES = {
    "decode_workers": "The decode workers that can take a model's new requests.",
    "prefill_workers": "The prefill workers that can.",
    "active_requests": "A model's requests that are accepted and not finished.",
    "queued_requests": "Those that wait in its queue.",
}


def router_metrics(
    cluster: StatusResponse, usage: UsageCounts, *, with_tenants: bool = False
) -> list[Metric]:
    return [
        *latencies.collect(),
        _gauge("kvrelay_index_degraded", "1 while Redis is unusable.", cluster.index == "degraded"),
        _gauge("kvrelay_adapters", "LoRA adapters that are served.", len(cluster.adapters)),
        *_model_gauges(cluster.models),
        *usage.by_model([model.name for model in cluster.models]),
        *([usage.by_tenant()] if with_tenants else []),
        *_picker_gauges(cluster),
    ]


def _gauge(name: str, meaning: str, value: float, /, **labels: str) -> Metric:
    family = GaugeMetricFamily(name, meaning)
    family.add_sample(name, labels, value)
    return family


def _model_gauges(models: Sequence[ModelStatus]) -> Iterator[Metric]:
    for model in models:
        version = {name: getattr(model, name) for name in ("weights", "path", "revision")}
        for fingerprint in model.system_fingerprints or [""]:
            meaning = "Always 1. Its labels say which version a model's new requests get."
            labels = version | {"model": model.name, "system_fingerprint": fingerprint}
            yield _gauge("kvrelay_model_info", meaning, 1, **labels)
        meaning = "When a model last got new weights; 0 if it never did."
        name = "kvrelay_model_updated_timestamp_seconds"
        yield _gauge(name, meaning, model.updated_at, model=model.name)
        for field, meaning in _MODEL_GAUGES.items():
            yield _gauge(f"kvrelay_model_{field}", meaning, getattr(model, field), model=model.name)


def _picker_gauges(cluster: StatusResponse) -> Iterator[Metric]:
    """What a Gateway API endpoint picker reads by default.

    It reads one series of each, so each covers all the models.
    """
    waiting = sum(model.queued_requests for model in cluster.models)
    running = max(0, sum(model.active_requests for model in cluster.models) - waiting)
    yield _gauge("vllm:num_requests_waiting", "Requests in this router's queues.", waiting)
    yield _gauge("vllm:num_requests_running", "Its requests that have left them.", running)

    served = {model.name for model in cluster.models}
    workers = [w for w in cluster.workers if w.state == "ready" and w.model in served]
    pages = [w.pages for w in workers if w.role == "decode" and w.pages.total]
    used = fmean(own.in_use / own.total for own in pages) if pages else 1.0
    meaning = "The mean share of decode workers' pages that are in use; 1 with no worker."
    yield _gauge("vllm:kv_cache_usage_perc", meaning, used)
    yield _gauge(
        "vllm:cache_config_info",
        "Always 1. Its labels count a page's tokens, and the decode workers' pages.",
        1,
        block_size=str(BLOCK_TOKENS),
        num_gpu_blocks=str(sum(own.total for own in pages)),
    )

    in_memory = {digest for worker in workers for digest in worker.adapter_cache.digests}
    yield _gauge(
        "vllm:lora_requests_info",
        "The time now. Its labels name the adapters that a worker has in memory.",
        time.time(),
        # No count limits a step's adapters, so there is room for every one that is served.
        max_lora=str(len(cluster.adapters)),
        running_lora_adapters=",".join(a.name for a in cluster.adapters if a.digest in in_memory),
        waiting_lora_adapters="",
    )
