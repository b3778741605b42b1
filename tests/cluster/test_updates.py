"""`kvrelay update`: new weights for a running cluster."""

import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import pytest

import kvrelay
from tests.cluster.disturbances import LONG_REPLY, busy_decode, frozen
from tests.cluster.harness import (
    HOST,
    SAMPLED,
    bits,
    free_port,
    new_salt,
    run,
    tokens,
    wait_for,
)
from tests.cluster.mock_hub import COMMIT, mock_hub
from tests.cluster.test_model_changes import DIGITS, edit, reverse_vocabulary
from tests.tiny_adapters import save_adapter
from tests.tiny_checkpoints import save_trained
from tests.tiny_models import save_tiny_llama

PROMPT = tokens(300, seed=3)
CHAT = [{"role": "user", "content": "Hello there"}]


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    return cache(lambda seed: save_trained(tiny_model, tmp_path_factory.mktemp("trained"), seed))


@pytest.fixture(scope="module")
def shared(module_launch, tmp_path_factory):
    return module_launch.serve(allowed_lora_paths=tmp_path_factory.getbasetemp())


@pytest.fixture
def live(shared, tiny_model):
    """A cluster on the tiny model, to which it is moved back afterwards."""
    pids = [worker["pid"] for worker in shared.workers()]
    yield shared
    shared.client.update_weights(tiny_model)
    shared.assert_untroubled()
    assert [worker["pid"] for worker in shared.workers()] == pids


def answer(cluster, prompt=PROMPT, **options):
    reply = cluster.client.generate(prompt, **SAMPLED | options)
    return reply.system_fingerprint, bits(reply)


def model_status(cluster):
    (only,) = cluster.status()["models"]
    return only


def kill(worker):
    os.kill(worker["pid"], signal.SIGKILL)


def test_new_requests_get_the_new_weights_and_replies_end_on_the_old(live, launch, trained):
    started_on_new = launch.serve(trained(1), prefill_workers=0, store_nodes=0, wait=False)
    before, long_before = answer(live), answer(live, **LONG_REPLY)
    chunks = live.client.stream(PROMPT, **LONG_REPLY)
    next(chunks)
    assert live.client.update_weights(trained(1)).changed

    after = live.client.generate(PROMPT, **SAMPLED)
    assert after.usage.cached_tokens == 0 and after.trace.prefilled_tokens  # no old block is used
    assert (after.system_fingerprint, bits(after)) == answer(started_on_new.wait_until_ready())
    assert bits(after) != before[1]
    *_, last = chunks
    assert (last.reply.system_fingerprint, bits(last.reply)) == long_before
    status = model_status(live)
    assert status["system_fingerprints"] == [after.system_fingerprint]
    assert status["path"] == str(trained(1)) and status["updated_at"]

    again = run("update", trained(1).name, "--target", live.target, cwd=trained(1).parent)
    assert "already had those" in again.stdout and after.system_fingerprint in again.stdout


def test_no_request_fails_or_goes_back_to_old_weights(live, tiny_model, trained):
    folders, expected, returned = [tiny_model, trained(1), trained(2)], [], [0]
    for folder in [*folders, tiny_model]:
        live.client.update_weights(folder)
        expected.append(answer(live))

    def keep_asking(_):
        seen = set()
        while (finished := returned[0]) < 6:
            reply = answer(live, cache_salt=new_salt())
            assert reply in [expected[n % 3] for n in range(finished, returned[0] + 2)]
            seen.add(reply[0])
        return seen

    with ThreadPoolExecutor(4) as pool:
        asking = pool.map(keep_asking, range(4))
        try:
            for number in range(1, 7):
                live.client.update_weights(folders[number % 3])
                returned[0] = number
                assert answer(live) == expected[number % 3]
        finally:
            returned[0] = 6
        assert len(set().union(*asking)) > 1


