"""Keys, tenants, TLS, and the credentials between services."""

import asyncio
import json
import ssl
from contextlib import closing, suppress
from http.client import HTTPSConnection

import grpc
import httpx2
import openai
import psutil
import pytest
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvrelay
from kvrelay.v1 import cluster_pb2, corpus_pb2, decode_pb2, inference_pb2, prefill_pb2, store_pb2
from tests.cluster.certificates import make_certificates
from tests.cluster.corpus_checks import DOCUMENTS, ask
from tests.cluster.harness import (
    HOST,
    KVRELAY,
    SAMPLED,
    Cluster,
    as_flags,
    bits,
    free_port,
    run,
    tokens,
    wait_for,
)
from tests.cluster.test_cli import assert_one_clear_line

KEYS = "sk-acme acme\nsk-acme-2 acme\nsk-bolt bolt\nsk-root ops admin\n"
CODES = grpc.StatusCode


class Guarded(Cluster):
    """Reached over TLS, with an admin key unless another is given."""

    def __init__(self, process, port, grpc_port, authority):
        super().__init__(process, port, grpc_port)
        self.client.close()
        self.authority, self.trust = authority, ssl.create_default_context(cafile=authority)
        self.client = self.client_for("sk-root")

    def client_for(self, key):
        return kvrelay.Client(self.target, timeout=120, api_key=key, tls=self.authority)

    def generate(self, key, prompt, **options):
        with self.client_for(key) as client:
            return client.generate(prompt, **SAMPLED | options)

    def connect(self):
        return HTTPSConnection(HOST, self.port, timeout=120, context=self.trust)

    def status(self):
        return self.client.status()


