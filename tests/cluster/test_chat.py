"""A model that reasons and calls tools, under several names; and every feature across a kill."""

import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from kvrelay._requests import generate_request
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from tests.chat_models import (
    CLOCK,
    END_THINK,
    TEMPLATES,
    THINK,
    THINKING,
    TOOL_CALL,
    VOCAB_SIZE,
    WEATHER,
    check_call,
    save_chat_tokenizer,
    tool,
)
from tests.cluster.disturbances import breakable, sabotage
from tests.cluster.harness import at_once, new_salt, tokens, wait_for
from tests.cluster.test_http import openai_client
from tests.cluster.test_structured import matchers
from tests.tiny_models import EOS, save_tiny_llama

CHAT = [{"role": "user", "content": "Hi"}]
ASK = {"model": "tiny", "messages": CHAT, "seed": 3}
TOOLS = [WEATHER, CLOCK]


@pytest.fixture(scope="module")
def shared_chatty(module_launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatty")
    save_tiny_llama(folder, vocab_size=VOCAB_SIZE, max_position_embeddings=16_384)
    # The model's own template has calls that cannot be read, so these tests need the flag.
    save_chat_tokenizer(folder, "unknown")
    (template := folder / "hermes.txt").write_text(TEMPLATES["hermes"] + THINKING)
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.05}))
    return module_launch.serve(
        folder,
        served_model_name="tiny,org/other",
        chat_template=template,
        env=breakable("grammar places are taken"),
    )


@pytest.fixture
def chatty(shared_chatty):
    yield shared_chatty.wait_until_ready(processes=4)
    shared_chatty.wait_until_ready(processes=4).wait_until_idle()
    assert "Traceback" not in shared_chatty.process.log


@pytest.fixture
def api(chatty):
    with openai_client(chatty) as client:
        yield client
    assert not chatty.fallbacks()


def streamed(api, **request):
    """As the package itself puts a stream together."""
    with api.chat.completions.stream(**request) as stream:
        return stream.until_done().current_completion_snapshot


def calls_of(message):
    return [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]


def test_every_alias_is_served_and_listed_and_another_name_is_not_found(api):
    assert [model.id for model in api.models.list()] == ["tiny", "org/other"]
    assert api.models.retrieve("org/other").id == "org/other"
    by_name, by_alias = (
        api.chat.completions.create(**ASK | {"model": name}, max_tokens=5)
        for name in ("tiny", "org/other")
    )
    assert (by_alias.choices, by_alias.model) == (by_name.choices, "tiny")
    with pytest.raises(openai.NotFoundError, match="org/other"):
        api.chat.completions.create(**ASK | {"model": "tiny,org/other"})


def test_unset_penalty_is_the_models_own(chatty):
    unset, same, none = (
        chatty.client.generate(tokens(99, 0), temperature=0, max_tokens=99, repetition_penalty=each)
        for each in (None, 1.05, 1)
    )
    assert unset.token_ids == same.token_ids != none.token_ids


def test_required_calls_are_the_same_whole_streamed_and_in_the_sdk(api, chatty):
    request = {"tools": TOOLS, "tool_choice": "required", "n": 6}
    whole = api.chat.completions.create(**ASK, **request).choices
    pieces = list(api.chat.completions.create(**ASK, **request, stream=True))
    own = chatty.client.generate(CHAT, seed=3, **request).choices
    for index, choice in enumerate(whole):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        calls = calls_of(choice.message)
        assert calls == [(call.id, call.name, call.arguments) for call in own[index].tool_calls]
        deltas = [each.choices[0].delta for each in pieces if each.choices[0].index == index]
        parts = [part for delta in deltas for part in delta.tool_calls or ()]
        for number, (call_id, name, arguments) in enumerate(calls):
            check_call(name, arguments)
            first, *rest = [part for part in parts if part.index == number]
            assert (first.id, first.type, first.function.name) == (call_id, "function", name)
            assert "".join(part.function.arguments for part in [first, *rest]) == arguments
            assert rest and not any(part.id or part.function.name for part in rest)
    assert max(len(choice.message.tool_calls) for choice in whole) > 1
    single = api.chat.completions.create(**ASK, **request, parallel_tool_calls=False).choices
    assert [calls_of(each.message) for each in single] == [calls_of(c.message)[:1] for c in whole]


