"""A sound reply is reproduced, and each kind of unsound one is caught."""

import asyncio
import copy
import json
import os
import signal

import grpc
import pytest

import kvrelay
from kvrelay._requests import generate_request
from kvrelay.protocol.receipts import receipt_to_json
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from kvrelay_cli.verify.files import read_replies
from tests.cluster.corpus_checks import DOCUMENTS, QUESTION
from tests.cluster.disturbances import breakable, sabotage
from tests.cluster.harness import HOST, SAMPLED, bits, free_port, new_salt, run, tokens, wait_for
from tests.cluster.test_training import PROCESSED, SETTINGS
from tests.tiny_checkpoints import save_trained
from tests.tiny_models import save_tiny_llama

RECEIPT = {"return_receipt": True}
LETTERS = {"allowed_token_ids": list(range(64, 90)), "seed": 4} | RECEIPT
CHAT = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 20, "n": 2, "echo": True, "logprobs": 1},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 20, "logprobs": True},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 20},
    "/v1/messages": {"messages": CHAT, "max_tokens": 20},
}


def found(verification):
    difference = verification.difference
    assert bool(verification) == verification.reproduced == (difference is None)
    return difference and (difference.kind, difference.choice, difference.position)


def post(cluster, path, body):
    response = cluster.http(path, body)
    assert response.status == 200, response.text
    return response.text


@pytest.fixture(scope="module")
def saved(shared_cluster):
    """An SDK reply of two choices, as it comes back from a file."""
    reply = shared_cluster.client.generate(CHAT, n=2, max_tokens=30, logprobs=0, **LETTERS)
    return json.loads(json.dumps(reply.to_dict()))


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_reply_is_reproduced_in_one_pass_and_a_receipt_changes_no_bit(cluster, settings):
    client, prompt = cluster.client, tokens(70)
    options = {"max_tokens": 100, "seed": 2**62 + 1} | settings
    plain = client.generate(prompt, logprobs=0, **options)
    for mode in ({}, PROCESSED):
        reply = client.generate(prompt, **options, **mode, **RECEIPT)
        assert reply.receipt["token_ids"] == reply.token_ids == plain.token_ids
        assert reply.receipt["raw_logprobs"] == [entry.logprob for entry in plain.logprobs]
        assert bool(reply.logprobs) == bool(mode) and plain.receipt is None
        result = client.verify(reply)
        assert (found(result), result.tokens) == (None, len(reply.token_ids))


def test_replay_computes_every_token_itself_though_all_are_cached(cluster):
    reply = cluster.client.generate(tokens(300), **SAMPLED, **RECEIPT)
    cluster.wait_until_idle()

    def computed():
        return sum(cluster.counters(role)["computed_tokens"] for role in ("prefill", "decode"))

    for _ in range(2):
        before = computed()
        assert cluster.client.verify(reply).same_worker
        cluster.wait_until_idle()
        assert computed() - before == 300 + 23


def _set(*path, value):
    def edit(reply):
        for step in path[:-1]:
            reply = reply[step]
        reply[path[-1]] = value(reply[path[-1]]) if callable(value) else value

    return edit


def _resize(count):
    def edit(reply):
        for name in ("token_ids", "raw_logprobs"):
            reply["receipt"][name] = (reply["receipt"][name] * 2)[:count]

    return edit


def _other_letter(token):
    return 64 + (token - 63) % 26


EDITS = {
    "token": (_set("receipt", "token_ids", 17, value=_other_letter), ("token", 0, 17)),
    "last token": (_set("receipt", "token_ids", 29, value=_other_letter), ("token", 0, 29)),
    "no such token": (_set("receipt", "token_ids", 5, value=10**6), ("token", 0, 5)),
    "second choice": (
        _set("receipt", "other_choices", 0, "token_ids", 3, value=_other_letter),
        ("token", 1, 3),
    ),
    "logprob": (
        _set("receipt", "raw_logprobs", 9, value=lambda own: own * (1 + 2**-22)),
        ("logprob", 0, 9),
    ),
    "cut short": (_resize(20), ("length", 0, 20)),
    "emptied": (_resize(0), ("length", 0, 0)),
    "extended": (_resize(33), ("length", 0, 30)),
    "choice dropped": (_set("receipt", "other_choices", value=[]), ("length", 1, None)),
    "text": (_set("text", value=lambda own: own[:12] + "!" + own[13:]), ("text", 0, 12)),
    "text cut": (_set("choices", 1, "text", value=lambda own: own[:8]), ("text", 1, 8)),
    "text extended": (_set("text", value=lambda own: own + "."), ("text", 0, 30)),
    "shown token": (_set("choices", 0, "token_ids", 2, value=_other_letter), ("token", 0, 2)),
    "shown logprob": (_set("logprobs", 4, "logprob", value=-0.5), ("logprob", 0, 4)),
    "finish_reason": (_set("finish_reason", value="stop"), ("finish_reason", 0, None)),
    "fingerprint": (_set("system_fingerprint", value="other"), ("fingerprint", 0, None)),
    "prompt's tokens": (_set("receipt", "prompt_token_ids", 6, value=0), ("prompt", 0, 6)),
}


