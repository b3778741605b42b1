"""From a chat with tools to its prompt and grammar, and back from any reply that that allows."""

import asyncio
import json
import random
import re
import threading
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from common.grammar.matchers import Matcher, Matchers, Siblings
from common.grammar.watchdog import wait_for_answer
from common.model.files import ModelFiles
from kvrelay import InvalidRequestError, OverloadedError
from kvrelay._messages import join_tool_calls
from kvrelay._requests import generate_request
from kvrelay.v1.decode_pb2 import Token
from router_svc.output.choice import Choice
from router_svc.preprocess.sampling_defaults import sampling_defaults
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.validation import resolve
from router_svc.preprocess.vocabulary import Vocabulary
from tests.chat_models import CLOCK, VOCAB_SIZE, WEATHER, check_call, save_chat_tokenizer, tool
from tests.cluster.disturbances import has_exited
from tests.cluster.harness import wait_for
from tests.tiny_models import EOS, byte_tokenizer
from tests.units.test_vocabulary import byte_fallback_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]
CALL = {"id": "abc", "function": {"name": "get_time", "arguments": '{"zone": "UTC"}'}}
ROUND_TRIP = [
    *CHAT,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abc", "content": "noon"},
]
FAMILIES = ["hermes", "llama", "mistral", "mistral-by-name", "granite"]


class Model:
    def __init__(self, folder, end=EOS, vocab_size=VOCAB_SIZE):
        (folder / "config.json").write_text(json.dumps({"eos_token_id": end}))
        files, self.end = ModelFiles(folder, ""), end
        self.vocabulary = Vocabulary(files)
        shape = (vocab_size, 9999, frozenset([end]), sampling_defaults({}))
        self.served = ServedModel(("tiny",), files, *shape, self.vocabulary, None, "")
        self.matchers = Matchers(files, vocab_size)

    def resolve(self, prompt=CHAT, **options):
        return asyncio.run(resolve(generate_request(prompt, options), self.served))

    def prompt(self, *args, **options):
        tokens = self.resolve(*args, **options).prompt
        return b"".join(map(self.vocabulary.token_bytes, tokens)).decode()

    def matcher(self, request, tokens=(), siblings=None):
        return closing(Matcher(self.matchers, request.grammar, [self.end], tokens, siblings))

    def random_tokens(self, request, seed, start=""):
        """From those allowed, after `start`."""
        chance = random.Random(seed)
        taken = asyncio.run(self.vocabulary.encode(start, from_template=True))
        with self.matcher(request, taken) as matcher:
            matcher.ready.result()
            while self.end not in taken:
                mask = np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little")
                taken.append(chance.choice(np.flatnonzero(mask).tolist()))
                matcher.advance(taken[-1]).result()
        return taken

    def walk(self, request, seed, start=""):
        choice, responses = Choice(request, self.vocabulary), []
        for token in self.random_tokens(request, seed, start):
            ending = "stop" if token == self.end else ""
            responses.append(choice.message(Token(id=token, finish_reason=ending)))
            if responses[-1].finish_reason:
                break
        calls = join_tool_calls(piece for each in responses for piece in each.tool_calls)
        text, reasoning = ("".join(getattr(r, n) for r in responses) for n in ("text", "reasoning"))
        return reasoning, text, calls, responses[-1].finish_reason


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = []

    @cache
    def model(family, markers="special"):
        folder = tmp_path_factory.mktemp("chat")
        if family == "plain":
            byte_tokenizer().save_pretrained(folder)
        else:
            save_chat_tokenizer(folder, family, markers)
        made.append(Model(folder))
        return made[-1]

    yield model
    for each in made:
        each.matchers.close()


@contextmanager
def refused(field, pattern):
    with pytest.raises(InvalidRequestError, match=pattern) as refusal:
        yield
    assert refusal.value.field == field


