"""Small chat templates that write tool calls and reasoning as the well-known families do."""

import json

from tokenizers import AddedToken

from tests.tiny_models import byte_tokenizer

_TURNS = (
    "{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor %}\n{% endfor %}"
    "assistant:"
)
_CALLS = {
    "hermes": "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "llama": '{# <|start_header_id|> ipython #}{"name": "{{ f.name }}", "parameters": '
    "{{ f.arguments | tojson }}}",
    "mistral": "[TOOL_CALLS] [{{ f | tojson }}]",
    "mistral-by-name": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "granite": "{# <|start_of_role|> #}<|tool_call|>[{{ f | tojson }}]",
    "unknown": "<invocation of={{ f.name }} with={{ f.arguments | tojson }}>",
}
TEMPLATES = {name: _TURNS.replace("CALL{", call + "{") for name, call in _CALLS.items()}
# It reasons only if `thinking` is "open", where the prompt begins it, or "may".
THINKING = (
    "{% if thinking == 'open' %}<think>\n{% elif thinking != 'may' %}<think></think>{% endif %}"
)
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>"),
]
THINK, END_THINK, TOOL_CALL = 258, 259, 260
VOCAB_SIZE = 272  # more logits than tokens, as many models have


def tool(name, strict=False, **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


WEATHER = tool("get_weather", city={"type": "string", "maxLength": 12}, unit={"enum": ["C", "F"]})
CLOCK = {"type": "function", "function": {"name": "get_time", "description": "The time now."}}


def check_call(name, arguments):
    """The call must be one of WEATHER or CLOCK."""
    parsed = json.loads(arguments)
    if name == "get_time":
        assert parsed == {}
    else:
        assert (name, list(parsed)) == ("get_weather", ["city", "unit"])
        assert len(parsed["city"]) <= 12 and parsed["unit"] in ("C", "F")


def save_chat_tokenizer(folder, family, markers="special"):
    """`markers` are "special" tokens, plain "added" ones, or "spelled" out in bytes."""
    tokenizer = byte_tokenizer()
    if markers != "spelled":
        tokenizer.add_tokens([AddedToken(text, special=markers == "special") for text in MARKERS])
    tokenizer.chat_template = TEMPLATES[family] + THINKING
    tokenizer.save_pretrained(folder)
    return tokenizer
