"""Whatever a template knows or refuses, a chat with tools reaches the model whole."""

import asyncio
import json
import re
from contextlib import closing
from datetime import datetime
from functools import partial
from unittest.mock import Mock

import pytest

from common.model.lookup import find_model
from kvrelay._generation import Generation
from kvrelay._requests import generate_request
from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.chat.clock import pin_clock
from router_svc.preprocess.validation import resolve
from tests.chat_models import CLOCK, TEMPLATES, WEATHER, check_call
from tests.tiny_models import CHAT_TEMPLATE, byte_tokenizer
from tests.units.test_chat import CHAT, Model, refused

ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + CHAT_TEMPLATE
)
ONLY_OBJECTS = TEMPLATES["hermes"].replace(
    "{{ f | tojson }}",
    "{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}={{ v }}{% endfor %})",
)
ONE_CALL_A_TURN = (
    "{% for m in messages if m.tool_calls is defined and m.tool_calls | length > 1 %}"
    "{{ raise_exception('one call at a time') }}{% endfor %}" + TEMPLATES["llama"]
)


@pytest.fixture
def model(tmp_path):
    def with_template(template):
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path)
        return Model(tmp_path)

    return with_template


def exchange(*arguments):
    calls = [
        {"id": f"id{number}", "function": {"name": "get_time", "arguments": text}}
        for number, text in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result of {call['id']}"}
        for call in calls
    ]
    return [*CHAT, {"role": "assistant", "tool_calls": calls}, *results]


def test_any_arguments_that_a_model_wrote_are_taken_back(model):
    hermes = model(TEMPLATES["hermes"])
    for text in ('{"zone": "UT', "{'zone': 1}", "[1]", '{"a":' * 70 + "1" + "}" * 70):
        assert f'"arguments": {json.dumps(text)}' in hermes.prompt(exchange(text), tools=[CLOCK])
    for text in ("null", "", None):
        assert '"arguments": {}' in hermes.prompt(exchange(text), tools=[CLOCK])
    prompt = model(ONLY_OBJECTS).prompt(exchange('{"zone', '{"zone": 1}'), tools=[CLOCK])
    assert re.findall(r"get_time\((.*?)\)", prompt) == ['arguments={"zone', "zone=1"]


def test_several_calls_are_taken_back_by_a_template_that_wants_one_a_turn(model):
    prompt = model(ONE_CALL_A_TURN).prompt(exchange('{"a": 1}', '{"b": 2}'), tools=[CLOCK])
    assert re.findall(r'assistant: \{"name": "get_time", "parameters": \{"(.)"', prompt) == [
        "a",
        "b",
    ]


def test_template_that_needs_roles_to_alternate_and_has_no_system_gets_it_all(model):
    strict, more = model(ALTERNATING), {"role": "user", "content": "And now?"}
    prompt = strict.prompt([*exchange("{}", "{}"), more], tools=[CLOCK])
    assert re.findall(r"(\w+): ", prompt.replace('": ', "")) == ["user", "assistant", "user"]
    assert re.search(r"The time now.*Hi.*of id0.*of id1.*And now\?", prompt, re.DOTALL)
    with refused("messages", "must alternate"):
        strict.prompt([*CHAT, *CHAT])


@pytest.mark.parametrize(
    "mention",
    ["{# no tools #}", "{% for m in messages if 'tools' in m %}{{ m.tools }}{% endfor %}"],
)
def test_template_that_only_mentions_tools_gets_them_as_text(model, mention):
    assert "The time now." in model(mention + CHAT_TEMPLATE).prompt(tools=[CLOCK])


def test_granites_own_template_shows_tools_calls_and_results_and_its_calls_are_read(tmp_path):
    files = find_model("ibm-granite/granite-3.1-1b-a400m-instruct", None, weights=False)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(files.folder / name)
    config = files.json("config.json")
    granite = Model(tmp_path, config["eos_token_id"], config["vocab_size"])
    prompt = granite.prompt(exchange('{"zone": "UTC"}'), tools=[CLOCK])
    assert re.search(r"tools<\|end_of_role\|>\[.*The time now", prompt, re.DOTALL)
    call = '<|tool_call|>[{"name": "get_time", "arguments": {"zone": "UTC"}}]'
    assert f"assistant<|end_of_role|>{call}" in prompt
    assert "tool<|end_of_role|>result of id0" in prompt
    with closing(granite.matchers):
        request = granite.resolve(
            tools=[WEATHER], tool_choice="required", parallel_tool_calls=False
        )
        _, text, (made,), reason = granite.walk(request, 0)
    assert (text, reason) == ("", "tool_calls")
    check_call(made.name, made.arguments)


