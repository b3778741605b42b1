"""For each family, a small template with its signs, and a reply as its models write one.

Each reply makes the calls in CALLS, and was compared with what the maker's template writes.
"""

import json
from datetime import datetime
from functools import cached_property
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken

from kvrelay._messages import join_tool_calls
from kvrelay._requests import generate_request
from kvrelay.v1.decode_pb2 import Token
from kvrelay.v1.inference_pb2 import Sampling
from router_svc.output.choice import Choice
from router_svc.preprocess.chat.prompt import render_chat
from router_svc.preprocess.grammars import write_grammar
from router_svc.preprocess.request import ResolvedRequest
from router_svc.preprocess.vocabulary import Vocabulary
from tests.chat_models import CLOCK, tool
from tests.tiny_models import EOS, byte_tokenizer

CODE = '  if a < "b":\n\treturn é\n'
RUN = tool(
    "run",
    code={"type": "string"},
    dry={"type": "boolean"},
    env={"type": "object", "properties": {"ids": {"type": "array"}}},
    label={"type": "string"},
    times={"type": "integer"},
)
TOOLS = [RUN, CLOCK]
ARGUMENTS = {"code": CODE, "dry": True, "env": {"ids": [1, "x"]}, "label": "12", "times": 12}
CALLS = [("run", ARGUMENTS), ("get_time", {})]

_JSON, _CODE = json.dumps(ARGUMENTS, ensure_ascii=False), json.dumps(CODE, ensure_ascii=False)
_LIST = f'[{{"name": "run", "arguments": {_JSON}}}, {{"name": "get_time", "arguments": {{}}}}]'
_ENV = '{"ids": [1, "x"]}'
_BEGIN, _END, _CALL, _CALLED, _SEP = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)


def _tagged(pair, true="true"):
    values = (CODE, true, _ENV, "12", "12")
    return "".join(pair.format(*each) for each in zip(ARGUMENTS, values, strict=True))


def _named(true):
    return f'run(code={_CODE}, dry={true}, env={_ENV}, label="12", times=12)'


# The signs in the family's template, and its reply.
FAMILIES = {
    "qwen-xml": (
        "<tool_call> <function=",
        "<tool_call>\n<function=run>\n"
        + _tagged("<parameter={}>\n{}\n</parameter>\n", "True")
        + "</function>\n</tool_call>\n<tool_call>\n<function=get_time>\n</function>\n</tool_call>",
    ),
    "glm-4.5": (
        "[gMASK] <tool_call> <arg_key>",
        "<tool_call>run\n"
        + _tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>\n<tool_call>get_time\n</tool_call>",
    ),
    "glm-4.7": (
        "[gMASK] <tool_call> </arg_key><arg_value>",
        "<tool_call>run"
        + _tagged("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
        + "</tool_call><tool_call>get_time</tool_call>",
    ),
    "minimax": (
        "<minimax:tool_call>",
        '<minimax:tool_call>\n<invoke name="run">\n'
        + _tagged('<parameter name="{}">{}</parameter>\n')
        + '</invoke>\n<invoke name="get_time">\n</invoke>\n</minimax:tool_call>',
    ),
    "deepseek-v3": (
        f"{_BEGIN} ```json",
        f"{_BEGIN}{_CALL}function{_SEP}run\n```json\n{_JSON}\n```{_CALLED}\n"
        f"{_CALL}function{_SEP}get_time\n```json\n{{}}\n```{_CALLED}{_END}",
    ),
    "deepseek-v3.1": (
        _BEGIN,
        f"{_BEGIN}{_CALL}run{_SEP}{_JSON}{_CALLED}{_CALL}get_time{_SEP}{{}}{_CALLED}{_END}",
    ),
    "gemma-4": (
        '<|tool_call> <|"|>',
        f'<|tool_call>call:run{{code:<|"|>{CODE}<|"|>,dry:true,env:{{ids:[1,<|"|>x<|"|>]}},'
        'label:<|"|>12<|"|>,times:12}<tool_call|><|tool_call>call:get_time{}<tool_call|>',
    ),
    "lfm-2": (
        "List of tools: <|im_start|>",
        f"<|tool_call_start|>[{_named('True')}, get_time()]<|tool_call_end|>",
    ),
    "olmo-3": (
        "<functions> <function_calls>",
        f"<function_calls>{_named('true')}\nget_time()</function_calls>",
    ),
    "phi-4-mini": ("<|tool|> <|/tool|>", f"<|tool_call|>{_LIST}<|/tool_call|>"),
    "nemotron-2": ("<TOOLCALL>", f"<TOOLCALL>{_LIST}</TOOLCALL>"),
    "gpt-oss": (
        "<|channel|> <|message|> analysis",
        f"<|channel|>commentary to=functions.run <|constrain|>json<|message|>{_JSON}",
    ),
}
TOKENS = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|observation|>"),
    *("<minimax:tool_call>", "</minimax:tool_call>", _BEGIN, _END, _CALL, _CALLED, _SEP),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|channel>", "<channel|>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<function_calls>", "</function_calls>"),
    *("<|tool_call|>", "<|/tool_call|>", "[TOOL_CALLS]", "[ARGS]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
]
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}assistant:"
QUESTION = [{"role": "user", "content": "Hi"}]