def test_tools_and_earlier_calls_go_through_the_template(models):
    prompt = models("hermes").prompt(ROUND_TRIP, tools=[CLOCK])
    assert '"function": {"name": "get_time", "description": "The time now."' in prompt
    assert '<tool_call>\n{"name": "get_time", "arguments": {"zone": "UTC"}}\n</tool' in prompt
    assert "tool: noon" in prompt
    assert "tools:" not in models("hermes").prompt(tools=[CLOCK], tool_choice="none")


def test_template_that_ignores_tools_gets_them_as_text(models):
    prompt = models("plain").prompt(
        [{"role": "developer", "content": "Be brief."}, *ROUND_TRIP], tools=[CLOCK]
    )
    assert re.fullmatch(
        r"<s>system: Be brief.\n\n.*The time now.*user: Hi\n"
        r"assistant: <tool_call>.*UTC.*user: <tool_response>\nnoon\n.*assistant:",
        prompt,
        re.DOTALL,
    )


def test_calls_that_could_not_be_read_must_be_required(models):
    with refused("tool_choice", "cannot read"):
        models("unknown").resolve(tools=[CLOCK])
    assert models("unknown").resolve(tools=[CLOCK], tool_choice="required").grammar


@pytest.mark.parametrize(
    "name",
    [
        *("chat_template", "messages", "conversation", "conversations", "tools", "tokenize"),
        *("add_generation_prompt", "bos_token", "unk_token", "self", "raise_exception"),
    ],
)
def test_template_variables_cannot_replace_the_servers_own(models, name):
    with refused("chat_template_kwargs", f"may not set {name}"):
        models("hermes").resolve(chat_template_kwargs={name: "{{ 1 }}"})


def test_template_variables_reach_the_template_as_data(models):
    model = models("hermes")
    assert model.prompt(chat_template_kwargs={"thinking": "open"}).endswith(":<think>\n")
    assert model.prompt(chat_template_kwargs={"thinking": "{{ 'open' }}"}).endswith("</think>")


def test_no_reasoning_cannot_be_asked_of_a_template_that_always_starts_it(models):
    model, asked = models("hermes"), {"reasoning_effort": "none"}
    assert not model.resolve(chat_template_kwargs=asked).reply_format.thinking
    with refused("reasoning_effort", "always starts it reasoning"):
        model.resolve(chat_template_kwargs=asked | {"thinking": "open"})


def nested(depth):
    return json.loads('{"a":' * depth + "0" + "}" * depth)


@pytest.mark.parametrize(
    ("field", "wrap"),
    [
        ("chat_template_kwargs", lambda value: value),
        ("structured_outputs", lambda value: {"json": value}),
        ("tools", lambda value: [{"function": {"name": "f", "parameters": value}}]),
    ],
)
def test_json_may_be_only_so_deep_and_so_long(models, field, wrap):
    model = models("hermes")
    assert model.resolve(**{field: wrap(nested(64))}).prompt
    with refused(field, "at most 64 deep"):
        model.resolve(**{field: wrap(nested(65))})
    with refused(field, "at most 1,048,576"):
        model.resolve(**{field: wrap({"a": "b" * 2**20})})


