"""The tiny model that these tests talk to, and ways to reach its routers by hand."""

import json
import re
from functools import partial

CONTEXT, SHORT_CONTEXT = 65_536, 512  # of the first router, and of the other
KEYS = "sk-acme acme\nsk-bolt bolt\nsk-root ops admin\n"
THINK, END_THINK, _LESS_THAN = 258, 259, 27
# It writes an earlier turn as the model wrote it, and shows every part of a chat.
TEMPLATE = (
    "{{ bos_token }}{% if reasoning_effort %}effort: {{ reasoning_effort }}\n{% endif %}"
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}:"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ '\\n' }}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
CHAT = [{"role": "user", "content": "Hi"}]
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
# The least that each route takes.
BODIES = {
    RESPONSES: {"input": "Hi", "max_output_tokens": 4},
    f"{RESPONSES}/input_tokens": {"input": "Hi"},
    MESSAGES: {"messages": CHAT, "max_tokens": 4},
    f"{MESSAGES}/count_tokens": {"messages": CHAT},
}


def keyed_router(launch, **settings):
    """Its requests have the admin's key, unless they are given other headers."""
    router = launch.router(api_keys_file=launch.folder / "keys", **settings)
    router.http = partial(router.http, headers=key("sk-root"))
    return router


def key(secret):
    return {"Authorization": f"Bearer {secret}"}


def saying(text):
    """Options by which a grammar stands in for the model's own will.

    The model begins no reasoning or call of its own, and soon ends reasoning that was begun for it.
    """
    bias = {THINK: -100, _LESS_THAN: -100, END_THINK: 2}
    return {"structured_outputs": {"choice": [text]}, "logit_bias": bias}


def calling(name, arguments):
    return f'\n<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def post(router, path, status=200, **fields):
    """The reply's JSON, or its events."""
    response = router.http(path, BODIES.get(path, {}) | fields)
    assert response.status == status, response.text
    is_stream = response.headers["content-type"] == "text/event-stream"
    return events_in(response.text) if is_stream else json.loads(response.text)


def events_in(text):
    """Each must be named for its type, and nothing else may be in the stream."""
    event = r"event: (.*)\ndata: (.*)\n\n"
    assert not re.sub(event, "", text)
    found = [(name, json.loads(data)) for name, data in re.findall(event, text)]
    assert all(name == data["type"] for name, data in found)
    return [data for _, data in found]


def outline(events):
    """The events' types, with each run of one type as one."""
    kinds = [event["type"] for event in events]
    return [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before]
