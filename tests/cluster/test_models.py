"""Several models behind one router."""

import json
import os
import signal
from contextlib import ExitStack, closing, suppress

import pytest

import kvrelay
from tests.cluster.disturbances import frozen
from tests.cluster.harness import ENDLESS, SAMPLED, at_once, bits, new_salt, run, tokens, wait_for
from tests.cluster.test_model_changes import reverse_vocabulary
from tests.tiny_adapters import save_adapter
from tests.tiny_checkpoints import save_trained
from tests.tiny_models import save_tiny_llama

CHAT = [{"role": "user", "content": "Hello there"}]
SHORT_CONTEXT = 2000


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """It differs from the tiny model in its shape, its vocabulary and its template."""
    folder = save_tiny_llama(tmp_path_factory.mktemp("other"), seed=5, num_hidden_layers=2)
    reverse_vocabulary(folder)
    (folder / "chat_template.jinja").write_text("<<{{ messages[0].content }}>>")
    return folder


@pytest.fixture(scope="module")
def both(module_launch, other_model, tmp_path_factory):
    entry = {"model": str(other_model), "served_model_name": "other,alias"}
    entry |= {"max_model_len": SHORT_CONTEXT, "max_queued_requests": 2, "max_num_seqs": 1}
    # As Notepad would save it.
    path = tmp_path_factory.mktemp("flags") / "models.json"
    path.write_text(json.dumps([entry], indent=2), "utf-8-sig", newline="\r\n")
    return module_launch.serve(more_models=path, allowed_lora_paths=tmp_path_factory.getbasetemp())


def workers_of(cluster, model):
    workers = cluster.workers("prefill") + cluster.workers("decode")
    return [worker for worker in workers if worker["model"] == model]


def status_of(cluster, model):
    return next(own for own in cluster.status()["models"] if own["name"] == model)


def test_each_model_replies_as_it_does_alone_and_they_share_a_store(
    both, cluster, launch, other_model
):
    alone = launch.serve(other_model, max_model_len=SHORT_CONTEXT, prefill_workers=0, store_nodes=0)
    prompt, salt, stores = tokens(300), new_salt(), set()
    for name, twin in (("tiny", cluster), (None, cluster), ("other", alone), ("alias", alone)):
        for asked in (prompt, CHAT):
            ours = both.client.generate(asked, model=name, cache_salt=salt, **SAMPLED)
            theirs = twin.client.generate(asked, **SAMPLED)
            assert bits(ours) == bits(theirs)
            assert ours.system_fingerprint == theirs.system_fingerprint
            assert ours.model == ("other" if twin is alone else "tiny")
            if asked is prompt:  # one model never finds the other's blocks
                assert bool(ours.usage.cached_tokens) == (name in (None, "alias"))
                stores.add(ours.trace.store_worker)
    assert stores == {both.worker("store")["id"]}
    assert not any(worker["problem"] for worker in both.workers())
    both.assert_untroubled()


def test_every_route_picks_its_model(both):
    def post(path, **body):
        return json.loads(both.http(path, body).text)

    counts = {name: len(both.client.tokenize(CHAT, model=name)) for name in ("tiny", "other")}
    assert counts["tiny"] != counts["other"]
    for name, count in counts.items():
        chat = post("/v1/chat/completions", model=name, messages=CHAT, max_tokens=1)
        assert (chat["model"], chat["usage"]["prompt_tokens"]) == (name, count)
        message = post("/v1/messages", model=name, messages=CHAT, max_tokens=1)
        response = post("/v1/responses", model=name, input=CHAT, max_output_tokens=16)
        assert message["model"] == response["model"] == name
        assert response["usage"]["input_tokens"] == count
        assert post("/v1/messages/count_tokens", model=name, messages=CHAT)["input_tokens"] == count
        spelt = post("/tokenize", model=name, prompt="Hi", add_special_tokens=False)["tokens"]
        assert post("/detokenize", model=name, tokens=spelt)["prompt"] == "Hi"
        scored = both.client.score("Hello", model=name)
        assert scored.system_fingerprint == chat["system_fingerprint"]
        # A fingerprint is enough to find the model.
        found = both.client.generate(
            "Hi", system_fingerprint=scored.system_fingerprint, max_tokens=1
        )
        assert found.model == name
    cards = json.loads(both.http("/v1/models").text)["data"]
    assert [card["id"] for card in cards] == ["tiny", "other", "alias"]
    assert cards[0]["max_model_len"] > cards[1]["max_model_len"] == SHORT_CONTEXT
    with pytest.raises(kvrelay.NotFoundError, match="'tiny' or 'other' or 'alias'"):
        both.client.generate("Hi", model="third")
    with pytest.raises(kvrelay.NotFoundError, match="'tiny' is served as"):
        both.client.generate("Hi", model="tiny", system_fingerprint=scored.system_fingerprint)
    with pytest.raises(kvrelay.ContextLengthError, match="2,000"):
        both.client.generate(tokens(SHORT_CONTEXT), model="other")
    assert both.client.generate(tokens(SHORT_CONTEXT), max_tokens=1).token_ids


