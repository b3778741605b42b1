"""Replies in OpenAI's shapes."""

import codecs
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import orjson

from common.api.openai.gathering import (
    MAX_BYTES,
    GatheredChoice,
    json_items,
    json_list,
    reply_too_large,
)
from common.api.openai.requests import Body
from common.api.traces import joint_trace
from kvrelay import InvalidRequestError
from kvrelay.protocol.json_forms import read_source, token_text
from kvrelay.protocol.receipts import receipt_to_json
from kvrelay.v1 import inference_pb2 as pb

_RESOLVED_FIELDS = (
    "system_fingerprint",
    "reproducible",
    "sources",
    "approximate",
    "prompt_token_ids",
)

Json = dict[str, Any]
Lists = dict[str, list[Any]]

_BYTES_PER_ID = len("123456,")
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Replies:
    """Turns one body's responses into its answer, whole or as events. Each route has a subclass.

    A response's `index` counts through the choices of all the body's prompts.
    """

    id_prefix: str
    whole_object: str
    event_object: str
    has_prompt_in_choices: bool  # or else what a reply repeats of its prompt is beside them

    def __init__(self, body: Body, special_tokens: Collection[int] | None = None) -> None:
        self._body, self._prompt_count = body, body.prompt_count
        self._special_tokens = () if body.skip_special_tokens is False else special_tokens
        self._resolved: dict[int, pb.Resolved] = {}  # by prompt
        self._final: dict[int, pb.GenerateResponse] = {}  # by prompt, the one with its usage
        self._head: Json = {}  # the fields that every event repeats
        self._with_logprobs = False
        self._started_choices: set[int] = set()
        self._gathered = defaultdict[int, GatheredChoice](GatheredChoice)
        self._prompt_logprobs = defaultdict[int, bytearray](bytearray)  # by prompt
        self._receipts: dict[int, orjson.Fragment] = {}  # by prompt
        self._size = 0

    @property
    def are_complete(self) -> bool:
        return len(self._final) == self._prompt_count

    @property
    def has_token_lists(self) -> bool:
        return self._with_logprobs or bool(self._body.return_token_ids)

    def _record(self, response: pb.GenerateResponse) -> bool:
        """Keeps what the answer needs later. False for `resolved`, which is part of no choice."""
        if response.HasField("resolved"):
            resolved = response.resolved
            # Keep only what is reported, or each prompt of a list would hold the long options.
            self._resolved[response.index // self._body.n] = pb.Resolved(
                sampling=pb.Sampling(seed=resolved.sampling.seed),
                **{name: getattr(resolved, name) for name in _RESOLVED_FIELDS},
            )
            self._with_logprobs = resolved.sampling.HasField("logprobs")
            self._head = self._head or {
                "id": f"{self.id_prefix}-{resolved.request_id}",
                "object": self.event_object,
                "created": int(time.time()),
                "model": resolved.model,
                "system_fingerprint": resolved.system_fingerprint,
            }
            return False
        if response.finish_reason and response.HasField("usage"):
            final = pb.GenerateResponse(usage=response.usage, trace=response.trace)
            self._final[response.index // self._body.n] = final
            if response.HasField("receipt"):
                self._keep_receipt(response)
        return True

    def _keep_receipt(self, last: pb.GenerateResponse) -> None:
        """Even a stream holds its receipts until its end."""
        written = orjson.dumps(receipt_to_json(last.receipt))
        self._receipts[last.index // self._body.n] = orjson.Fragment(written)
        self._size += len(written)
        if self._size > MAX_BYTES:
            problem = f"a reply with receipts may have {MAX_BYTES >> 20} MiB; send fewer prompts"
            raise InvalidRequestError(problem, "return_receipt")

    def gather(self, response: pb.GenerateResponse) -> int:
        """Adds a response to the whole answer, and returns about how many bytes that has."""
        copies = self._body.n if self.has_prompt_in_choices else 1
        if response.prompt_logprobs:
            items = json_items([_by_token_id(entry) for entry in response.prompt_logprobs])
            self._prompt_logprobs[response.index // self._body.n] += items
            self._size += copies * len(items)
        elif self._record(response):
            gathered = self._gathered[response.index]
            self._size += gathered.add(response, self._lists(response))
            if response.finish_reason:
                gathered.stop_reason = self._stop_reason(response)
        else:
            self._size += copies * len(response.resolved.prompt_token_ids) * _BYTES_PER_ID
        if self._size > MAX_BYTES:
            raise reply_too_large(f"{MAX_BYTES >> 20} MiB")
        return self._size

    def whole(self) -> Json:
        """The answer, with fragments that only orjson can write. It uses up what was gathered."""
        choices = []
        for index in sorted(self._gathered):
            gathered = self._gathered.pop(index)
            content = self._whole_content(gathered) | self._choice_extras(index)
            content["stop_reason"] = gathered.stop_reason
            choices.append(self._choice(index, content, gathered.lists(), gathered.finish_reason))
        return (
            self.usage_event()
            | self._reply_extras()
            | {"object": self.whole_object, "choices": choices}
        )

    def event(self, response: pb.GenerateResponse) -> Json | None:
        """A stream's event for this response, if it has one."""
        if not self._record(response):
            return None
        index, head, content = response.index, self._head, self._new_content(response)
        if index not in self._started_choices:
            head = head if self._started_choices else head | self._reply_extras()
            content |= self._choice_extras(index)
            self._started_choices.add(index)
        if response.finish_reason:
            content["stop_reason"] = self._stop_reason(response)
        choice = self._choice(index, content, self._lists(response), response.finish_reason)
        event = head | {"choices": [choice]}
        if self._body.stream_options.include_usage:
            event["usage"] = None
        elif self._receipts and self.are_complete:  # no event with usage will follow
            event["kvrelay"] = self.usage_event()["kvrelay"]
        return event

    def usage_event(self) -> Json:
        finals = [self._final[prompt] for prompt in range(self._prompt_count)]
        prompt_tokens = sum(final.usage.prompt_tokens for final in finals)
        completion_tokens = sum(final.usage.completion_tokens for final in finals)
        cached_tokens = sum(final.usage.cached_tokens for final in finals)
        reasoning_tokens = sum(final.usage.reasoning_tokens for final in finals)
        trace = _trace_json(joint_trace([final.trace for final in finals]))
        reproducible = all(resolved.reproducible for resolved in self._resolved.values())
        # A seed is reported only if all prompts had it, since only then would it repeat the reply.
        seed, *others = {resolved.sampling.seed for resolved in self._resolved.values()}
        return self._head | {
            "choices": [],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
                "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
            },
            "kvrelay": {"seed": None if others else seed, "reproducible": reproducible}
            | trace
            | (self._sources(self._resolved[0]) if self._prompt_count == 1 else {})
            | self._receipt_fields(),
        }

    def _receipt_fields(self) -> Json:
        if not (receipts := [self._receipts[prompt] for prompt in sorted(self._receipts)]):
            return {}
        return {"receipt": receipts[0]} if self._prompt_count == 1 else {"receipts": receipts}

    def _stop_reason(self, last: pb.GenerateResponse) -> str | int | None:
        """As in vLLM: the request's stop string or stop token that ended the choice, if one did."""
        if last.stop_string or last.finish_reason != "stop":
            return last.stop_string or None
        stop_tokens = self._body.stop_token_ids or ()
        return next((token for token in last.token_ids if token in stop_tokens), None)

    def _sources(self, resolved: pb.Resolved) -> Json:
        if self._body.corpus is None:
            return {}
        sources = [read_source(source) for source in resolved.sources]
        return {"sources": sources, "approximate": resolved.approximate}

    def _lists(self, response: pb.GenerateResponse) -> Lists:
        """What this response adds to its choice's per-token lists, by their names."""
        lists = self._logprobs(response) if self._with_logprobs else {}
        if self._body.return_token_ids:
            lists["token_ids"] = [] if response.echoed else list(response.token_ids)
        return lists

    def _choice(self, index: int, content: Json, lists: Json, finish_reason: str) -> Json:
        choice = {"index": index, **content}
        if self._body.return_token_ids:
            choice["token_ids"] = lists.pop("token_ids")
        choice["logprobs"], choice["finish_reason"] = lists or None, finish_reason or None
        if self._prompt_count > 1 and finish_reason:
            # Each prompt of a list is a request of its own.
            resolved = self._resolved[index // self._body.n]
            seed, fingerprint = resolved.sampling.seed, resolved.system_fingerprint
            choice["kvrelay"] = {"seed": seed, "system_fingerprint": fingerprint}
            choice["kvrelay"] |= self._sources(resolved)
        return choice

    def _about_prompt(self, prompt: int) -> Json:
        fields = {}
        if self._body.return_token_ids:
            ids = list(self._resolved[prompt].prompt_token_ids)
            fields["prompt_token_ids"] = orjson.Fragment(orjson.dumps(ids))
        if prompt in self._prompt_logprobs:
            fields["prompt_logprobs"] = json_list(self._prompt_logprobs[prompt])
        return fields

    def _reply_extras(self) -> Json:
        """Further fields for the whole answer, or for a stream's first event."""
        return {} if self.has_prompt_in_choices else self._about_prompt(0)

    def _choice_extras(self, index: int) -> Json:
        """Further fields for a whole choice, or for that choice's first event."""
        return self._about_prompt(index // self._body.n) if self.has_prompt_in_choices else {}

    def _new_content(self, response: pb.GenerateResponse) -> Json:
        raise NotImplementedError

    def _whole_content(self, choice: GatheredChoice) -> Json:
        raise NotImplementedError

    def _logprobs(self, response: pb.GenerateResponse) -> Lists:
        raise NotImplementedError


class CompletionReplies(Replies):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"
    has_prompt_in_choices = True

    def __init__(self, body: Body, special_tokens: Collection[int] | None = None) -> None:
        super().__init__(body, special_tokens)
        self._offsets: Counter[int] = Counter()
        self._decoders = defaultdict[int, codecs.IncrementalDecoder](
            lambda: _Utf8Decoder("replace")
        )

    def _new_content(self, response: pb.GenerateResponse) -> Json:
        return {"text": response.text}

    def _whole_content(self, choice: GatheredChoice) -> Json:
        return {"text": choice.text.decode()}

    def _logprobs(self, response: pb.GenerateResponse) -> Lists:
        lists: Lists = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in response.logprobs:
            is_scored = entry.chosen.HasField("logprob")
            top: Json = {}
            for logprob in (*entry.top, entry.chosen):
                top.setdefault(token_text(logprob.token_bytes), logprob.logprob)
            lists["tokens"].append(token_text(entry.chosen.token_bytes))
            lists["token_logprobs"].append(entry.chosen.logprob if is_scored else None)
            lists["top_logprobs"].append(top if is_scored else None)
            lists["text_offset"].append(self._offsets[response.index])
        self._offsets[response.index] += len(self._token_text(response))
        return lists

    def _token_text(self, response: pb.GenerateResponse) -> str:
        """This token's own text. `response.text` lags it while a stop string may be starting."""
        if response.echoed or self._special_tokens is None:
            return response.text
        tokens = (entry.chosen for entry in response.logprobs)
        data = b"".join(t.token_bytes for t in tokens if t.token_id not in self._special_tokens)
        return self._decoders[response.index].decode(data)


class ChatReplies(Replies):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"
    has_prompt_in_choices = False

    def _choice(self, index: int, content: Json, lists: Json, finish_reason: str) -> Json:
        refusal = {"refusal": None} if self._with_logprobs else {}
        return super()._choice(index, content, lists | refusal, finish_reason)

    def _new_content(self, response: pb.GenerateResponse) -> Json:
        delta: Json = {} if response.index in self._started_choices else {"role": "assistant"}
        if response.reasoning:
            delta["reasoning"] = response.reasoning
        if response.tool_calls:
            delta["tool_calls"] = [_call_piece(piece) for piece in response.tool_calls]
        # Clients take the first content, even if it is empty, for the end of the reasoning.
        if response.text or not (response.reasoning or response.tool_calls):
            delta["content"] = response.text
        return {"delta": delta}

    def _whole_content(self, choice: GatheredChoice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text.decode(), "refusal": None}
        if choice.reasoning:
            message["reasoning"] = choice.reasoning.decode()
        if calls := choice.calls():
            message["content"] = message["content"] or None
            message["tool_calls"] = [call.to_dict() for call in calls]
        return {"message": message}

    def _logprobs(self, response: pb.GenerateResponse) -> Lists:
        def describe(logprob: pb.Logprob) -> Json:
            data = logprob.token_bytes
            return {"token": token_text(data), "logprob": logprob.logprob, "bytes": list(data)}

        return {
            "content": [
                describe(entry.chosen)
                | {"top_logprobs": [describe(logprob) for logprob in entry.top]}
                for entry in response.logprobs
            ]
        }


def _by_token_id(entry: pb.TokenLogprobs) -> Json | None:
    """An entry of vLLM's prompt_logprobs. A token's rank is known only if it is among the top."""
    if not entry.chosen.HasField("logprob"):
        return None
    ranks = {logprob.token_id: rank for rank, logprob in enumerate(entry.top, 1)}
    return {
        str(logprob.token_id): {
            "logprob": logprob.logprob,
            "rank": ranks.get(logprob.token_id),
            "decoded_token": token_text(logprob.token_bytes),
        }
        for logprob in (entry.chosen, *entry.top)
    }


def _trace_json(trace: pb.Trace) -> Json:
    """Times are rounded, and a worker that took no part is null."""
    fields = {field.name: getattr(trace, field.name) for field in trace.DESCRIPTOR.fields}
    return {
        name: round(value, 2) if name.endswith("_ms") else None if value == "" else value
        for name, value in fields.items()
    }


def _call_piece(piece: pb.ToolCall) -> Json:
    if not piece.name:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": function}
