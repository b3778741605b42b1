"""The default rendering's containers, run as local processes. Later tests change the release."""

import json
import re
import signal
from contextlib import closing

import pytest

import kvrelay
from tests.chart.rendering import MONITORED, NAME, of_kind, render
from tests.cluster.harness import SAMPLED, at_once, bits, tokens
from tests.cluster.scraping import get
from tests.deploy.prometheus import Prometheus, promtool
from tests.deploy.release import Release
from tests.tiny_families import save_tiny

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def release(control_plane, pod_network, tmp_path_factory):
    """It has experts, so that it has every metric, and a long context for replies that last."""
    model = save_tiny("mixtral", tmp_path_factory.mktemp("model"))
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 65_536}
    (model / "config.json").write_text(json.dumps(config))
    with Release(control_plane.namespace("pods"), tmp_path_factory.mktemp("node"), model) as own:
        own.apply(
            {"decode": {"env": {"KVRELAY_SPECULATE": "ngram"}}, "monitoring": {"tenants": True}}
        )
        own.node.wait_until_ready(7)
        own.wait_until_routed(4)
        yield own


def test_every_container_passes_its_probes_and_a_request_is_split(release):
    for pod in release.node.pods.values():
        assert all(map(pod.passes, ("startup", "readiness", "liveness"))), pod.name
        assert len(pod.runs) == 1, pod.log
    reply = release.client().generate(tokens(400), **SAMPLED, request_id="first")
    assert (reply.trace.pulled_tokens, reply.trace.fallbacks, reply.reproducible) == (384, 0, True)
    with pytest.raises(kvrelay.Error, match="key"):
        release.client("wrong").generate("Hi")
    router = release.node.of_role("router")[0]
    release.node.wait_for(lambda: '"first"' in router.log, "the request's line")
    for pod in release.node.pods.values():
        assert pod.role == "redis" or all(map(json.loads, pod.log.splitlines()))
        assert router.env["REDIS_PASSWORD"] not in pod.log


def test_network_policies_allow_the_connections_that_are_made(release):
    release.client().generate(tokens(400), **SAMPLED)
    seen = release.assert_policies_allow_every_connection()
    assert seen >= {("router", "decode"), ("decode", "store"), ("store", "redis")}


def test_promtool_accepts_every_services_metrics(release, program):
    program("promtool")
    for role in ("router", "prefill", "decode", "store"):
        status, text = get(release.node.of_role(role)[0].address, 9400, "/metrics")
        assert status == 200 and f'kvrelay_ready{{role="{role}"' in text
        # An endpoint picker's names have a colon, which promtool keeps for recording rules.
        promtool("check", "metrics", stdin=text.replace("vllm:", "vllm_"))


def test_prometheus_answers_the_dashboard_alerts_and_autoscalers(release, launch, program):
    objects, node = render(MONITORED, "pods"), release.node
    prometheus = Prometheus(launch, program, objects, node)
    client = release.client()

    def scraped_twice():
        client.generate(tokens(100) * 4, **SAMPLED)
        return len(prometheus.query("count_over_time(kvrelay_ready[1m]) > 2")) == 6

    node.wait_for(scraped_twice, "samples of every pod")
    (dashboard,) = of_kind(objects, "ConfigMap").values()
    panels = json.loads(dashboard["data"]["kvrelay.json"])["panels"]
    variables = {"$namespace": "pods", "$job": ".*", "$__rate_interval": "1m"}
    drawn = [
        re.sub(r"\$\w+", lambda found: variables[found[0]], target["expr"])
        for panel in panels
        for target in panel.get("targets", ())
    ]
    (rules,) = of_kind(objects, "PrometheusRule").values()
    alerts = [rule["expr"] for group in rules["spec"]["groups"] for rule in group["rules"]]
    scalers = of_kind(objects, "ScaledObject").values()
    scaling = [each["spec"]["triggers"][0]["metadata"]["query"] for each in scalers]
    assert drawn and alerts and len(scaling) == 2
    for expression in (*drawn, *alerts, *scaling):
        selectors = re.findall(r"kvrelay_\w+(?:\{.*?\})?", expression)
        assert selectors and all(map(prometheus.query, selectors)), expression
    for expression in drawn:
        assert prometheus.query(expression.removesuffix(" > 0")), expression
    for expression in alerts:
        assert not prometheus.query(expression), expression
    for expression in scaling:
        assert len(node.wait_for(lambda e=expression: prometheus.query(e), "a value")) == 1


def test_a_deleted_pod_hands_over_its_reply_and_its_successor_gets_traffic(release):
    node, client, prompt = release.node, release.client(), tokens(100)
    options = SAMPLED | {"max_tokens": 3000}
    with closing(client.stream(prompt, **options)) as stream:
        next(stream)
        (busy,) = [
            w for w in client.status()["workers"] if w["role"] == "decode" and w["active_requests"]
        ]
        (old,) = [
            pod for pod in node.of_role("decode") if busy["address"] == f"{pod.address}:50051"
        ]
        node.delete(old)
        *_, last = stream
    assert last.reply.trace.resumes == 1
    assert bits(last.reply) == bits(client.generate(prompt, **options))
    node.wait_for(lambda: old in node.ended, "its end")
    assert old.exit_code == 0, old.log
    node.wait_until_ready(7)
    release.wait_until_routed(4)
    new = f"{node.pods[old.name].address}:50051"
    (new_id,) = [w["id"] for w in client.status()["workers"] if w["address"] == new]
    replies = at_once(
        lambda _: client.generate(tokens(20), max_tokens=200, ignore_eos=True), range(6)
    )
    assert new_id in {reply.trace.decode_worker for reply in replies}


def test_a_frozen_process_fails_its_liveness_probe(release):
    (prefill,) = release.node.of_role("prefill")
    prefill.send_signal(signal.SIGSTOP)
    try:
        assert not prefill.passes("liveness")
    finally:
        prefill.send_signal(signal.SIGCONT)
    assert prefill.passes("liveness")


def test_a_stores_volume_keeps_its_cache_for_the_next_pod(release):
    node, client = release.node, release.client()
    release.wait_until_routed(4)
    client.generate(tokens(400), **SAMPLED)
    (old,) = node.of_role("store")
    node.delete(old)
    node.wait_for(lambda: old in node.ended, "its end")
    assert old.exit_code == 0, old.log
    node.wait_until_ready(7)
    (found,) = re.findall(r"which has ([\d,]+) blocks", node.pods[old.name].log)
    assert int(found.replace(",", "")) >= 24


def test_a_pod_that_is_still_starting_stops_when_it_is_told(release):
    node = release.node
    release.apply({"prefill": {"replicas": 2}})
    starting = node.wait_for(lambda: node.pods.get(f"{NAME}-prefill-1"), "the new pod")
    first = starting.runs[0].popen
    node.wait_for(lambda: starting.send_signal(signal.SIGTERM), "its process")
    assert first.wait(60) == 128 + signal.SIGTERM
    release.apply({"prefill": {"replicas": 1}})
    node.wait_for(lambda: starting in node.ended, "its removal")


def test_helm_test_passes_only_while_requests_are_split(release):
    release.wait_until_routed(4)
    passed, log = release.helm_test()
    assert passed and "prefill-" in log, log
    (prefill,) = release.node.of_role("prefill")
    prefill.send_signal(signal.SIGSTOP)
    passed, log = release.helm_test()
    assert not passed and re.search("had to be recomputed|did not go through prefill", log), log
