"""Corpora on a cluster with an embedding model, a rerank model and API keys."""

import asyncio
import json
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import psutil
import pytest

import kvrelay
from tests.cluster.corpus_checks import DOCUMENTS, QUESTION, TEXTS, ask, prose
from tests.cluster.harness import bits, run, wait_for
from tests.tiny_encoders import tiny_embedder, tiny_reranker

KEYS = "sk-acme acme admin\nsk-bolt bolt\n"
FACT = "The spare key hangs behind the boiler."
# Far longer than the embedding model can read, with one fact near its end.
LOG = " ".join([*(f"Entry {prose(n, 5)}" for n in range(30)), FACT, f"Entry {prose(99, 5)}"])
ALL = [*DOCUMENTS, {"id": "logs/水.txt", "text": f"水😀 {LOG}"}]


def with_key(cluster):
    """Has the harness's own calls use an admin key."""
    plain, key = cluster.http, {"Authorization": "Bearer sk-acme"}
    cluster.http = lambda path, body=None, headers=key, method=None: plain(
        path, body, headers, method
    )
    cluster.client.close()
    cluster.client = kvrelay.Client(cluster.target, timeout=120, api_key="sk-acme")
    return cluster.wait_until_ready()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.txt").write_text(KEYS)
    return {
        "embedding_model": tiny_embedder(tmp_path_factory.mktemp("embedder")),
        "rerank_model": tiny_reranker(tmp_path_factory.mktemp("reranker")),
        "api_keys_file": keys,
    }


@pytest.fixture(scope="module")
def shared(module_launch, settings):
    cluster = with_key(module_launch.serve(**settings, wait=False))
    cluster.client.corpus.add("plant", ALL)
    return cluster


@pytest.fixture
def served(shared):
    yield shared
    shared.assert_untroubled()


def call(cluster, method, path, body=None, key="sk-acme"):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    response = cluster.http(f"/v1/corpora{path}", body, headers, method)
    return response.status, json.loads(response.text)


def open_calls(cluster):
    return cluster.worker("router")["active_requests"]


@contextmanager
def suspended(worker):
    (process := psutil.Process(worker["pid"])).suspend()
    try:
        yield
    finally:
        process.resume()


def test_a_sentence_beyond_the_models_limit_finds_its_passage_with_offsets(served):
    best, other = served.client.corpus.search("plant", FACT, selector="embedding", rerank=False)[:2]
    assert (best.id, FACT in best.text, best.start > 0) == (ALL[-1]["id"], True, True)
    assert best.text == ALL[-1]["text"][best.start : best.end]
    assert best.score == 1 > other.score


def test_embedding_scores_are_the_cosines_of_the_models_vectors(served):
    def embed(texts):
        data = json.loads(served.http("/v1/embeddings", {"input": texts}).text)["data"]
        vectors = np.array([own["embedding"] for own in data])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    served.client.corpus.add("short", [{"id": n, "text": prose(n, 4)} for n in range(5)])
    (query,) = embed(["a pump"])
    for source in served.client.corpus.search(
        "short", "a pump", selector="embedding", rerank=False
    ):
        assert source.score == pytest.approx(embed([source.text])[0] @ query, abs=0.01)


def test_the_default_is_hybrid_reranked_and_a_reply_draws_on_what_a_search_finds(served):
    search, question = served.client.corpus.search, QUESTION[0]["content"]
    found = search("plant", question, top=3)
    assert found == search("plant", question, top=3, selector="hybrid", rerank=True)
    assert found != search("plant", question, top=3, rerank=False)
    for mode in ("recompute", "reuse"):
        assert ask(served.client, "plant", top=3, mode=mode).sources == found
    assert search("plant", question, selector="bm25") == search(
        "plant", question, selector="bm25", rerank=False
    )