def test_a_model_whose_queue_is_full_holds_up_no_other(both):
    body = json.dumps(
        {"model": "other", "prompt": "Hi", "stream": True} | ENDLESS | {"max_tokens": 9}
    )
    with frozen(*workers_of(both, "other")), ExitStack() as connections:
        for _ in range(10):
            connections.enter_context(closing(connection := both.connect()))
            connection.request("POST", "/v1/completions", body)
        wait_for(lambda: both.counters("router")["refusals.queue_full"], "its queue to fill")
        assert both.client.generate("Hi", max_tokens=4).trace.fallbacks == 0
        with pytest.raises(kvrelay.OverloadedError, match="2 requests are queued"):
            both.client.generate("Hi", model="other", max_tokens=1)
        assert status_of(both, "other")["queued_requests"] == 2
        assert status_of(both, "tiny")["queued_requests"] == 0
    wait_for(lambda: len(both.workers(state="ready")) == 6, "the workers to thaw")
    both.wait_until_idle()


def test_an_adapter_belongs_to_one_model(both, other_model, tmp_path):
    folder, client = save_adapter(other_model, tmp_path / "adapter"), both.client
    with pytest.raises(kvrelay.InvalidRequestError, match="name of a model"):
        client.load_lora_adapter("tiny", folder, model="other")
    assert client.load_lora_adapter("tuned", folder, model="other")["model"] == "other"
    with pytest.raises(kvrelay.InvalidRequestError, match="an adapter of 'other'"):
        client.load_lora_adapter("tuned", folder, model="tiny", load_inplace=True)
    assert client.load_lora_adapter("tuned", folder, load_inplace=True)["model"] == "other"
    base, tuned = (client.generate(CHAT, model=name, **SAMPLED) for name in ("other", "tuned"))
    assert tuned.system_fingerprint.split(".")[0] == base.system_fingerprint.split("-")[0]
    assert bits(tuned) != bits(base)
    again = client.generate(CHAT, system_fingerprint=tuned.system_fingerprint, **SAMPLED)
    assert (again.model, bits(again)) == ("tuned", bits(tuned))
    assert json.loads(both.http("/v1/models/tuned").text)["parent"] == "other"
    client.unload_lora_adapter("tuned")
    with pytest.raises(kvrelay.NotFoundError):
        client.generate(CHAT, model="tuned")


def test_any_model_reads_a_corpus_and_only_the_first_has_its_kv(both):
    both.client.corpus.add("notes", [kvrelay.Document(id="one", text="The key is under the mat.")])
    asked = {"model": "other", "max_tokens": 2}
    reply = both.client.generate("Where is the key?", corpus={"name": "notes"}, **asked)
    assert [source.id for source in reply.sources] == ["one"]
    for options in ({"mode": "reuse"}, {"selector": "keys"}):
        with pytest.raises(kvrelay.InvalidRequestError, match="only for 'tiny'"):
            both.client.generate("Where is the key?", corpus={"name": "notes"} | options, **asked)


