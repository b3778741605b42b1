"""Two models in one release, run as local processes. Later tests change the release."""

import shutil

import pytest

import kvrelay
from tests.chart.rendering import MONITORED, NAME, merged, of_kind, render
from tests.cluster.harness import SAMPLED, bits, tokens
from tests.cluster.scraping import Scrape, get
from tests.deploy.prometheus import Prometheus
from tests.deploy.release import Release
from tests.tiny_families import save_tiny

pytestmark = pytest.mark.timeout(900)

# The second model gets to its workers' own volume by an init container.
COPY = {
    "name": "copy",
    "image": "busybox",
    "command": ["cp", "-r", "/models/.", "/own"],
    "volumeMounts": [
        {"name": "stock", "mountPath": "/models"},
        {"name": "own", "mountPath": "/own"},
    ],
}
WITH_THE_COPY = {
    "initContainers": [COPY],
    "extraVolumes": [{"name": "own", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "own", "mountPath": "/own"}],
}
VALUES = {
    "model": {"servedName": "chat", "cache": {"existingClaim": "hub"}},
    "moreModels": {
        "coder": {
            "name": "/own/coder",
            "servedName": "coder",
            "maxModelLen": 450,
            "router": {"queueTimeout": 5},
            "prefill": WITH_THE_COPY,
            "decode": WITH_THE_COPY,
        }
    },
    "extraVolumes": [{"name": "stock", "persistentVolumeClaim": {"claimName": "stock"}}],
    "extraVolumeMounts": [{"name": "stock", "mountPath": "/stock", "readOnly": True}],
    "envFrom": [{"secretRef": {"name": "tuning"}}],
    "serviceAccount": {"create": True},
    "router": {"replicas": 1, "allowedModelPaths": ["/stock"]} | WITH_THE_COPY,
    "decode": {"replicas": 1},
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The folder of the claim `stock`."""
    folder = tmp_path_factory.mktemp("node") / "stock"
    (folder / "coder").mkdir(parents=True)
    save_tiny("qwen3", folder / "coder")
    return folder


@pytest.fixture(scope="module")
def release(control_plane, pod_network, stock, tiny_model):
    namespace = control_plane.namespace("models")
    namespace.add_secret("tuning", {"KVRELAY_MAX_NUM_SEQS": "7"})
    with Release(namespace, stock.parent, tiny_model) as own:
        own.apply(VALUES)
        own.node.wait_until_ready(7)
        own.wait_until_routed(5)
        yield own


def test_each_model_answers_from_its_own_pods_as_it_does_alone(release, launch, stock, tiny_model):
    client, prompt = release.client(), tokens(400)
    workers = {worker["id"]: worker for worker in client.status()["workers"]}
    for model, key, folder in (("chat", "", tiny_model), ("coder", "coder-", stock / "coder")):
        reply = client.generate(prompt, model=model, **SAMPLED)
        assert (reply.model, reply.trace.pulled_tokens, reply.trace.fallbacks) == (model, 384, 0)
        for role in ("prefill", "decode"):
            worker = workers[getattr(reply.trace, f"{role}_worker")]
            assert worker["address"] == release.node.pods[f"{NAME}-{key}{role}-0"].target
            assert worker["max_num_seqs"] == 7
        alone = launch.serve(folder, prefill_workers=0, store_nodes=0).client
        assert bits(reply) == bits(alone.generate(prompt, **SAMPLED))
    with pytest.raises(kvrelay.InvalidRequestError, match="450"):
        client.generate(tokens(460), model="coder")
    assert all(len(pod.runs) == 1 for pod in release.node.pods.values())
    assert ("decode", "store") in release.assert_policies_allow_every_connection()


def test_a_shared_claim_gets_one_download(release, tiny_model):
    assert release.sent["model.safetensors"] == (tiny_model / "model.safetensors").stat().st_size


def test_an_endpoint_picker_finds_its_gauges_without_a_key_and_nobody_a_tenants_name(release):
    (router,) = release.node.of_role("router")
    samples = Scrape(get(router.address, 9400, "/metrics")[1]).samples
    assert not any("tenant" in sample.labels for sample in samples)
    assert sorted(sample.name for sample in samples if sample.name.startswith("vllm:")) == [
        "vllm:cache_config_info",
        "vllm:kv_cache_usage_perc",
        "vllm:lora_requests_info",
        "vllm:num_requests_running",
        "vllm:num_requests_waiting",
    ]


def test_prometheus_tells_the_models_apart(release, launch, program):
    objects, node = render(merged(VALUES, MONITORED), "models"), release.node
    prometheus = Prometheus(launch, program, objects, node)
    node.wait_for(lambda: len(prometheus.query("kvrelay_ready")) == 6, "samples of every pod")
    for name, scaler in of_kind(objects, "ScaledObject").items():
        query = scaler["spec"]["triggers"][0]["metadata"]["query"]
        ((labels, _),) = prometheus.query(query[query.index("kvrelay_") : query.index("}") + 1])
        assert labels["pod"] == f"{name}-0"
    assert {own["model"] for own, _ in prometheus.query("kvrelay_model_info")} == {"chat", "coder"}
    (rules,) = of_kind(objects, "PrometheusRule").values()
    assert not any(prometheus.query(rule["expr"]) for rule in rules["spec"]["groups"][0]["rules"])


def test_an_update_restarts_no_pod_and_an_upgrade_to_other_weights_overrides_it(release, stock):
    node, client = release.node, release.client()
    for name in ("updated", "upgraded"):
        save_changed(stock / "coder", stock / name)

    def fingerprint():
        return client.generate("Hi", model="coder", max_tokens=1).system_fingerprint

    seen, pods = [fingerprint()], dict(node.pods)
    with pytest.raises(kvrelay.Error, match="--allowed-model-paths"):
        client.update_weights("/own/coder", model="coder")
    client.update_weights("/stock/updated", model="coder")
    seen.append(fingerprint())
    assert node.pods == pods and all(len(pod.runs) == 1 for pod in pods.values())

    release.apply({"moreModels": {"coder": {"name": "/stock/upgraded"}}})
    node.wait_for(lambda: len(node.ended) == 3, "the old router and workers to end")
    assert [pod.exit_code for pod in node.ended] == [0] * 3, [pod.log for pod in node.ended]
    node.wait_until_ready(7)
    release.wait_until_routed(5)
    client = release.client()
    assert len({*seen, fingerprint()}) == 3
    assert client.status()["models"][1]["path"] == "/stock/upgraded"


def save_changed(source, target):
    """A copy of a model, with a last weight that depends on the copy's name."""
    weights = shutil.copytree(source, target) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + bytes([len(target.name), 0x3C]))


def test_helm_test_covers_each_model_and_one_model_is_served_without_the_other(release):
    node = release.node
    passed, log = release.helm_test()
    assert passed and {"chat", "coder"} <= set(log.splitlines()), log
    path = release.namespace.path(f"statefulsets/{NAME}-coder-decode", "apps")
    release.namespace.plane.succeed("PATCH", path, {"spec": {"replicas": 0}})
    release.wait_until_routed(4)
    passed, log = release.helm_test()
    assert not passed and "chat" in log.splitlines(), log
    assert log.splitlines()[-1].startswith("coder: "), log
    assert node.of_role("router")[0].passes("readiness")
