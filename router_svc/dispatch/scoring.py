"""The job that gets the logprobs of given tokens."""

import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass

import grpc

import kvrelay
from common.kv.blocks import BLOCK_TOKENS, extend_chain
from common.kv.client import Hold, StoreError
from common.kv.handoff import root_of
from common.kv.tiles import tile_marks
from kvrelay.v1 import scorer_pb2 as pb
from kvrelay.v1.decode_pb2 import Loaded, Token
from kvrelay.v1.store_pb2 import Handoff
from router_svc.cluster.adapters import why_none_runs_adapters
from router_svc.cluster.calls import MemberLostError, supervised
from router_svc.cluster.member import Member
from router_svc.dispatch.adapter_workers import AdapterWorkers
from router_svc.dispatch.admission import Ticket
from router_svc.dispatch.balancer import CachedBlocks, least_busy
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.retry import Interruption, RestartError, run_with_retries
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.images import tile_messages
from router_svc.preprocess.request import ResolvedScoreRequest

_Call = grpc.aio.UnaryStreamCall[pb.ScorerScoreRequest, pb.ScorerScoreResponse]


@dataclass(frozen=True)
class _Attempt:
    worker: Member
    store: Member | None
    handoff: Handoff
    store_claims: ExitStack  # released once the worker has loaded the prefix
    unstored_tokens: int