def test_named_call_goes_back_into_the_chat_with_its_result(api, chatty):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    named = {"type": "function", "function": {"name": "get_weather"}}
    request = ASK | {"tools": [strict], "tool_choice": named}
    message = streamed(api, **request).choices[0].message
    (call,) = message.tool_calls
    check_call(call.function.name, call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    again = api.chat.completions.create(**request | {"messages": [*CHAT, message, result]})
    assert again.choices[0].message.tool_calls[0].id != call.id
    own = chatty.client.generate(CHAT, seed=3, tools=[strict], tool_choice=named).message
    assert again.usage.prompt_tokens == len(
        chatty.client.tokenize([*CHAT, own, result], tools=[strict])
    )


def test_call_that_the_model_chooses_to_write_is_parsed(api):
    """A grammar stands in for the model's own will."""
    text = 'Wait.\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
    request = ASK | {"tools": TOOLS, "extra_body": {"structured_outputs": {"choice": [text]}}}
    (choice,) = api.chat.completions.create(**request, logit_bias={TOOL_CALL: -100}).choices
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
    assert calls_of(choice.message)[0][1:] == ("get_time", "{}")
    (choice,) = api.chat.completions.create(**request, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls) == (text, None)


@pytest.mark.parametrize("thinking", ["open", "may"])
def test_reasoning_is_kept_apart_from_the_answer(api, chatty, thinking):
    extra = {
        "chat_template_kwargs": {"thinking": thinking},
        "structured_outputs": {"choice": ["yes", "no"]},
    }
    bias = {THINK: 100, END_THINK: 2}
    message = (
        api.chat.completions.create(**ASK, logit_bias=bias, extra_body=extra).choices[0].message
    )
    assert message.content in ("yes", "no")
    assert message.reasoning and "think>" not in message.reasoning
    from_stream = streamed(api, **ASK, logit_bias=bias, extra_body=extra).choices[0].message
    own = chatty.client.generate(CHAT, seed=3, logit_bias=bias, **extra)
    assert (from_stream.reasoning, from_stream.content) == (message.reasoning, message.content)
    assert (own.reasoning, own.text) == (message.reasoning, message.content)
    usage = api.chat.completions.create(**ASK, logit_bias=bias, extra_body=extra).usage
    counts = usage.completion_tokens_details.reasoning_tokens, own.usage.reasoning_tokens
    assert set(counts) == {own.token_ids.index(END_THINK) + 1}


def test_resumed_reply_counts_the_reasoning_of_choices_that_had_ended(chatty):
    options = {"n": 2, "seed": 3, "chat_template_kwargs": {"thinking": "open"}, "max_tokens": 9}
    whole = chatty.client.generate(CHAT, **options)
    request = generate_request(CHAT, options)
    request.resume.choices.add(token_ids=whole.token_ids, finished=True)
    request.resume.choices.add(token_ids=whole.choices[1].token_ids[:1])
    with grpc.insecure_channel(chatty.target, [("grpc.enable_http_proxy", 0)]) as channel:
        *_, last = InferenceStub(channel).Generate(request)
    assert last.usage.reasoning_tokens == whole.usage.reasoning_tokens > 9


def test_only_an_allowed_tool_is_called_and_the_prompt_stays_cached(api):
    request = ASK | {"tools": TOOLS, "n": 8, "logit_bias": {TOOL_CALL: 100}, "max_tokens": 90}
    free = api.chat.completions.create(**request, tool_choice="required")
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    narrowed = api.chat.completions.create(**request, tool_choice=choice)
    for reply, names in ((free, {"get_time", "get_weather"}), (narrowed, {"get_time"})):
        assert {call[1] for each in reply.choices for call in calls_of(each.message)} == names
    cached = narrowed.usage.prompt_tokens_details.cached_tokens
    assert cached == (free.usage.prompt_tokens - 1) // 16 * 16


def test_reply_that_has_begun_is_not_ended_for_want_of_a_grammars_place(chatty):
    options = {"structured_outputs": {"regex": "[a-z]{2000}"}, "seed": 1, "request_id": "placeless"}
    expected = chatty.client.generate("Hi", **options)
    sabotage(chatty, chatty.worker("decode"))
    wait_for(lambda: not matchers(chatty, "decode"), "earlier matchers to end")
    next(stream := chatty.client.stream("Hi", **options))
    (matcher,) = matchers(chatty, "decode")
    matcher.kill()  # as a step that is too much for it would
    *_, last = stream
    assert last.reply.choices == expected.choices
    assert "placeless: trying again: 4 grammars" in chatty.process.log


LONG = 700
ESSAY = tool("write", text={"type": "string", "minLength": LONG, "maxLength": LONG})
FEATURES = {
    "penalties": {
        "frequency_penalty": 0.1,
        "presence_penalty": 0.5,
        "min_p": 0.01,
        "min_tokens": LONG,
        "logit_bias": {EOS: 100},
    },
    "stop string": {
        "structured_outputs": {"regex": "a{3000}"},
        "stop": "a" * 680,
        "min_tokens": LONG,
    },
    "choices": {"n": 5, "temperature": 9, "structured_outputs": {"regex": f"a|b[a-z]{{{LONG}}}"}},
    "tool call": {"tools": [ESSAY], "tool_choice": "required", "parallel_tool_calls": False},
    "restricted": {
        "allowed_token_ids": [64, 65, 66, EOS],
        "bad_words": ["abc", "cc"],
        "structured_outputs": {"grammar": f'root ::= [a-z]{{{LONG}}} | "(" root ")"'},
        "prompt_logprobs": 0,
        "priority": 1,
    },
    "reasoning": {
        "chat_template_kwargs": {"thinking": "open"},
        "suppress_tokens": [END_THINK, EOS],
        "max_tokens": LONG,
    },
}
SHARED = {"seed": 5, "logprobs": 0}


@pytest.fixture(scope="module")
def alone(shared_chatty):
    replies = {
        name: shared_chatty.client.generate(CHAT, **SHARED, **options).choices
        for name, options in FEATURES.items()
    }
    assert len(replies["penalties"][0].token_ids) == LONG + 1
    assert replies["stop string"][0].text == "a" * (LONG - 679)
    assert {len(choice.text) for choice in replies["choices"]} == {1, LONG + 1}
    assert len(json.loads(replies["tool call"][0].tool_calls[0].arguments)["text"]) == LONG
    assert replies["reasoning"][0].reasoning and not replies["reasoning"][0].text
    return replies


@pytest.mark.parametrize("role", ["decode", pytest.param("router", marks=pytest.mark.slow)])
def test_every_feature_is_unchanged_in_a_batch_whose_carrier_is_killed(chatty, alone, role):
    pid = chatty.worker(role)["pid"]
    under_way = threading.Barrier(len(FEATURES), lambda: os.kill(pid, signal.SIGKILL), 60)
    # The first grammar that a process meets starts late, while the other streams run on.
    chatty.client.generate("Hi", structured_outputs={"choice": ["ready"]})

    def run(name):
        options = SHARED | FEATURES[name] | {"return_receipt": True}
        stream = chatty.client.stream(CHAT, cache_salt=new_salt(), **options)
        for number, chunk in enumerate(stream):
            if number == 70:
                under_way.wait()
            reply = chunk.reply
        return reply

    for name, reply in zip(FEATURES, at_once(run, list(FEATURES)), strict=True):
        assert reply.choices == alone[name], name
        assert reply.trace.resumes >= 1, name
        assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in alone[name])
        assert chatty.client.verify(reply).tokens == reply.usage.completion_tokens, name


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_edited_call_or_reasoning_is_caught_in_every_dialect(chatty, path):
    function = WEATHER["function"]
    body = ASK | {"return_receipt": True, "chat_template_kwargs": {"thinking": "open"}}
    body |= {"logit_bias": {END_THINK: 4}, "tools": [WEATHER], "tool_choice": "required"}
    if path == "/v1/responses":
        body |= {"input": CHAT, "tools": [{"type": "function"} | function]}
        del body["messages"]
    elif path == "/v1/messages":
        tools = [{"name": function["name"], "input_schema": function["parameters"]}]
        body |= {"tools": tools, "tool_choice": {"type": "any"}, "max_tokens": 500}
    reply, marker, receipt = chatty.http(path, body).text.partition('"receipt":')

    def detail(text):
        result = json.loads(chatty.http("/v1/verify", (text + marker + receipt).encode()).text)
        return result["difference"] and result["difference"]["detail"]

    assert detail(reply) is None
    assert detail(reply.replace("unit", "tinu")).startswith("tool call 0 is")
    thought = re.sub(r'"(reasoning|thinking|reasoning_text","text)":"', r"\g<0>So ", reply)
    assert "character 0 of its reasoning" in detail(thought)


def test_processed_score_of_a_call_is_what_generation_reported(chatty):
    options = FEATURES["tool call"] | {"logprobs": 2, "logprobs_mode": "processed_logprobs"}
    reply = chatty.client.generate(CHAT, seed=1, **options)
    assert chatty.client.score(CHAT, reply.token_ids, **options).logprobs == reply.logprobs
    free = chatty.client.score(CHAT, reply.token_ids, **options | {"tool_choice": "auto"})
    assert free.logprobs != reply.logprobs


def test_score_is_unchanged_when_its_worker_is_killed(chatty):
    passage, killed = tokens(12_000), chatty.worker("prefill")
    expected = chatty.client.score(passage, logprobs=1, cache_salt=new_salt())
    before = chatty.counters("prefill")["computed_tokens"]
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(chatty.client.score, passage, logprobs=1)
        wait_for(
            lambda: chatty.counters("prefill")["computed_tokens"] > before + 600, "some scores"
        )
        os.kill(killed["pid"], signal.SIGKILL)
        score = pending.result()
    assert (score.logprobs, score.loss) == (expected.logprobs, expected.loss)
    assert (score.trace.resumes, score.trace.decode_worker) == (1, chatty.worker("decode")["id"])