def family_template(signs):
    """It shows tools but no calls, so kvrelay writes those."""
    return f"{{# {signs} #}}{{{{ tools | tojson if tools }}}}{TURNS}"


class Chat:
    """A template on a tokenizer of bytes, with its grammars run in this process."""

    def __init__(self, template, *, spelled=False):
        self._tokenizer = byte_tokenizer()
        self._tokenizer.add_tokens([AddedToken(t, special=True) for t in TOKENS if not spelled])
        files = SimpleNamespace(load_tokenizer=lambda: self._tokenizer)
        self._vocabulary = Vocabulary(files, template)

    def _render(self, messages, options):
        wire = generate_request(messages, options)
        return wire, *render_chat(wire, self._vocabulary, datetime.now())

    def prompt(self, messages, **options):
        return self._render(messages, options)[1]

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def _for_grammars(self):
        return LLTokenizer(self._tokenizer.backend_tokenizer.to_str(), eos_token=EOS)

    def matcher(self, **options):
        wire, _, form = self._render(QUESTION, options)
        outputs = wire.structured_outputs if wire.HasField("structured_outputs") else None
        grammar = write_grammar(outputs, form, self._vocabulary.added_token)
        matcher = LLMatcher(self._for_grammars, grammar.lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, text, **options):
        matcher = self.matcher(**options)
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def random_reply(self, matcher, chance):
        """Random tokens that the grammar allows. Many are markers or stops, so that it ends."""
        matcher, tokens = matcher.deep_copy(), []
        stops = {EOS, *self._vocabulary.special_tokens, *self.encode('"]},')}
        while EOS not in tokens[-1:]:
            mask = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), None, None, "little"
            )
            allowed = np.flatnonzero(mask).tolist()
            stopping = [token for token in allowed if token in stops] * (chance.random() < 0.3)
            tokens.append(chance.choice(stopping or allowed))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return tokens[:-1]

    def reply_format(self, **options):
        return self._render(QUESTION, options)[2]

    def read(self, reply, **options):
        """The reasoning, text, calls and finish reason of a reply's text or tokens."""
        request = ResolvedRequest("", [], Sampling(), b"", self.reply_format(**options))
        choice, responses = Choice(request, self._vocabulary), []
        for token in [*(self.encode(reply) if isinstance(reply, str) else reply), EOS]:
            responses.append(choice.message(Token(id=token, finish_reason="stop" * (token == EOS))))
            if responses[-1].finish_reason:
                break
        calls = join_tool_calls(piece for each in responses for piece in each.tool_calls)
        return (
            "".join(each.reasoning for each in responses),
            "".join(each.text for each in responses),
            [(call.name, json.loads(call.arguments)) for call in calls],
            responses[-1].finish_reason,
        )
