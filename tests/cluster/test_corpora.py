"""Corpora as their users see them, on a cluster in which nothing goes wrong."""

import asyncio
import json

import pytest

import kvrelay
from tests.cluster.corpus_checks import (
    DOCUMENTS,
    QUESTION,
    TEXTS,
    ask,
    assert_reuse_is_right,
    prose,
)
from tests.cluster.harness import SAMPLED, at_once, bits, new_salt, run


@pytest.fixture(scope="module")
def plant(shared_cluster):
    assert {r.outcome for r in shared_cluster.client.corpus.add("plant", DOCUMENTS)} == {"added"}
    return "plant"


def test_documents_are_added_skipped_replaced_listed_exported_and_removed(cluster):
    corpus, long = cluster.client.corpus, "\n\n".join(prose(n, 25) + " 水é" for n in range(12))
    bad = [{"id": "blank", "text": " "}, {"id": "a\nb", "text": "t"}]
    shares = []
    results = corpus.add(
        "life",
        [DOCUMENTS[0], *bad, {"id": "long", "text": long}],
        prepare=True,
        on_progress=lambda done, _: shares.append(done),
    )
    assert [result.outcome for result in results] == ["added", "failed", "failed", "added"]
    assert "no text" in results[1].detail
    assert (shares == sorted(shares), shares[-1], len(shares) > 3) == (True, 1, True)
    assert [(own.id, own.passages) for own in corpus.documents("life")] == [
        ("long", 4),
        ("pump", 1),
    ]
    assert [own.text for own in corpus.export("life")] == [long, TEXTS["pump"]]
    parts = ask(cluster.client, "life", documents=["long"]).sources
    assert all(part.text.endswith("é\n\n") for part in parts[:-1])
    assert [long[part.start : part.end] for part in parts] == [part.text for part in parts]

    computed = cluster.counters("prefill")["computed_tokens"]
    assert corpus.add("life", {"id": "long", "text": long}, prepare=True)[0].outcome == "unchanged"
    assert cluster.counters("prefill")["computed_tokens"] == computed
    assert corpus.add("life", kvrelay.Document(id="long", text="Short."))[0].outcome == "replaced"
    assert kvrelay.CorpusInfo(name="life", documents=2, tokens=199, problem=None) in corpus.list()

    with pytest.raises(kvrelay.NotFoundError, match="no document 'other'"):
        corpus.remove("life", ["pump", "other"])
    with pytest.raises(kvrelay.InvalidRequestError):
        corpus.remove("life", [])
    corpus.remove("life", "pump")
    left = ask(cluster.client, "life", query="The short pump").sources
    assert [source.text for source in left] == ["Short."]
    corpus.remove("life")
    with pytest.raises(kvrelay.NotFoundError, match="no corpus 'life'"):
        ask(cluster.client, "life")


def test_recompute_is_the_reply_to_the_chosen_text_with_the_best_last(cluster, plant):
    reply = ask(cluster.client, plant, top=2)
    assert [source.id for source in reply.sources] == ["valve", "pump"]
    assert reply.sources[0].score > reply.sources[1].score > 0
    assert (reply.approximate, reply.reproducible) == (False, True)
    passages, question = f"{TEXTS['pump']}\n\n{TEXTS['valve']}\n\n", QUESTION[0]["content"]
    chat = [{"role": "user", "content": passages + question}]
    assert bits(reply) == bits(cluster.client.generate(chat, **SAMPLED))
    named = ask(cluster.client, plant, question, documents=["pump", "valve"])
    assert bits(named) == bits(cluster.client.generate(passages + question, **SAMPLED))


@pytest.mark.parametrize("mode", ["recompute", "reuse"])
def test_passages_that_match_no_word_are_not_sources(cluster, plant, mode):
    reply = ask(cluster.client, plant, "Zebras?", mode=mode)
    assert (list(reply.sources), reply.approximate) == ([], False)
    assert bits(reply) == bits(cluster.client.generate("Zebras?", **SAMPLED))
    matching = ask(cluster.client, plant, "Zebras, boiler?", mode=mode).sources
    assert [source.id for source in matching] == ["boiler"]


def test_a_special_tokens_name_in_a_document_stays_text(cluster, plant):
    reply = ask(cluster.client, plant, "?", documents=["fan"])
    assert reply.usage.prompt_tokens == len(f"{TEXTS['fan']}\n\n?") + 1