@pytest.mark.parametrize("selector", ["hybrid", "bm25"])
def test_reranking_gives_the_rerank_models_order_and_looks_past_the_top(served, selector):
    corpus, texts = served.client.corpus, [f"A pump {prose(n, 3)}" for n in range(9)]
    corpus.add("pumps", [{"id": n, "text": text} for n, text in enumerate(texts)])
    body = {"query": "pump", "documents": texts, "top_n": 3}
    wanted = json.loads(served.http("/v1/rerank", body).text)["results"]
    found = corpus.search("pumps", "pump", top=3, selector=selector, rerank=True)
    assert [int(own.id) for own in found] == [own["index"] for own in wanted]
    assert [own.score for own in found] == pytest.approx([own["relevance_score"] for own in wanted])
    plain = corpus.search("pumps", "pump", top=3, selector=selector, rerank=False)
    assert {own.id for own in plain} != {own.id for own in found}


def test_text_added_alone_is_embedded_on_first_use_and_prepare_makes_hybrid_its_default(served):
    corpus = served.client.corpus
    corpus.add("late", ALL[::-1], text_only=True)
    before = corpus.status("late")
    assert (before.selector, before.pending_vectors) == ("bm25", before.passages)
    assert corpus.search("late", FACT, selector="hybrid") == corpus.search("plant", FACT)
    after = corpus.status("late")
    assert (after.selector, after.pending_vectors) == ("bm25", 0)
    corpus.prepare("late", only="vectors")
    after = corpus.status("late")
    assert (after.selector, after.pending_kv) == ("hybrid", after.passages)

    corpus.add("late", {"id": "new", "text": "A new pump."}, text_only=True)
    assert corpus.status("late").selector == "bm25"
    assert corpus.add("late", {"id": "new", "text": "A new pump."})[0].outcome == "unchanged"
    after = corpus.status("late")
    assert (after.selector, after.pending_vectors) == ("hybrid", 0)


def test_an_add_that_is_abandoned_has_stored_its_text_and_changes_no_result(served):
    corpus = served.client.corpus
    with suspended(served.worker("prefill")):
        with closing(served.connect()) as connection:
            body, key = json.dumps({"documents": ALL}), {"Authorization": "Bearer sk-acme"}
            connection.request("POST", "/v1/corpora/cut/documents", body, key)
            wait_for(lambda: "cut" in [own.name for own in corpus.list()], "the text")
            assert corpus.search("cut", "valve", selector="bm25")[0].id == "valve"
            status = corpus.status("cut")
        wait_for(lambda: open_calls(served) == 0, "the add to end")
    served.wait_until_ready(4).wait_until_idle()
    assert (status.selector, status.pending_vectors) == ("hybrid", status.passages)
    assert corpus.status("cut") == status
    assert corpus.search("cut", FACT) == corpus.search("plant", FACT)


def test_http_adds_lists_searches_prepares_and_removes(served):
    documents = [*ALL, {"id": "blank", "text": " "}]
    status, added = call(served, "POST", "/web/documents", {"documents": documents})
    assert (status, [own["outcome"] for own in added["results"]]) == (
        200,
        ["added"] * 5 + ["failed"],
    )
    corpus = served.client.corpus
    assert call(served, "GET", "")[1] == {"corpora": [vars(own) for own in corpus.list()]}
    listed = call(served, "GET", "/web/documents")[1]
    assert listed == {"documents": [*map(vars, corpus.documents("web"))], "next_page_token": None}
    page = call(served, "GET", "/web/documents?text=true&page_token=pump")[1]["documents"]
    assert [(own["id"], own["text"]) for own in page] == [("valve", TEXTS["valve"])]
    found = call(served, "POST", "/web/search", {"query": FACT, "top": 2, "rerank": False})[1]
    assert found["sources"] == [*map(vars, corpus.search("plant", FACT, top=2, rerank=False))]
    prepared = call(served, "POST", "/web/prepare", {"only": ["keys"]})[1]
    assert prepared == call(served, "GET", "/web")[1] == vars(corpus.status("web"))
    assert (prepared["pending_keys"], prepared["pending_kv"]) == (0, prepared["passages"])
    assert call(served, "DELETE", "/web/documents?id=fan&id=logs/%E6%B0%B4.txt")[0] == 200
    assert [own.id for own in corpus.documents("web")] == ["boiler", "pump", "valve"]
    assert call(served, "DELETE", "/web")[0] == 200
    assert call(served, "GET", "/web")[1]["error"]["code"] == "corpus_not_found"


