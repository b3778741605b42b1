"""Replies in OpenAI's shapes."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import orjson

from kvrelay import Trace
from kvrelay._messages import read_record
from kvrelay._types import token_text
from kvrelay.v1 import inference_pb2 as pb
from router_svc.http.gathering import MAX_BYTES, GatheredChoice, too_large
from router_svc.http.requests import Body
from router_svc.interleaving import joint_trace
from router_svc.reply_text import ReplyText

_REPORTED = ("system_fingerprint", "reproducible", "sources", "approximate", "prompt_token_ids")

Json = dict[str, Any]
Lists = dict[str, list[Any]]

_BYTES_PER_ID = len("123456,")


class Replies:
    """Writes the answer to one body, whole or as events. A subclass gives a route's own shapes.

    A message's `index` counts through the choices of all the body's prompts.
    """

    id_prefix: str
    whole_object: str
    event_object: str

    def __init__(self, body: Body, special_tokens: Collection[int] | None = None) -> None:
        self._body, self._prompt_count = body, body.prompt_count
        self._special_tokens = special_tokens
        self._resolved: dict[int, pb.Resolved] = {}  # by prompt
        self._last: dict[int, pb.GenerateResponse] = {}
        self._head: Json = {}
        self._with_logprobs = False
        self._begun: set[int] = set()
        self._gathered = defaultdict[int, GatheredChoice](GatheredChoice)
        self._size = 0

    @property
    def are_complete(self) -> bool:
        return len(self._last) == self._prompt_count

    def _note(self, response: pb.GenerateResponse) -> bool:
        """Whether it is part of a choice."""
        if response.HasField("resolved"):
            resolved = response.resolved
            # Without the options, of which each prompt would keep a copy.
            self._resolved[response.index // self._body.n] = pb.Resolved(
                sampling=pb.Sampling(seed=resolved.sampling.seed),
                **{name: getattr(resolved, name) for name in _REPORTED},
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
            self._last[response.index // self._body.n] = response
        return True

    def gather(self, response: pb.GenerateResponse) -> int:
        """Adds it to the whole reply, and returns about how many bytes that now has."""
        if self._note(response):
            self._size += self._gathered[response.index].add(response, self._lists(response))
        else:
            copies = self._body.n if self._body.repeats_prompt else 1
            self._size += copies * len(response.resolved.prompt_token_ids) * _BYTES_PER_ID
        if self._size > MAX_BYTES:
            raise too_large(f"{MAX_BYTES >> 20} MiB")
        return self._size

    def whole(self) -> Json:
        """For orjson alone to write. It takes what was gathered, so ask only once."""
        choices = []
        for index in sorted(self._gathered):
            own = self._gathered.pop(index)
            content = self._whole_content(own) | self._beside_first_content(index)
            choices.append(self._choice(index, content, own.lists(), own.finish_reason))
        return (
            self.usage_event()
            | self._beside_first_choice()
            | {"object": self.whole_object, "choices": choices}
        )

    def event(self, response: pb.GenerateResponse) -> Json | None:
        if not self._note(response):
            return None
        index, head, content = response.index, self._head, self._new_content(response)
        if index not in self._begun:
            head = head if self._begun else head | self._beside_first_choice()
            content |= self._beside_first_content(index)
            self._begun.add(index)
        choice = self._choice(index, content, self._lists(response), response.finish_reason)
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return head | {"choices": [choice], **usage}

    def usage_event(self) -> Json:
        lasts = [self._last[prompt] for prompt in range(self._prompt_count)]
        prompt_tokens = sum(last.usage.prompt_tokens for last in lasts)
        completion_tokens = sum(last.usage.completion_tokens for last in lasts)
        cached_tokens = sum(last.usage.cached_tokens for last in lasts)
        trace = asdict(read_record(Trace, joint_trace([last.trace for last in lasts])))
        trace |= {name: round(value, 2) for name, value in trace.items() if name.endswith("_ms")}
        reproducible = all(resolved.reproducible for resolved in self._resolved.values())
        # Only a seed that all its prompts had would give the same reply again.
        seed, *others = {resolved.sampling.seed for resolved in self._resolved.values()}
        return self._head | {
            "choices": [],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached_tokens},
            },
            "kvrelay": {"seed": None if others else seed, "reproducible": reproducible}
            | trace
            | (self._sources(self._resolved[0]) if self._prompt_count == 1 else {}),
        }

    def _sources(self, resolved: pb.Resolved) -> Json:
        if self._body.corpus is None:
            return {}
        sources = [{"id": source.id, "score": source.score} for source in resolved.sources]
        return {"sources": sources, "approximate": resolved.approximate}

    def _lists(self, response: pb.GenerateResponse) -> Lists:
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

    def _prompt_token_ids(self, index: int) -> Json:
        if not self._body.return_token_ids:
            return {}
        ids = list(self._resolved[index // self._body.n].prompt_token_ids)
        return {"prompt_token_ids": orjson.Fragment(orjson.dumps(ids))}

    def _beside_first_choice(self) -> Json:
        """Fields of the whole reply, or of a stream's first event."""
        return {}

    def _beside_first_content(self, index: int) -> Json:
        """Fields of a whole choice, or of the first event that has it."""
        return {}

    def _new_content(self, response: pb.GenerateResponse) -> Json:
        raise NotImplementedError

    def _whole_content(self, choice: GatheredChoice) -> Json:
        raise NotImplementedError

    def _logprobs(self, response: pb.GenerateResponse) -> Lists:
        raise NotImplementedError