@pytest.mark.parametrize(("edit", "expected"), EDITS.values(), ids=EDITS)
def test_edit_is_caught_where_it_was_made(cluster, saved, edit, expected):
    assert found(cluster.client.verify(saved)) is None
    edit(edited := copy.deepcopy(saved))
    assert found(cluster.client.verify(edited)) == expected


def test_other_question_or_seed_differs(cluster, saved):
    for edit, kind in (
        (_set("request", "messages", 0, "content", value="Ho"), "prompt"),
        (_set("request", "sampling", "seed", value="5"), "token"),
    ):
        edit(receipt := copy.deepcopy(saved["receipt"]))
        assert cluster.client.verify(receipt).difference.kind == kind


def test_reply_that_a_stop_string_ended_is_reproduced_and_may_not_go_on(cluster):
    whole = cluster.client.generate("Hi", max_tokens=30, **LETTERS)
    stopped = cluster.client.generate("Hi", max_tokens=30, stop=whole.text[10:14], **LETTERS)
    assert found(cluster.client.verify(stopped)) is None
    longer = stopped.receipt | {name: whole.receipt[name] for name in ("token_ids", "raw_logprobs")}
    assert found(cluster.client.verify(longer)) == ("length", 0, 14)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"version": 2}, kvrelay.InvalidRequestError, "of version 2; this kvrelay reads version 1"),
        ({"token_ids": "many"}, kvrelay.InvalidRequestError, "the receipt is damaged"),
        ({"request": {"\ud800": 1}}, kvrelay.InvalidRequestError, "the receipt is damaged"),
        ({"request": {}}, kvrelay.InvalidRequestError, "has no resolved sampling"),
        ({"reproducible": False}, kvrelay.InvalidRequestError, "no fixed order"),
        ({"system_fingerprint": "0123-4567"}, kvrelay.NotFoundError, "0123-4567"),
    ],
)
def test_receipt_that_cannot_be_checked_says_why(cluster, saved, changes, error, words):
    with pytest.raises(error, match=words):
        cluster.client.verify(saved["receipt"] | changes)


def test_passages_travel_in_the_receipt_and_reused_ones_cannot_be_checked(cluster):
    client, name = cluster.client, f"receipts-{new_salt()}"
    client.corpus.add(name, DOCUMENTS)
    exact, reused = (
        client.generate(QUESTION, corpus={"name": name, "mode": mode}, **SAMPLED, **RECEIPT)
        for mode in ("recompute", "reuse")
    )
    client.corpus.remove(name)
    assert found(client.verify(exact)) is None
    exact.receipt["sources"][0]["text"] += " Or not."
    assert client.verify(exact).difference.kind == "prompt"
    for claim in (True, False):
        with pytest.raises(kvrelay.InvalidRequestError, match="reused passages"):
            client.verify(reused.receipt | {"approximate": claim})


def test_resumed_reply_has_the_whole_receipt(cluster, saved):
    request = generate_request(CHAT, {"n": 2, "max_tokens": 30, "logprobs": 0} | LETTERS)
    receipt = saved["receipt"]
    (second,) = receipt["other_choices"]
    request.resume.template_time = receipt["template_time"]
    request.resume.choices.add(finished=True, **{name: receipt[name] for name in second})
    request.resume.choices.add(**{name: own[:7] for name, own in second.items()})
    with grpc.insecure_channel(cluster.target, [("grpc.enable_http_proxy", 0)]) as channel:
        *_, last = InferenceStub(channel).Generate(request)
        assert receipt_to_json(last.receipt) | {"workers": 0} == receipt | {"workers": 0}
        request.resume.choices[1].ClearField("raw_logprobs")
        with pytest.raises(grpc.RpcError, match="needs each token's raw_logprobs"):
            list(InferenceStub(channel).Generate(request))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_every_routes_reply_is_reproduced_unless_its_text_is_edited(
    cluster, tmp_path, path, stream
):
    body = ROUTES[path] | LETTERS | {"model": "tiny", "stream": stream}
    text = post(cluster, path, body | {"allowed_token_ids": [87, 88], "temperature": 50})

    def verify(text):
        (file := tmp_path / "reply").write_text(text)
        ((_, reply),) = read_replies(str(file))
        return json.loads(post(cluster, "/v1/verify", reply))

    result = verify(text)
    assert (result["reproduced"], result["compared_text"]) == (True, True), result
    edited = text
    for start in ('"text":"Hi', '"text":"', '"content":"', '"delta":"'):
        edited = edited.replace(start + "x", start + "z").replace(start + "y", start + "z")
    assert verify(edited)["difference"]["kind"] == "text"