def test_a_named_fingerprint_gets_that_version_or_an_error(live, trained):
    old = answer(live)
    chunks = live.client.stream(PROMPT, **LONG_REPLY | {"max_tokens": 100_000})
    next(chunks)  # which keeps the old version in the workers
    live.client.update_weights(trained(1))
    new = answer(live)
    assert model_status(live)["former_fingerprints"].count(old[0]) == 1
    for version in (old, new):
        assert answer(live, system_fingerprint=version[0]) == version
        scored = live.client.score(PROMPT, system_fingerprint=version[0])
        assert scored.system_fingerprint == version[0]
    chunks.close()
    live.wait_until_idle()

    live.client.update_weights(trained(2))
    wait_for(lambda: old[0] not in model_status(live)["former_fingerprints"], "it to be retired")
    for fingerprint in (old[0], "nonsense", "-", old[0].partition("-")[0]):
        refusal = live.http("/v1/completions", {"prompt": "Hi", "system_fingerprint": fingerprint})
        assert refusal.status == 404 and answer(live)[0] in refusal.text


def test_a_bad_checkpoint_changes_nothing(live, tiny_model, tmp_path):
    def damaged(name, damage):
        damage(folder := save_trained(tiny_model, tmp_path / name, 3))
        return folder

    def cut_short(folder):
        os.truncate(folder / "model.safetensors", 9000)

    reverse_vocabulary(reworded := shutil.copytree(tiny_model, tmp_path / "reworded"))
    causes = {
        tmp_path / "nowhere": "no model folder",
        tmp_path: "config.json",
        damaged("short", cut_short): "model.safetensors",
        damaged("empty", lambda own: (own / "model.safetensors").unlink()): "no weights",
        damaged("text", lambda own: (own / "tokenizer.json").write_text("{")): "tokenizer",
        save_tiny_llama(tmp_path / "wider", hidden_size=128): "hidden_size",
        save_adapter(tiny_model, tmp_path / "adapter"): "adapter",
        "a\nb": "printable",
        "~nobody-at-all/model": "no model folder",
        "x" * 300: "too long",
        reworded: "another vocabulary",
    }
    before, status = answer(live), model_status(live)
    for path, cause in causes.items():
        with pytest.raises(kvrelay.InvalidRequestError, match=cause):
            live.client.update_weights(path)
    refused = run("update", tmp_path / "short", "--target", live.target)
    assert refused.returncode == 1 and "cannot update to" in refused.stderr
    assert answer(live) == before
    assert model_status(live)["updated_at"] == status["updated_at"]


def test_each_version_has_its_own_tokenizer_or_keeps_the_one_in_use(
    live, launch, tiny_model, tmp_path
):
    retokenized = save_trained(tiny_model, tmp_path / "retokenized", 4)
    reverse_vocabulary(retokenized)
    (retokenized / "chat_template.jinja").write_text("<<{{ messages[0].content }}>>")
    edit(retokenized / "generation_config.json", lambda own: own | {"top_k": 3})
    twin = launch.serve(retokenized, prefill_workers=0, store_nodes=0, wait=False)
    expected = answer(live, CHAT, **LONG_REPLY)
    chunks = live.client.stream(CHAT, **LONG_REPLY)
    next(chunks)
    live.client.update_weights(retokenized)
    new = answer(live, CHAT)
    assert new == answer(twin.wait_until_ready(), CHAT)
    assert expected[0] in model_status(live)["former_fingerprints"]
    for weights, text in ((expected[0], new[0]), (new[0], expected[0])):
        with pytest.raises(kvrelay.NotFoundError):  # no such version ever was
            answer(live, system_fingerprint=f"{weights.split('-')[0]}-{text.split('-')[1]}")
    assert re.fullmatch("[0-9]{4}", live.client.generate("Hi", **DIGITS).text)
    *_, last = chunks
    assert (last.reply.system_fingerprint, bits(last.reply)) == expected

    spelt = live.client.tokenize(CHAT)
    for seed in (5, 6):
        bare = save_trained(tiny_model, tmp_path / f"bare-{seed}", seed, with_tokenizer=False)
        edit(bare / "generation_config.json", lambda own, seed=seed: own | {"pad_token_id": seed})
        assert live.client.update_weights(bare).changed
        assert live.client.tokenize(CHAT) == spelt
    assert not any(worker["problem"] for worker in live.workers())


