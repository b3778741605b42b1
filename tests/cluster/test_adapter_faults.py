"""LoRA adapters while processes come and go, and within a worker's limits."""

import os
import signal
from contextlib import ExitStack, closing

import grpc
import pytest

import kvrelay
from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from tests.cluster.adapter_checks import PROMPT, adapters, ask, copy_of, in_memory  # noqa: F401
from tests.cluster.disturbances import LONG_REPLY, busy_decode
from tests.cluster.harness import (
    ENDLESS,
    HOST,
    at_once,
    bits,
    free_port,
    tokens,
    wait_for,
)
from tests.cluster.mock_hub import COMMIT, mock_hub

# ruff: noqa: F811 (`adapters` is a fixture)

ROOM_FOR_TWO = "250kB"


def kill(worker):
    os.kill(worker["pid"], signal.SIGKILL)


def test_adapters_reach_late_workers_and_other_routers_and_outlive_them(launch, adapters):
    """On the embedded index, so there is nothing but the processes themselves."""
    late_port = free_port()
    peers = f"{launch.service('decode')},{HOST}:{late_port}"
    one, other = (launch.router(peers=peers, allowed_lora_paths=adapters) for _ in range(2))
    first = one.wait_until_ready().workers("decode")[0]
    other.wait_until_ready()
    for name in "abab":  # no wait between a change and the other router's next request
        digest = one.client.load_lora_adapter("x", adapters / name, load_inplace=True)["digest"]
        assert digest[:16] in ask(other, "x").system_fingerprint
    expected = ask(other, "x", **LONG_REPLY)

    launch.service("decode", grpc_port=late_port)
    chunks = other.client.stream(PROMPT, model="x", **LONG_REPLY)
    next(chunks)
    kill(first)
    one.process.close()
    *_, last = chunks
    assert bits(last.reply) == bits(expected) and last.reply.trace.resumes == 1

    wait_for(lambda: other.workers("decode", "ready")[0]["adapter_cache"]["catalog"], "the catalog")
    other.process.close()
    third = launch.router(peers=peers).wait_until_ready()
    assert bits(ask(third, "x", **LONG_REPLY)) == bits(expected)
    with pytest.raises(kvrelay.PermissionDeniedError, match="--allowed-lora-paths"):
        third.client.load_lora_adapter("y", adapters / "a")