class CompletionReplies(Replies):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, body: Body, special_tokens: Collection[int] | None = None) -> None:
        super().__init__(body, special_tokens)
        self._offsets: Counter[int] = Counter()
        self._unheld = defaultdict[int, ReplyText](lambda: ReplyText(()))

    def _beside_first_content(self, index: int) -> Json:
        return self._prompt_token_ids(index)

    def _new_content(self, response: pb.GenerateResponse) -> Json:
        return {"text": response.text}

    def _whole_content(self, choice: GatheredChoice) -> Json:
        return {"text": choice.text.decode()}

    def _logprobs(self, response: pb.GenerateResponse) -> Lists:
        lists: Lists = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in response.logprobs:
            is_scored = entry.chosen.HasField("logprob")
            top: Json = {}
            for one in (*entry.top, entry.chosen):
                top.setdefault(token_text(one.token_bytes), one.logprob)
            lists["tokens"].append(token_text(entry.chosen.token_bytes))
            lists["token_logprobs"].append(entry.chosen.logprob if is_scored else None)
            lists["top_logprobs"].append(top if is_scored else None)
            lists["text_offset"].append(self._offsets[response.index])
        self._offsets[response.index] += len(self._own_text(response))
        return lists

    def _own_text(self, response: pb.GenerateResponse) -> str:
        """Its token's text, which lags in `response.text` while a stop string may be starting."""
        if response.echoed or self._special_tokens is None:
            return response.text
        tokens = (entry.chosen for entry in response.logprobs)
        data = b"".join(t.token_bytes for t in tokens if t.token_id not in self._special_tokens)
        return self._unheld[response.index].add(data, last=False)


class ChatReplies(Replies):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def _choice(self, index: int, content: Json, lists: Json, finish_reason: str) -> Json:
        refusal = {"refusal": None} if self._with_logprobs else {}
        return super()._choice(index, content, lists | refusal, finish_reason)

    def _beside_first_choice(self) -> Json:
        return self._prompt_token_ids(0)

    def _new_content(self, response: pb.GenerateResponse) -> Json:
        delta: Json = {} if response.index in self._begun else {"role": "assistant"}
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
        def describe(one: pb.Logprob) -> Json:
            data = one.token_bytes
            return {"token": token_text(data), "logprob": one.logprob, "bytes": list(data)}

        return {
            "content": [
                describe(entry.chosen) | {"top_logprobs": [describe(one) for one in entry.top]}
                for entry in response.logprobs
            ]
        }


def _call_piece(piece: pb.ToolCall) -> Json:
    if not piece.name:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": function}