def test_one_model_is_updated_and_restarts_on_its_new_weights(both, other_model, tmp_path):
    def replies():
        made = (both.client.generate(CHAT, model=name, **SAMPLED) for name in ("tiny", "other"))
        return [(reply.system_fingerprint, bits(reply)) for reply in made]

    before, trained = replies(), save_trained(other_model, tmp_path / "trained", 1)
    unnamed = run("update", trained, "--target", both.target)
    assert unnamed.returncode == 1 and "name the model: 'tiny' or 'other'" in unnamed.stderr
    with pytest.raises(kvrelay.InvalidRequestError, match="cannot update"):
        both.client.update_weights(trained, model="tiny")
    both.client.update_weights(trained, model="alias")
    after = replies()
    assert after[0] == before[0] and after[1][0] != before[1][0]

    other_model.rename(tmp_path / "gone")
    try:
        for process in (both.worker("router"), *workers_of(both, "other")):
            os.kill(process["pid"], signal.SIGKILL)
        wait_for(lambda: both.readiness() != 200, "the router's end")
        both.wait_until_ready(6)
        assert replies() == after
    finally:
        (tmp_path / "gone").rename(other_model)


def test_a_model_without_workers_leaves_the_router_ready(launch, other_model):
    more = json.dumps([{"model": str(launch.model), "served_model_name": "tiny"}])
    flags = {"served_model_name": "absent", "more_models": more, "queue_timeout": 0.2}
    router = launch.router(other_model, peers=launch.service("decode"), **flags)
    assert router.wait_until_ready().client.generate("Hi", model="tiny", max_tokens=1).token_ids
    refusal = router.http("/v1/completions", {"model": "absent", "prompt": "Hi"})
    assert refusal.status == 503 and "no decode worker" in refusal.text
    assert "no decode worker" in status_of(router, "absent")["problem"]
    assert not status_of(router, "tiny")["problem"]


@pytest.mark.slow
def test_one_checkpoint_under_two_names_keeps_their_adapters_apart(launch, tmp_path):
    adapter, entry = save_adapter(launch.model, tmp_path / "a"), {"model": str(launch.model)}
    more = [entry | {"served_model_name": "policy", "lora_modules": f"z={adapter}"}]
    flags = {"more_models": json.dumps(more), "prefill_workers": 0, "store_nodes": 0}
    twice = launch.serve(lora_modules=f"z={adapter}", wait=False, **flags)
    wait_for(lambda: "two models have an adapter named 'z'" in twice.process.log, "the refusal")

    client = launch.serve(allowed_lora_paths=tmp_path, **flags).client
    reply = client.generate("Hi", model="z", return_receipt=True, **SAMPLED)
    assert client.verify(reply).reproduced

    def load(model):
        with suppress(kvrelay.InvalidRequestError):
            return client.load_lora_adapter("y", adapter, model=model)

    assert sum(map(bool, at_once(load, ["tiny", "policy"]))) == 1


@pytest.mark.slow
def test_serve_names_each_model_as_it_was_given(launch, other_model):
    cluster = launch.serve(
        [launch.model, other_model], served_model_name=None, prefill_workers=0, store_nodes=0
    )
    for model in (launch.model, other_model):
        assert cluster.client.generate("Hi", model=str(model), max_tokens=1).model == str(model)


def test_commands_choose_a_model_and_a_batch_of_both_is_resumed_and_verified(both, tmp_path):
    file, target = tmp_path / "in.jsonl", f"--target={both.target}"
    saved = tmp_path / "reply.json"
    run("generate", "Hi", "--model=other", "--max-tokens=4", "--receipt", saved, target)
    assert both.client.verify(json.loads(saved.read_text())).model == "other"
    file.write_text(
        "".join(f'{{"model": "{name}", "prompt": "Hi"}}\n' for name in ("tiny", "other"))
    )
    for _ in range(2):
        done = run("batch", file, "--max-tokens=4", "--return-receipt", target)
        assert done.returncode == 0 and "system_fingerprint" not in done.stderr
    assert run("verify", tmp_path / "in.results.jsonl", target).stdout.startswith("2 reproduced")