@pytest.mark.slow
def test_a_new_router_that_has_heard_from_no_worker_does_not_deny_an_adapter(launch, adapters):
    peers = launch.service("decode")
    first = launch.router(peers=peers, allowed_lora_paths=adapters).wait_until_ready()
    first.client.load_lora_adapter("x", adapters / "a")
    expected, pid = ask(first, "x"), first.workers("decode")[0]["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        second = launch.router(peers=peers, allowed_lora_paths=adapters)
        wait_for(lambda: second.readiness() == 503, "the second router")
        with pytest.raises(kvrelay.UnavailableError, match="has yet to hear"):
            ask(second, "x")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert bits(ask(second.wait_until_ready(), "x")) == bits(expected)
    with pytest.raises(kvrelay.NotFoundError):
        ask(second, "y")


@pytest.mark.slow
def test_a_reply_keeps_its_version_through_a_kill_after_its_files_changed(launch, adapters):
    cluster = launch.serve(decode_workers=2, allowed_lora_paths=adapters).wait_until_ready(5)
    cluster.client.load_lora_adapter("x", copy_of(adapters, "a", "killed"))
    expected = ask(cluster, "x", **LONG_REPLY | {"max_tokens": 6000})
    cluster.wait_until_idle()
    chunks = cluster.client.stream(PROMPT, model="x", **LONG_REPLY | {"max_tokens": 6000})
    next(chunks)
    cluster.client.load_lora_adapter("x", copy_of(adapters, "b", "killed"), load_inplace=True)
    kill(busy_decode(cluster))
    *_, last = chunks
    assert bits(last.reply) == bits(expected) and last.reply.trace.resumes == 1


@pytest.mark.slow
def test_a_reply_resumes_on_its_own_version_or_not_at_all(launch, adapters):
    cluster = launch.serve(prefill_workers=0, store_nodes=0, allowed_lora_paths=adapters)
    cluster.client.load_lora_adapter("x", copy_of(adapters, "a", "resumed"))
    expected = ask(cluster, "x", logprobs=None)

    def resume(model, fingerprint=expected.system_fingerprint):
        request = GenerateRequest(model=model, prompt_token_ids=PROMPT)
        sampling = request.sampling
        sampling.max_tokens, sampling.temperature, sampling.seed = 24, 0.9, 7
        sampling.ignore_eos, request.resume.system_fingerprint = True, fingerprint
        request.resume.choices.add(token_ids=expected.token_ids[:5])
        with grpc.insecure_channel(cluster.target) as channel:
            try:
                return [
                    t for own in InferenceStub(channel).Generate(request) for t in own.token_ids
                ]
            except grpc.RpcError as error:
                return error.details()

    cluster.client.load_lora_adapter("x", adapters / "b", load_inplace=True)
    assert resume("x") == expected.token_ids[5:]
    cluster.client.unload_lora_adapter("x")  # so the worker has to read it again
    copy_of(adapters, "c", "resumed")
    assert "its files have changed" in resume("x")
    copy_of(adapters, "a", "resumed")
    assert resume("x") == expected.token_ids[5:]
    assert "another `model`" in resume("tiny")
    cluster.client.load_lora_adapter("y", adapters / "b")
    assert "no longer served" in resume("y")
    assert "another `model`" in resume("y", ask(cluster, "tiny").system_fingerprint)


@pytest.mark.slow
def test_eviction_and_preemption_change_no_reply(launch, adapters):
    modules = ",".join(f"{name}={copy_of(adapters, name, f'evicted-{name}')}" for name in "abc")
    cluster = launch.serve(
        lora_modules=modules, lora_memory=ROOM_FOR_TWO, kv_cache_memory="1MiB", queue_timeout=10
    )
    options = {"prompt": tokens(200, seed=1), "max_tokens": 900, "logprobs": 0}
    expected = {name: bits(ask(cluster, name, **options)) for name in "abc"}
    digests = {own["name"]: own["digest"] for own in cluster.status()["adapters"]}
    assert in_memory(cluster, "decode") == [{digests["b"], digests["c"]}]
    names = list("abc" * 3)
    replies = at_once(lambda name: bits(ask(cluster, name, **options)), names)
    assert replies == [expected[name] for name in names]
    counters = cluster.counters("decode")
    assert counters["adapter_evictions"] > 2 and counters["preemptions"]
    cluster.assert_untroubled()

    ask(cluster, "b"), ask(cluster, "c")
    copy_of(adapters, "b", "evicted-a")
    problem = "no worker can load the adapter 'a': its files have changed"
    with pytest.raises(kvrelay.ServerError, match=problem):
        ask(cluster, "a")
    with pytest.raises(kvrelay.ServerError, match=problem):
        cluster.client.score(PROMPT, model="a")
    assert bits(ask(cluster, "b", **options)) == expected["b"]


@pytest.mark.slow
def test_a_request_waits_while_the_adapters_in_use_fill_the_budget(launch, adapters):
    modules = ",".join(f"{name}={adapters / name}" for name in "abc")
    cluster = launch.serve(
        prefill_workers=0, lora_modules=modules, lora_memory=ROOM_FOR_TWO, queue_timeout=1
    )
    with ExitStack() as streams:
        for name in "ab":
            next(streams.enter_context(closing(cluster.client.stream("Hi", model=name, **ENDLESS))))
        with pytest.raises(kvrelay.OverloadedError):
            ask(cluster, "c")
        assert ask(cluster, "tiny").token_ids
        cache = cluster.worker("decode")["adapter_cache"]
        assert len(cache["digests"]) == 2 and cache["bytes_used"] <= cache["bytes_total"]
    assert ask(cluster, "c").model == "c"
    cluster.assert_untroubled()


@pytest.mark.slow
def test_a_worker_that_cannot_read_it_leaves_the_request_to_one_that_has_it(launch, adapters):
    late_port = free_port()
    peers = f"{launch.service('decode')},{HOST}:{late_port}"
    cluster = launch.router(peers=peers, allowed_lora_paths=adapters, routing="round-robin")
    cluster.wait_until_ready().client.load_lora_adapter("x", copy_of(adapters, "a", "gone"))
    expected = ask(cluster, "x")
    (adapters / "gone").rename(adapters / "elsewhere")
    launch.service("decode", grpc_port=late_port)
    cluster.wait_until_ready(processes=3)
    assert all(bits(ask(cluster, "x")) == bits(expected) for _ in range(4))
    assert "cannot load its adapter" in cluster.process.log


@pytest.mark.slow
def test_speculation_and_quantised_colocated_serving_give_one_reply(launch, adapters):
    options = {"lora_modules": f"a={adapters / 'a'}", "quantization": "q8_0"}
    split = launch.serve(**options)
    drafting = launch.serve(prefill_workers=0, speculate=launch.model, **options)
    for temperature in (0, 0.9):
        one, other = (
            ask(own, "a", temperature=temperature, max_tokens=300) for own in (split, drafting)
        )
        assert bits(one) == bits(other) != bits(ask(split, "tiny", temperature=temperature))
    assert drafting.counters("decode")["speculation_drafted_tokens"]


@pytest.mark.slow
def test_an_admin_loads_from_the_hub_and_a_tenant_may_only_use_it(launch, adapters, tmp_path):
    (keys := tmp_path / "keys").write_text("sk-tenant app\nsk-admin ops admin\n")
    with mock_hub(adapters / "a") as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        cluster = launch.serve(
            env=env | {"KVRELAY_LORA_MODULES": f"local={adapters / 'a'}", "no_proxy": HOST},
            api_keys_file=keys,
            allowed_lora_paths="hf:test",
            wait=False,
        )
        wait_for(lambda: cluster.readiness() == 200, "/ready")
        with (
            kvrelay.Client(cluster.target, api_key="sk-tenant") as tenant,
            kvrelay.Client(cluster.target, api_key="sk-admin") as admin,
        ):
            with pytest.raises(kvrelay.PermissionDeniedError, match="admin"):
                tenant.load_lora_adapter("x", "test/open")
            with pytest.raises(kvrelay.PermissionDeniedError, match="admin"):
                tenant.unload_lora_adapter("local")
            for path in ("/v1/load_lora_adapter", "//v1/unload_lora_adapter/"):
                body = {"lora_name": "local"}
                assert cluster.http(path, body).status == 401
                assert cluster.http(path, body, {"x-api-key": "sk-tenant"}).status == 403
            with pytest.raises(kvrelay.NotFoundError, match="test/absent"):
                admin.load_lora_adapter("x", "test/absent")
            assert admin.load_lora_adapter("x", "test/open")["revision"] == COMMIT
            one, other = (tenant.generate("Hi", model=own, max_tokens=1) for own in ("x", "local"))
            assert one.system_fingerprint == other.system_fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"lora_memory": "50kB"}, "exceed --lora-memory"),
        ({"pipeline_parallel_size": 2}, "a sharded worker cannot run adapters"),
    ],
)
def test_serve_stops_with_the_cause_if_it_cannot_load_a_module(launch, adapters, flags, cause):
    modules = f"a={adapters / 'a'}"
    process = launch.serve(prefill_workers=0, lora_modules=modules, wait=False, **flags).process
    assert process.popen.wait(120) == 1
    assert cause in process.log.splitlines()[-1] and "Traceback" not in process.log
