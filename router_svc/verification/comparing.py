"""Finds where one choice of a reply departs from its replay."""

import json
from collections.abc import Sequence
from itertools import accumulate, zip_longest

from common.api.anthropic.replies import tool_input
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Token
from router_svc.output.choice import Choice, echo_messages
from router_svc.output.logprobs import raw_logprob
from router_svc.preprocess.request import ResolvedRequest
from router_svc.preprocess.served_model import ServedModel

_QUOTED_CHARACTERS = 40


def first_mismatch(ours: Sequence[object], theirs: Sequence[object]) -> int | None:
    """The first place at which they differ, or at which only one has ended."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    unequal = next((place for place, (one, other) in pairs if one != other), None)
    if unequal is None and len(ours) != len(theirs):
        return min(len(ours), len(theirs))
    return unequal


class Comparison:
    """Is given the replay's tokens in order. Each method returns the difference that it finds."""

    def __init__(
        self, model: ServedModel, request: ResolvedRequest, claimed: pb.ReceiptChoice
    ) -> None:
        self._model, self._request, self._claimed = model, request, claimed
        self._stops = frozenset(model.stop_tokens(request.sampling))
        self._choice = Choice(request, model.vocabulary)
        self._messages: list[pb.GenerateResponse] = []
        self._logprobs: list[float] = []

    @property
    def tokens(self) -> int:
        """How many have been found equal."""
        return len(self._messages)

    @property
    def has_ended(self) -> bool:
        return bool(self._messages and self._messages[-1].finish_reason)

    def add(self, drawn: Token) -> pb.Difference | None:
        at, claimed = self.tokens, self._claimed
        if (token := claimed.token_ids[at]) != drawn.id:
            detail = f"the reply has {self._name(token)}, and the replay {self._name(drawn.id)}"
            return self._difference("token", at, detail)
        logprob = claimed.raw_logprobs[at] if at < len(claimed.raw_logprobs) else None
        if logprob != raw_logprob(drawn):
            detail = (
                f"{self._name(token)} has the logprob {logprob} in the receipt, and "
                f"{raw_logprob(drawn)} in the replay, so other weights or arithmetic made it"
            )
            return self._difference("logprob", at, detail)
        if token in self._stops:
            drawn.finish_reason = "stop"
        elif at + 1 == self._request.sampling.max_tokens:
            drawn.finish_reason = "length"
        self._messages.append(self._choice.message(drawn))
        self._logprobs.append(drawn.logprob)
        return None

    def check_length(self) -> pb.Difference | None:
        """Call it once the replay has ended, or has drawn as many tokens as the reply has."""
        if not self.has_ended:
            return self._difference("length", self.tokens, "the reply stops, but had not ended")
        if max(len(self._claimed.token_ids), len(self._claimed.raw_logprobs)) > self.tokens:
            return self._difference("length", self.tokens, "the reply goes on past its end")
        return None

    def check_shown(self, shown: pb.ShownChoice) -> pb.Difference | None:
        """Compares what the reader saw with what the reproduced tokens come to."""
        for kind, seen, replayed in (
            ("token", shown.token_ids, self._claimed.token_ids),
            ("logprob", shown.logprobs, self._logprobs),
        ):
            if seen and (at := first_mismatch(seen, replayed)) is not None:
                ours, theirs = (own[at] if at < len(own) else "none" for own in (seen, replayed))
                return self._difference(
                    kind, at, f"the reply's {kind} is {ours}, and the replay's {theirs}"
                )
        if shown.HasField("text") and (difference := self._check_words(shown)):
            return difference
        if shown.finish_reason not in ("", reason := self._messages[-1].finish_reason):
            detail = f"the reply has {shown.finish_reason[:40]!r}, and the replay {reason!r}"
            return self._difference("finish_reason", None, detail)
        return None

    def _check_words(self, shown: pb.ShownChoice) -> pb.Difference | None:
        messages = self._messages
        texts = [message.text for message in messages]
        texts[0] = self._echo() + texts[0]
        for part, seen, pieces in (
            ("reasoning", shown.reasoning, [message.reasoning for message in messages]),
            ("text", shown.text, texts),
        ):
            if (start := first_mismatch(seen, spelled := "".join(pieces))) is not None:
                at = sum(end <= start for end in accumulate(map(len, pieces)))
                ours, theirs = (own[start : start + _QUOTED_CHARACTERS] for own in (seen, spelled))
                detail = (
                    f"from character {start:,} of its {part}, the reply has {ours!r}, "
                    f"and its tokens spell {theirs!r}"
                )
                return self._difference("text", at, detail)
        return self._check_calls(shown.tool_calls)

    def _check_calls(self, seen: Sequence[pb.ToolCall]) -> pb.Difference | None:
        calls: list[pb.ToolCall] = []
        starts = []  # the token at which each call is named
        for at, message in enumerate(self._messages):
            for piece in message.tool_calls:
                if piece.name:
                    calls.append(pb.ToolCall(name=piece.name))
                    starts.append(at)
                calls[piece.index].arguments += piece.arguments
        is_cut = self._messages[-1].finish_reason == "length"
        for index, (ours, theirs) in enumerate(zip_longest(seen, calls)):
            if not (
                ours and theirs and _is_same_call(ours, theirs, is_cut and theirs is calls[-1])
            ):
                quoted = [
                    f"{own.name}({own.arguments})"[:200] if own else "" for own in (ours, theirs)
                ]
                detail = f"tool call {index} is {quoted[0]!r}, and its tokens spell {quoted[1]!r}"
                return self._difference("text", starts[index] if theirs else None, detail)
        return None

    def _echo(self) -> str:
        if not self._request.echo:
            return ""
        echoes = echo_messages(self._request, None, self._model.vocabulary)
        return "".join(echo.text for echo in echoes)

    def _name(self, token: int) -> str:
        if not 0 <= token < self._model.vocab_size:
            return "no token of this model"
        return f"{token} ({self._model.vocabulary.token_bytes(token).decode(errors='replace')!r})"

    def _difference(self, kind: str, position: int | None, detail: str) -> pb.Difference:
        choice = self._request.choice
        return pb.Difference(kind=kind, choice=choice, position=position, detail=detail)


def _is_same_call(seen: pb.ToolCall, spelled: pb.ToolCall, is_cut: bool) -> bool:
    """The Messages API gives arguments as an object, so they need only mean the same."""
    if seen.name != spelled.name or seen.arguments == spelled.arguments:
        return seen.name == spelled.name
    try:
        texts = seen.arguments, tool_input(spelled.arguments, is_cut=is_cut)
        return len({json.dumps(json.loads(text), sort_keys=True) for text in texts}) == 1
    except (ValueError, RecursionError):
        return False