ROUTES = [
    ("GET", "/plant", None),
    ("GET", "/plant/documents", None),
    ("POST", "/plant/search", {"query": "pump"}),
    ("POST", "/plant/prepare", {}),
    ("DELETE", "/plant/documents?id=pump", None),
    ("DELETE", "/plant", None),
]


def test_every_route_needs_a_key_and_sees_only_its_tenants_corpora(served):
    adding = ("POST", "/plant/documents", {"documents": DOCUMENTS[:1]})
    for route in (*ROUTES, adding, ("GET", "")):
        assert {call(served, *route, key=key)[0] for key in (None, "sk-wrong")} == {401}, route
    assert {call(served, *route, key="sk-bolt")[0] for route in ROUTES} == {404}
    assert call(served, "GET", "", key="sk-bolt") == (200, {"corpora": []})
    assert {call(served, *route, key="sk-bolt")[0] for route in (adding, *ROUTES)} == {200}
    assert len(list(served.client.corpus.documents("plant"))) == len(ALL)
    assert served.http("/v1/corpora/plant", headers={"x-api-key": "sk-acme"}).status == 200


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/plant/search", {}, 400, "query: Field required"),
        ("POST", "/plant/search", {"query": " "}, 400, "query is empty"),
        ("POST", "/plant/search", {"query": "a", "top": 257}, 400, "top must be from 1 to 256"),
        ("POST", "/plant/search", {"query": "a", "top": 1 << 40}, 400, "top: "),
        ("POST", "/plant/search", {"query": "a", "selector": "best"}, 400, "selector must be"),
        ("POST", "/plant/search", {"query": "a", "k": 1}, 400, "k is not supported"),
        ("POST", "/absent/search", {"query": "a"}, 404, "no corpus 'absent'"),
        ("POST", "/a%20b/search", {"query": "a"}, 400, "name must be"),
        ("POST", "/plant/prepare", {"only": ["all"]}, 400, "only may have only"),
        ("POST", "/plant/documents", b"{", 400, "not valid JSON"),
        ("POST", "/plant/documents", {"documents": []}, 400, "must have 1 to 10,000"),
        ("POST", "/plant/documents", {"documents": DOCUMENTS[:1] * 10_001}, 400, "1 to 10,000"),
        ("POST", "/plant/documents", {"documents": [{"id": "a"}]}, 400, "documents.0.text"),
        ("POST", "/plant/documents?prepare=true", {"documents": ALL}, 400, "not a parameter"),
        (
            "POST",
            "/plant/documents",
            {"documents": ALL, "prepare": True, "text_only": True},
            400,
            "text_only cannot",
        ),
        ("GET", "/plant/documents?text=yes", None, 400, "text must be true or false"),
        ("DELETE", "/plant/documents", None, 400, "id must name a document"),
        ("DELETE", "/plant/documents?id=pump&id=x", None, 404, "no document 'x'"),
        ("DELETE", "/plant?id=pump", None, 400, "id is not a parameter"),
        ("DELETE", "/plant", {"ids": ["pump"]}, 400, "body must be empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_calls_are_refused_by_name(served, method, path, body, status, words):
    got, answer = call(served, method, path, body)
    assert (got, words in answer["error"]["message"]) == (status, True), answer
    assert len(list(served.client.corpus.documents("plant"))) == len(ALL)


@pytest.mark.parametrize(
    ("method", "path", "body", "limit"),
    [
        ("POST", "/plant/documents", {"documents": DOCUMENTS[:1]}, 4),
        ("POST", "/plant/prepare", {"only": ["vectors"]}, 4),
        ("POST", "/plant/search", {"query": "pump"}, 64),
        ("GET", "/plant", None, 64),
    ],
)
def test_a_tenants_calls_are_limited_and_end_when_their_clients_leave(
    served, method, path, body, limit
):
    with suspended(served.worker("store")):
        with ExitStack() as stack:
            for _ in range(limit):
                connection = stack.enter_context(closing(served.connect()))
                key = {"Authorization": "Bearer sk-acme"}
                connection.request(method, f"/v1/corpora{path}", body and json.dumps(body), key)
            wait_for(lambda: open_calls(served) == limit, "the calls to begin")
            status, answer = call(served, method, path, body)
            assert (status, "from one tenant" in answer["error"]["message"]) == (429, True)
        wait_for(lambda: open_calls(served) == 0, "the calls to end", 20)
    served.wait_until_ready(4)
    assert call(served, method, path, body)[0] == 200


def test_async_client_searches_and_prepares(served):
    async def main():
        async with kvrelay.AsyncClient(served.target, api_key="sk-acme") as client:
            await client.corpus.add("async", ALL, text_only=True)
            await client.corpus.prepare("async", on_progress=(shares := []).append)
            assert (shares == sorted(shares), shares[0] < shares[-1] == 1) == (True, True)
            with pytest.raises(kvrelay.InvalidRequestError, match="wrong type"):
                await client.corpus.search("async", FACT, top="4")
            return await client.corpus.status("async"), await client.corpus.search("async", FACT)

    status, found = asyncio.run(main())
    assert (status.pending_vectors, status.pending_keys, status.pending_kv) == (0, 0, 0)
    assert found == served.client.corpus.search("plant", FACT)


def test_command_line_filters_prepares_and_shows_passages_with_offsets(served, tmp_path):
    def corpus(*words, env=None):
        flags = ("--target", served.target, "--api-key", "sk-acme")
        done = run("corpus", *words, *flags, cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    for name in ("a.md", "b.txt", "old.md"):
        (tmp_path / name).write_text(f"The \x1b[1mpump\nis in {name}.")
    words = ("--include", "*.md", "--exclude", "old.*", "--text-only")
    assert corpus("add", "cli", ".", *words) == "cli: 1 added\n"
    assert corpus("prepare", "cli", "--only", "vectors").splitlines() == [
        "cli: 1 passages; the default selector is hybrid",
        "vectors (for embedding and hybrid): ready",
        "keys (for keys and fusion): 1 pending",
        "kv (for --mode reuse): 1 pending",
    ]
    shown = corpus("search", "cli", "pump", env={"PYTHONIOENCODING": "ascii"}).split()[1:]
    assert shown == ["a.md", "[0:24]", "The", r"\ufffd[1mpump", "is", "in", "a.md."]
    lines = corpus("search", "plant", FACT, "--json", "--top", 2, "--rerank", "off").splitlines()
    wanted = served.client.corpus.search("plant", FACT, top=2, rerank=False)
    assert [kvrelay.Source(**json.loads(line)) for line in lines] == wanted


@pytest.mark.slow
def test_a_corpus_outlasts_restarts_with_no_embedding_model_and_with_another(
    launch, settings, served, tmp_path
):
    def restart(last, **models):
        if last:
            last.assert_untroubled()
            last.process.popen.terminate()
            last.process.popen.wait(60)
        return launch.serve(data_dir=tmp_path / "data", **models)

    cluster = restart(None)
    cluster.client.corpus.add("plant", ALL)
    by_words = cluster.client.corpus.search("plant", FACT)

    cluster = restart(cluster, embedding_model=settings["embedding_model"])
    corpus = cluster.client.corpus
    assert corpus.search("plant", FACT) == by_words
    assert {own.outcome for own in corpus.add("plant", ALL)} == {"unchanged"}
    by_both = corpus.search("plant", FACT)
    assert by_both == served.client.corpus.search("plant", FACT, rerank=False)
    reply = ask(cluster.client, "plant", mode="reuse", selector="fusion")
    assert bits(reply) == bits(ask(served.client, "plant", mode="reuse", selector="fusion"))

    (other := tmp_path / "other").mkdir()
    cluster = restart(cluster, embedding_model=tiny_embedder(other, seed=1))
    corpus = cluster.client.corpus
    assert (corpus.search("plant", FACT), corpus.status("plant").pending_vectors > 0) == (
        by_words,
        True,
    )
    assert corpus.search("plant", FACT, selector="hybrid") not in (by_words, by_both)

    cluster = restart(cluster, embedding_model=settings["embedding_model"])
    status = cluster.client.corpus.status("plant")
    assert (status.pending_vectors, status.pending_keys, status.pending_kv) == (0, 0, 0)
    assert cluster.client.corpus.search("plant", FACT) == by_both
    assert bits(ask(cluster.client, "plant", mode="reuse", selector="fusion")) == bits(reply)
    cluster.assert_untroubled()