def test_reuse_computes_little_and_its_blocks_pass_for_no_others(cluster, plant):
    salt = new_salt()
    exact, reused, again = (
        ask(cluster.client, plant, salt=salt, mode=mode) for mode in ("recompute", "reuse", "reuse")
    )
    assert (reused.approximate, reused.reproducible, reused.sources) == (True, True, exact.sources)
    assert reused.logprobs != exact.logprobs
    assert 0 < reused.trace.prefilled_tokens < exact.trace.prefilled_tokens / 4
    assert reused.trace.decode_prompt_tokens <= 16
    assert (bits(again), again.trace.prefilled_tokens) == (bits(reused), 0)
    assert bits(ask(cluster.client, plant, salt=salt)) == bits(exact)


def test_reuse_with_every_token_recomputed_equals_recompute(cluster, plant):
    reused = ask(cluster.client, plant, mode="reuse", recompute_tokens=512)
    assert bits(reused) == bits(ask(cluster.client, plant))


def test_reuse_is_exact_where_a_passage_was_encoded_and_the_same_in_a_batch(cluster):
    assert_reuse_is_right(cluster)


@pytest.mark.parametrize("selector", ["keys", "fusion"])
def test_a_documents_own_text_selects_it(cluster, plant, selector):
    for name in ("pump", "boiler"):
        best, other = ask(
            cluster.client, plant, selector=selector, query=TEXTS[name], top=2
        ).sources
        assert (best.id, best.score > other.score) == (name, True)


def test_keys_and_kv_are_computed_on_first_use_to_the_bits_that_preparing_gives(cluster):
    def work():
        counts = (
            cluster.counters("prefill") + cluster.counters("decode") + cluster.counters("store")
        )
        return counts["computed_tokens"], counts["pushed_bytes"]

    def pending():
        return (status := corpus.status("lazy")).pending_keys, status.pending_kv

    corpus, salt = cluster.client.corpus, new_salt()
    documents = [{"id": own["id"], "text": f"{salt} {own['text']}"} for own in DOCUMENTS]
    cluster.wait_until_idle()
    before = work()
    corpus.add("lazy", documents)
    assert (work(), pending(), corpus.status("lazy").pending_vectors) == (before, (4, 4), None)
    first = ask(cluster.client, "lazy", mode="reuse", top=2)
    assert (first.approximate, first.trace.fallbacks, pending()) == (True, 0, (2, 2))
    by_keys = corpus.search("lazy", "The pump", selector="fusion")
    assert pending() == (0, 2)
    at_the_same_time = at_once(lambda _: ask(cluster.client, "lazy", mode="reuse"), range(3))

    corpus.add("eager", documents[::-1], prepare=True)
    assert corpus.status("eager").pending_kv == corpus.status("eager").pending_keys == 0
    assert corpus.search("eager", "The pump", selector="fusion") == by_keys
    assert bits(ask(cluster.client, "eager", mode="reuse", top=2)) == bits(first)
    expected = bits(ask(cluster.client, "eager", mode="reuse"))
    assert all(bits(reply) == expected for reply in at_the_same_time)
    with pytest.raises(kvrelay.InvalidRequestError, match="no --embedding-model"):
        corpus.prepare("lazy", only="vectors")


def test_a_first_use_of_keys_stores_no_kv_until_the_corpus_is_prepared(cluster):
    def pushed():
        return cluster.counters("store")["pushed_bytes"]

    corpus = cluster.client.corpus
    corpus.add("light", [{"id": n, "text": f"{new_salt()} {prose(n, 3)}"} for n in range(300)])
    cluster.wait_until_idle()
    before = pushed()
    assert len(corpus.search("light", "pump", selector="keys", top=256)) == 256
    assert pushed() == before
    corpus.prepare("light")
    assert (pushed() > before, corpus.status("light").pending_kv) == (True, 0)