@pytest.fixture(scope="module")
def certificates(program, tmp_path_factory):
    return make_certificates(program("openssl"), tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.txt").write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def guarded(module_launch, program, certificates, keys_file):
    program("redis-server")
    ports = {"port": free_port(), "grpc_port": free_port()}
    flags = as_flags(
        **ports,
        **dict.fromkeys(("kv_cache_memory", "store_memory"), "64MiB"),
        served_model_name="tiny",
        data_dir=module_launch.folder / "guarded",
        api_keys_file=keys_file,
        ssl_certfile=certificates.certfile,
        ssl_keyfile=certificates.keyfile,
    )
    process = module_launch.start(*KVRELAY, "serve", module_launch.model, *flags)
    with closing(Guarded(process, **ports, authority=certificates.authority)) as cluster:
        yield cluster.wait_until_ready(processes=4)
        cluster.assert_untroubled()
    assert "sk-" not in process.log


def codes_of_every_method(channel, services, key=None):
    metadata, codes = [("authorization", f"Bearer {key}")] if key else [], set()
    for method in (method for service in services for method in service.methods):
        call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        with pytest.raises(grpc.RpcError) as refusal:
            next(call(iter([b""]), metadata=metadata, timeout=60))
        codes.add(refusal.value.code())
    return codes


def services_in(*modules):
    return [each for module in modules for each in module.DESCRIPTOR.services_by_name.values()]


def test_every_grpc_method_of_a_router_needs_a_key(guarded):
    tls = grpc.ssl_channel_credentials(guarded.authority.read_bytes())
    with grpc.secure_channel(guarded.target, tls) as channel:
        for key in (None, "sk-wrong"):
            services = services_in(inference_pb2, cluster_pb2, corpus_pb2)
            assert codes_of_every_method(channel, services, key) == {CODES.UNAUTHENTICATED}
        for_admins = codes_of_every_method(channel, services_in(cluster_pb2), "sk-acme")
        assert for_admins == {CODES.PERMISSION_DENIED}
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING


def test_tenants_share_neither_a_corpus_nor_its_kv(guarded):
    with guarded.client_for("sk-acme") as acme, guarded.client_for("sk-bolt") as bolt:
        acme.corpus.add("own", DOCUMENTS, prepare=True)
        assert bolt.corpus.list() == []
        for use in (bolt.corpus.remove, bolt.corpus.export, lambda name: ask(bolt, name)):
            with pytest.raises(kvrelay.NotFoundError):
                list(use("own"))
        pushed = guarded.counters("store")["pushed_bytes"]
        assert bolt.corpus.add("own", DOCUMENTS[0], prepare=True)[0].outcome == "added"
        assert guarded.counters("store")["pushed_bytes"] > pushed
        assert [len(ask(own, "own", mode="reuse").sources) for own in (acme, bolt)] == [4, 1]


def test_sdk_raises_typed_errors_and_needs_tls(guarded):
    with pytest.raises(kvrelay.AuthenticationError):
        guarded.generate("sk-wrong", "Hi")
    with guarded.client_for("sk-acme") as client, pytest.raises(kvrelay.PermissionDeniedError):
        client.drain(guarded.worker("decode")["id"])
    for tls in (False, True):  # in the clear, and trusting only the public authorities
        client = kvrelay.Client(guarded.target, api_key="sk-acme", tls=tls)
        with client, pytest.raises(kvrelay.UnavailableError):
            client.generate("Hi")

    async def generate():
        options = {"api_key": "sk-acme", "tls": guarded.authority}
        async with kvrelay.AsyncClient(guarded.target, **options) as client:
            return await client.generate("Hi", **SAMPLED)

    assert bits(asyncio.run(generate())) == bits(guarded.generate("sk-acme", "Hi"))


def test_only_health_and_readiness_are_open_over_http(guarded):
    def statuses(key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        paths = ("/health", "/ready", "/v1/models", "/kvrelay/v1/cluster", "/other")
        responses = [guarded.http(path, None, headers) for path in paths]
        responses.append(guarded.http("/v1/completions", {"prompt": "Hi"}, headers))
        return [response.status for response in responses]

    assert statuses(None) == statuses("sk-wrong") == [200, 200, 401, 401, 401, 401]
    assert statuses("sk-acme") == [200, 200, 200, 403, 404, 200]
    assert statuses("sk-root") == [200, 200, 200, 200, 404, 200]


@pytest.mark.parametrize("path", ["/metrics", "/kvrelay/v1/requests"])
def test_metrics_and_recent_requests_need_an_admin_key(guarded, path):
    keys = ("", "sk-acme", "sk-root")
    statuses = [guarded.http(path, None, {"Authorization": f"Bearer {k}"}).status for k in keys]
    assert statuses == [401, 403, 200]


def test_openai_package_and_command_line_take_a_key(guarded):
    def complete(key):
        url, http = f"https://{HOST}:{guarded.port}/v1", httpx2.Client(verify=guarded.trust)
        with openai.OpenAI(base_url=url, api_key=key, http_client=http) as client:
            return client.completions.create(model="tiny", prompt="a private matter")

    assert complete("sk-bolt").usage.completion_tokens
    assert "private matter" not in guarded.process.log
    with pytest.raises(openai.AuthenticationError):
        complete("sk-wrong")
    flags = as_flags(target=guarded.target, ssl_ca_certs=guarded.authority)
    shown = run("status", "--json", *flags, env={"KVRELAY_API_KEY": "sk-root"})
    assert json.loads(shown.stdout)["index"] == "redis"
    assert_one_clear_line(run("status", "--api-key", "sk-bolt", *flags), "admin key")


def test_tenants_get_the_same_reply_and_never_each_others_cache(guarded):
    prompt = tokens(300)
    replies = [guarded.generate(key, prompt) for key in ("sk-acme", "sk-bolt", "sk-acme-2")]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 288]
    assert bits(replies[0]) == bits(replies[1]) == bits(replies[2])


def test_scores_and_choices_use_only_their_own_tenants_cache(guarded):
    prompt, cached = tokens(300), []
    assert guarded.generate("sk-acme", prompt, n=3).trace.prefilled_tokens == 288
    for key in ("sk-bolt", "sk-acme-2"):
        with guarded.client_for(key) as client:
            cached.append(client.score(prompt, "!").usage.cached_tokens)
    assert cached == [0, 288]


def test_keys_file_is_reloaded_and_a_broken_one_changes_nothing(guarded, keys_file):
    def works(key):
        with suppress(kvrelay.AuthenticationError):
            return guarded.generate(key, "Hi")

    assert not works("sk-new")
    keys_file.write_text(KEYS.replace("sk-bolt", "sk-new"))
    wait_for(lambda: works("sk-new"), "the new key")
    assert not works("sk-bolt")
    keys_file.write_text("sk-lonely\n")
    wait_for(lambda: "line 1" in guarded.worker("router")["problem"], "the complaint")
    assert works("sk-new")
    keys_file.write_text(KEYS)
    wait_for(lambda: works("sk-bolt") and not guarded.worker("router")["problem"], "the repair")


def test_with_keys_set_serve_locks_its_inner_ports(guarded):
    for role, module in (("store", store_pb2), ("prefill", prefill_pb2), ("decode", decode_pb2)):
        with grpc.insecure_channel(guarded.worker(role)["address"]) as channel:
            codes = codes_of_every_method(channel, services_in(module, cluster_pb2), "sk-root")
            assert codes == {CODES.UNAUTHENTICATED}
    children = psutil.Process(guarded.process.popen.pid).children()
    (server,) = [child for child in children if child.name().startswith(("redis", "valkey"))]
    (port,) = {each.laddr.port for each in server.net_connections()}
    with redis.Redis(HOST, port, protocol=2) as client, pytest.raises(redis.AuthenticationError):
        client.keys()


def test_services_with_mutual_tls_and_a_token_let_in_only_each_other(
    launch, program, certificates, tmp_path
):
    secrets = certificates.for_cluster() | {"cluster_token": "shared-secret"}
    own = [launch.service(role, **secrets) for role in ("store", "prefill", "decode")]
    strangers = make_certificates(program("openssl"), tmp_path).for_cluster()
    # It trusts our authority, so only our refusal keeps it out.
    forged = strangers | {"cluster_ca_certs": certificates.authority}
    inside, wrong_token, wrong_certificate = (
        launch.router(peers=",".join(own), **secrets | change)
        for change in ({}, {"cluster_token": "guess"}, forged)
    )
    reply = inside.wait_until_ready(processes=4).client.generate(tokens(300), **SAMPLED)
    assert reply.trace.pulled_tokens == 288
    inside.assert_untroubled()
    for outsider, reason in ((wrong_token, "--cluster-token"), (wrong_certificate, "cannot reach")):
        wait_for(outsider.readiness, "the router")
        wait_for(lambda: sum(reason in w["problem"] for w in outsider.workers()) == 3, reason)  # noqa: B023
        assert outsider.readiness() == 503
    assert not any("shared-secret" in log.read_text() for log in launch.folder.glob("*.log"))


def test_redis_may_have_a_password_and_tls(launch, program, certificates):
    port = free_port()
    options = {"tls_cert_file": certificates.certfile, "tls_key_file": certificates.keyfile}
    options |= {"tls_port": port, "port": 0, "tls_auth_clients": "no", "requirepass": "p@ss"}
    server = launch.start(program("redis-server"), *as_flags(bind=HOST, save="", **options))
    wait_for(lambda: "Ready to accept" in server.log, "Redis")
    url = f"rediss://:p%40ss@{HOST}:{port}?ssl_ca_certs={certificates.authority}"
    launch.service("decode", redis_url=url)
    right, wrong = (launch.router(redis_url=own) for own in (url, url.replace("p%40ss", "hunter2")))
    assert right.wait_until_ready().status()["index"] == "redis"
    wait_for(lambda: wrong.readiness() and wrong.status()["index"] == "degraded", "the refusal")
    assert "password" in wrong.process.log
    assert "hunter2" not in wrong.process.log


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"cluster_token": ""}, "--cluster-token is empty"),
        ({"cluster_token": "two words"}, "--cluster-token must"),
        ({"cluster_certfile": "own.pem"}, "give both"),
        ({"cluster_certfile": "own.pem", "cluster_keyfile": "own.key"}, "needs all of"),
        ({"cluster_certfile": "own.pem", "cluster_keyfile": "authority.key"}, "its own key"),
        ({"cluster_certfile": "none.pem", "cluster_keyfile": "own.key"}, "cannot read"),
        ({"redis_url": f"redis://{HOST}:1?colour=red"}, "--redis-url should be"),
    ],
)
def test_unusable_credentials_are_one_line(certificates, tmp_path, settings, pattern):
    flags = as_flags(grpc_port=free_port(), data_dir=tmp_path, **settings)
    assert_one_clear_line(run("store", *flags, cwd=certificates.authority.parent), pattern)


def test_empty_key_does_not_open_the_server(tiny_model, tmp_path):
    flags = as_flags(port=free_port(), grpc_port=free_port(), data_dir=tmp_path)
    assert_one_clear_line(run("serve", tiny_model, *flags, "--api-key", ""), "--api-key is empty")
    unset = run("serve", tiny_model, *flags, env={"KVRELAY_API_KEY": ""})
    assert_one_clear_line(unset, "KVRELAY_API_KEY is empty")
