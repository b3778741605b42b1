"""One request's reply: what was resolved, any echo, and each of its choices."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

import kvrelay
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Token
from router_svc.admission import Ticket
from router_svc.balancer import Balancer
from router_svc.choice import Choice, echo_messages
from router_svc.entrance import Caller
from router_svc.interleaving import interleave, joint_trace
from router_svc.journey import Journey
from router_svc.relay import Relay
from router_svc.scoring import Scoring
from router_svc.served_model import ServedModel
from router_svc.terms import Terms
from router_svc.validation import Passage, Request

Responses = AsyncGenerator[pb.GenerateResponse, None]

# Echoed messages wait for nothing, so other replies get a turn after this many.
_ECHOES_PER_TURN = 64


@dataclass(frozen=True)
class Fleet:
    """What every reply of one router draws on."""

    model: ServedModel
    balancer: Balancer
    counters: Counter[str]


class Reply:
    def __init__(
        self, fleet: Fleet, given: pb.GenerateRequest, request: Request, caller: Caller
    ) -> None:
        self._fleet, self._model, self._given, self._caller = fleet, fleet.model, given, caller
        fingerprint, _, text_digest = given.resume.system_fingerprint.partition("-")
        if fingerprint and text_digest != self._model.text_digest:
            problem = "this reply began with another tokenizer, template or --max-model-len"
            raise kvrelay.UnavailableError(problem)
        self._request = replace(request, fingerprint=fingerprint)
        self._received = given.resume.choices or [pb.ReceivedChoice()] * request.sampling.n
        self._counts = [len(choice.token_ids) for choice in self._received]
        self._open = [index for index, choice in enumerate(self._received) if not choice.finished]
        self._unfinished, self._is_resumed = len(self._open), any(self._counts)
        self._journeys: dict[int, Journey] = {}  # by choice, the leading one first
        self._terms: Terms | None = None
        self._scoring: Scoring | None = None
        self._scores: list[Token] | None = None

    @property
    def journeys(self) -> Collection[Journey]:
        return self._journeys.values()

    def responses(self, ticket: Ticket) -> Responses:
        """Pass each that has a finish_reason to `finished` before it is sent."""
        if self._given.echo and not self._is_resumed:
            return self._with_echo(ticket)
        return self._choices(ticket, ticket.arrived)

    def _choices(self, ticket: Ticket, began: float) -> Responses:
        leading = self._choice(self._open[0], ticket, began)
        return leading if len(self._open) == 1 else self._with_siblings(leading)

    async def _choice(self, index: int, ticket: Ticket, began: float) -> Responses:
        fleet, is_leading = self._fleet, self._terms is None
        request = replace(self._request, choice=index, so_far=self._received[index].token_ids)
        choice = Choice(request, self._model.vocabulary)
        beside = "" if is_leading else self._journeys[self._open[0]].trace.decode_worker
        journey = Journey(request.id, began, fleet.counters, self._caller.deadline)
        self._journeys[index] = journey
        for_workers = self._for_workers(request)
        relay = Relay(fleet.balancer, journey, for_workers, ticket, self._model.context, beside)
        async with aclosing(relay.tokens()) as tokens:
            async for token in tokens:
                journey.count_token()
                # Only now, since until its first token a reply may still go to other weights.
                if is_leading:
                    is_leading = False
                    yield self._resolved(relay.terms)
                response = choice.message(token)
                if response.finish_reason:
                    await relay.settle()
                    break
                yield response
        journey.end_stage("decode_ms")
        self._counts[index] = choice.count
        yield response

    def _for_workers(self, request: Request) -> Request:
        sampling = pb.Sampling()
        sampling.CopyFrom(request.sampling)
        sampling.ClearField("stop")
        sampling.stop_token_ids[:] = self._model.stop_tokens(sampling)
        request = replace(request, sampling=sampling, salt=self._caller.tenant.salted(request.salt))
        if self._terms is None:
            return request
        sampling.max_tokens = self._terms.max_tokens
        return replace(request, fingerprint=self._terms.fingerprint)

    def _resolved(self, terms: Terms) -> pb.GenerateResponse:
        self._terms = terms
        resolved = pb.Resolved(
            request_id=self._request.id,
            model=self._model.name,
            sampling=self._request.sampling,
            system_fingerprint=f"{terms.fingerprint}-{self._model.text_digest}",
            reproducible=terms.reproducible,
            sources=self._request.sources,
            approximate=self._request.reuse is not None,
            prompt_token_ids=self._request.prompt if self._given.return_prompt_token_ids else (),
            template_time=self._request.template_time,
        )
        resolved.sampling.max_tokens = terms.max_tokens
        response = pb.GenerateResponse(resolved=resolved)
        if self._given.sampling.logit_bias:  # a list's prompts have only the shared one
            response.resolved.sampling.MergeFromString(self._request.logit_bias)
        return response

    async def _with_siblings(self, leading: Responses) -> Responses:
        """The others start once the first has a token, and find the prompt in its worker."""

        async def rest(first: pb.GenerateResponse) -> Responses:
            yield first
            async for response in leading:
                yield response

        async with aclosing(leading):
            yield await anext(leading)
            parts = [partial(rest, await anext(leading))]
            parts += [partial(self._sibling, index) for index in self._open[1:]]
            async with aclosing(interleave(parts, len(parts))) as responses:
                async for response in responses:
                    yield response

    async def _sibling(self, index: int) -> Responses:
        # Its request has had its wait, so it goes to the front of its tenant's line.
        admission = self._fleet.balancer.admission
        with admission.ticket(self._caller.tenant.name, is_sibling=True) as own:
            async with aclosing(self._choice(index, own, own.arrived)) as responses:
                async for response in responses:
                    yield response

    async def _with_echo(self, ticket: Ticket) -> Responses:
        sampling = self._request.sampling
        only_echo = sampling.HasField("max_tokens") and sampling.max_tokens == 0
        if only_echo or sampling.HasField("logprobs"):
            scoring = await self._score_prompt(ticket)
        if only_echo:
            end = len(self._request.prompt)
            responses = self._no_tokens(Terms(scoring.fingerprint, scoring.reproducible, 0, end))
        else:
            responses = self._choices(ticket, time.monotonic() if self._scoring else ticket.arrived)
        prompt, vocabulary = self._request.prompt, self._model.vocabulary
        async with aclosing(responses):
            yield await anext(responses)
            for index in self._open:
                echoes = echo_messages(prompt, self._given.prompt, self._scores, vocabulary)
                for position, echo in enumerate(echoes):
                    echo.index = index
                    yield echo
                    if position % _ECHOES_PER_TURN == 0:
                        await asyncio.sleep(0)
            async for response in responses:
                yield response

    async def _score_prompt(self, ticket: Ticket) -> Scoring:
        """Ties the reply to the weights that scored it."""
        request, fleet = self._request, self._fleet
        wanted = request.sampling.HasField("logprobs")
        first, salt = 1 if wanted else len(request.prompt), self._caller.tenant.salted(request.salt)
        passage = Passage(request.id, request.prompt, first, request.sampling.logprobs, salt)
        journey = Journey(request.id, ticket.arrived, fleet.counters, self._caller.deadline)
        self._scoring = scoring = Scoring(fleet.balancer, journey, passage, request.fingerprint)
        scores: list[Token] = []
        await scoring.run(ticket, scores.append)
        self._scores = scores if wanted else None
        self._request = replace(request, fingerprint=scoring.fingerprint)
        return scoring

    async def _no_tokens(self, terms: Terms) -> Responses:
        yield self._resolved(terms)
        for index in self._open:
            yield pb.GenerateResponse(index=index, finish_reason="length")

    def finished(self, response: pb.GenerateResponse) -> None:
        """The last choice to finish carries the usage and the trace."""
        self._unfinished -= 1
        if self._unfinished:
            return
        journeys = [*self._journeys.values(), *([self._scoring.journey] if self._scoring else [])]
        trace, usage = joint_trace([journey.trace for journey in journeys]), response.usage
        response.trace.CopyFrom(trace)
        usage.prompt_tokens, usage.completion_tokens = len(self._request.prompt), sum(self._counts)
        # What the router that was lost had counted is lost with it.
        if not self._is_resumed:
            cached = 0 if self._scoring else journeys[0].cached_tokens(usage.prompt_tokens)
            usage.cached_tokens = cached
        self._fleet.counters["replies"] += 1
