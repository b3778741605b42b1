"""LoRA adapters in a cluster where nothing fails."""

import json
import os
import re
from functools import partial

import pytest

import kvrelay
from tests.cluster.adapter_checks import PROMPT, adapters, ask, copy_of, in_memory  # noqa: F401
from tests.cluster.disturbances import LONG_REPLY
from tests.cluster.harness import SAMPLED, at_once, bits, new_salt, run, wait_for

# ruff: noqa: F811 (`adapters` is a fixture)

CHAT = [{"role": "user", "content": "Hello"}]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def shared(module_launch, adapters):
    modules = f"a={adapters / 'a'},b={adapters / 'b'}"
    return module_launch.serve(lora_modules=modules, allowed_lora_paths=adapters)


@pytest.fixture
def cluster(shared):
    yield shared
    shared.assert_untroubled()


@pytest.fixture(scope="module")
def alone(shared):
    return {name: ask(shared, name) for name in ("tiny", "a", "b")}


def listed(cluster):
    return {card["id"]: card for card in json.loads(cluster.http("/v1/models").text)["data"]}


def test_each_adapter_has_its_own_name_fingerprint_and_reply(cluster, alone):
    assert [reply.model for reply in alone.values()] == list(alone)
    assert len({tuple(reply.token_ids) for reply in alone.values()}) == 3
    base, _, text = alone["tiny"].system_fingerprint.partition("-")
    assert base == cluster.worker("decode")["system_fingerprint"]
    digests = {own["name"]: own["digest"] for own in cluster.status()["adapters"]}
    for name in "ab":
        assert alone[name].system_fingerprint == f"{base}.{digests[name][:16]}-{text}"
        assert listed(cluster)[name]["parent"] == "tiny"
        assert json.loads(cluster.http(f"/v1/models/{name}").text) == listed(cluster)[name]
    assert next(iter(listed(cluster))) == "tiny" and "parent" not in listed(cluster)["tiny"]


def test_a_reply_is_the_same_beside_other_adapters(cluster, alone):
    names = [*alone] * 4
    for name, reply in zip(names, at_once(lambda name: ask(cluster, name), names), strict=True):
        assert bits(reply) == bits(alone[name])


def test_an_adapter_reuses_its_own_blocks_and_no_others(cluster, alone):
    salt = new_salt()
    for cached in (0, 288):
        for name in alone:
            reply = ask(cluster, name, cache_salt=salt)
            assert bits(reply) == bits(alone[name])
            assert reply.usage.cached_tokens == cached
            assert reply.trace.prefilled_tokens == 288 - cached


def test_scoring_and_choices_use_the_adapter(cluster, alone):
    reply = alone["a"]
    score = cluster.client.score(PROMPT, reply.token_ids, model="a", logprobs=3)
    assert (score.model, score.system_fingerprint) == ("a", reply.system_fingerprint)
    assert score.logprobs == reply.logprobs
    assert cluster.client.score(PROMPT, reply.token_ids, logprobs=3).logprobs != reply.logprobs

    body = {"model": "a", "prompt": [PROMPT + reply.token_ids] * 2, "echo": True, "n": 2}
    answer = cluster.http("/v1/completions", body | {"logprobs": 0, "max_tokens": 1})
    for choice in json.loads(answer.text)["choices"]:
        echoed = choice["logprobs"]["token_logprobs"][len(PROMPT) : -1]
        assert echoed == pytest.approx([own.logprob for own in reply.logprobs], rel=1e-6)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 8}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 8}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}),
    ],
)
def test_every_dialect_chooses_it_by_model(cluster, path, body):
    def answer(model):
        return cluster.http(path, body | {"model": model, "temperature": 0})

    before = cluster.counters("router")["adapter_requests.b"]
    assert json.loads(answer("b").text)["model"] == "b"
    assert cluster.counters("router")["adapter_requests.b"] == before + 1
    assert answer("nobody").status == 404
    assert cluster.http("/tokenize", {"model": "b", "prompt": "Hi"}).status == 200
    assert cluster.http("/detokenize", {"model": "b", "tokens": [1]}).status == 200
    assert cluster.http("/detokenize", {"model": "nobody", "tokens": [1]}).status == 404


def test_the_routes_load_replace_and_unload(cluster, adapters, alone):
    first, second = ({"lora_name": "org/x", "lora_path": str(adapters / own)} for own in "ab")
    assert cluster.http(LOAD, first).text == "Success: LoRA adapter 'org/x' added successfully."
    assert bits(ask(cluster, "org/x")) == bits(alone["a"])
    refused = cluster.http(LOAD, second)
    assert refused.status == 400 and "load_inplace" in refused.text
    assert bits(ask(cluster, "org/x")) == bits(alone["a"])
    assert cluster.http(LOAD, second | {"load_inplace": True}).status == 200
    assert bits(ask(cluster, "org/x")) == bits(alone["b"])

    removed = cluster.http(UNLOAD, {"lora_name": "org/x"})
    assert removed.text == "Success: LoRA adapter 'org/x' removed successfully."
    assert cluster.http(UNLOAD, {"lora_name": "org/x"}).status == 404
    assert "org/x" not in listed(cluster)
    with pytest.raises(kvrelay.NotFoundError):
        ask(cluster, "org/x")
    assert bits(ask(cluster, "b")) == bits(alone["b"])


