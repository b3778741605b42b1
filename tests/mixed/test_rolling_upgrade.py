"""A cluster of old and new processes replies as a cluster of the last release does."""

import json
import os
import signal

import psutil
import pytest

import kvrelay
from tests.cluster.corpus_checks import DOCUMENTS, QUESTION, ask
from tests.cluster.harness import SAMPLED, at_once, bits, new_salt, tokens
from tests.pictures import chat, noise

ROLES = ("router", "prefill", "store", "decode")
ALL_OLD = dict.fromkeys(ROLES, "old")
MIXES = {
    f"{odd}-{role}": dict.fromkeys(ROLES, usual) | {role: odd}
    for odd, usual in (("new", "old"), ("old", "new"))
    for role in ROLES
}

PROMPT = tokens(500, seed=1)
PROMPT_BLOCK_TOKENS = 496
SHAPED = {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2, "logit_bias": {9: 2.5}}
OPTIONS = [
    SAMPLED,
    SAMPLED | {"temperature": 0},
    SAMPLED | SHAPED,
    SAMPLED | {"n": 3},
    {"seed": 3, "logprobs": 0, "structured_outputs": {"regex": "[a-z ]{9}"}},
]
LONG_REPLY = SAMPLED | {"max_tokens": 3000, "logprobs": 0}


def start_cluster(launch, commands, versions, model=None, redis_url=None):
    """One process for each role. Without Redis the router is given the others' addresses."""
    index = {"redis_url": redis_url or "none"}
    addresses = [
        launch.service(role, model, command=commands[versions[role]], **index) for role in ROLES[1:]
    ]
    peers = {} if redis_url else {"peers": ",".join(addresses)}
    # By default a router skips prefill for some prompts, depending on its load.
    settings = {"min_prefill_tokens": 1, **index, **peers}
    cluster = launch.router(model, command=commands[versions["router"]], **settings)
    cluster.wait_until_ready(processes=len(ROLES))
    for role, version in versions.items():
        command_line = psutil.Process(cluster.worker(role)["pid"]).cmdline()
        assert (commands["old"][0] in command_line) == (version == "old")
    return cluster


def outcome(reply):
    """What a client must not be able to tell apart between versions."""
    return [bits(choice) for choice in reply.choices], reply.system_fingerprint