class ScoringJob:
    """Runs on a prefill worker, or else a decode worker. A retry skips the tokens that it has."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        request: ResolvedScoreRequest,
        ticket: Ticket,
        caller: Caller,
        suspects: Collection[str] = (),
    ) -> None:
        """A worker whose id is among the `suspects` is used only if no other can be."""
        self.request, self._suspects = request, suspects
        self.trace = RequestTrace(request.id, ticket.arrived, dispatcher.counters)
        # Of the workers that score it. Both may change until the first score has come.
        self.fingerprint, self.reproducible = request.fingerprint, False
        self.cached_tokens: int | None = None  # the fewest that any attempt found
        self._dispatcher, self._members, self._ticket = dispatcher, dispatcher.members, ticket
        self._budget = dispatcher.new_budget(ticket.arrived, caller)
        self._pinned_fingerprint = request.fingerprint
        self._next_position = request.first
        self._was_accepted = False  # whether the latest attempt's worker took the request
        self._failed_stores: set[Member] = set()
        self._adapter = AdapterWorkers(request.adapter)

    async def scores(self) -> AsyncGenerator[Sequence[Token], None]:
        """Waits for its turn in the queue, and then yields the scored tokens in batches."""
        admission = self._dispatcher.admission
        await admission.wait(self._ticket, len(self.request.tokens), self._pinned_fingerprint)
        try:
            await self._wait_for_workers()  # with nothing to score, it still needs a fingerprint
            async with aclosing(run_with_retries(self)) as batches:
                async for batch in batches:
                    yield batch
        finally:
            admission.mark_started(self._ticket)
        self.trace.end_stage("prefill_ms")

    @property
    def done(self) -> bool:
        return self._next_position >= len(self.request.tokens)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[_Attempt]:
        """Picks a worker, and holds on a store whatever comes before the first token to score."""
        balancer, tokens = self._dispatcher.balancer, len(self.request.tokens)
        self._was_accepted = False
        self._dispatcher.admission.mark_unplaced(self._ticket, tokens - self._next_position)
        workers = await self._wait_for_workers()
        handoff = self._adapter.handoff(self.fingerprint, self.request.salt)
        hashes = self._prefix_hashes(root_of(handoff))
        cached = await balancer.locate(self.fingerprint, hashes)
        with ExitStack() as store_claims:
            store = await self._hold_prefix(
                hashes, workers[0].status.reaches, cached, handoff, store_claims
            )
            stored = handoff.stored_blocks * BLOCK_TOKENS
            worker = balancer.pick_for_prompt(workers, tokens, stored, cached)
            setattr(self.trace.proto, f"{worker.status.role}_worker", worker.status.id)
            with worker.ledger.claim(requests=1), worker.ledger.queue(stored, tokens):
                yield _Attempt(worker, store, handoff, store_claims, tokens - stored)

    async def _wait_for_workers(self) -> list[Member]:
        workers = await self._dispatcher.wait_for_workers(
            self._eligible_workers, self._budget.deadline, self._pinned_fingerprint
        )
        self.reproducible = workers[0].status.reproducible
        return workers

    def _eligible_workers(self) -> list[Member]:
        """Until a score has come, the weights are those that a new reply would get."""
        if not self._pinned_fingerprint:
            if not (decodes := self._members.decode_workers()):
                return []
            preferred = self._adapter.among(decodes) or decodes
            self.fingerprint = self._members.fingerprint_of(least_busy(preferred))
        needed = len(self.request.tokens) - 1
        prefills = self._members.ready("prefill", self.fingerprint)
        decodes = self._members.decode_workers(self.fingerprint)
        self._adapter.check(everyone := prefills + decodes)
        prefills, decodes = self._adapter.among(prefills), self._adapter.among(decodes)
        if self.request.reply_to and (prefills or decodes):
            prefills, decodes = _replaying(prefills), _replaying(decodes)
            if not (prefills or decodes):
                raise kvrelay.UnavailableError(
                    "every worker is too old for receipts and processed logprobs; upgrade one"
                )
        for workers in (*map(self._trusted, (prefills, decodes)), prefills, decodes):
            if roomy := [worker for worker in workers if worker.max_request_tokens >= needed]:
                return roomy
        if self._pinned_fingerprint:
            return []
        if not (prefills or decodes):
            raise kvrelay.UnavailableError(why_none_runs_adapters(everyone))
        room = max(worker.max_request_tokens for worker in (*prefills, *decodes))
        raise kvrelay.ContextLengthError(
            f"prompt of {needed + 1:,} tokens exceeds a worker's KV memory (--kv-cache-memory) "
            f"of {room:,}; shorten it",
            "prompt",
        )

    def _trusted(self, workers: list[Member]) -> list[Member]:
        return [worker for worker in workers if worker.status.id not in self._suspects]

    def _prefix_hashes(self, root: bytes) -> list[bytes]:
        # A token's score comes from the logits of the token before it, which must be computed.
        prefix = self.request.tokens[: self._next_position - 1]
        return extend_chain([], root, prefix, tile_marks(self.request.tiles))

    async def _hold_prefix(
        self,
        hashes: list[bytes],
        reaches: Sequence[int],
        cached: CachedBlocks,
        handoff: Handoff,
        claims: ExitStack,
    ) -> Member | None:
        """Pins what a store has of the prefix, such as a prompt that was just replied to.

        Returns that store, and writes the hold into `handoff`.
        """
        ready = self._members.ready("store")
        stores = [store for store in ready if store not in self._failed_stores]
        if not (hashes and stores):
            return None
        store = max(stores, key=lambda store: cached.get(store, 0))
        hold, key = Hold(store.store), secrets.token_hex(12)
        claims.callback(hold.release)
        try:
            with store.on_silence(hold.release):
                handoff.stored_blocks = await hold.open(key, hashes, reaches)
        except StoreError:
            self._drop_store(store)
            return None
        handoff.store_address, handoff.request_key = store.address, key
        self.trace.proto.store_worker = store.status.id
        return store

    def _drop_store(self, store: Member) -> None:
        self._failed_stores.add(store)
        self.trace.fall_back("store_lost")

    async def run_on(self, attempt: _Attempt) -> AsyncGenerator[Sequence[Token], None]:
        """Follows Scorer.Score: pages are reserved, the prefix is loaded, and then scores come."""
        with self._submit(attempt) as call:
            await self._dispatcher.wait_for_room(_read(call), self._budget.queue_seconds)
            self._on_reserved(attempt)
            while not self.done:
                event = await _read(call)
                if event.HasField("loaded"):
                    self._on_loaded(attempt, event.loaded)
                if event.tokens:
                    self._next_position += len(event.tokens)
                    self._pinned_fingerprint = self.fingerprint
                    self._budget.note_progress()
                    yield event.tokens

    @contextmanager
    def _submit(self, attempt: _Attempt) -> Iterator[_Call]:
        """Starts the call, and restarts the job if the call ends because its store froze."""
        worker, store = attempt.worker, attempt.store
        request = pb.ScorerScoreRequest(
            request_id=self.request.id,
            token_ids=self.request.tokens,
            first=self._next_position,
            top_logprobs=self.request.top_logprobs,
            handoff=attempt.handoff,
            tiles=tile_messages(self.request.tiles),
            tenant=self._ticket.tenant,
            priority=self._ticket.priority,
            replay=_replay(self.request),
        )
        call = worker.scorer.Score(request, timeout=self._budget.call_timeout)
        if store:
            attempt.store_claims.enter_context(store.on_silence(call.cancel))
        try:
            with supervised(worker, call, request):
                yield call
        except kvrelay.NotFoundError as error:
            raise self._adapter.pass_over(worker, error) from None
        except MemberLostError:
            if worker.is_lost or not store:
                raise
            self._drop_store(store)
            raise RestartError(f"{store.status.id} was lost") from None

    def _on_reserved(self, attempt: _Attempt) -> None:
        self._was_accepted = True
        self.trace.end_stage("queue_ms")
        self._dispatcher.admission.mark_placed(self._ticket, attempt.unstored_tokens)

    def _on_loaded(self, attempt: _Attempt, loaded: Loaded) -> None:
        attempt.store_claims.close()
        proto, reused = self.trace.proto, loaded.blocks * BLOCK_TOKENS
        proto.pulled_tokens += loaded.pulled_blocks * BLOCK_TOKENS
        computed = len(self.request.tokens) - 1 - reused
        if attempt.worker.status.role == "prefill":
            proto.prefilled_tokens = computed
        else:
            proto.decode_prompt_tokens = computed
        if self.cached_tokens is None or reused < self.cached_tokens:
            self.cached_tokens = reused
        if loaded.shortfall:
            self.trace.fall_back(loaded.shortfall)

    def record(self, interruption: Interruption) -> None:
        if isinstance(interruption, RestartError):
            return  # each store and worker fails only once, so restarts come to an end
        if self._was_accepted:
            self._budget.count_death()
            self.trace.resume()
            self._budget.renew_deadline()
        else:
            self._budget.check_deadline(interruption)


def _replaying(workers: list[Member]) -> list[Member]:
    return [worker for worker in workers if worker.status.replays_sampling]


def _replay(request: ResolvedScoreRequest) -> pb.Replay | None:
    if not (reply_to := request.reply_to):
        return None
    replay = pb.Replay(
        prompt_tokens=len(reply_to.prompt),
        sampling=reply_to.sampling,
        choice=reply_to.choice,
        grammar=reply_to.grammar,
        bad_words=reply_to.bad_words,
        draws=request.draws,
    )
    replay.sampling.MergeFromString(reply_to.logit_bias)
    return replay


async def _read(call: _Call) -> pb.ScorerScoreResponse:
    event = await call.read()
    if not isinstance(event, pb.ScorerScoreResponse):
        raise kvrelay.ServerError("a worker ended its stream before the scores")
    return event