def test_resumed_reply_keeps_the_date_that_its_prompt_began_with(model):
    dated = model("{{ strftime_now('%Y') }}" + CHAT_TEMPLATE)
    fresh = dated.resolve()
    assert dated.prompt()[:4] == fresh.template_time[:4] == str(datetime.now().year)
    generation = Generation(generate_request(CHAT, {}))
    resolved = pb.Resolved(sampling=fresh.sampling, template_time="1999-12-31T23:59:59")
    generation.receive(pb.GenerateResponse(resolved=resolved))
    generation.receive(pb.GenerateResponse(token_ids=[5]))
    resumed = asyncio.run(resolve(generation.request, dated.served))
    assert b"".join(map(dated.vocabulary.token_bytes, resumed.prompt[:4])) == b"1999"
    assert resumed.template_time == resolved.template_time


@pytest.mark.parametrize(
    "start",
    [
        "\n{{ strftime_now('%Y') }}",
        "  {% if strftime_now is defined %}\n{{ strftime_now( \"%d %b %Y\" ) + '.' }}{% endif %}",
        "{% macro day() %}{{ strftime_now('%Y') }}{% endmacro %}{{ day() | int + 1 }}",
        "{% for _ in 'ab' %}{% generation %}{{ strftime_now('%Y') }}{% endgeneration %}"
        "{% break %}{% endfor %}",
        "{{ \"strftime_now('%d')\" }} {{ strftime_now(format='%Y\\n') }}",
    ],
)
def test_pinned_clock_renders_as_transformers_own_would_at_that_time(start, monkeypatch):
    then, template = datetime(1999, 12, 31), start + CHAT_TEMPLATE
    render = partial(byte_tokenizer().apply_chat_template, CHAT, tokenize=False)
    pinned, variables = pin_clock(template, then)
    ours, today = render(chat_template=pinned, **variables), render(chat_template=template)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: then))
    assert ours == render(chat_template=template) != today


def test_format_that_a_template_computes_is_read_from_the_live_clock(model):
    template = "{% set year = '%Y' %}{{ strftime_now(year) }} {{ strftime_now('%%') }}"
    assert model(template + CHAT_TEMPLATE).prompt().startswith(f"{datetime.now().year} %")


ANSWER = {"role": "assistant", "content": "Hello"}
TEXT = {"type": "text", "text": "Hello"}
CALL = {"id": "a", "function": {"name": "get_time", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("field", "name", "value"),
    [
        ("messages", "prefix", [ANSWER | {"prefix": True}]),
        ("messages", "images", [ANSWER | {"images": ["abc"]}]),
        ("messages", "function_call", [ANSWER | {"function_call": CALL["function"]}]),
        ("messages", "language", [ANSWER | {"content": [TEXT | {"language": "fr"}]}]),
        ("messages", "result", [ANSWER | {"tool_calls": [CALL | {"result": "noon"}]}]),
        ("tools", "defer_loading", [CLOCK | {"defer_loading": True}]),
        ("tool_choice", "mode", {"function": {"name": "get_time"}, "mode": "any"}),
    ],
)
def test_key_that_could_change_the_reply_is_refused_by_name(field, name, value):
    prompt, options = (value, {}) if field == "messages" else (CHAT, {field: value})
    with refused(field, f"{name} is not supported"):
        generate_request(prompt, options)


def test_what_clients_add_to_a_reply_that_they_send_back_is_let_pass():
    added = {
        "refusal": None,
        "audio": None,
        "annotations": [{"type": "url_citation"}],
        "images": [],
    }
    added |= {"prefix": False, "parsed": {"a": 1}, "provider_specific_fields": {"a": 1}}
    call = CALL | {"index": 0, "function": CALL["function"] | {"parsed_arguments": {"a": 1}}}
    part = TEXT | {"cache_control": {"type": "ephemeral"}}
    echoed = ANSWER | added | {"tool_calls": [call], "content": [part]}
    plain = ANSWER | {"tool_calls": [CALL], "content": [TEXT]}
    assert generate_request([echoed], {}) == generate_request([plain], {})


@pytest.mark.parametrize(
    ("field", "find"),
    [
        ("messages", lambda request: request.messages[1]),
        ("messages", lambda request: request.messages[1].tool_calls[0]),
        ("messages", lambda request: request.messages[0].parts[0]),
        ("tools", lambda request: request.tools[0]),
        ("tool_choice", lambda request: request.tool_choice),
    ],
)
def test_field_of_a_newer_client_is_refused_however_deep(model, field, find):
    chat = [{"role": "user", "content": [TEXT]}, ANSWER | {"tool_calls": [CALL]}]
    request = generate_request(chat, {"tools": [CLOCK], "tool_choice": "auto"})
    (inner := find(request)).MergeFromString(b"\xf8\x01\x07")
    with refused(field, f"field 31 of {inner.DESCRIPTOR.name} is not supported"):
        asyncio.run(resolve(request, model(CHAT_TEMPLATE).served))
