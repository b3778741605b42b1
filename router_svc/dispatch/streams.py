"""What dispatch makes of a request to generate: a stream of tokens for each of its choices."""

import time
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, nullcontext
from dataclasses import replace

from common.api.traces import joint_trace
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.decode_pb2 import Token
from router_svc.dispatch.admission import Ticket
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.generation import GenerationJob
from router_svc.dispatch.inbox import Shortcut
from router_svc.dispatch.limits import ResolvedLimits
from router_svc.dispatch.retry import run_with_retries
from router_svc.dispatch.scoring import ScoringJob
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.request import ResolvedRequest
from router_svc.preprocess.sampling import worker_sampling
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.validation import prompt_scoring


class TokenStreams:
    """No worker hears of a choice until its stream is read.

    The first choice to be opened *leads*: it waits in the queue, and settles the reply's limits.
    Its *siblings* may be opened once it has a token, and find the prompt in its worker's cache.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        model: ServedModel,
        request: ResolvedRequest,
        ticket: Ticket,
        caller: Caller,
    ) -> None:
        self._dispatcher, self._model, self._request = dispatcher, model, request
        self._ticket, self._caller = ticket, caller
        self._traces: dict[int, RequestTrace] = {}  # by choice
        self._leader: GenerationJob | None = None
        self._scoring: ScoringJob | None = None

    @property
    def traces(self) -> Collection[RequestTrace]:
        """A live view of the choices' traces, the leader's first."""
        return self._traces.values()

    @property
    def limits(self) -> ResolvedLimits:
        """Known at the leader's first token, or for an echo alone once its prompt is scored."""
        if self._leader:
            return self._leader.limits
        assert self._scoring
        scoring, prompt_tokens = self._scoring, len(self._request.prompt)
        return ResolvedLimits(scoring.fingerprint, scoring.reproducible, 0, prompt_tokens)

    async def score_prompt(self, top_logprobs: int | None) -> list[Token]:
        """The prompt's scores with so many alternatives, or no scores if that is None.

        Either way, it pins the reply to the weights that did the scoring or would have.
        """
        request = self._request
        to_score = prompt_scoring(request, top_logprobs, self._model)
        self._scoring = job = ScoringJob(self._dispatcher, to_score, self._ticket, self._caller)
        scores = [token async for batch in job.scores() for token in batch]
        self._request = replace(request, fingerprint=job.fingerprint)
        return scores

    @asynccontextmanager
    async def open(
        self, choice: int, shortcut: Shortcut | None = None
    ) -> AsyncIterator[AsyncIterator[Token]]:
        """Waits for the choice's turn, and gives its tokens. Leaving the block frees its worker.

        While the caller is waiting for a token, each is first offered to the `shortcut`.
        """
        with self._next_ticket() as ticket:
            request = self._for_workers(choice)
            job = self._new_job(request, ticket)
            job.shortcut = shortcut
            length = len(request.prompt) + len(request.so_far)
            await self._dispatcher.admission.wait(ticket, length, request.fingerprint)
            async with aclosing(run_with_retries(job)) as tokens:
                yield tokens
                await job.complete_trace()
            job.trace.end_stage("decode_ms")

    def _next_ticket(self) -> AbstractContextManager[Ticket]:
        if self._leader is None:
            return nullcontext(self._ticket)
        # The request has had its wait, so a sibling goes before others of its priority.
        tenant, priority = self._ticket.tenant, self._ticket.priority
        return self._dispatcher.admission.ticket(tenant, priority=priority, is_sibling=True)

    def _for_workers(self, choice: int) -> ResolvedRequest:
        sampling = worker_sampling(self._request, self._model)
        fingerprint = self._request.fingerprint
        if self._leader:
            sampling.max_tokens, fingerprint = self.limits.max_tokens, self.limits.fingerprint
        return self._request.for_choice(choice, sampling=sampling, fingerprint=fingerprint)

    def _new_job(self, request: ResolvedRequest, ticket: Ticket) -> GenerationJob:
        dispatcher, leader = self._dispatcher, self._leader
        # The time that the prompt took to score is not time that the leader has waited.
        began = time.monotonic() if self._scoring and not leader else ticket.arrived
        self._traces[request.choice] = trace = RequestTrace(request.id, began, dispatcher.counters)
        job = GenerationJob(
            dispatcher,
            request,
            ticket,
            trace,
            dispatcher.new_budget(began, self._caller),
            preferred_worker=leader.trace.proto.decode_worker if leader else "",
        )
        self._leader = leader or job
        return job

    def joint_trace(self) -> pb.Trace:
        traces = [*self.traces, *([self._scoring.trace] if self._scoring else [])]
        return joint_trace([trace.proto for trace in traces])

    def cached_tokens(self) -> int:
        """How many of the prompt's tokens no worker had to compute. Scoring computes them all."""
        if self._scoring or not self._leader:
            return 0
        return self._leader.trace.cached_tokens(len(self._request.prompt))