def test_a_reply_ends_on_the_version_that_it_began_with(cluster, adapters):
    client, options = cluster.client, LONG_REPLY | {"max_tokens": 1000}
    digest = client.load_lora_adapter("moving", copy_of(adapters, "c", "moving"))["digest"]
    expected = ask(cluster, "moving", **options)
    chunks = client.stream(PROMPT, model="moving", **options)
    next(chunks)
    client.load_lora_adapter("moving", copy_of(adapters, "a", "moving"), load_inplace=True)
    assert ask(cluster, "moving").system_fingerprint != expected.system_fingerprint
    client.unload_lora_adapter("moving")
    *_, last = chunks
    assert bits(last.reply) == bits(expected)
    wait_for(lambda: digest not in in_memory(cluster, "decode")[0], "its memory to be freed")


def test_a_refused_adapter_changes_nothing(cluster, adapters, alone, tmp_path):
    def edited(name, **changes):
        config = copy_of(adapters, "b", name) / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return config.parent

    def with_weights(name, make):
        (weights := edited(name) / "adapter_model.safetensors").unlink()
        make(weights)
        return weights.parent

    data = (adapters / "b/adapter_model.safetensors").read_bytes()
    outside = edited("outside").rename(tmp_path / "outside")
    (adapters / "link").symlink_to(outside)
    linked = with_weights("linked", lambda path: path.symlink_to(outside / path.name))
    other = data.replace(b"layers.2.", b"layers.7.")
    refusals = {
        edited("dora", use_dora=True): (400, "use_dora"),
        with_weights("cut", lambda path: path.write_bytes(data[:-9])): (400, "damaged"),
        with_weights("other", lambda path: path.write_bytes(other)): (400, "layers.7"),
        with_weights("pipe", os.mkfifo): (400, "not a plain file"),
        adapters / "absent": (404, "no such folder"),
        outside: (403, "--allowed-lora-paths"),
        adapters / os.path.relpath(outside, adapters): (403, "--allowed-lora-paths"),
        adapters / "link": (403, "symbolic link"),
        linked: (403, "symbolic link"),
        "test/open": (403, "--allowed-lora-paths"),
        "": (400, "lora_path"),
    }
    before = cluster.status()["adapters"]
    for path, (status, cause) in refusals.items():
        body = {"lora_name": "a", "lora_path": str(path), "load_inplace": True}
        answer = cluster.http(LOAD, body)
        assert (answer.status, cause in answer.text) == (status, True), answer.text
    for name in ("tiny", "", "a b"):
        with pytest.raises(kvrelay.InvalidRequestError) as refusal:
            cluster.client.load_lora_adapter(name, adapters / "b")
        assert refusal.value.field == "lora_name"
    assert cluster.status()["adapters"] == before
    assert bits(ask(cluster, "a")) == bits(alone["a"])


def test_passages_are_recomputed_for_an_adapter_and_never_reused(cluster):
    cluster.client.corpus.add("notes", {"id": "one", "text": "It is under the mat. " * 8})
    corpus = {"name": "notes", "documents": ["one"]}
    question = partial(ask, cluster, prompt="Where?")
    base, own = (question(name, corpus=corpus) for name in ("tiny", "a"))
    assert own.sources == base.sources and own.token_ids != base.token_ids
    with pytest.raises(kvrelay.InvalidRequestError, match="cannot be reuse with an adapter"):
        question("a", corpus=corpus | {"mode": "reuse"})


def test_status_and_metrics_show_adapters(cluster, alone):
    shown = run("status", "--target", cluster.target).stdout
    assert re.search(r"adapter a: \S+ \(\w{16}\), in the memory of . of 2 workers", shown)
    before = cluster.counters("router")["adapter_requests.a"]
    run("generate", "Hi", "--max-tokens", 1, "--adapter", "a", "--target", cluster.target)
    assert cluster.counters("router")["adapter_requests.a"] == before + 1
    metrics = cluster.http("/metrics").text
    for series in (
        r'adapter_requests_total\{adapter="a"',
        r'adapters\{role="router"',
        r'adapters_in_memory\{role="decode"',
        r'adapter_used_bytes\{role="prefill"',
    ):
        assert re.search(rf"^kvrelay_{series}.*\}} [1-9]", metrics, re.M), series


def test_a_batch_may_mix_adapters_and_notices_one_that_changed(cluster, adapters, alone, tmp_path):
    cluster.client.load_lora_adapter("batched", adapters / "a")
    bodies = [SAMPLED | {"model": name, "prompt": PROMPT} for name in ("tiny", "batched", "b")]
    (lines := tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(b)}\n" for b in bodies))
    command = "batch", lines, "-o", tmp_path / "out.jsonl", "--target", cluster.target
    for _ in range(2):
        done = run(*command)
        assert done.returncode == 0 and "system_fingerprint" not in done.stderr, done.stderr
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    texts = [result["response"]["body"]["choices"][0]["text"] for result in results]
    assert texts == [reply.text for reply in alone.values()]
    cluster.client.load_lora_adapter("batched", adapters / "b", load_inplace=True)
    assert "system_fingerprint of 'batched' is now" in run(*command).stderr


def test_receipt_finds_its_adapter_by_the_fingerprint(cluster):
    own, other = (ask(cluster, name, return_receipt=True) for name in "ab")
    result = cluster.client.verify(own)
    assert (result.reproduced, result.model) == (True, "a")
    claim = own.receipt | {"system_fingerprint": other.system_fingerprint}
    assert not cluster.client.verify(claim).reproduced
