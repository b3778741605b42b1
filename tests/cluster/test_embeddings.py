"""Embeddings and reranking through a real cluster."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import pytest

import kvrelay
from tests.cluster.disturbances import frozen
from tests.cluster.harness import ENDLESS, SAMPLED, at_once, bits, run, tokens, wait_for
from tests.cluster.test_cli import assert_one_clear_line
from tests.tiny_encoders import CLS, MAX_TOKENS, SEP, WIDTH, tiny_embedder, tiny_reranker

KEYS = "sk-acme acme\nsk-bolt bolt\nsk-root ops admin\n"
QUERY = "When does the ferry leave?"
TEXTS = [f"Text {number}: " + "the ferry leaves at 7. " * (number % 7) for number in range(60)]
# Work that lasts long enough for a test to break into it.
BULK = [f"{number} " + "long text, " * 30 for number in range(2048)]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    prompts = {"query": "ask: ", "title": "name: "}
    return {
        "embedding_model": tiny_embedder(tmp_path_factory.mktemp("embedder"), prompts=prompts),
        "rerank_model": tiny_reranker(tmp_path_factory.mktemp("reranker")),
        "served_embedding_name": "embedder,text-embedding-3-small",
        "served_rerank_name": "reranker",
    }


@pytest.fixture(scope="module")
def served(module_launch, encoders):
    return module_launch.serve(**encoders)


@pytest.fixture
def cluster(served):
    yield served.wait_until_ready(processes=4)
    served.wait_until_ready(processes=4).wait_until_idle()
    assert "Traceback" not in served.process.log


def encoded(cluster, role):
    return cluster.counters(role)["encoder_tokens.embedding"]


def test_a_vector_is_the_same_alone_in_a_batch_and_beside_replies(cluster):
    client, prompt, before = cluster.client, tokens(300), encoded(cluster, "decode")
    alone = [client.embed(text).vectors[0] for text in TEXTS]
    reply = bits(client.generate(prompt, cache_salt="alone", **SAMPLED))
    calls = [
        lambda: client.embed(TEXTS),
        lambda: client.embed(TEXTS[::-1]),
        lambda: client.generate(prompt, **SAMPLED),
        lambda: client.rerank(QUERY, TEXTS),
    ]
    forwards, backwards, beside, ranking = at_once(lambda call: call(), calls)
    assert forwards.vectors == alone == backwards.vectors[::-1]
    assert forwards.reproducible and not forwards.resumes and not forwards.truncated
    assert np.linalg.norm(alone, axis=1) == pytest.approx(1)
    assert bits(beside) == reply
    for result in ranking.results[::9]:
        (only,) = client.rerank(QUERY, [result.text]).results
        assert only.relevance_score == result.relevance_score
    assert encoded(cluster, "decode") == before < encoded(cluster, "prefill")


def test_openais_client_and_both_of_ours_get_the_same_numbers(cluster):
    wanted = cluster.client.embed(TEXTS[:3])
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none") as client:
        for options in ({}, {"encoding_format": "float"}):
            reply = client.embeddings.create(
                model="text-embedding-3-small", input=TEXTS[:3], **options
            )
            assert [own.embedding for own in reply.data] == wanted.vectors
            assert [own.index for own in reply.data] == [0, 1, 2]
            assert (reply.model, reply.usage.total_tokens) == ("embedder", wanted.prompt_tokens)
        (short,) = client.embeddings.create(model="embedder", input=TEXTS[0], dimensions=8).data
        start = np.array(wanted.vectors[0][:8])
        assert short.embedding == pytest.approx(start / np.linalg.norm(start))
        (by_ids,) = client.embeddings.create(model="embedder", input=[CLS, 4, SEP]).data
        assert [by_ids.embedding] == cluster.client.embed("a").vectors
        listed = [own.id for own in client.models.list()]
        assert listed == ["tiny", "embedder", "text-embedding-3-small", "reranker"]
        assert client.models.retrieve("reranker").max_model_len == MAX_TOKENS

    async def both():
        async with kvrelay.AsyncClient(cluster.target) as client:
            return await client.embed(TEXTS[:3]), await client.rerank(QUERY, TEXTS[:3])

    embeddings, ranking = asyncio.run(both())
    assert embeddings.vectors == wanted.vectors
    assert ranking.results == cluster.client.rerank(QUERY, TEXTS[:3]).results


def test_input_type_chooses_the_checkpoints_prompt(cluster):
    for input_type, prompt in (("query", "ask: "), ("title", "name: "), ("document", "")):
        typed = cluster.client.embed("ferry", input_type=input_type)
        assert typed.vectors == cluster.client.embed(prompt + "ferry").vectors


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank_gives_the_best_first_and_ties_in_order(cluster, path):
    documents = [*TEXTS[:5], {"text": TEXTS[2]}]
    reply = json.loads(cluster.http(path, {"query": QUERY, "documents": documents}).text)
    ranked = [(-own["relevance_score"], own["index"]) for own in reply["results"]]
    assert ranked == sorted(ranked) and len({score for score, _ in ranked}) == 5
    assert all(-1 < score < 0 for score, _ in ranked)
    assert all(
        own["document"]["text"] == [*TEXTS[:5], TEXTS[2]][own["index"]] for own in reply["results"]
    )
    options = {"top_n": 2, "return_documents": False, "sigmoid": False, "model": "reranker"}
    best = json.loads(cluster.http(path, {"query": QUERY, "documents": documents} | options).text)
    assert best["results"] == [
        {"index": index, "relevance_score": pytest.approx(np.log(-score / (1 + score)), abs=1e-4)}
        for score, index in ranked[:2]
    ]


def test_a_text_that_is_too_long_is_cut_and_named_or_else_refused(cluster):
    fits, client = "a " * (MAX_TOKENS - 2), cluster.client
    reply = client.embed([fits, fits + "b", fits + "b " * 2_000_000, "a" + " " * 99_999 + "b"])
    assert reply.truncated == [1, 2, 3]
    assert reply.vectors[0] == reply.vectors[1] == reply.vectors[2]
    assert client.embed([[CLS, *[4] * MAX_TOKENS, SEP]]).vectors == reply.vectors[:1]
    assert client.rerank(QUERY, ["a", fits]).truncated == [1]
    with pytest.raises(kvrelay.ContextLengthError, match=r"input\[1\] does not fit .* 300 tokens"):
        client.embed([fits, fits + "b"], truncate=False)
    with pytest.raises(kvrelay.ContextLengthError, match=r"documents\[0\]"):
        client.rerank(QUERY, [fits], truncate=False)


def test_a_request_may_lower_the_limit_as_vllms_and_coheres_do(cluster):
    client, defaults = cluster.client, {"priority": 0, "add_special_tokens": True}
    body = {"input": ["abc", "a b c d"], "truncate_prompt_tokens": 5} | defaults
    reply = json.loads(cluster.http("/v1/embeddings", body).text)
    assert [own["embedding"] for own in reply["data"]] == client.embed(["abc", "a b c"]).vectors
    assert reply["kvrelay"]["truncated"] == [1]
    by_ids = client.embed([[CLS, 4, 5, 6, 7, SEP]], truncate_prompt_tokens=5)
    assert by_ids.vectors == client.embed("a b c").vectors
    assert client.embed(TEXTS[6] * 3, truncate_prompt_tokens=512).prompt_tokens == MAX_TOKENS
    (wanted,) = client.rerank("q", ["a b"], sigmoid=False).results
    for limit in ({"max_tokens_per_doc": 2}, {"truncate_prompt_tokens": 6}):
        body = {"query": "q", "documents": ["a b c"], "use_activation": False} | limit | defaults
        (found,) = json.loads(cluster.http("/v2/rerank", body).text)["results"]
        assert found["relevance_score"] == wanted.relevance_score


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, 400, "2 special tokens"),
        ("embeddings", {"messages": [{"role": "user"}]}, 400, "messages is not supported"),
        ("rerank", {"query": "a", "documents": ["b"], "max_tokens_per_doc": 0}, 400, "at least 1"),
        ("embeddings", {}, 400, "input: Field required"),
        ("embeddings", {"input": []}, 400, "input must have 1 to 2,048"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "input must have 1 to 2,048"),
        ("embeddings", {"input": ["a", 1]}, 400, "input"),
        ("embeddings", {"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[]]}, 400, "send text"),
        ("embeddings", {"input": [CLS, 9906, SEP]}, 400, "outside the vocabulary"),
        ("embeddings", {"input": [1 << 40]}, 400, "input"),
        ("embeddings", {"input": "a", "dimensions": 1536}, 400, f"from 1 to {WIDTH}"),
        ("embeddings", {"input": "a", "dimensions": 0}, 400, f"from 1 to {WIDTH}"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        ("embeddings", {"input": "a", "input_type": "x"}, 400, "query, document, passage, title"),
        ("embeddings", {"input": "a", "stream": True}, 400, "stream is not supported"),
        ("embeddings", {"input": "a", "model": "tiny"}, 404, "embedding model here is 'embedder'"),
        ("embeddings", b'{"input": "\\ud800"}', 400, "not valid JSON"),
        ("completions", {"prompt": "a", "model": "reranker"}, 404, "is the rerank model"),
        ("rerank", {"query": "a", "documents": []}, 400, "documents must have 1 to 2,048"),
        ("rerank", {"query": "a", "documents": "b"}, 400, "documents"),
        ("rerank", {"documents": ["b"]}, 400, "query: Field required"),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": -1}, 400, "top_n"),
        ("rerank", {"query": "a", "documents": ["b"], "model": "x"}, 404, "'reranker'"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(served, path, body, status, words):
    response = served.http(f"/v1/{path}", body)
    assert response.status == status, response.text
    assert words in json.loads(response.text)["error"]["message"]


def test_the_sdk_refuses_wrong_arguments(served):
    with pytest.raises(kvrelay.InvalidRequestError, match="input"):
        served.client.embed(["a", None])
    with pytest.raises(TypeError, match="top_n"):
        served.client.embed("a", top_n=1)


def test_without_the_models_the_routes_name_their_flags(shared_cluster):
    with pytest.raises(kvrelay.NotFoundError, match="--embedding-model"):
        shared_cluster.client.embed("a")
    response = shared_cluster.http("/v1/rerank", {"query": "a", "documents": ["b"]})
    assert response.status == 404 and "--rerank-model" in response.text


def test_a_wrong_encoder_is_refused_before_anything_starts(tiny_model, encoders, tmp_path):
    done = run(
        "serve", tiny_model, "--rerank-model", encoders["embedding_model"], "--data-dir", tmp_path
    )
    assert_one_clear_line(done, "not a cross-encoder")


def test_a_client_that_leaves_stops_the_work(cluster):
    before, prefill = encoded(cluster, "prefill"), cluster.worker("prefill")
    cancelled = cluster.counters("router")["failures.cancelled"]
    with frozen(prefill):
        with closing(cluster.connect()) as connection:
            connection.request(
                "POST", "/v1/embeddings", json.dumps({"input": BULK}), {"x-request-id": "left"}
            )

            def is_sent():
                records = json.loads(cluster.http("/kvrelay/v1/requests?id=left").text)["requests"]
                return records and records[0]["prefill_worker"]

            wait_for(is_sent, "the first batches")
        wait_for(lambda: "request left" in cluster.process.log, "the request's end")
    cluster.wait_until_idle()
    assert cluster.counters("router")["failures.cancelled"] == cancelled + 1
    assert encoded(cluster, "prefill") - before < len(BULK) * MAX_TOKENS / 10


def test_keys_tenants_and_overload(cluster, launch, encoders):
    (keys := launch.folder / "keys").write_text(KEYS)
    peers = ",".join(cluster.worker(role)["address"] for role in ("prefill", "decode"))
    limits = {"max_queued_requests": 2, "queue_timeout": 0}
    router = launch.router(peers=peers, redis_url="none", api_keys_file=keys, **encoders, **limits)
    wait_for(lambda: router.readiness() == 200, "the router")
    wait_for(lambda: router.process.log.count(" is ready") >= 3, "both workers")

    def post(key, path="/v1/embeddings", body=None):
        return router.http(path, body or {"input": "a"}, {"authorization": f"Bearer {key}"})

    assert post("sk-wrong").status == post("", "/v1/rerank", {"query": "a"}).status == 401
    with kvrelay.Client(router.target) as client, pytest.raises(kvrelay.AuthenticationError):
        client.embed("a")
    with kvrelay.Client(router.target, api_key="sk-acme") as client:
        assert client.embed("a").vectors == cluster.client.embed("a").vectors
    with frozen(cluster.worker("prefill")):
        refused = at_once(post, ["sk-acme"] * 5 + ["sk-bolt"])
    assert all(own.status == 429 and own.getheader("retry-after") for own in refused)
    at_once_refused = ["2 requests are being encoded" in own.text for own in refused]
    assert any(at_once_refused[:5]) and "no worker began to encode" in refused[5].text
    assert post("sk-acme").status == 200
    listed = json.loads(
        router.http("/kvrelay/v1/requests", None, {"authorization": "Bearer sk-root"}).text
    )
    assert {(own["kind"], own["tenant"]) for own in listed["requests"]} == {
        ("embedding", "acme"),
        ("embedding", "bolt"),
    }


def test_status_names_the_workers_that_have_another_encoder(cluster, launch, encoders):
    def problems(router):
        workers = json.loads(router.http("/kvrelay/v1/cluster").text)["workers"]
        return [own["problem"] for own in workers if own["role"] in ("prefill", "decode")]

    other = encoders | {"embedding_model": tiny_embedder(launch.folder / "other", normalize=False)}
    peers = cluster.worker("decode")["address"]
    router = launch.router(peers=peers, redis_url="none", queue_timeout=0, **other)
    wait_for(lambda: router.readiness() == 200, "the router")
    assert problems(router) == ["it does not have this router's --embedding-model"]
    assert problems(cluster) == ["", ""]
    with pytest.raises(kvrelay.UnavailableError, match="--embedding-model"):
        router.client.embed("a")


def test_a_killed_worker_changes_no_vector_and_decode_takes_over(cluster):
    client, texts = cluster.client, BULK[:400]
    wanted, before = client.embed(texts).vectors, encoded(cluster, "decode")
    prefill = cluster.worker("prefill")
    with ThreadPoolExecutor(1) as pool, closing(client.stream(tokens(8), **ENDLESS)) as stream:
        next(stream)  # so that the decode worker encodes between its steps
        os.kill(prefill["pid"], signal.SIGSTOP)
        disturbed = pool.submit(client.embed, texts, request_id="moved")

        def is_sent():
            records = json.loads(cluster.http("/kvrelay/v1/requests?id=moved").text)["requests"]
            return records and records[0]["prefill_worker"]

        try:
            wait_for(is_sent, "the first batches")
        finally:
            os.kill(prefill["pid"], signal.SIGKILL)
        assert disturbed.result().vectors == wanted
    assert disturbed.result().resumes
    assert encoded(cluster, "decode") > before
    wait_for(lambda: cluster.workers("prefill", "ready"), "the new prefill worker")
