"""Replies that are held to a form."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import psutil
import pytest

import kvrelay
from tests.chat_models import tool
from tests.cluster.harness import SAMPLED, bits, wait_for
from tests.cluster.test_http import CHAT, openai_client
from tests.tiny_models import EOS

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "犬"]}},
}
# llguidance overflows its stack on this, and takes minutes over the second.
CHAINED = {
    "$defs": {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(20_000)} | {"d20000": {}},
    "$ref": "#/$defs/d0",
}
SLOW = "a?" * 100_000
# llguidance panics on these, as it cuts a character in two for its error message. Its report of the
# panic may then run out of memory, and deadlock.
PANICS = [{"required": [[pad + "犬" * 50]]} for pad in ("", "a")]


@pytest.fixture(scope="module")
def no_workers(module_launch):
    router = module_launch.router(queue_timeout=0.1)
    wait_for(router.readiness, "the router")
    return router


def matchers(cluster, role):
    children = psutil.Process(cluster.worker(role)["pid"]).children()
    return [matcher for forker in children for matcher in forker.children()]


def texts(cluster, form, **options):
    reply = cluster.client.generate("Hi", n=16, seed=1, structured_outputs=form, **options)
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    return [choice.text for choice in reply.choices]


def test_random_model_writes_only_what_the_schema_allows(cluster):
    people = [json.loads(text) for text in texts(cluster, {"json": PERSON})]
    for person in people:
        assert list(person) == ["name", "age", "pets"]
        assert len(person["name"]) <= 6 and 0 <= person["age"] <= 120
        assert len(person["pets"]) <= 2 and set(person["pets"]) <= {"cat", "犬"}
    assert len({person["name"] for person in people}) > 8


def test_regex_choice_and_any_object(cluster):
    pattern = r"\d{3}/[a-c]+(é|😀)\n"
    assert all(re.fullmatch(pattern, text, re.ASCII) for text in texts(cluster, {"regex": pattern}))
    options = ['say "no"', "a/b\\", "", "a/b\\c"]
    chosen = set(texts(cluster, {"choice": options}, temperature=5))
    assert len(chosen) > 2 and chosen <= set(options)
    quote, brace = cluster.client.tokenize('"}')[1:]
    for text in texts(cluster, {"json_object": True}, logit_bias={quote: 3, brace: 3}):
        assert isinstance(json.loads(text), dict)


def test_logprobs_under_a_grammar_are_the_models_own(cluster):
    reply = cluster.client.generate("Hi", structured_outputs={"choice": ["yes"]}, logprobs=1)
    assert (reply.text, reply.token_ids[-1]) == ("yes", EOS)
    assert cluster.client.score("Hi", reply.token_ids, logprobs=1).logprobs == reply.logprobs


def test_min_tokens_holds_only_while_the_grammar_can_go_on(cluster):
    eager = {"min_tokens": 5, "logit_bias": {EOS: 100}}
    assert set(texts(cluster, {"regex": "a+"}, **eager)) == {"aaaaa"}
    assert set(texts(cluster, {"regex": "a{1,3}"}, **eager)) == {"aaa"}


def test_grammar_that_max_tokens_cuts_short_ends_with_length(cluster):
    reply = cluster.client.generate("Hi", structured_outputs={"regex": "a{9}"}, max_tokens=4)
    assert (reply.text, reply.finish_reason) == ("aaaa", "length")


@pytest.mark.parametrize(
    ("field", "pattern", "options"),
    [
        ("structured_outputs", "exactly one", {"structured_outputs": {}}),
        ("structured_outputs", "exactly one", {"structured_outputs": {"regex": "", "json": {}}}),
        ("structured_outputs", "other is not", {"structured_outputs": {"other": "a"}}),
        ("structured_outputs", "not valid JSON", {"structured_outputs": {"json": "{"}}),
        ("structured_outputs", "regex", {"structured_outputs": {"regex": "(a"}}),
        ("structured_outputs", "integre", {"structured_outputs": {"json": {"type": "integre"}}}),
        ("structured_outputs", "/no. does not", {"structured_outputs": {"json": {"$ref": "#/no"}}}),
        ("structured_outputs", "too complex", {"structured_outputs": {"json": CHAINED}}),
        *(("structured_outputs", "犬犬", {"structured_outputs": {"json": s}}) for s in PANICS),
        ("ignore_eos", "to end", {"structured_outputs": {"regex": "a"}, "ignore_eos": True}),
        (
            "tools",
            "integre",
            {
                "structured_outputs": {"regex": "a"},
                "tools": [tool("f", True, x={"type": "integre"})],
            },
        ),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_grammar_is_refused_before_any_worker_hears_of_it(no_workers, field, pattern, options):
    with pytest.raises(kvrelay.InvalidRequestError, match=pattern) as refusal:
        no_workers.client.generate(CHAT, **options)
    assert refusal.value.field == field


def test_good_grammar_with_no_worker_is_a_503(no_workers):
    with openai_client(no_workers) as api, pytest.raises(openai.InternalServerError) as raised:
        api.chat.completions.create(
            model="tiny", messages=CHAT, response_format={"type": "json_object"}
        )
    assert (raised.value.status_code, raised.value.code) == (503, "unavailable")


def test_large_grammar_is_served_at_the_lowest_priority(cluster):
    options = {"structured_outputs": {"regex": r"\pL" * 20_000}, "suppress_tokens": range(94, 256)}
    with closing(cluster.client.stream("Hi", seed=1, **options)) as stream:
        text = "".join(next(stream).text for _ in range(30))
        assert 19 in [matcher.nice() for matcher in matchers(cluster, "decode")]
    assert (len(text), text.isalpha()) == (30, True)


def test_choices_share_a_process_and_are_what_they_would_be_without(cluster):
    options = {"structured_outputs": {"regex": "[a-z]+"}, "seed": 1, "min_tokens": 50_000}
    alone = cluster.client.generate("Hi", **options | {"min_tokens": 9}, max_tokens=9)
    wait_for(lambda: not matchers(cluster, "decode"), "earlier matchers to end")
    letters = [""] * 20
    with closing(cluster.client.stream("Hi", n=20, **options)) as stream:
        while min(map(len, letters)) < 9:
            chunk = next(stream)
            letters[chunk.index] += chunk.text
        assert len(matchers(cluster, "decode")) == 2
    assert (letters[0][:9], len({text[:9] for text in letters})) == (alone.text, 20)


def test_grammar_whose_every_token_is_suppressed_is_refused(cluster):
    a, b = cluster.client.tokenize("ab")[1:]
    with closing(
        cluster.client.stream("Hi", structured_outputs={"regex": "ab"}, suppress_tokens=[b])
    ) as stream:
        assert next(stream).token_ids == [a]
        with pytest.raises(kvrelay.InvalidRequestError, match="suppress_tokens rules out"):
            next(stream)


def test_grammar_that_takes_minutes_is_given_up_while_others_are_served(cluster):
    def others():
        held = cluster.client.generate(
            "Hi", seed=2, logprobs=0, structured_outputs={"json": PERSON}
        )
        return bits(held), bits(cluster.client.generate("Hi", **SAMPLED))

    expected = others()
    wait_for(lambda: not matchers(cluster, "router"), "earlier matchers to end")
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(cluster.client.generate, "Hi", structured_outputs={"regex": SLOW})
        wait_for(lambda: matchers(cluster, "router"), "its trial")
        assert others() == expected
        assert not slow.done()
        with pytest.raises(kvrelay.InvalidRequestError, match=r"too complex .* 5 s"):
            slow.result()
    wait_for(
        lambda: not matchers(cluster, "router") and not matchers(cluster, "decode"),
        "every matcher to end",
    )