def test_a_folder_may_be_overwritten_and_adapters_and_corpora_go_on(live, tiny_model, tmp_path):
    client, folder, seen = live.client, tmp_path / "latest", []
    client.load_lora_adapter("tuned", save_adapter(tiny_model, tmp_path / "adapter"))
    client.corpus.add("notes", [kvrelay.Document(id="one", text="The key is under the mat. " * 9)])
    corpus = {"name": "notes", "mode": "reuse", "selector": "keys"}
    for seed in (7, 8, 7):
        assert client.update_weights(save_trained(tiny_model, folder, seed)).changed
        seen.append(
            [answer(live), answer(live, model="tuned"), answer(live, "Key?", corpus=corpus)]
        )
    assert seen[0] == seen[2]
    assert all(one[1] != other[1] for one, other in zip(seen[0], seen[1], strict=True))
    client.unload_lora_adapter("tuned")


def test_updates_reach_other_routers_and_late_workers(launch, tiny_model, trained, tmp_path):
    """On the embedded index, so there is nothing but the processes themselves."""
    late_port, retemplated = free_port(), save_trained(tiny_model, tmp_path / "retemplated", 4)
    (retemplated / "chat_template.jinja").write_text("<<{{ messages[0].content }}>>")
    peers = f"{launch.service('decode')},{HOST}:{late_port}"
    one, other = (launch.router(peers=peers) for _ in range(2))
    first = one.wait_until_ready().workers("decode")[0]
    other.wait_until_ready()
    for folder in (trained(1), retemplated, trained(2), trained(1)):
        (fingerprint,) = one.client.update_weights(folder).system_fingerprints
        assert answer(other, CHAT)[0] == fingerprint  # with no wait
    expected = answer(other, **LONG_REPLY)

    # The late worker must load two versions: the current one, and that of this reply.
    chunks = other.client.stream(PROMPT, **LONG_REPLY)
    next(chunks)
    one.client.update_weights(retemplated)
    current = answer(one, CHAT)
    kill(first)
    one.process.close()
    launch.service("decode", grpc_port=late_port)
    assert answer(other, CHAT) == current
    *_, last = chunks
    assert (last.reply.system_fingerprint, bits(last.reply)) == expected

    other.process.close()
    assert answer(launch.router(peers=peers).wait_until_ready(), CHAT) == current


@pytest.mark.slow
def test_a_reply_fails_over_on_its_old_weights(launch, trained):
    cluster = launch.serve(decode_workers=2)
    expected = answer(cluster, **LONG_REPLY | {"max_tokens": 8000})
    cluster.wait_until_idle()
    chunks = cluster.client.stream(PROMPT, **LONG_REPLY | {"max_tokens": 8000})
    next(chunks)
    busy = busy_decode(cluster)
    for seed in (1, 2):  # the second would drop the old version if nobody claimed it
        cluster.client.update_weights(trained(seed))
    kill(busy)
    *_, last = chunks
    assert last.reply.trace.decode_worker != busy["id"]
    assert (last.reply.system_fingerprint, bits(last.reply)) == expected


@pytest.mark.slow
def test_an_update_ends_though_a_worker_is_replaced_while_another_loads(launch, trained):
    ports = free_port(), free_port()
    peers = [launch.service("decode", grpc_port=port) for port in ports]
    router = launch.router(peers=",".join(peers)).wait_until_ready(3)
    slow, quick = sorted(router.workers("decode"), key=lambda own: peers.index(own["address"]))

    def versions_of(worker):
        (own,) = [own for own in router.workers("decode") if own["address"] == worker["address"]]
        return len(own["weights_state"]["versions"]) if own["state"] == "ready" else 0

    with ThreadPoolExecutor(1) as pool, frozen(slow):
        updating = pool.submit(router.client.update_weights, trained(1))
        wait_for(lambda: versions_of(quick) == 2, "one worker to load it")
        kill(quick)
        launch.service("decode", grpc_port=ports[1])
        wait_for(lambda: versions_of(quick) == 1 or updating.done(), "its successor")
        os.kill(slow["pid"], signal.SIGCONT)
        with suppress(kvrelay.UnavailableError):  # if the frozen one was given up for lost
            updating.result(60)
    (fingerprint,) = router.client.update_weights(trained(1)).system_fingerprints
    assert answer(router)[0] == fingerprint