def assert_no_traceback(launch):
    for log in launch.folder.glob("*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()


def generations(cluster):
    def generate(options):
        return cluster.client.generate(PROMPT, cache_salt=new_salt(), **options)

    replies = at_once(generate, OPTIONS)
    for reply in replies:
        assert reply.trace.prefilled_tokens == PROMPT_BLOCK_TOKENS
        assert reply.trace.pulled_tokens >= PROMPT_BLOCK_TOKENS
    body = {"messages": QUESTION, "max_tokens": 12, "seed": 1, "logprobs": True}
    over_http = json.loads(cluster.http("/v1/chat/completions", body).text)
    (choice,) = over_http["choices"]
    # Only these fields, since a later version may add others.
    said = choice["message"]["content"], choice["logprobs"]["content"], choice["finish_reason"]
    return [*map(outcome, replies), (said, over_http["system_fingerprint"])]


def scores(cluster):
    salt = new_salt()
    cluster.client.generate(PROMPT, cache_salt=salt, max_tokens=1)
    cached, cold = (
        cluster.client.score(PROMPT, " and so on", logprobs=3, cache_salt=cache_salt)
        for cache_salt in (salt, new_salt())
    )
    assert (cached.usage.cached_tokens, cold.usage.cached_tokens) == (PROMPT_BLOCK_TOKENS, 0)
    return [(score.logprobs, score.system_fingerprint) for score in (cached, cold)]


def corpus_answers(cluster):
    cluster.client.corpus.add("manual", DOCUMENTS)
    reused, recomputed = (ask(cluster.client, "manual", mode=m) for m in ("reuse", "recompute"))
    assert reused.usage.cached_tokens > 200 > recomputed.usage.cached_tokens
    by_keys = ask(cluster.client, "manual", selector="keys", top=2)
    # The release gives no offsets.
    return [
        (outcome(reply), [(source.id, source.score, source.text) for source in reply.sources])
        for reply in (reused, recomputed, by_keys)
    ]


def picture_reply(cluster):
    messages = chat("Compare ", noise(seed=1), " with ", noise(30, 90, seed=2), "?")
    return cluster.client.generate(messages, **SAMPLED)


@pytest.fixture(scope="module")
def released(module_launch, commands):
    return start_cluster(module_launch, commands, ALL_OLD)


@pytest.fixture(scope="module")
def released_picture_reply(module_launch, commands, family_model):
    return picture_reply(start_cluster(module_launch, commands, ALL_OLD, family_model("idefics3")))


@pytest.mark.parametrize("index", ["redis", "embedded"])
@pytest.mark.parametrize("mix", MIXES)
def test_mixed_cluster_replies_as_the_release_does(launch, program, commands, released, mix, index):
    url = launch.redis(program("redis-server")) if index == "redis" else None
    cluster = start_cluster(launch, commands, MIXES[mix], redis_url=url)
    assert cluster.status()["index"] == index
    for work in (generations, scores, corpus_answers):
        assert work(cluster) == work(released), work.__name__
    cluster.assert_untroubled()
    assert_no_traceback(launch)


def test_comparison_notices_other_numerics(launch, commands, released):
    decode = launch.service("decode", command=commands["new"], kv_cache_dtype="int8")
    cluster = launch.router(command=commands["old"], peers=decode).wait_until_ready()
    ours, theirs = (outcome(c.client.generate(PROMPT, **SAMPLED)) for c in (cluster, released))
    assert ours[0] != theirs[0]
    assert ours[1] != theirs[1]


@pytest.mark.parametrize("mix", MIXES)
def test_mixed_cluster_sees_pictures_as_the_release_does(
    launch, commands, family_model, released_picture_reply, mix
):
    cluster = start_cluster(launch, commands, MIXES[mix], family_model("idefics3"))
    reply = picture_reply(cluster)
    assert outcome(reply) == outcome(released_picture_reply)
    assert reply.trace.pulled_tokens == released_picture_reply.trace.pulled_tokens > 0
    assert cluster.counters("decode")["encoded_tiles"] == 0
    cluster.assert_untroubled()
    assert_no_traceback(launch)


@pytest.mark.parametrize(("writer", "reader"), [("old", "new"), ("new", "old")])
def test_corpus_added_through_one_version_is_reused_through_the_other(
    launch, commands, released, writer, reader
):
    first = start_cluster(launch, commands, dict.fromkeys(ROLES, writer))
    first.client.corpus.add("manual", DOCUMENTS, prepare=True)
    workers = [launch.service(role, command=commands[reader]) for role in ("prefill", "decode")]
    peers = ",".join([first.worker("store")["address"], *workers])
    second = launch.router(command=commands[reader], peers=peers).wait_until_ready(len(ROLES))
    reply = ask(second.client, "manual", mode="reuse")
    released.client.corpus.add("manual", DOCUMENTS)
    expected = ask(released.client, "manual", mode="reuse")
    assert outcome(reply) == outcome(expected)
    assert reply.usage.cached_tokens == expected.usage.cached_tokens > 200
    second.assert_untroubled()
    assert_no_traceback(launch)


def test_old_store_is_searched_by_words_and_says_what_needs_an_upgrade(launch, commands):
    corpus = start_cluster(launch, commands, MIXES["old-store"]).client.corpus
    outcomes = [corpus.add("manual", DOCUMENTS)[0].outcome for _ in range(2)]
    assert outcomes == ["added", "unchanged"]
    assert corpus.search("manual", "valve")[0].id == "valve"
    for use in (corpus.status, corpus.prepare):
        with pytest.raises(kvrelay.ServerError, match="older release; upgrade it"):
            use("manual")


def test_old_router_answers_from_a_corpus_that_has_only_its_text(launch, commands, released):
    new = start_cluster(launch, commands, dict.fromkeys(ROLES, "new"))
    new.client.corpus.add("manual", DOCUMENTS)
    peers = ",".join(new.worker(role)["address"] for role in ROLES[1:])
    old = launch.router(command=commands["old"], peers=peers).wait_until_ready(len(ROLES))
    released.client.corpus.add("manual", DOCUMENTS)
    for mode in ("recompute", "reuse"):
        ours, theirs = (ask(own.client, "manual", mode=mode) for own in (old, released))
        assert outcome(ours) == outcome(theirs)
    with pytest.raises(kvrelay.InvalidRequestError, match="add their documents again"):
        ask(old.client, "manual", selector="keys")
    assert corpus_answers(old) == corpus_answers(released)
    assert new.client.corpus.status("manual").pending_keys == 0


@pytest.mark.parametrize("router", ["old", "new"])
@pytest.mark.parametrize(("lost", "successor"), [("old", "new"), ("new", "old")])
def test_reply_goes_on_with_a_decode_worker_of_the_other_version(
    launch, commands, released, router, lost, successor
):
    versions = dict.fromkeys(ROLES, lost) | {"router": router}
    cluster = start_cluster(launch, commands, versions)
    worker = cluster.worker("decode")
    for number, chunk in enumerate(cluster.client.stream(PROMPT, **LONG_REPLY)):
        if number == 100:
            os.kill(worker["pid"], signal.SIGKILL)
            port = worker["address"].rpartition(":")[2]
            launch.service("decode", command=commands[successor], grpc_port=port)
        reply = chunk.reply
    assert outcome(reply) == outcome(released.client.generate(PROMPT, **LONG_REPLY))
    assert (reply.trace.resumes, reply.trace.fallbacks) == (1, 0)
    assert reply.trace.decode_worker != worker["id"]
    assert reply.trace.pulled_tokens >= 2 * PROMPT_BLOCK_TOKENS  # once by each decode worker
    assert_no_traceback(launch)
