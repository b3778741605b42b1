"""A conversation gives the same tokens in every dialect, and each turn computes only its own."""

import base64
from contextlib import closing

import pytest

from tests.chat_models import WEATHER
from tests.cluster.harness import Launcher, new_salt
from tests.dialects.site import END_THINK, MESSAGES, RESPONSES, calling, post, saying
from tests.dialects.talks import (
    TALKS,
    Chat,
    ReferencedResponses,
    assert_only_new_tokens_are_computed,
)

TOOLS = [WEATHER["function"] | {"description": "The weather in a città."}]
REASONS = {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": {END_THINK: 2}}


def converse(router, talk_type, stream, seed=3):
    """Has reasoning, calls of the model's own, text beside calls, and free text."""
    options = {"seed": seed, "temperature": 0.9, "top_k": 200, "cache_salt": new_salt()}
    with closing(talk_type(router, "Be brief.", TOOLS, stream=stream, **options)) as talk:
        talk.say("Is it wet in Zürich?")
        turns = [talk.reply(must_call=True, **REASONS)]
        talk.give([(call_id, "Rain ☂") for call_id, _, _ in turns[-1].calls])
        two = calling("get_weather", '{"city":"Bern"}') + calling("get_weather", '{"city": 1.50}')
        turns.append(talk.reply(**saying(f"Wait.{two}")))
        talk.give([(call_id, f"Sun for {call_id}") for call_id, _, _ in turns[-1].calls])
        letters = saying("") | {"structured_outputs": {"regex": "[a-z é]{20}"}}
        turns.append(talk.reply(**REASONS | letters))
        talk.say("Thanks.")
        return [*turns, talk.reply(stop_token_ids=list(range(30)), min_tokens=5)]


@pytest.fixture(scope="module")
def by_chat(shared_dialect_site):
    turns = converse(shared_dialect_site.router, Chat, stream=False)
    assert turns[0].reasoning and turns[0].calls and turns[2].reasoning
    assert (turns[1].text, len(turns[1].calls), len(turns[2].text)) == ("Wait.", 2, 20)
    assert converse(shared_dialect_site.router, Chat, stream=False, seed=4)[3] != turns[3]
    return turns


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("talk_type", TALKS)
def test_conversation_has_the_same_tokens_as_in_a_chat(router, by_chat, talk_type, stream):
    assert converse(router, talk_type, stream) == by_chat


@pytest.mark.parametrize("talk_type", [talk for talk in TALKS if talk is not ReferencedResponses])
def test_each_of_twenty_turns_computes_only_its_new_tokens(router, talk_type):
    with closing(
        talk_type(router, "Be brief.", TOOLS, stream=False, cache_salt=new_salt())
    ) as talk:
        talk.say("Go on.")
        turns, text = [], "Next." + calling("get_weather", '{"city": "Köln"}')
        for number in range(20):
            turns.append(talk.reply(**saying(text)))
            ((call_id, _, _),) = turns[-1].calls
            # Both workers have their turns: decode computes a short addition itself.
            talk.give([(call_id, "Rain. " * (1 if number % 8 else 60))])
    assert assert_only_new_tokens_are_computed(turns) == [0] * 19
    assert {bool(turn.trace["prefilled_tokens"]) for turn in turns[1:]} == {False, True}


def test_changing_system_prompt_loses_the_cache_unless_the_change_is_a_billing_header(router):
    def cached(header):
        system = [{"type": "text", "text": text} for text in (header, "Be brief. " * 20)]
        reply = post(router, MESSAGES, system=system, cache_salt=salt)
        return reply["usage"]["cache_read_input_tokens"]

    salt = new_salt()
    assert [cached(f"{number} o'clock") for number in (1, 2)] == [0, 0]
    billing = "x-anthropic-billing-header: cc_version=2.1.37; cc_entrypoint=cli; cch={};"
    assert [cached(billing.format(number)) for number in (1, 2)] == [0, 224]


def bodies_with_images(first, second):
    """A picture in a question and another in a tool's result, for chat, Responses and Messages."""
    data = [base64.b64encode(picture).decode() for picture in (first, second)]
    urls = [f"data:image/png;base64,{each}" for each in data]
    call, text = {"name": "look", "arguments": "{}"}, {"type": "text", "text": "See"}
    in_chat = [[text, {"type": "image_url", "image_url": {"url": url}}] for url in urls]
    in_input = [[text, {"type": "input_image", "image_url": url}] for url in urls]
    sources = [{"type": "base64", "media_type": "image/png", "data": each} for each in data]
    in_blocks = [[text, {"type": "image", "source": source}] for source in sources]
    chat = [
        {"role": "user", "content": in_chat[0]},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": in_chat[1]},
    ]
    items = [
        {"role": "user", "content": in_input[0]},
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": in_input[1]},
    ]
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": in_blocks[1]}
    messages = [
        {"role": "user", "content": in_blocks[0]},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    return {"messages": chat}, {"input": items}, {"messages": messages}


@pytest.mark.slow
def test_images_in_questions_and_results_give_the_same_tokens(tmp_path):
    from tests.pictures import encoded, noise
    from tests.tiny_families import save_tiny

    options = {"seed": 1, "return_token_ids": True, "ignore_eos": True, "suppress_tokens": [258]}
    with Launcher(tmp_path, tmp_path, save_tiny("idefics3", tmp_path / "model")) as launch:
        cluster, found = launch.serve(), []
        for seed in (2, 3):
            chat, items, messages = bodies_with_images(*(encoded(noise(seed=n)) for n in (1, seed)))
            reply = post(cluster, "/v1/chat/completions", **chat, **options, max_tokens=24)
            found.append(reply["choices"][0]["token_ids"])
            first = post(cluster, RESPONSES, **items, **options, max_output_tokens=24)
            message = post(cluster, MESSAGES, **messages, **options, max_tokens=24)
            assert first["kvrelay"]["token_ids"] == message["kvrelay"]["token_ids"] == found[-1]
            counted = post(cluster, f"{MESSAGES}/count_tokens", **messages)
            assert counted == {"input_tokens": reply["usage"]["prompt_tokens"]}
            chained = post(cluster, RESPONSES, previous_response_id=first["id"], **options)
            whole = [*items["input"], *first["output"], {"role": "user", "content": "Hi"}]
            assert (
                chained["output"][0]["content"]
                == post(cluster, RESPONSES, input=whole, **options)["output"][0]["content"]
            )
        assert found[0] != found[1]
        cluster.assert_untroubled()