def test_each_prompt_of_a_list_has_a_receipt(cluster):
    grammar = {"structured_outputs": {"regex": "[a-z]{9}"}, "logit_bias": {"70": 3}}
    body = {"prompt": ["a", "b", "c"], "n": 2} | grammar | RECEIPT
    reply = json.loads(post(cluster, "/v1/completions", body))

    async def verify():
        async with kvrelay.AsyncClient(cluster.target) as client:
            return await client.verify(reply)

    result = asyncio.run(verify())
    assert (found(result), result.tokens) == (None, 60)
    reply["choices"].reverse()
    assert asyncio.run(verify()).reproduced
    assert found(cluster.client.verify(reply | {"system_fingerprint": "x"}))[0] == "fingerprint"
    first, last = reply["choices"][-1], reply["choices"][0]
    swapped = [last | {"index": 0}, *reply["choices"][1:-1], first | {"index": 5}]
    assert not cluster.client.verify(reply | {"choices": swapped}).reproduced
    last["text"] = "-"
    assert found(asyncio.run(verify())) == ("text", 5, 0)


def test_nothing_that_a_reader_sees_escapes_by_being_elsewhere(cluster):
    body = {"messages": [{"role": "user", "content": "Hi"}], "return_token_ids": True}
    reply = json.loads(post(cluster, "/v1/chat/completions", body | LETTERS | {"max_tokens": 8}))
    (choice,) = reply["choices"]

    def with_message(**fields):
        return reply | {"choices": [choice | {"message": choice["message"] | fields}]}

    assert cluster.client.verify(reply).reproduced
    assert found(cluster.client.verify(with_message(refusal="No")))[0] == "text"
    assert found(cluster.client.verify(with_message(reasoning_content="So")))[0] == "text"
    assert found(cluster.client.verify(reply | {"prompt_token_ids": [1, 2]}))[0] == "prompt"
    decoy = [{"type": "text", "text": choice["message"]["content"]}]
    too_large = choice | {"logprobs": {"content": [{"logprob": 10**400}]}}
    for damaged in (
        with_message(content="No") | {"content": decoy},
        reply | {"choices": [too_large]},
    ):
        with pytest.raises(kvrelay.InvalidRequestError, match="damaged"):
            cluster.client.verify(damaged)


def test_stream_with_usage_has_its_receipt_once_in_the_last_event(cluster):
    body = {"prompt": "Hi", "stream": True, "stream_options": {"include_usage": True}} | LETTERS
    *events, last, _ = post(cluster, "/v1/completions", body).strip().split("\n\n")
    assert not any("receipt" in event for event in events)
    result = cluster.client.verify(json.loads(last.removeprefix("data: ")))
    assert (result.reproduced, result.compared_text) == (True, False)


@pytest.mark.parametrize(
    ("write", "encoding"),
    [
        (lambda reply: json.dumps(reply, indent=2).replace("\n", "\r\n"), "utf-8-sig"),
        (lambda reply: f"\n{json.dumps(reply)}\r\n\r\n", "utf-16"),
        (lambda reply: json.dumps([reply]), "utf-8"),
    ],
)
def test_file_is_read_however_it_was_saved(tmp_path, saved, write, encoding):
    (file := tmp_path / "reply.json").write_bytes(write(saved).encode(encoding))
    assert [own.reply for own in read_replies(str(file))] == [saved]