def test_only_as_many_passages_as_fit_are_taken(cluster, plant):
    def sources(room, **corpus):
        options = {"corpus": {"name": plant, **corpus}, "stop_token_ids": list(range(256))}
        return cluster.client.generate(QUESTION, max_tokens=131_072 - room, **options).sources

    assert [source.id for source in sources(400)] == ["valve"]
    for room, corpus in ((100, {}), (400, {"documents": ["pump", "valve"]})):
        with pytest.raises(kvrelay.ContextLengthError, match="room for"):
            sources(room, **corpus)


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"corpus": {"name": "absent"}}, 404, "no corpus 'absent'"),
        ({"corpus": {"name": "plant", "documents": ["x"]}}, 404, "no document 'x'"),
        ({"corpus": {"name": "../plant"}}, 400, "corpus.name must"),
        ({"corpus": {}}, 400, "corpus.name must"),
        ({"corpus": {"name": "plant", "top": 0}}, 400, "corpus.top must"),
        ({"corpus": {"name": "plant", "top": "4"}}, 400, "corpus has the wrong type"),
        ({"corpus": {"name": "plant", "mode": "fast"}}, 400, "corpus.mode must"),
        ({"corpus": {"name": "plant", "selector": "hybrid"}}, 400, "no --embedding-model"),
        ({"corpus": {"name": "plant", "rerank": True}}, 400, "no --rerank-model"),
        ({"corpus": {"name": "plant", "k": 1}}, 400, "k is not supported"),
        ({"corpus": {"name": "plant", "top": 1, "documents": ["fan"]}}, 400, "cannot be used"),
        ({"corpus": "plant", "prompt": [1, 2]}, 400, "not token ids"),
        ({"corpus": "plant", "echo": True}, 400, "echo"),
    ],
)
def test_wrong_questions_are_refused_by_name(cluster, plant, fields, status, words):
    response = cluster.http("/v1/completions", {"prompt": "Why?"} | fields)
    assert response.status == status
    assert words in (error := json.loads(response.text)["error"])["message"]
    assert error["code"] != "model_not_found"


@pytest.mark.parametrize("stream", [False, True])
def test_http_lists_the_sources(cluster, plant, stream):
    corpus = {"name": plant, "top": 2, "mode": "reuse"}
    body = {"messages": QUESTION, "corpus": corpus, "max_tokens": 2, "stream": stream}
    text = cluster.http(
        "/v1/chat/completions", body | {"stream_options": {"include_usage": True}}
    ).text
    own = json.loads(text.split("data: ")[-2] if stream else text)["kvrelay"]
    wanted = ask(cluster.client, **corpus).sources
    assert own["sources"] == [vars(source) for source in wanted]
    assert own["approximate"] is True


def test_async_client_adds_and_pages_through_many_documents(cluster):
    documents = [kvrelay.Document(id=f"{number:04}", text="t") for number in range(1002)]

    async def main():
        async with kvrelay.AsyncClient(cluster.target) as client:
            assert len(await client.corpus.add("many", documents)) == 1002
            assert [document async for document in client.corpus.export("many")] == documents
            assert len([own async for own in client.corpus.documents("many")]) == 1002
            assert list(cluster.client.corpus.export("many")) == documents
            await client.corpus.remove("many")
            assert "many" not in [corpus.name for corpus in await client.corpus.list()]

    asyncio.run(main())


def test_command_line_adds_lists_asks_exports_and_removes(cluster, tmp_path):
    def corpus(*words):
        return run("corpus", *words, "--target", cluster.target, cwd=tmp_path)

    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/[b]pump.md").write_text("# Pump\r\nIt costs 5 €.", "utf-16")
    (tmp_path / "more.jsonl").write_text('{"id": "v", "text": "A valve."}\n{"id": "w"}\n')
    added = corpus("add", "cli", "docs", "more.jsonl")
    assert (added.returncode, added.stdout) == (1, "cli: 2 added, 1 failed\n")
    assert "more.jsonl, line 2: failed" in added.stderr
    assert corpus("list", "cli").stdout.split()[3:6] == ["docs/[b]pump.md", "1", "24"]
    asked = corpus("ask", "cli", "What does the pump cost?", "--top", 1, "--max-tokens", 2)
    assert asked.stdout.endswith("  docs/[b]pump.md [0:20]\n          # Pump It costs 5 €.\n")
    exported = json.loads(corpus("export", "cli").stdout.splitlines()[0])
    assert exported == {"id": "docs/[b]pump.md", "text": "# Pump\nIt costs 5 €."}
    assert corpus("remove", "cli", "v").returncode == 0
    assert [own.id for own in cluster.client.corpus.documents("cli")] == ["docs/[b]pump.md"]


def test_command_line_names_a_document_that_another_folders_file_replaces(cluster, tmp_path):
    def add(folder):
        return run("corpus", "add", "notes", ".", "--target", cluster.target, cwd=folder)

    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text(f"Notes of {name}.")
    first, second = add(tmp_path / "a"), add(tmp_path / "b")
    assert (first.stderr, second.stdout) == ("", "notes: 1 replaced\n")
    assert "notes.txt: replaced the earlier document" in second.stderr
    assert "from a folder above them" in second.stderr
    assert add(tmp_path).stdout == "notes: 2 added\n"
