"""A router's metrics by model and by tenant, and those that an endpoint picker reads."""

import asyncio

from common.telemetry.metrics import Metrics
from kvrelay.v1 import cluster_pb2 as pb
from router_svc.observe.metrics import router_metrics
from router_svc.observe.usage import MOST_TENANTS, Tokens, UsageCounts
from tests.cluster.scraping import Scrape

ODD = 'a "b"\\\n{c}'


def scrape(usage=None, **status):
    metrics = Metrics()
    families = router_metrics(
        pb.StatusResponse(**status), usage or UsageCounts(), with_tenants=True
    )
    metrics.add(pb.WorkerStatus(role="router", id="r"), (), families)
    return Scrape(asyncio.run(metrics.text()).decode())


def for_a_picker(**status):
    samples = [own for own in scrape(**status).samples if own.name.startswith("vllm:")]
    assert len({own.name for own in samples}) == len(samples) == 5
    return {own.name.removeprefix("vllm:"): own for own in samples}


def test_tenants_past_the_bound_share_a_label_and_no_token_is_lost():
    usage, tenants = UsageCounts(), [ODD, *map(str, range(MOST_TENANTS + 9))]
    for tenant in tenants * 2:
        usage.add(ODD, tenant, "ok", Tokens(5, 2, 3))
    found = scrape(usage, models=[{"name": ODD}, {"name": "idle"}])
    assert len(found.values("tenant_tokens_total", kind="prompt")) == MOST_TENANTS + 1
    assert found("tenant_tokens_total", tenant=ODD, kind="generated") == 6
    assert found("tenant_tokens_total", tenant="_other", kind="generated") == 60
    assert found("tenant_tokens_total") == found("model_tokens_total", model=ODD)
    assert found("model_requests_total", model="idle", outcome="internal") == 0


def test_a_picker_gets_one_series_for_all_the_models():
    def worker(model, role, state, in_use, total, *adapters):
        own = {"pages": {"in_use": in_use, "total": total}, "adapter_cache": {"digests": adapters}}
        return {"model": model, "role": role, "state": state, **own}

    gauges = for_a_picker(
        models=[
            {"name": "a", "active_requests": 9, "queued_requests": 2},
            {"name": "b", "active_requests": 3, "queued_requests": 3},
        ],
        workers=[
            worker("a", "decode", "ready", 50, 100, "1"),
            worker("b", "decode", "ready", 0, 300),
            worker("b", "prefill", "ready", 7, 7, "2"),
            worker("b", "decode", "draining", 7, 7, "3"),
            worker("not served", "decode", "ready", 7, 7),
        ],
        adapters=[{"name": f"lora{digest}", "digest": digest} for digest in "123"],
    )
    loads = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
    assert [gauges[name].value for name in loads] == [5, 7, 0.25]
    cache, lora = gauges["cache_config_info"].labels, gauges["lora_requests_info"].labels
    assert (cache["block_size"], cache["num_gpu_blocks"]) == ("16", "400")
    assert (lora["running_lora_adapters"], lora["max_lora"]) == ("lora1,lora2", "3")


def test_a_router_with_no_worker_looks_full_to_a_picker():
    assert for_a_picker(models=[{"name": "a"}])["kv_cache_usage_perc"].value == 1
