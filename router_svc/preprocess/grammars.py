"""Writes the grammar that holds a reply to its structured output and its tools."""

from kvrelay.v1.decode_pb2 import Grammar
from kvrelay.v1.inference_pb2 import StructuredOutputs
from router_svc.preprocess.argument_grammars import arguments_rule
from router_svc.preprocess.chat.formats import (
    CHANNEL,
    CONSTRAIN,
    END_MESSAGE,
    MESSAGE,
    NEXT_MESSAGE,
    TO_FUNCTION,
    CallFormat,
    Thinking,
)
from router_svc.preprocess.chat.prompt import ReplyFormat
from router_svc.preprocess.chat.tools import ToolUse
from router_svc.preprocess.checks import check_size, read_object, require
from router_svc.preprocess.lark import (
    OPTIONS,
    AddedToken,
    Keeps,
    Rules,
    literal,
    regex,
    schema_rule,
)
from router_svc.preprocess.written_grammars import written_grammar_rule

_FIELD = "structured_outputs"


def _answer_rules(outputs: StructuredOutputs, keeps: Keeps) -> list[str]:
    rule = "must have exactly one of json, json_object, regex, choice and grammar"
    require(len(outputs.ListFields()) - outputs.HasField("strict") == 1, _FIELD, rule)
    check_size(outputs.ByteSize(), _FIELD)
    if outputs.HasField("regex"):
        return [f"answer: {regex(outputs.regex)}"]
    if outputs.HasField("grammar"):
        return [f"answer: {written_grammar_rule(outputs.grammar)}"]
    if outputs.choice:
        return ["answer: CHOICE", "CHOICE: " + " | ".join(map(literal, outputs.choice))]
    schema = (
        {"type": "object"}
        if outputs.json_object
        else read_object(outputs.json, _FIELD, "the schema")
    )
    strict = outputs.strict or not outputs.HasField("strict")
    return [f"answer: {schema_rule(schema, keeps, strict=strict)}"]


def _thought(rules: Rules, thinking: Thinking) -> str:
    rules.text_then("reasoning", thinking.closer)
    rest = r"reasoning /\n{1,2}/?"
    lead = f"{literal(thinking.lead)}?" if thinking.lead else ""
    return rest if thinking.is_open else f"({lead} {rules.text(thinking.opener)} {rest})?"


def _calls(rules: Rules, form: CallFormat, use: ToolUse) -> str:
    """The tool calls of a reply, from just after the first opener."""
    for index, tool in enumerate(use.callable):
        head = rules.text(form.before_name + tool.name + form.after_name)
        rules.lines.append(f"call_{index}: {head} arguments_{index} {rules.text(form.tail)}")
    rules.lines.append("call: " + " | ".join(f"call_{i}" for i in range(len(use.callable))))
    if form.is_bare:  # Llama's templates refuse a turn with more than one
        return "call"
    start = r"/ ?\[/" if form.start == "[" else rules.text(form.start)
    end, between = rules.text(form.end), rules.text(form.between)
    if not use.is_parallel:
        return f"{start} call {end}"
    if form.reopens:
        # Nemotron ends its last call with a line break too, which must not force another.
        last = f"{between}?" if form.arguments and between else ""
        more = f"({last or between} {rules.text(form.opener)} {start} call {end})*"
        return f"{start} call {end} {more} {last}"
    return f"{start} call ({between} call)* {end}"


def _marked_reply(rules: Rules, reply_format: ReplyFormat, has_answer: bool) -> str:
    """A reply whose answer is unmarked text, which reasoning may precede and calls may follow."""
    use, calls = reply_format.use, reply_format.calls
    alternatives = ["answer"] if has_answer else []
    if calls:
        rest = _calls(rules, calls, use)
        if has_answer or use.is_required:
            alternatives.append(rest if calls.is_bare else f"{rules.text(calls.opener)} {rest}")
        elif calls.is_bare:
            alternatives += [rest, r"/[^{\s](?s:.*)/"]
        else:
            alternatives += [rules.text_then("opening", calls.opener), f"opening {rest}"]
    thought = _thought(rules, reply_format.thinking) if reply_format.thinking else ""
    return f"{thought} ({' | '.join(alternatives)})"


def _reply_in_channels(rules: Rules, use: ToolUse, has_answer: bool) -> str:
    """gpt-oss's reply: its analysis, then its final answer or one call."""
    text, any_text = rules.text, rules.text_then("body", END_MESSAGE)
    to_body = f'(" json" | " "? {text(CONSTRAIN + "json")})? {text(MESSAGE)}'
    channel = text(CHANNEL)
    before, endings = f'({channel} "analysis" {text(MESSAGE)} body {text(NEXT_MESSAGE)})?', []
    if has_answer:
        endings.append(f'{channel} "final" {to_body} answer')
    elif not use.is_required:
        before += f' ({channel} "commentary" {text(MESSAGE)} body {text(NEXT_MESSAGE)})?'
        endings.append(f'{channel} "final" {text(MESSAGE)} {any_text}')
    for index, tool in enumerate(use.callable):
        recipient = literal(TO_FUNCTION + tool.name)
        header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary")'
        endings.append(f"{header} {to_body} arguments_{index}")
    return f"{before} ({' | '.join(endings)})"


def write_grammar(
    outputs: StructuredOutputs | None,
    reply_format: ReplyFormat,
    added_token: AddedToken,
    keeps: Keeps = lambda _: True,
) -> Grammar | None:
    """None if nothing constrains the reply. With both outputs and tools, it may answer or call."""
    use, calls, rules = reply_format.use, reply_format.calls, Rules(added_token)
    if outputs is None and not use.needs_grammar:
        return None
    answer = [] if outputs is None else _answer_rules(outputs, keeps)
    if has_answer := bool(answer) and not use.is_required:
        rules.lines += answer
    for index, tool in enumerate(use.callable):
        arguments = arguments_rule(rules, tool, calls.arguments if calls else None, keeps)
        rules.lines.append(f"arguments_{index}: {arguments}")
    if reply_format.has_channels:
        start = _reply_in_channels(rules, use, has_answer)
    else:
        start = _marked_reply(rules, reply_format, has_answer)
    lark = "\n".join([OPTIONS, f"start: {start}", *rules.lines])
    return Grammar(lark=lark, field=_FIELD if has_answer else "tools")