@pytest.mark.parametrize("markers", ["special", "added", "spelled"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_reply_that_a_required_call_allows_is_read_as_valid_calls(models, family, markers):
    model, counts, names = models(family, markers), set(), set()
    request = model.resolve(tools=[WEATHER, CLOCK], tool_choice="required")
    for seed in range(12):
        _, text, calls, reason = model.walk(request, seed)
        assert (text, reason) == ("", "tool_calls")
        assert len({call.id for call in calls}) == len(calls)
        for call in calls:
            check_call(call.name, call.arguments)
            assert re.fullmatch("[A-Za-z0-9]{9}", call.id)
        counts.add(len(calls))
        names.add(calls[0].name)
    assert names == {"get_weather", "get_time"}
    assert (max(counts) > 1) == (family != "llama")


@pytest.mark.parametrize("markers", ["special", "added", "spelled"])
@pytest.mark.parametrize(("thinking", "start"), [("open", ""), ("may", "<think>")])
def test_grammar_binds_only_what_follows_the_reasoning(models, markers, thinking, start):
    model, kwargs = models("hermes", markers), {"chat_template_kwargs": {"thinking": thinking}}
    request = model.resolve(structured_outputs={"choice": ["yes", "no"]}, **kwargs)
    replies = [model.walk(request, seed, f"{start}Hm, {{.</think>") for seed in range(8)]
    assert {reply[:2] for reply in replies} == {("Hm, {.", "yes"), ("Hm, {.", "no")}


@pytest.mark.parametrize("markers", ["special", "added", "spelled"])
@pytest.mark.parametrize(
    ("family", "start"),
    [("hermes", "Well. <tool_call>"), ("llama", '{"'), ("mistral", "Well.[TOOL_CALLS]")],
)
def test_strict_tool_binds_a_call_and_leaves_text_free(models, family, start, markers):
    model = models(family, markers)
    strict = {"function": WEATHER["function"] | {"strict": True}}
    assert model.resolve(tools=[WEATHER]).grammar is None
    request = model.resolve(tools=[strict])
    _, text, calls, _ = model.walk(request, 0, start)
    assert text == start[:5].strip('{"')
    check_call(calls[0].name, calls[0].arguments)
    assert model.walk(request, 0, "Just {text}.</s>")[1:] == ("Just {text}.", [], "stop")


@pytest.mark.parametrize("markers", ["special", "added"])
def test_form_may_spell_a_special_token(models, markers):
    model, text = models("hermes", markers), "<think>a</think></s>"
    request = model.resolve("a", structured_outputs={"choice": [text]})
    assert {model.walk(request, seed)[1] for seed in range(4)} == {text}


def test_form_and_tools_together_allow_an_answer_or_a_call(models):
    model = models("hermes")
    request = model.resolve(tools=[CLOCK], structured_outputs={"regex": r"\d/\d"})
    replies = [model.walk(request, 0, start) for start in ("1", "<tool_call>")]
    assert re.fullmatch(r"1/\d", replies[0][1])
    assert replies[1][2][0].name == "get_time"


def test_only_a_tool_that_is_not_strict_may_have_a_schema_that_cannot_be_enforced(models):
    model, odd = models("hermes"), {"type": "array", "uniqueItems": True, "maxItems": 0}
    loose, strict = (
        model.resolve(tools=[tool("f", each, items=odd)], tool_choice="required")
        for each in (False, True)
    )
    assert json.loads(model.walk(loose, 0)[2][0].arguments) == {"items": []}
    with refused("tools", "uniqueItems"):
        model.walk(strict, 0)


@pytest.mark.parametrize("odd", [{"uniqueItems": True}, {"format": "shoe"}, {"propertyNames": {}}])
def test_only_a_form_that_is_not_strict_may_have_what_cannot_be_enforced(models, odd):
    model = models("plain")
    schema = {"type": "string", "minLength": 2, "maxLength": 2} | odd
    loose = model.resolve(structured_outputs={"json": schema, "strict": False})
    assert len(json.loads(model.walk(loose, 0)[1])) == 2
    with refused("structured_outputs", next(iter(odd))):
        model.walk(model.resolve(structured_outputs={"json": schema}), 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_required_call_that_is_cut_short_is_never_text(models, family):
    model = models(family)
    request = model.resolve(tools=[CLOCK], tool_choice="required")
    taken = model.random_tokens(request, 0)
    for end in range(1, len(taken)):
        choice = Choice(request, model.vocabulary)
        reasons = [""] * (end - 1) + ["length"]
        cut = [
            choice.message(Token(id=t, finish_reason=r))
            for t, r in zip(taken, reasons, strict=False)
        ]
        assert ("".join(each.text for each in cut), cut[-1].finish_reason) == ("", "length")


def test_grammar_works_on_a_tokenizer_that_adds_a_space(tmp_path):
    (tokenizer := byte_fallback_tokenizer()).save_pretrained(tmp_path)
    model = Model(tmp_path, tokenizer.eos_token_id, len(tokenizer))
    with closing(model.matchers):
        request = model.resolve("a", structured_outputs={"choice": ["the cat", " the 你好"]})
        assert {model.walk(request, seed)[1] for seed in range(12)} == {"the cat", " the 你好"}


def test_matcher_whose_processes_are_killed_goes_on_from_its_tokens(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    model, others = Model(tmp_path), set(psutil.Process().children(recursive=True))
    request = model.resolve("a", structured_outputs={"regex": "a+b[cd]"})
    a, b = asyncio.run(model.vocabulary.encode("ab", from_template=True))

    with closing(model.matchers), model.matcher(request, [a]) as matcher:
        matcher.ready.result()
        before = matcher.mask
        own = set(psutil.Process().children(recursive=True)) - others
        for process in own:
            process.kill()
        assert len(own) == 2
        wait_for(lambda: all(has_exited(process.pid) for process in own), "them to end")
        matcher.advance(b).result()
        with model.matcher(request, [a, b]) as fresh:
            fresh.ready.result()
            assert matcher.mask == fresh.mask != before


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_process_that_stops_running_is_ended(tmp_path, monkeypatch, is_abandoned):
    byte_tokenizer().save_pretrained(tmp_path)
    model, others = Model(tmp_path), set(psutil.Process().children(recursive=True))
    request = model.resolve("a", structured_outputs={"regex": "ab"})
    a, b = asyncio.run(model.vocabulary.encode("ab", from_template=True))
    waiting = Mock(wraps=wait_for_answer)

    with closing(model.matchers), model.matcher(request) as matcher:
        matcher.ready.result()
        (forker,) = set(psutil.Process().children()) - others
        (stopped,) = forker.children()
        stopped.suspend()
        monkeypatch.setattr("common.grammar.matchers.wait_for_answer", waiting)
        answered = matcher.advance(a)
        if is_abandoned:
            wait_for(lambda: waiting.called, "it to be asked")
            matcher.close()
        else:
            answered.result(timeout=60)
            assert int.from_bytes(matcher.mask, "little") == 1 << b
        wait_for(lambda: has_exited(stopped.pid), "it to end")


def test_only_a_few_large_grammars_run_at_once_and_others_do_not_wait(models, monkeypatch):
    monkeypatch.setattr("common.grammar.matchers._LARGE_WAIT_SECONDS", 0.1)
    model = models("plain")
    monkeypatch.setattr(model.matchers, "large_slots", threading.Semaphore(1))
    large, usual = (
        model.resolve("a", structured_outputs={"regex": regex}) for regex in (r"\pL" * 20_000, "ab")
    )
    with model.matcher(large) as first:
        first.ready.result()
        with model.matcher(large) as second, pytest.raises(OverloadedError, match="as large"):
            second.ready.result()
        assert model.walk(usual, 0)[1] == "ab"
    assert model.matchers.large_slots.acquire(timeout=60)


def test_choices_share_processes_and_each_goes_its_own_way_even_if_one_is_killed(models):
    model = models("plain")
    request = model.resolve("a", structured_outputs={"regex": "a+b[cd]"})
    a, b = asyncio.run(model.vocabulary.encode("ab", from_template=True))
    histories = [[a] * (index % 3) + [b] * (index % 3 == 2) for index in range(40)]

    def mask_alone(tokens):
        with model.matcher(request, tokens) as matcher:
            matcher.ready.result()
            return matcher.mask

    masks = [mask_alone(tokens) for tokens in histories[:3]]
    assert len(set(masks)) == 3
    others = set(psutil.Process().children(recursive=True))
    with ExitStack() as stack:
        siblings = Siblings("a request", 40)
        matchers = [stack.enter_context(model.matcher(request, h, siblings)) for h in histories]
        for index, matcher in enumerate(matchers):
            matcher.ready.result()
            assert matcher.mask == masks[index % 3]
        own = set(psutil.Process().children(recursive=True)) - others
        assert len(own) == 3
        (killed := own.pop()).kill()
        wait_for(lambda: has_exited(killed.pid), "it to end")
        for matcher in matchers[::3]:
            matcher.advance(a).result()
            assert matcher.mask == masks[1]
    wait_for(lambda: all(has_exited(process.pid) for process in own), "the others to end")
