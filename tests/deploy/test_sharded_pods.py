"""Sharded workers, an external Redis and the operator's own secrets, run as local processes."""

import json
import re
import secrets

import pytest

from tests.chart.rendering import NAME, OWN_SECRETS, merged
from tests.cluster.certificates import make_certificates
from tests.cluster.harness import KVRELAY, SAMPLED, as_flags, bits, free_port, tokens
from tests.cluster.scraping import Scrape, get
from tests.deploy.release import Release
from tests.deploy.sandbox import GATEWAY
from tests.tiny_families import save_tiny

pytestmark = pytest.mark.timeout(900)

VALUES = {
    "redis": {"externalSecret": "redis"},
    "router": {"replicas": 1},
    "prefill": {"tensorParallelSize": 2},
    "decode": {"tensorParallelSize": 2, "ranksPerPod": 1},
}


@pytest.fixture(scope="module")
def release(control_plane, pod_network, module_launch, program, tmp_path_factory):
    namespace, port, password = control_plane.namespace("ranks"), free_port(), secrets.token_hex()
    flags = as_flags(bind=GATEWAY, port=port, requirepass=password, save="")
    module_launch.start(program("redis-server"), *flags)
    own = make_certificates(program("openssl"), module_launch.folder)
    files = {"tls.crt": own.certfile, "tls.key": own.keyfile, "ca.crt": own.authority}
    namespace.add_secret("tls", {name: path.read_text() for name, path in files.items()})
    namespace.add_secret("redis", {"url": f"redis://:{password}@{GATEWAY}:{port}"})
    namespace.add_secret("keys", {"api-key": "sk-root", "cluster-token": secrets.token_hex()})
    namespace.add_secret("tenants", {"keys": "sk-shop shop\n"})
    namespace.add_secret("hub", {"token": "hf_test"})
    model = save_tiny("mixtral", tmp_path_factory.mktemp("model"))
    with Release(namespace, tmp_path_factory.mktemp("node"), model) as own:
        own.apply(merged(OWN_SECRETS, VALUES))
        own.node.wait_until_ready(7)
        own.wait_until_routed(4)
        yield own


def test_ranks_find_each_other_and_serve_as_one_worker(release):
    assert all(len(pod.runs) == 1 and pod.passes("liveness") for pod in release.node.pods.values())
    reply = release.client("sk-shop").generate(tokens(400), **SAMPLED)
    assert (reply.trace.pulled_tokens, reply.trace.fallbacks) == (384, 0)
    assert release.client("sk-root").status()["index"] == "redis"
    assert ("decode", "decode") in release.assert_policies_allow_every_connection()


def test_a_pod_of_two_ranks_downloads_the_model_once(release):
    (prefill,) = release.node.of_role("prefill")
    assert all(f"rank {rank} has layers" in prefill.log for rank in (0, 1)), prefill.log
    assert all(map(json.loads, prefill.log.splitlines()))
    # Once for it, and once for each of the four pods of one rank.
    assert (
        release.sent["model.safetensors"]
        == 5 * (release.model / "model.safetensors").stat().st_size
    )


def test_ranks_leave_no_port_open_but_grpc_and_metrics(release):
    for pod in release.node.of_role("decode"):
        assert pod.sandbox.listening_ports() == {50051, 9400}, pod.name


@pytest.mark.parametrize(
    ("flags", "last_words"),
    [
        (["--rank=0"], "NCCL checks no credentials.*--insecure"),
        (["--rank=1"], "NCCL checks no credentials.*--insecure"),
        (["--rank=0", "--insecure"], "rank 1 did not join"),
    ],
)
def test_opening_nccl_to_the_network_takes_insecure(pod_network, launch, flags, last_words):
    env = {"KVRELAY_CLUSTER_TOKEN": secrets.token_hex(), "KVRELAY_CUDA_ON_CPU": "1"}
    own = as_flags(host=GATEWAY, grpc_port=free_port(), backend="cuda", kv_cache_memory="8MiB")
    group = as_flags(group_address=f"{GATEWAY}:{free_port()}", group_timeout=1)
    shape = as_flags(pipeline_parallel_size=2, max_model_len=256)
    process = launch.start(*KVRELAY, "decode", launch.model, *own, *group, *shape, *flags, env=env)
    assert process.popen.wait(400) == 1
    assert re.search(last_words, process.log.splitlines()[-1]), process.log


def test_metrics_count_a_worker_once_and_its_experts_by_rank(release):
    def scrape(*names):
        pods = (release.node.pods[f"{NAME}-{name}"] for name in names)
        return Scrape("".join(get(pod.address, 9400, "/metrics")[1] for pod in pods))

    def ranks():
        samples = scrape("decode-0", "decode-1").samples
        return {s.labels["rank"] for s in samples if "expert" in s.labels and s.value}

    release.client("sk-shop").generate(tokens(20), **SAMPLED)
    release.node.wait_for(lambda: ranks() == {"0", "1"}, "both ranks' counts")
    shard = scrape("decode-rank1-0")
    assert (shard("ready", role="shard"), shard("active_requests")) == (1, 0)
    assert shard("memory_allocated_bytes") > 0


def test_an_upgrade_replaces_one_worker_at_a_time_and_changes_no_reply(release):
    node, client, prompt = release.node, release.client("sk-shop"), tokens(100)
    admin, expected = release.client("sk-root"), bits(client.generate(prompt, **SAMPLED))
    release.apply({"decode": {"env": {"KVRELAY_MAX_NUM_SEQS": 64}}})

    def is_done():
        assert bits(client.generate(prompt, **SAMPLED)) == expected
        workers = [w for w in admin.status()["workers"] if w["role"] == "decode"]
        sizes = [worker["max_num_seqs"] for worker in workers if worker["state"] == "ready"]
        assert sizes, "no decode worker was ready"
        pods = [pod for pod in node.of_role("decode") if "KVRELAY_MAX_NUM_SEQS" in pod.env]
        return sizes == [64, 64] and sum(pod.is_ready for pod in pods) == 4

    node.wait_for(is_done, "the upgrade", pause=1)
    assert [pod.exit_code for pod in node.ended] == [0] * 4, [pod.log for pod in node.ended]


def test_a_deleted_pod_of_two_ranks_drains_and_comes_back(release):
    node = release.node
    (old,) = node.of_role("prefill")
    node.delete(old)
    node.wait_for(lambda: old in node.ended, "its end")
    assert old.exit_code == 0 and "is draining" in old.log, old.log
    node.wait_until_ready(7)
    release.wait_until_routed(4)
    assert release.client("sk-shop").generate(tokens(400), **SAMPLED).trace.prefilled_tokens == 384
