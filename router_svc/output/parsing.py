"""Splits a reply's text into reasoning, answer and tool calls as it arrives.

The parser is a generator that waits whenever it needs more text, so the parts are the same however
the text was cut. What turns out not to be a call of a known tool is part of the answer.
"""

from collections.abc import Callable

from kvrelay.v1.inference_pb2 import GenerateResponse
from router_svc.output.arguments import arguments_are_next, read_arguments
from router_svc.output.channels import read_header
from router_svc.output.scanning import SPACE, Scanner, Waiting
from router_svc.preprocess.chat.formats import END_MESSAGE, CallFormat, Thinking
from router_svc.preprocess.chat.prompt import ReplyFormat

_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat, call_id: Callable[[int], str]) -> None:
        self.calls = self.whole_calls = 0
        self.reasoning_tokens = 0  # with those of its markers; counted when the reasoning ends
        self._tokens = 0
        self._reply_format, self._call_id = reply_format, call_id
        self._schemas = {tool.name: tool.parameters or {} for tool in reply_format.use.callable}
        self._awaits_results = False
        self._input, self._out = Scanner(), GenerateResponse()
        self._reading = self._read()

    @property
    def is_done(self) -> bool:
        """Whether the reply has finished the last call that it may have."""
        is_last = self._awaits_results or not self._reply_format.use.is_parallel
        return self.whole_calls > 0 and is_last

    def add(self, text: str, response: GenerateResponse, *, last: bool) -> None:
        """Takes one token's text, and puts the parts that are now certain in `response`."""
        self._tokens += 1
        self._input.text += text
        self._input.has_ended, self._out = last, response
        next(self._reading, None)

    def _emit_text(self, text: str) -> None:
        # Where a call is required, any other text is the start of one that was cut short.
        if not self._reply_format.use.is_required:
            self._out.text += text

    def _emit_reasoning(self, text: str) -> None:
        self._out.reasoning += text

    def _emit_arguments(self, text: str) -> None:
        if self._out.tool_calls:
            self._out.tool_calls[-1].arguments += text
        elif text:
            self._out.tool_calls.add(index=self.calls - 1, arguments=text)

    def _begin_call(self, name: str) -> None:
        self._out.tool_calls.add(index=self.calls, id=self._call_id(self.calls), name=name)
        self.calls += 1

    def _read(self) -> Waiting[None]:
        if self._reply_format.has_channels:
            yield from self._read_messages()
        elif thinking := self._reply_format.thinking:
            yield from self._read_reasoning(thinking)
        if (call_format := self._reply_format.calls) and not self._reply_format.has_channels:
            yield from self._read_calls_and_answer(call_format)
        while not self.is_done:
            self._emit_text(self._input.text)
            self._input.text = ""
            yield

    def _read_messages(self) -> Waiting[None]:
        """Reads gpt-oss's messages, up to a call or to text that is in no message."""
        source, begun, earlier_tokens = self._input, set[bool](), 0
        while header := (yield from read_header(source)):
            if header.function in self._schemas:
                self._begin_call(header.function)
                if (yield from source.value(self._emit_arguments)):
                    self.whole_calls, self._awaits_results = 1, True
                return
            emit = self._emit_reasoning if header.is_reasoning else self._emit_text
            emit("\n" if header.is_reasoning in begun else "")
            begun.add(header.is_reasoning)
            yield from source.verbatim_until(END_MESSAGE, emit)
            self.reasoning_tokens += (self._tokens - earlier_tokens) * header.is_reasoning
            earlier_tokens = self._tokens
            yield from source.skip(SPACE)

    def _read_reasoning(self, thinking: Thinking) -> Waiting[None]:
        source = self._input
        if not thinking.is_open and not (yield from source.accept(thinking.opener)):
            return source.unread()
        yield from source.skip("" if thinking.is_begun else SPACE)
        yield from source.until(thinking.closer, self._emit_reasoning)
        self.reasoning_tokens = self._tokens
        yield from source.skip(thinking.gap)
        source.tentative.clear()
        if thinking.around_answer:
            opener, closer = thinking.around_answer
            if not (yield from source.accept(opener)):
                return source.unread()
            yield from source.until(closer, self._emit_text)
            source.tentative.clear()

    def _read_calls_and_answer(self, call_format: CallFormat) -> Waiting[None]:
        source = self._input
        if call_format.is_bare and not (yield from self._read_calls(call_format)):
            source.unread()
        while not self.is_done and (yield from source.until(call_format.opener, self._emit_text)):
            if not (yield from self._read_calls(call_format)):
                self._emit_text("".join(source.tentative))

    def _read_calls(self, call_format: CallFormat) -> Waiting[bool]:
        """Reads the calls that follow one opener. False if there were none."""
        source, before = self._input, self.calls
        yield from source.accept_all(call_format.start)
        read = self._read_object if call_format.is_object else self._read_named_call
        while (yield from read(call_format)):
            self.whole_calls += 1
            source.tentative.clear()
            if self.is_done or not (yield from self._may_have_another_call(call_format)):
                return True
        if self.calls > before and self.calls == self.whole_calls:
            self._emit_text("".join(source.tentative))  # what followed the last call was no other
        return self.calls > before

    def _may_have_another_call(self, call_format: CallFormat) -> Waiting[bool]:
        """Reads what follows a call. False if another call would need an opener."""
        source = self._input
        if (yield from source.accept(",")) or (yield from source.accept(";")):
            return True
        has_ended = yield from source.accept_all(call_format.end)
        yield from source.skip(SPACE)
        if call_format.handover:
            self._awaits_results = yield from source.accept(call_format.handover)
        source.tentative.clear()
        return not (has_ended or call_format.reopens or call_format.between.strip())

    def _read_named_call(self, call_format: CallFormat) -> Waiting[bool]:
        source = self._input
        if not (yield from source.accept_all(call_format.before_name)):
            return False
        yield from source.skip(SPACE)
        if (name := (yield from source.word())) not in self._schemas:
            return False
        if call_format.before_id and (yield from source.accept(call_format.before_id)):
            yield from source.word()
        if not (yield from arguments_are_next(source, call_format)):
            return False
        self._begin_call(name)
        schema = self._schemas[name]
        return (yield from read_arguments(source, call_format, schema, self._emit_arguments))

    def _read_object(self, call_format: CallFormat) -> Waiting[bool]:
        """Reads a call that is a JSON object. Its arguments stream if its name came first."""
        source, name, arguments, begun = self._input, None, "", False
        if not (yield from source.accept("{")):
            return False
        while not (yield from source.accept("}")):
            yield from source.accept(",")
            key = yield from source.string()
            if key is None or not (yield from source.accept(":")):
                return begun  # models sometimes leave out the last brace
            if not begun and key not in ("name", *_ARGUMENTS_KEYS, *_OTHER_KEYS):
                return False
            yield from source.skip(SPACE)
            if begun or key in _OTHER_KEYS:
                yield from source.whole_value()
            elif key == "name":
                if (name := (yield from source.string())) not in self._schemas:
                    return False
            elif source.text.startswith('"'):
                arguments = (yield from source.string()) or ""
            elif name is None:
                arguments = yield from source.whole_value()
            else:
                self._begin_call(name)
                begun = True
                if not (yield from source.value(self._emit_arguments)):
                    return False
        if not begun:
            # With no opener, {"name": ...} alone is more likely an answer than a call.
            if name is None or (call_format.is_bare and not arguments):
                return False
            self._begin_call(name)
            self._emit_arguments(arguments or "{}")
        return True
