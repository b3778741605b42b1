"""A reply's messages, in order: what was resolved, any of the prompt, and each choice's text."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Token
from router_svc.dispatch.interleaving import interleave
from router_svc.dispatch.streams import TokenStreams
from router_svc.output.choice import Choice, Outlet, echo_messages, received_for_receipt
from router_svc.output.logprobs import prompt_logprob_messages
from router_svc.output.receipt import write_receipt
from router_svc.preprocess.request import ResolvedRequest
from router_svc.preprocess.served_model import ServedModel

Messages = AsyncGenerator[pb.GenerateResponse, None]

# Echoed messages wait for nothing, so the event loop is given to other replies after this many.
_ECHOES_PER_TURN = 64


class Reply:
    def __init__(
        self,
        model: ServedModel,
        request: ResolvedRequest,
        streams: TokenStreams,
        outlet: Outlet | None,
    ) -> None:
        self._model, self._request, self._streams = model, request, streams
        # The choices to generate. A resumed reply may have finished some already.
        self._indices = [i for i, choice in enumerate(request.received) if not choice.finished]
        self._unfinished = len(self._indices)
        # The messages of several choices wait in a queue, which the outlet would overtake.
        self._outlet = outlet if len(self._indices) == 1 else None
        self._token_counts = [len(choice.token_ids) for choice in request.received]
        received = request.received if request.for_receipt else ()
        self._for_receipt = [received_for_receipt(choice) for choice in received]
        finished = (i for i, choice in enumerate(request.received) if choice.finished)
        self._reasoning_tokens = sum(map(self._earlier_reasoning_tokens, finished))

    def _earlier_reasoning_tokens(self, index: int) -> int:
        """Reads again a choice that ended before the reply was resumed."""
        request = self._request.for_choice(index)
        if not (request.reply_format.thinking or request.reply_format.has_channels):
            return 0
        choice = Choice(replace(request, so_far=()), self._model.vocabulary)
        stops = self._model.stop_tokens(request.sampling)
        for count, token in enumerate(request.so_far, 1):
            reason = "" if count < len(request.so_far) else "stop" if token in stops else "length"
            choice.message(Token(id=token, finish_reason=reason))
        return choice.reasoning_tokens

    def messages(self) -> Messages:
        """Pass each one that has a finish_reason to `finish_choice` before it is sent."""
        request = self._request
        if (request.echo or request.prompt_logprobs is not None) and not request.is_resumed:
            return self._with_prompt()
        return self._choices()

    def finish_choice(self, message: pb.GenerateResponse) -> bool:
        """If this ends the last choice, adds usage, trace and any receipt, and returns True."""
        self._unfinished -= 1
        if self._unfinished:
            return False
        message.trace.CopyFrom(self._streams.joint_trace())
        message.usage.prompt_tokens = len(self._request.prompt)
        message.usage.completion_tokens = sum(self._token_counts)
        message.usage.reasoning_tokens = self._reasoning_tokens
        # Only the router that began a reply knew how much of its prompt was cached.
        if not self._request.is_resumed:
            message.usage.cached_tokens = self._streams.cached_tokens()
        if self._for_receipt:
            resolved, traces = (
                self._resolved().resolved,
                (own.proto for own in self._streams.traces),
            )
            message.receipt.CopyFrom(
                write_receipt(self._request, resolved, self._for_receipt, traces)
            )
        return True

    def _choices(self) -> Messages:
        leader = self._choice(self._indices[0], is_leader=True)
        return leader if len(self._indices) == 1 else self._with_siblings(leader)

    async def _choice(self, index: int, *, is_leader: bool = False) -> Messages:
        choice = Choice(self._request.for_choice(index), self._model.vocabulary)
        owes_resolved = is_leader
        shortcut = partial(choice.send_to, self._outlet) if self._outlet else None
        async with self._streams.open(index, shortcut) as tokens:
            async for token in tokens:
                # `resolved` waits for the first token, since until then the weights may change.
                if owes_resolved:
                    owes_resolved = False
                    yield self._resolved()
                message = choice.message(token)
                if message.finish_reason:
                    break
                yield message
        # The last message waits until the worker is freed and the trace is complete.
        self._token_counts[index] = choice.token_count
        self._reasoning_tokens += choice.reasoning_tokens
        if choice.for_receipt is not None:
            self._for_receipt[index] = choice.for_receipt
        yield message

    async def _with_siblings(self, leader: Messages) -> Messages:
        """The other choices start once the leader has a token, and then all run side by side."""

        async def rest_of_leader(first: pb.GenerateResponse) -> Messages:
            yield first
            async for message in leader:
                yield message

        async with aclosing(leader):
            yield await anext(leader)  # resolved
            parts = [partial(rest_of_leader, await anext(leader))]
            parts += [partial(self._choice, index) for index in self._indices[1:]]
            async with aclosing(interleave(parts, len(parts))) as messages:
                async for message in messages:
                    yield message

    async def _with_prompt(self) -> Messages:
        """The prompt's logprobs, and its echo for each choice. One scoring serves both."""
        request, vocabulary = self._request, self._model.vocabulary
        top, scores = request.prompt_logprobs, list[Token]()
        if request.echo and request.sampling.HasField("logprobs"):
            top = max(top or 0, request.sampling.logprobs)
        # An echo alone needs the scoring for its fingerprint, which no choice will give.
        if top is not None or request.is_echo_only:
            scores = await self._streams.score_prompt(top)
        messages = self._empty_choices() if request.is_echo_only else self._choices()
        async with aclosing(messages):
            yield await anext(messages)  # resolved
            if (top := request.prompt_logprobs) is not None:
                for message in prompt_logprob_messages(request.prompt, scores, top, vocabulary):
                    yield message
                    await asyncio.sleep(0)
            for index in self._indices if request.echo else ():
                for position, echo in enumerate(echo_messages(request, scores, vocabulary)):
                    echo.index = index
                    yield echo
                    if position % _ECHOES_PER_TURN == 0:
                        await asyncio.sleep(0)
            async for message in messages:
                yield message

    async def _empty_choices(self) -> Messages:
        yield self._resolved()
        for index in self._indices:
            yield pb.GenerateResponse(index=index, finish_reason="length")

    def _resolved(self) -> pb.GenerateResponse:
        """The first message: all that a client needs to repeat the reply, or to resume it."""
        request, limits = self._request, self._streams.limits
        resolved = pb.Resolved(
            request_id=request.id,
            model=self._model.name_with(request.adapter),
            sampling=request.sampling,
            system_fingerprint=self._model.system_fingerprint(limits.fingerprint, request.adapter),
            reproducible=limits.reproducible,
            sources=request.sources,
            approximate=request.reuse is not None,
            prompt_token_ids=request.prompt if request.returns_prompt_token_ids else (),
            template_time=request.template_time,
        )
        resolved.sampling.max_tokens = limits.max_tokens
        message = pb.GenerateResponse(resolved=resolved)
        if request.returns_logit_bias:
            message.resolved.sampling.MergeFromString(request.logit_bias)
        return message
