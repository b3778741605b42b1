"""Metrics, the record of recent requests, and `status --watch`."""

import json
import re
import signal
from contextlib import closing
from pathlib import Path

import pytest

from tests.cluster.harness import (
    ENDLESS,
    KVRELAY,
    SAMPLED,
    TINY_BLOCK_BYTES,
    new_salt,
    tokens,
    wait_for,
)
from tests.cluster.scraping import scrape


def recent(cluster, query=""):
    return json.loads(cluster.http(f"/kvrelay/v1/requests{query}").text)["requests"]


def complete(cluster, name, prompt, **options):
    body = {"prompt": prompt, "max_tokens": 24, "ignore_eos": True} | options
    return cluster.http("/v1/completions", body, {"X-Request-Id": name})


def test_metrics_count_what_two_requests_did(cluster):
    before, prompt = scrape(cluster), tokens(400)
    cold = cluster.client.generate(prompt, **SAMPLED)
    cluster.client.generate(prompt, **SAMPLED)
    cluster.wait_until_idle()
    after = scrape(cluster)

    def gain(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert gain("replies_total") == gain("request_duration_seconds_count") == 2
    assert (gain("prompt_tokens_total"), gain("cached_tokens_total")) == (800, 384)
    assert (gain("generated_tokens_total"), gain("inter_token_latency_seconds_count")) == (48, 46)
    assert gain("computed_tokens_total", role="prefill") == 384
    assert gain("pulled_bytes_total") == 24 * TINY_BLOCK_BYTES
    for role, tier in (("store", "memory"), ("decode", "pages")):
        assert gain("queried_blocks_total", role=role) == 48
        assert gain("hit_blocks_total", role=role, tier=tier) == 24
    assert gain("time_to_first_token_seconds_count") == 2
    stages = gain("first_token_stage_seconds_sum")
    assert gain("time_to_first_token_seconds_sum") == pytest.approx(stages)
    prefill = gain("first_token_stage_seconds_sum", stage="prefill")
    assert prefill == pytest.approx(cold.trace.prefill_ms / 1000, abs=1e-6)
    assert after("fallbacks_total", cause="checksum") == 0
    assert gain("model_requests_total", model="tiny", outcome="ok") == 2
    for kind, count in (("prompt", 800), ("cached", 384), ("generated", 48)):
        assert gain("model_tokens_total", model="tiny", kind=kind) == count
        by_tenant = [own.values("tenant_tokens_total", kind=kind) for own in (before, after)]
        assert sum(by_tenant[1]) - sum(by_tenant[0]) == count
    version = {"model": "tiny", "weights": cluster.worker("decode")["weights"]}
    assert after("model_info", system_fingerprint=cold.system_fingerprint, **version) == 1
    assert after.values("weights_requests", **version) == [0, 0]


def test_every_counter_of_the_status_is_a_metric(cluster):
    cluster.client.generate(tokens(400), **SAMPLED)
    cluster.wait_until_idle()
    workers, metrics = cluster.workers(), scrape(cluster)
    for worker in workers:
        assert worker["counters"]
        for key in worker["counters"].keys() - {"disk_bytes_used", "disk_bytes_total"}:
            name, _, value = key.partition(".")
            found = [
                sample.value
                for sample in metrics.samples
                if (sample.name, sample.labels["worker"]) == (f"kvrelay_{name}_total", worker["id"])
                and (not value or value in sample.labels.values())
            ]
            assert len(found) == 1 and found[0] >= worker["counters"][key], key
        memory = [
            metrics(f"memory_{name}_bytes", worker=worker["id"]) for name in ("allocated", "peak")
        ]
        assert 0 < memory[0] <= memory[1]


def test_pages_that_wait_for_prefill_are_reserved_and_not_in_use(cluster):
    def pages(state):
        return scrape(cluster)("kv_pages", role="decode", state=state)

    with closing(cluster.connect()) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": tokens(120_000)}))
        wait_for(lambda: pages("reserved") == 7500, "the reservation")
        metrics = scrape(cluster)
        assert metrics("kv_usage_ratio", role="decode") == 0
        wait_for(lambda: scrape(cluster)("queued_tokens", role="prefill"), "prefill's queue")
        (waiting,) = [each for each in recent(cluster) if each["outcome"] == "running"]
        assert waiting["prefill_ms"] > 0 == waiting["first_step_ms"]
    cluster.wait_until_idle()
    with closing(cluster.client.stream(tokens(1600), **ENDLESS)) as stream:
        next(stream)
        assert (pages("in_use") >= 100, pages("reserved")) == (True, 0)
        assert scrape(cluster)("kv_usage_ratio", role="decode") > 0
        assert scrape(cluster)("model_active_requests", model="tiny") == 1
    cluster.wait_until_idle()
    after = scrape(cluster)
    assert after("kv_pages", role="decode") * 16 == cluster.worker("decode")["kv_tokens_total"]
    assert after("kv_pages_peak", role="decode") >= 7500
    cancelled = {"name": "failures_total", "cause": "cancelled"}
    assert after(**cancelled) - metrics(**cancelled) == 2
    # Of the two that were cancelled, only the one that got a token counts as used.
    prompts = {"name": "model_tokens_total", "kind": "prompt"}
    assert after(**prompts) - metrics(**prompts) == 1600


def test_a_request_is_found_by_its_id_with_its_stages_and_transfers(cluster):
    name = new_salt()
    reply = json.loads(complete(cluster, name, tokens(4001)).text)["kvrelay"]
    (record,) = recent(cluster, f"?id={name}")
    assert (record["outcome"], record["completion_tokens"]) == ("ok", 24)
    assert record["model"] == "tiny"
    assert record["prefill_worker"] == reply["prefill_worker"]
    assert record["prefill_ms"] == pytest.approx(reply["prefill_ms"], abs=0.1)
    for direction in ("push", "pull"):
        own = [each for each in record["transfers"] if each["direction"] == direction]
        assert sum(each["bytes"] for each in own) == 250 * TINY_BLOCK_BYTES
        assert {layer for each in own for layer in each["layers"]} >= {0, 1}
    line = f"request {name}: 4001 prompt tokens (0 cached), 24 generated"
    wait_for(lambda: line in cluster.process.log, "its line")
    waits = [each["first_token_ms"] for each in recent(cluster, "?order=slowest")]
    assert waits == sorted(waits, reverse=True) and waits[0] >= record["first_token_ms"]
    assert "order must be" in cluster.http("/kvrelay/v1/requests?order=best").text


def test_a_refused_request_is_recorded_without_its_text(cluster):
    name = new_salt()
    response = complete(cluster, name, "a private matter", model="a private name")
    assert (response.status, "a private name" in response.text) == (404, True)
    (record,) = recent(cluster, f"?id={name}")
    assert record["outcome"] == "invalid"
    wait_for(lambda: name in cluster.process.log, "its line")
    assert "private" not in json.dumps(record) + cluster.process.log + cluster.http("/metrics").text


def test_watch_shows_rates_until_it_is_interrupted(cluster, launch):
    command = (*KVRELAY, "status", "--watch", "--target", cluster.target)
    table, lines = launch.start(*command), launch.start(*command, "--json")
    wait_for(lambda: " 0 tokens generated" in table.log, "an idle cluster's rate")
    with closing(cluster.client.stream(tokens(20), **ENDLESS)) as stream:

        def has_shown_a_rate():
            next(stream)
            return table.log.count("tokens generated") > table.log.count(" 0 tokens generated")

        wait_for(has_shown_a_rate, "a busy cluster's rate")
    wait_for(lambda: lines.log.count("\n") > 1, "two lines")
    for process in (table, lines):
        process.popen.send_signal(signal.SIGINT)
        assert process.popen.wait(30) == 0, process.log
    assert all(len(json.loads(line)["workers"]) == 4 for line in lines.log.splitlines())


def test_the_manual_lists_every_metric_and_no_other(cluster):
    page = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    tables = page[page.index("### Latency") : page.index("## Dashboard")]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", tables, re.M))
    listed = {name.removesuffix("_total") for name in re.findall(r"`([\w:]+)`", first_cells)}
    exported = {family.name.removeprefix("kvrelay_") for family in scrape(cluster).families}
    assert listed == exported | {"expert_tokens"}