def test_command_exits_with_0_1_or_2(cluster, tmp_path):
    file, target = tmp_path / "reply.json", f"--target={cluster.target}"
    made = run("generate", "Hi", "--max-tokens=9", "--seed=1", "--receipt", file, target)
    assert made.returncode == 0, made.stderr
    sound = run("verify", file, target)
    assert (sound.returncode, sound.stdout[:28]) == (0, "reproduced: 9 tokens of tiny")
    receipt = json.loads(file.read_text())["receipt"]
    receipt["token_ids"][4] ^= 1
    edited = run("verify", "-", target, stdin=json.dumps(receipt))
    assert (edited.returncode, edited.stdout[:33]) == (1, "differs at token 4: the reply has")
    for arguments, words in (
        ((tmp_path / "none.json", target), "cannot read"),
        ((file, f"--target={HOST}:{free_port()}"), HOST),
    ):
        unchecked = run("verify", *arguments)
        assert unchecked.returncode == 2 and words in unchecked.stderr


def test_batchs_results_are_verified_line_by_line(cluster, tmp_path):
    file, target = tmp_path / "in.jsonl", f"--target={cluster.target}"
    lines = [{"id": name, "prompt": name, "allowed_token_ids": [64, 65]} for name in "abc"]
    file.write_text("\n".join(map(json.dumps, lines)))
    assert run("batch", file, "--return-receipt", "--max-tokens=8", target).returncode == 0
    results = (tmp_path / "in.results.jsonl").read_text().splitlines()
    edited, bare = (json.loads(line) for line in results[1:])
    edited["response"]["body"]["choices"][0]["text"] += "!"
    del bare["response"]["body"]["kvrelay"]["receipt"]

    def verify(*lines):
        done = run("verify", "-", target, stdin="\n".join(lines))
        return done.returncode, done.stdout.splitlines()

    assert verify(*results) == (0, ["3 reproduced, 0 differ, 0 could not be checked"])
    status, report = verify(results[0], results[0][:50], json.dumps(edited), json.dumps(bare))
    assert (status, report[-1]) == (1, "1 reproduced, 1 differ, 2 could not be checked")
    assert report[0].startswith("line 2: could not be checked: it is not valid JSON")
    assert report[1].startswith('"b": differs at token 8')
    assert report[2].startswith('"c": could not be checked: the reply has no receipt')


@pytest.mark.slow
def test_stand_ins_that_claim_the_fingerprint_are_caught_even_with_the_same_tokens(
    launch, tmp_path
):
    model = save_tiny_llama(tmp_path / "true", intermediate_size=128)
    real, twin = (
        launch.serve(model, prefill_workers=0, served_model_name=name) for name in ("a", "b")
    )
    short = {"temperature": 0, "max_tokens": 2, "logit_bias": {70: 20}} | RECEIPT
    sound = twin.client.generate("Hi", **short)
    result = real.client.verify(sound)
    assert (found(result), result.model, result.same_worker) == (None, "a", False)
    other_weights = launch.serve(save_trained(model, tmp_path / "other", 1), prefill_workers=0)
    for stand_in in (other_weights, launch.serve(model, prefill_workers=0, quantization="q8_0")):
        reply = stand_in.client.generate("Hi", **short)
        assert reply.token_ids == sound.token_ids
        with pytest.raises(kvrelay.NotFoundError):
            real.client.verify(reply)
        claim = reply.receipt | {"system_fingerprint": sound.system_fingerprint}
        assert found(real.client.verify(claim)) == ("logprob", 0, 0)


def test_faulty_machine_is_caught_though_its_kv_is_in_every_cache(launch):
    cluster = launch.serve(decode_workers=2, env=breakable("arithmetic is off")).wait_until_ready(5)
    client, faulty, prompt = cluster.client, cluster.worker("prefill"), tokens(321)
    options = SAMPLED | RECEIPT | {"temperature": 0, "max_tokens": 2}
    sound = client.generate(prompt, cache_salt=new_salt(), **options)
    sabotage(cluster, faulty)
    reply = client.generate(prompt, **options)
    assert reply.trace.prefill_worker == faulty["id"] and bits(reply) != bits(sound)
    assert (reply.token_ids, reply.system_fingerprint) == (
        sound.token_ids,
        sound.system_fingerprint,
    )

    result = client.verify(reply)
    assert (found(result), result.same_worker) == (("logprob", 0, 0), False)
    assert result.worker not in reply.receipt["workers"]
    assert found(client.verify(sound)) is None

    # The control: with the faulty worker gone, a score still trusts its KV, and so agrees with it.
    os.kill(faulty["pid"], signal.SIGKILL)
    wait_for(lambda: faulty["id"] not in [w["id"] for w in cluster.workers(state="ready")], "loss")
    assert client.score(prompt, reply.token_ids, logprobs=3).logprobs == reply.logprobs
    assert found(client.verify(reply)) == ("logprob", 0, 0)