@pytest.mark.slow
def test_a_borrowed_tokenizer_does_not_outrank_a_later_one_after_a_restart(
    launch, tiny_model, tmp_path
):
    bare = save_trained(tiny_model, tmp_path / "bare", 1, with_tokenizer=False)
    retemplated = save_trained(tiny_model, tmp_path / "retemplated", 2)
    (retemplated / "chat_template.jinja").write_text("<<{{ messages[0].content }}>>")
    cluster = launch.serve(prefill_workers=0, store_nodes=0)
    cluster.client.update_weights(bare)
    before = answer(cluster, CHAT)
    kill(cluster.worker("router"))
    wait_for(lambda: cluster.readiness() != 200, "the router's end")
    assert answer(cluster.wait_until_ready(), CHAT) == before
    cluster.client.update_weights(retemplated)
    assert cluster.client.detokenize(cluster.client.tokenize(CHAT)) == "<<Hello there>>"


@pytest.mark.slow
def test_a_router_that_was_frozen_serves_no_old_weights(launch, trained):
    peers = launch.service("decode")
    one, other = (launch.router(peers=peers).wait_until_ready() for _ in range(2))
    old, sleeper = answer(other), other.worker("router")
    with ThreadPoolExecutor(1) as pool:
        with frozen(sleeper):

            def update():
                try:
                    return one.client.update_weights(trained(1))
                except kvrelay.ServerError as error:
                    assert f"{sleeper['id']} has not confirmed" in str(error)

            wait_for(update, "the workers to give up on the frozen router")
            body = {"prompt": "Hi", "max_tokens": 1}
            asking = pool.submit(other.http, "/v1/completions", body)
            wait_for(lambda: old[0] not in model_status(one)["former_fingerprints"], "its end")
        assert json.loads(asking.result().text)["system_fingerprint"] == answer(one)[0] != old[0]


@pytest.mark.slow
def test_workers_deployed_with_other_weights_are_not_moved_back(launch, trained):
    port = free_port()
    router = launch.router(peers=f"{launch.service('decode')},{HOST}:{port}").wait_until_ready()
    first = router.workers("decode", "ready")[0]
    (updated,) = router.client.update_weights(trained(1)).system_fingerprints
    launch.service("decode", trained(2), grpc_port=port)
    router.wait_until_ready(3)
    assert len(model_status(router)["system_fingerprints"]) == 2
    kill(first)
    wait_for(lambda: not model_status(router)["updated_at"], "the update to lapse")
    assert answer(router)[0] != updated
    assert router.client.update_weights(trained(1)).system_fingerprints == [updated]


@pytest.mark.slow
def test_updating_needs_an_admin_and_an_allowed_place(launch, tiny_model, trained, tmp_path):
    (keys := tmp_path / "keys").write_text("user-key-12345 ann\nadmin-key-12345 root admin\n")
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "link").symlink_to(trained(1))
    with mock_hub(trained(2)) as url:
        env = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        flags = {"api_keys_file": keys, "allowed_model_paths": f"{allowed},hf:test/open"}
        cluster = launch.serve(env=env, wait=False, **flags)
        wait_for(lambda: cluster.readiness() == 200, "/ready")
        inside = shutil.copytree(trained(1), allowed / "inside")
        with (
            kvrelay.Client(cluster.target, api_key="user-key-12345") as user,
            pytest.raises(kvrelay.PermissionDeniedError, match="admin"),
        ):
            user.update_weights(inside)
        with kvrelay.Client(cluster.target, api_key="admin-key-12345") as admin:
            for outside in (trained(1), allowed / "link", allowed / "..", "test/gated"):
                with pytest.raises(kvrelay.PermissionDeniedError, match="--allowed-model-paths"):
                    admin.update_weights(outside)
            assert admin.update_weights(inside).changed
            result = admin.update_weights("test/open", revision="main")
            assert (result.changed, result.path, result.revision) == (True, "test/open", COMMIT)


def test_receipt_is_checked_only_on_the_weights_that_it_names(live, trained, tiny_model):
    before = live.client.generate(PROMPT, **SAMPLED, return_receipt=True)
    live.client.update_weights(trained(1))
    after = live.client.generate(PROMPT, **SAMPLED, return_receipt=True)
    assert live.client.verify(after).reproduced
    claim = before.receipt | {"system_fingerprint": after.system_fingerprint}
    assert not live.client.verify(claim).reproduced
    live.client.update_weights(tiny_model)
    assert live.client.verify(before).reproduced
