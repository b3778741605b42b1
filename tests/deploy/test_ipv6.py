"""Networks that have IPv6 alone."""

import json
import secrets
from contextlib import closing

import pytest

import kvrelay
from common.cluster.addresses import join_address
from tests.cluster.harness import KVRELAY, SAMPLED, as_flags, bits, tokens, wait_for
from tests.cluster.scraping import get
from tests.deploy.release import Release
from tests.deploy.sandbox import IPV6, Sandbox

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def host(pod_network):
    with closing(Sandbox(IPV6, 250)) as sandbox:
        yield sandbox


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::", "[::]"])
def test_a_wildcard_is_reached_over_ipv6_and_advertises_that_address(host, launch, wildcard):
    flags = as_flags(host=wildcard, metrics_port=9400, store_memory="8MiB", store_disk=0)
    env = {"KVRELAY_CLUSTER_TOKEN": secrets.token_hex()}
    store = launch.start(*host.enter, *KVRELAY, "store", *flags, env=env)
    wait_for(lambda: "is ready on" in store.log or store.popen.poll(), "the store")
    assert f"is ready on [{host.address}]:50051" in store.log
    assert get(host.address, 9400, "/ready")[0] == 200


def test_the_images_command_serves_both_apis(host, launch):
    flags = as_flags(host="0.0.0.0", prefill_workers=0, store_nodes=0, kv_cache_memory="8MiB")
    command = (*host.enter, *KVRELAY, "serve", launch.model, *flags)
    serve = launch.start(*command, env={"KVRELAY_API_KEY": "sk-root"})
    wait_for(lambda: "ready in" in serve.log or serve.popen.poll(), "serve", 240)
    assert get(host.address, 8000, "/ready")[0] == 200, serve.log
    with kvrelay.Client(join_address(host.address, 50051), api_key="sk-root") as client:
        assert client.generate("Hi", max_tokens=2).token_ids


def test_the_chart_becomes_ready_and_splits_a_request_among_shards(
    control_plane, pod_network, launch, tmp_path
):
    # Of three ranks, the last finds the second only by the address that it advertises.
    values = {"router": {"replicas": 1}, "decode": {"replicas": 1, "pipelineParallelSize": 3}}
    with Release(control_plane.namespace("ipv6"), tmp_path, launch.model, IPV6) as release:
        release.apply(values)
        release.node.wait_until_ready(7)
        release.wait_until_routed(3)
        for pod in release.node.pods.values():
            assert len(pod.runs) == 1 and pod.passes("liveness"), pod.log
        (router,) = release.node.of_role("router")
        assert json.loads(get(router.address, 8000, "/ready")[1]) == {"ready": True}
        client, prompt = release.client(), tokens(400)
        reply = client.generate(prompt, **SAMPLED)
        assert (reply.trace.pulled_tokens, reply.trace.fallbacks) == (384, 0)
        assert bits(reply) == bits(client.generate(prompt, **SAMPLED))
        assert client.status()["index"] == "redis"
        seen = release.assert_policies_allow_every_connection()
        assert seen >= {("decode", "decode"), ("decode", "store"), ("store", "redis")}
        passed, log = release.helm_test()
        assert passed, log
