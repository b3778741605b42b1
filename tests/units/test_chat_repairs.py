"""No part of a chat is left out of its prompt, whatever its template refuses or passes over."""

import json
import re

import pytest

from common.api.openai.requests import ChatBody
from tests.chat_families import FAMILIES, QUESTION, TURNS, Chat, family_template
from tests.chat_models import CLOCK
from tests.units.test_chat import refused

# Like Mistral Nemo's: the system text goes with a last turn that is the user's, ids have nine
# characters, text beside calls is passed over, and questions and answers alternate.
LIKE_NEMO = """{{ tools | tojson }}
{%- set chat = messages | rejectattr('role', 'eq', 'system') | list %}
{%- for m in chat if m.role != 'tool' and not m.tool_calls %}
  {%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('not in turn') }}{% endif %}
{%- endfor %}
{%- for m in chat %}
  {%- for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}
    {{- raise_exception('a wrong id') if id | length != 9 else '#' ~ id ~ ' ' }}
  {%- endfor %}
  {%- if m.role == 'user' and loop.last and messages[0].role == 'system' %}
    {{- messages[0].content ~ '\n\n' }}
  {%- endif %}
  {{- '[TOOL_CALLS]' ~ m.tool_calls if m.tool_calls else m.content }}|
{%- endfor %}"""
# Like DeepSeek R1's, it keeps the last system message.
LIKE_R1 = (
    "{{ (messages | selectattr('role', 'eq', 'system') | list)[-1:] | map(attribute='content') | "
    "join }}{% for m in messages if m.role in ('user', 'assistant') %}|{{ m.content }}{% endfor %}"
)
# Like gpt-oss's: one call a turn, whose name goes with the results that follow it.
LIKE_GPT_OSS = """{# <|channel|> <|message|> analysis #}{{ tools | tojson }}
{%- set last = namespace(name='') %}
{%- for m in messages %}
  {%- if m.tool_calls %}
    {%- if m.content and m.thinking %}{{ raise_exception('text or thought') }}{% endif %}
    {%- set last.name = m.tool_calls[0].function.name %}
    {{- '|' ~ m.thinking ~ ' to ' ~ last.name ~ m.tool_calls[0].function.arguments }}
  {%- else %}|{{ 'from ' ~ last.name ~ ' ' if m.role == 'tool' }}{{ m.content }}{% endif %}
{%- endfor %}"""
NO_SYSTEM = (
    "{{ raise_exception('no system') if 'system' in messages | map(attribute='role') }}" + TURNS
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*names, text="", **more):
    calls = [
        {"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps({"a": name})}}
        for name in names
    ]
    return say("assistant", text, tool_calls=calls, **more)


def result(name):
    return say("tool", f"{name} says", tool_call_id=f"call_{name}")


def turns_of(template, messages):
    return Chat(template).prompt(messages, tools=[CLOCK]).split("}}}]", 1)[1].split("|")


SYSTEM, MORE = say("system", "Be brief."), say("user", "And now?")


def test_chat_that_a_template_shows_whole_is_not_changed():
    assert turns_of(LIKE_NEMO, [SYSTEM, *QUESTION]) == ["Be brief.\n\nHi", ""]
    late = Chat(TURNS).prompt([SYSTEM, *QUESTION, say("system", "Be kind.")])
    assert late == "system: Be brief.;user: Hi;system: Be kind.;assistant:"


def test_system_text_and_long_ids_outlast_a_tool_turn():
    first, calls, *results, _ = turns_of(
        LIKE_NEMO, [SYSTEM, *QUESTION, calling("f", "g"), result("g"), result("f")]
    )
    of_f, of_g = re.findall(r"#([A-Za-z0-9]{9}) ", calls)
    assert (first, results) == ("Be brief.\n\nHi", [f"#{of_g} g says", f"#{of_f} f says"])
    assert of_f != of_g


def test_user_may_speak_after_a_result():
    turns = turns_of(LIKE_NEMO, [SYSTEM, *QUESTION, calling("f"), result("f"), MORE])
    assert (turns[0], turns[3:]) == ("Hi", [" ", "Be brief.\n\nAnd now?", ""])


def test_text_beside_calls_is_kept():
    steps = [*QUESTION, calling("f", text="First f."), result("f")]
    assert turns_of(LIKE_NEMO, steps)[:2] == ["Hi", "First f."]
    steps += [calling("g", text="Then g."), result("g"), say("assistant", "Done."), MORE]
    assert turns_of(LIKE_NEMO, steps)[-3:-1] == ["First f.\n\nThen g.\n\nDone.", "And now?"]


def test_text_beside_calls_stays_before_their_results():
    like_gemma = (
        '{# <|tool_call> <|"|> #}'
        "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}|{{ m.tool_calls or '' }}"
        "{{ messages[-1].content if m.tool_calls }}{{ m.content }}{% endfor %}"
    )
    turns = turns_of(like_gemma, [*QUESTION, calling("f", text="First f."), result("f")])
    assert (turns[2], turns[3][-6:]) == ("First f.", "f says")


def test_every_system_message_is_kept():
    chat = [SYSTEM, *QUESTION, say("developer", "Be kind."), MORE]
    assert Chat(LIKE_R1).prompt(chat) == "Be brief.\n\nBe kind.|Hi|And now?"
    with_tools = Chat(LIKE_R1).prompt(chat[1:], tools=[CLOCK])
    assert re.search("The time now.*Be kind", with_tools, re.DOTALL)
    expected = "user: Be brief.\n\nBe kind.\n\nHi;user: And now?;assistant:"
    assert Chat(NO_SYSTEM).prompt(chat) == expected


def test_each_result_goes_with_its_own_call():
    both = calling("f", "g", text="On it.", reasoning="Hm.")
    assert turns_of(LIKE_GPT_OSS, [*QUESTION, both, result("g"), result("f")])[2:] == [
        *("On it.", "Hm. to g{'a': 'g'}", "from g g says", " to f{'a': 'f'}", "from f f says")
    ]


def test_what_cannot_be_shown_is_refused_by_its_place():
    with refused("messages", r"leave out messages\[1\], whose role is 'critic'"):
        Chat(LIKE_R1).prompt([*QUESTION, say("critic", "Hi"), MORE])
    unless_told = Chat("{{ tools if messages[0].content != '/override' }}" + TURNS)
    with refused("tools", "would be left out"):
        unless_told.prompt(
            [say("system", "/override"), *QUESTION], tools=[CLOCK], tool_choice="required"
        )


def test_documents_reach_a_template_that_takes_them_and_are_refused_by_another():
    granite = Chat("{% for each in documents or [] %}{{ each.text }};{% endfor %}" + TURNS)
    body = ChatBody.parse({"messages": QUESTION, "documents": [{"text": "A"}, {"text": "B"}]})
    variables = json.loads(body.to_request().chat_template_kwargs)
    assert granite.prompt(QUESTION, chat_template_kwargs=variables).startswith("A;B;user")
    with refused("documents", r"leave out documents\[0\]"):
        Chat(TURNS).prompt(QUESTION, chat_template_kwargs=variables)
    with refused("documents", r"leave out documents\[1\]"):
        granite.prompt(QUESTION, chat_template_kwargs={"documents": [{"text": "A"}, {"body": "B"}]})
    with refused("documents", "list of objects"):
        granite.prompt(QUESTION, chat_template_kwargs={"documents": ["A"]})


@pytest.mark.parametrize(
    ("family", "key", "role"),
    [("phi-4-mini", "tools", "tool_response"), ("olmo-3", "functions", "environment")],
)
def test_tools_and_results_go_where_the_familys_template_looks_for_them(family, key, role):
    template = f"{{# {FAMILIES[family][0]} #}}{{{{ messages[0].{key} }}}}{TURNS}"
    prompt = Chat(template).prompt([SYSTEM, *QUESTION, calling("f"), result("f")], tools=[CLOCK])
    listed, _, rest = prompt.partition("system: Be brief.;")
    assert json.loads(listed)[0]["function"]["name"] == "get_time"
    assert f";{role}: f says;" in rest


def test_deepseek_is_told_of_tools_in_its_own_form():
    signs = FAMILIES["deepseek-v3.1"][0]
    prompt = Chat(f"{{# {signs} #}}{TURNS}").prompt(QUESTION, tools=[CLOCK])
    assert re.search(f"The time now.*{signs}.*NAME", prompt, re.DOTALL)


def test_description_of_tools_has_no_call_that_a_model_could_copy():
    prompt = Chat(TURNS).prompt(QUESTION, tools=[CLOCK])
    assert "<tool_call>" in prompt
    assert not re.search(r"<tool_call>\s*\{", prompt)


def test_only_mistrals_earlier_reasoning_is_written_into_its_turns():
    chat = [*QUESTION, say("assistant", "Yes.", reasoning="Hm."), MORE]
    assert "assistant: [THINK]Hm.[/THINK]Yes." in Chat(family_template("[THINK]")).prompt(chat)
    assert "Hm." not in Chat(family_template("<think>")).prompt(chat)


def test_level_of_effort_needs_a_template_that_has_levels():
    body = ChatBody.parse({"messages": QUESTION, "reasoning_effort": "high"})
    effort, levelled = body.to_request().reasoning_effort, Chat("{{ reasoning_effort }} " + TURNS)
    assert levelled.prompt(QUESTION, reasoning_effort=effort).startswith("high user")
    switched = Chat("{{ enable_thinking }} " + TURNS)
    assert switched.prompt(QUESTION, reasoning_effort="none").startswith("False user")
    with refused("reasoning_effort", "has no levels"):
        switched.prompt(QUESTION, reasoning_effort="high")
    with refused("reasoning_effort", "must be none, medium"):
        levelled.prompt(QUESTION, reasoning_effort="great")
