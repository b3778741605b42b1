"""The job that has a prompt's blocks computed into its store, by a prefill worker."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import kvrelay
from common.cluster.load import QueuedPrompt, WorkerLoad
from common.cluster.placement import Prompt
from common.kv.blocks import BLOCK_TOKENS
from common.kv.handoff import split_fingerprint
from kvrelay.v1.prefill_pb2 import FillRequest, FillResponse
from router_svc.cluster.calls import MemberLostError, supervised
from router_svc.cluster.member import Member
from router_svc.dispatch.balancer import CachedBlocks
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.retry import Interruption, RestartError, RetryBudget, run_with_retries
from router_svc.observe.request_trace import RequestTrace


class FillJob:
    """Tries each prefill worker once and waits for none, since decode can compute the prompt."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        request: FillRequest,
        trace: RequestTrace,
        budget: RetryBudget,
        cached: CachedBlocks,
    ) -> None:
        """`trace` and `budget` are those of the generation that the prompt is for."""
        self.request, self.trace = request, trace
        self.failure = ""  # why the store may lack blocks, as the cause of a fallback
        self._dispatcher, self._budget, self._cached = dispatcher, budget, cached
        self._is_wanted = True
        self._tried: list[Member] = []
        self._claims = ExitStack()
        self.assigned: tuple[Member, QueuedPrompt] | None = None  # the present attempt's worker
        self._was_sent = False  # whether the latest attempt had a connection to be sent on

    async def run(self) -> None:
        """Raises ServerError if too many workers die under the request."""
        async for response in run_with_retries(self):
            self._count(response)
        self.release()
        if not self._tried:
            self.failure = "no_prefill"

    def stop_retrying(self) -> None:
        """An attempt that is under way goes on, since its report completes the trace."""
        self._is_wanted = False

    def _untried_workers(self) -> list[Member]:
        return [worker for worker in self.eligible_workers() if worker not in self._tried]

    def eligible_workers(self) -> list[Member]:
        fingerprint, tag = split_fingerprint(self.request.handoff.system_fingerprint)
        ready = self._dispatcher.members.ready("prefill", fingerprint, len(self.request.token_ids))
        return [worker for worker in ready if worker.runs_adapters] if tag else ready

    @property
    def done(self) -> bool:
        return not (self._is_wanted and self._untried_workers())

    @property
    def prompt(self) -> Prompt:
        stored = self.request.handoff.stored_blocks * BLOCK_TOKENS
        return Prompt(len(self.request.token_ids), stored)

    def best_worker(self) -> Member:
        prompt, balancer = self.prompt, self._dispatcher.balancer
        workers = self._untried_workers()
        return balancer.pick_for_prompt(workers, prompt.tokens, prompt.stored, self._cached)

    def load_of(self, worker: Member) -> WorkerLoad:
        return worker.load(self._cached.get(worker, 0))

    def assign(self, worker: Member) -> None:
        """Claims the next attempt's worker at once, so that the next request sees its load."""
        prompt, enter = self.prompt, self._claims.enter_context
        start = max(prompt.stored, self._cached.get(worker, 0) * BLOCK_TOKENS)
        enter(worker.ledger.claim(requests=1))
        self.assigned = worker, enter(worker.ledger.queue(start, prompt.tokens))
        self.trace.proto.prefill_worker = worker.status.id

    def release(self) -> None:
        self.assigned = None
        self._claims.close()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Member]:
        if self.failure:  # of the attempt before, whose work this one repeats
            self.trace.fall_back(self.failure)
        if not self.assigned:
            self.assign(self.best_worker())
        assert self.assigned
        self._tried.append(worker := self.assigned[0])
        try:
            yield worker
        finally:
            self.release()

    async def run_on(self, worker: Member) -> AsyncGenerator[FillResponse, None]:
        # Fill answers only when it has ended, so nothing that the worker says shows that it got
        # the request. The state of its connection does.
        self._was_sent = worker.is_connected
        call = worker.prefill.Fill(self.request, timeout=self._budget.call_timeout)
        try:
            with supervised(worker, call, self.request):
                response = await call
        except MemberLostError:
            raise
        except kvrelay.Error as refusal:
            raise RestartError(f"{worker.status.id} did not fill it: {refusal}") from None
        self._is_wanted = False
        yield response

    def record(self, interruption: Interruption) -> None:
        is_loss = isinstance(interruption, MemberLostError)
        self.failure = "prefill_lost" if is_loss else "prefill_failed"
        if is_loss and self._was_sent:
            self._budget.count_death()

    def _count(self, response: FillResponse) -> None:
        self.trace.proto.prefilled_tokens += response.computed_tokens
        if response.recomputed_passages:
            self.trace.fall_back("passage_missing")
        # The last cause may be why decode misses blocks. Handoff counts that one, and only once.
        *recovered, self.failure = response.fallbacks or [""]
        for cause in recovered:
            self.trace.fall_back(cause)
