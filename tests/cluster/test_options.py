"""vLLM's options, through HTTP, the SDK and `kvrelay batch`."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import kvrelay
from kvrelay._generation import Generation
from kvrelay._requests import generate_request
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from kvrelay_cli.batch.run import run_batch
from kvrelay_cli.batch.settings import Batch
from kvrelay_cli.connection import Connection
from tests.cluster.harness import ENDLESS, SAMPLED, at_once, bits, new_salt, tokens, wait_for
from tests.cluster.test_http import CHAT, VALID
from tests.tiny_models import BOS, EOS

A, B, C = 64, 65, 66  # the tokens of a, b and c
ABC = {"allowed_token_ids": [A, B, C], "temperature": 5, "max_tokens": 200, "seed": 1}
BEGUN = [*CHAT, {"role": "assistant", "content": "Well"}]


def post(cluster, route, **body):
    response = cluster.http(route, body)
    assert response.status == 200, response.text
    return json.loads(response.text)


def complete(cluster, **body):
    return post(cluster, "/v1/completions", **{"prompt": "Hi"} | body)["choices"][0]


def saying(text):
    return {"structured_outputs": {"choice": [text]}, "max_tokens": 50}


def test_allowed_tokens_are_what_suppressing_the_others_leaves(cluster):
    allowed = list(range(3, 250, 7))
    others = sorted(set(range(258)) - set(allowed))
    reply = cluster.client.generate("Hi", allowed_token_ids=allowed, **SAMPLED)
    assert bits(reply) == bits(cluster.client.generate("Hi", suppress_tokens=others, **SAMPLED))
    assert not set(cluster.client.generate("Hi", **SAMPLED).token_ids) <= set(allowed)


def test_bad_word_is_never_completed_though_its_start_is_written(cluster):
    words = ["abc", " cc"]
    assert all(word.strip() in complete(cluster, **ABC)["text"] for word in words)
    text = complete(cluster, bad_words=words, **ABC)["text"]
    assert "abc" not in text and "cc" not in text
    assert "ab" in text and "bc" in text


def test_bad_word_does_not_begin_in_the_prompt(cluster):
    asked = {"bad_words": ["ab"], "allowed_token_ids": [B], "max_tokens": 2}
    assert cluster.client.generate("a", **asked).text == "bb"


def test_restrictions_and_a_grammar_all_apply(cluster):
    asked = ABC | {"structured_outputs": {"grammar": "root ::= [b-z]{60}"}, "bad_words": ["cc"]}
    text = cluster.client.generate("Hi", **asked | {"allowed_token_ids": [A, B, C, EOS]}).text
    assert (len(text), set(text), "cc" in text) == (60, {"b", "c"}, False)
    with pytest.raises(kvrelay.InvalidRequestError, match="allowed_token_ids, rules out every"):
        cluster.client.generate("Hi", **asked)  # the reply cannot end
    with pytest.raises(kvrelay.InvalidRequestError, match="every token that could come next"):
        cluster.client.generate("Hi", allowed_token_ids=[A], bad_words=["aa"], max_tokens=2)


def test_stop_reason_says_what_ended_a_choice_and_the_text_may_keep_it(cluster):
    def ending(**options):
        choice = complete(cluster, **saying("one, two, bee"), **options)
        *_, last, _, _ = cluster.http(
            "/v1/completions",
            {"prompt": "Hi", "stream": True, **saying("one, two, bee"), **options},
        ).text.split("\n\n")
        assert json.loads(last[6:])["choices"][0]["stop_reason"] == choice["stop_reason"]
        return choice["text"], choice["stop_reason"]

    keep = {"include_stop_str_in_output": True}
    assert ending(stop=["bee", "two"]) == ("one, ", "two")
    assert ending(stop=["bee", "two"], **keep) == ("one, two", "two")
    assert ending(stop_token_ids=[B]) == ("one, two, ", B)
    assert ending(stop_token_ids=[B], **keep) == ("one, two, b", B)
    assert ending(**keep) == ending(skip_special_tokens=False) == ("one, two, bee", None)
    assert ending(**keep, skip_special_tokens=False) == ("one, two, bee</s>", None)
    reply = cluster.client.generate("Hi", **saying("one, two"), stop="e,", **keep)
    assert (reply.text, reply.stop_string) == ("one,", "e,")


def test_special_tokens_are_shown_on_request(cluster):
    asked = {"allowed_token_ids": [BOS], "max_tokens": 2, "logprobs": 0}
    assert complete(cluster, **asked)["text"] == ""
    shown = complete(
        cluster, **asked, skip_special_tokens=False, spaces_between_special_tokens=False
    )
    assert (shown["text"], shown["logprobs"]["text_offset"]) == ("<s><s>", [0, 3])


@pytest.mark.parametrize(
    ("prompt", "options", "text"),
    [
        ("Hi", {}, "<s>Hi"),
        ("Hi", {"add_special_tokens": False}, "Hi"),
        (CHAT, {"add_special_tokens": True}, "<s><s>user: Hi\nassistant:"),
        (BEGUN, {"continue_final_message": True}, "<s>user: Hi\nassistant: Well"),
    ],
)
def test_every_call_makes_the_same_prompt(cluster, prompt, options, text):
    client, is_text = cluster.client, isinstance(prompt, str)
    ids = client.tokenize(prompt, **options)
    assert client.detokenize(ids) == text
    reply = client.generate(prompt, max_tokens=1, return_prompt_token_ids=True, **options)
    assert reply.prompt_token_ids == ids
    assert client.score(prompt, **options).token_ids == ids[1:]
    body = {"prompt" if is_text else "messages": prompt} | options
    assert post(cluster, "/tokenize", **body)["tokens"] == ids
    route = "/v1/completions" if is_text else "/v1/chat/completions"
    answer = post(cluster, route, max_tokens=1, return_token_ids=True, **body)
    assert (answer["choices"][0] if is_text else answer)["prompt_token_ids"] == ids


def test_prompt_logprobs_are_the_scores_whatever_is_cached(cluster):
    prompt, client, options = tokens(150), cluster.client, SAMPLED | {"cache_salt": new_salt()}
    expected = [None, *client.score(prompt, logprobs=2, cache_salt=new_salt()).logprobs]
    cold, cached = (client.generate(prompt, prompt_logprobs=2, **options) for _ in range(2))
    plain = client.generate(prompt, **options)
    assert (plain.prompt_logprobs, plain.usage.cached_tokens) == (None, 144)
    assert cold.prompt_logprobs == cached.prompt_logprobs == expected
    assert bits(cold) == bits(cached) == bits(plain)


def as_vllm_writes(score):
    def entry(logprob, rank):
        fields = {"logprob": logprob.logprob, "rank": rank, "decoded_token": logprob.token}
        return {str(logprob.token_id): fields}

    entries = [None]
    for chosen in score.logprobs:
        entries.append(entry(chosen, None))
        for rank, rival in enumerate(chosen.top, 1):
            entries[-1] |= entry(rival, rank)
    return entries


def test_prompt_logprobs_are_where_vllm_has_them(cluster):
    asked, score = {"prompt_logprobs": 2, "n": 2, "max_tokens": 1}, cluster.client.score
    chat = post(cluster, "/v1/chat/completions", messages=CHAT, **asked)
    assert chat["prompt_logprobs"] == as_vllm_writes(score(CHAT, logprobs=2))
    choices = post(cluster, "/v1/completions", prompt=["One", "Two"], **asked)["choices"]
    assert [choice["prompt_logprobs"] for choice in choices] == [
        as_vllm_writes(score(prompt, logprobs=2)) for prompt in ("One", "One", "Two", "Two")
    ]
    for top in (0, 5):
        echo = {"echo": True, "logprobs": top, "max_tokens": 0}
        both = complete(cluster, prompt_logprobs=2, **echo)
        assert both["logprobs"] == complete(cluster, **echo)["logprobs"]
        assert both["prompt_logprobs"] == as_vllm_writes(score("Hi", logprobs=2))
    assert complete(cluster, prompt=[A], prompt_logprobs=0)["prompt_logprobs"] == [None]


EVERY_OPTION = ABC | {
    "allowed_token_ids": [A, B, C, BOS],
    "max_tokens": 60,
    "bad_words": ["ab", "cca"],
    "stop": "<s>cb",
    "min_tokens": 20,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "add_special_tokens": True,
    "continue_final_message": True,
    "add_generation_prompt": False,
    "prompt_logprobs": 1,
    "priority": 3,
}


@pytest.mark.parametrize("received", [2, 12], ids=["in-the-prompt", "in-the-reply"])
def test_reply_resumes_with_every_option(cluster, received):
    chat = [{"role": "user", "content": "Hi " * 40}]
    expected = cluster.client.generate(chat, **EVERY_OPTION)
    generation = Generation(generate_request(chat, EVERY_OPTION))
    with closing(Connection(cluster.target).routers()) as routers:
        stub = InferenceStub(routers.channel(routers.attempts(None)))
        call = stub.Generate(generation.request)
        for _ in range(received):
            generation.receive(next(call))
        call.cancel()
        assert bool(generation.request.resume.choices) == (received > 2)
        *_, last = map(generation.receive, stub.Generate(generation.request))
    assert last.reply.choices == expected.choices
    assert last.reply.prompt_logprobs == expected.prompt_logprobs


def test_every_way_in_gives_the_same_reply_alone_and_in_a_batch(cluster, tmp_path):
    def generate(seed):
        return cluster.client.generate(BEGUN, **EVERY_OPTION | {"seed": seed}).choices

    async def in_asyncio():
        async with kvrelay.AsyncClient(cluster.target) as client:
            reply = await client.generate(BEGUN, **EVERY_OPTION)
            assert await client.token_strs([BOS, A]) == ["<s>", "a"]
            ids = await client.tokenize(BEGUN, continue_final_message=True)
            assert (await client.detokenize(ids)).endswith("Well")
            return reply

    assert at_once(generate, range(6)) == list(map(generate, range(6)))
    reply = asyncio.run(in_asyncio())
    assert reply.choices == generate(1) and "<s>" in reply.text
    answer = post(cluster, "/v1/chat/completions", messages=BEGUN, **EVERY_OPTION)
    assert answer["choices"][0]["message"]["content"] == reply.text
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"messages": BEGUN} | EVERY_OPTION))
    with closing(Connection(cluster.target).routers()) as routers:
        assert not run_batch(routers, Batch(str(source), output_file=str(output)), {})
    result = json.loads(output.read_text())["response"]["body"]
    assert all(result[part] == answer[part] for part in ("choices", "prompt_logprobs"))


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("allowed_token_ids", {"allowed_token_ids": []}),
        ("allowed_token_ids", {"allowed_token_ids": [258]}),
        ("suppress_tokens", {"allowed_token_ids": [A], "suppress_tokens": [A]}),
        ("min_tokens", {"allowed_token_ids": [EOS], "min_tokens": 1}),
        ("bad_words", {"bad_words": "word"}),
        ("bad_words", {"bad_words": [""]}),
        ("bad_words", {"bad_words": ["a" * 129]}),
        ("bad_words", {"bad_words": ["a"] * 1025}),
        ("prompt_logprobs", {"prompt_logprobs": -1}),
        ("prompt_logprobs", {"prompt_logprobs": 21}),
        ("prompt_logprobs", {"prompt_logprobs": 1, "stream": True}),
        ("stream", {"prompt_logprobs": 20, "n": 128, "prompt": "a" * 800}),
        ("priority", {"priority": 2**63}),
        ("continue_final_message", {"continue_final_message": True}),
        ("add_special_tokens", {"add_special_tokens": False, "corpus": "manual"}),
        ("structured_outputs", {"structured_outputs": {"grammar": "start: missing"}}),
        ("structured_outputs", {"structured_outputs": {"grammar": 'start: "a"', "regex": "a"}}),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_refusal_names_the_option(cluster, field, body):
    response = cluster.http("/v1/completions", VALID["/v1/completions"] | body)
    assert (response.status, json.loads(response.text)["error"]["param"]) == (400, field)


def test_urgent_request_passes_others_in_the_routers_queue_and_in_the_workers(launch):
    single = launch.serve(prefill_workers=0, store_nodes=0, max_num_seqs=1)
    started, leaving = [], [threading.Event() for _ in range(7)]

    def hold(number, priority):
        """Keeps the worker's one place until it is told to leave."""
        with closing(single.client.stream("Hi", priority=priority, **ENDLESS)) as chunks:
            next(chunks)
            started.append(number)
            while not leaving[number].is_set():
                next(chunks)

    def wait_until(*counts):
        def now():
            queued = (single.worker(role)["queued_requests"] for role in ("decode", "router"))
            return len(started), *queued

        wait_for(lambda: now() == counts, f"{counts} to have started, and to be in each queue")

    with ThreadPoolExecutor(7) as pool, ExitStack() as at_the_end:
        for event in leaving:
            at_the_end.callback(event.set)
        for number in range(7):  # a worker is sent four to wait for pages
            pool.submit(hold, number, -1 if number == 6 else 0)
            wait_until(1, min(number, 4), max(number - 4, 0))
        leaving[0].set()
        wait_until(2, 4, 1)
        leaving[1].set()
        wait_until(3, 4, 0)
        assert started == [0, 1, 6]
