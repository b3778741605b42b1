"""The job that generates one choice of a reply, on one decode worker after another."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from functools import partial

import grpc

import kvrelay
from common.kv.blocks import BLOCK_TOKENS, extend_chain, reusable_blocks
from common.kv.client import StoreError
from common.kv.handoff import root_of
from common.kv.tiles import tile_marks
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import store_pb2
from kvrelay.v1.prefill_pb2 import FillRequest
from router_svc.cluster.calls import MemberLostError, supervised
from router_svc.cluster.member import Member
from router_svc.dispatch.admission import Ticket
from router_svc.dispatch.balancer import CachedBlocks, Placement
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.fill import FillJob
from router_svc.dispatch.handoff import Handoff
from router_svc.dispatch.limits import ResolvedLimits, resolve_limits
from router_svc.dispatch.retry import Interruption, RestartError, RetryBudget
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.images import tile_messages
from router_svc.preprocess.request import ResolvedRequest

_Call = grpc.aio.UnaryStreamCall[pb.DecodeGenerateRequest, pb.DecodeGenerateResponse]

# A client that takes no token for this long loses its worker, until it reads again.
_PAUSE_AFTER_SECONDS = 2.0


class _WorkersChangedError(RestartError):
    """The workers that the limits were resolved for left while the index was being asked."""


@dataclass
class _Attempt:
    """One stay on one decode worker."""

    placement: Placement
    handoff: Handoff
    claims: ExitStack  # released when the attempt ends or pauses
    prompt_claims: ExitStack  # released at the first token, if not before
    is_paused: bool = False


class GenerationJob:
    """Failover, drain and a pause are one thing: submit the request again with its tokens so far.

    `place`, `run_on` and `record` are what the retry loop calls. Each has its steps below it.
    """

    limits: ResolvedLimits  # may change from attempt to attempt, until the first token

    def __init__(
        self,
        dispatcher: Dispatcher,
        request: ResolvedRequest,
        ticket: Ticket,
        trace: RequestTrace,
        budget: RetryBudget,
        context: int,
        preferred_worker: str = "",
    ) -> None:
        """The first attempt goes to the decode worker whose id is `preferred_worker`, if it can."""
        self.trace, self.done = trace, False
        self._dispatcher, self._members = dispatcher, dispatcher.members
        self._request, self._ticket, self._budget = request, ticket, budget
        self._context, self._preferred_worker = context, preferred_worker
        self._tokens = [*request.prompt, *request.so_far]
        self._hashes: dict[str, list[bytes]] = {}  # of the tokens' blocks, by fingerprint
        self._has_token = False  # whether any attempt has given one
        self._was_accepted = False  # whether the latest attempt's worker took the request
        self._handoff: Handoff | None = None  # the latest attempt's
        # A store that the router can reach may be out of the workers' reach, so each gets one try.
        self._failed_stores: set[str] = set()

    @property
    def _is_pinned(self) -> bool:
        """Whether the reply has begun, here or elsewhere, and so must end on the same weights."""
        return self._has_token or bool(self._request.fingerprint)

    async def complete_trace(self) -> None:
        """Waits briefly for prefill's own counts. Call it before the token stream is closed."""
        if self._handoff:
            await self._handoff.wait_for_report()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[_Attempt]:
        """Picks a decode worker and a store, and holds the prompt's blocks on the store."""
        admission, balancer = self._dispatcher.admission, self._dispatcher.balancer
        self._was_accepted = False
        with ExitStack() as claims, ExitStack() as prompt_claims:
            prompt_claims.callback(admission.mark_started, self._ticket)
            if not self._has_token:
                workers = await self._wait_for_workers(self._request.fingerprint, 0)
                self.limits = resolve_limits(self._request, workers, self._context)
            hashes = self._block_hashes()
            cached = await balancer.locate(self.limits.fingerprint, hashes)
            workers = self._prefer(await self._eligible_workers())

            admission.mark_unplaced(self._ticket, len(self._tokens))
            placement = balancer.place(workers, self._usable_stores(), len(self._tokens), cached)
            claims.enter_context(placement.decode.claim(requests=1))
            prompt_claims.enter_context(placement.decode.claim(tokens=placement.local_tokens))
            self.trace.proto.decode_worker = placement.decode.status.id

            self._handoff = claims.enter_context(closing(self._new_handoff(len(hashes), cached)))
            attempt = _Attempt(placement, self._handoff, claims, prompt_claims)
            await self._open_hold(attempt, hashes)
            yield attempt

    async def _wait_for_workers(self, fingerprint: str, tokens: int) -> list[Member]:
        find = partial(self._members.decode_workers, fingerprint, tokens)
        if workers := find():
            return workers
        # While this request has no worker, it must not keep others from being admitted.
        self._dispatcher.admission.mark_started(self._ticket)
        return await self._dispatcher.wait_for_workers(find, self._budget.deadline, fingerprint)

    def _handoff_message(self) -> store_pb2.Handoff:
        request, fingerprint = self._request, self.limits.fingerprint
        return store_pb2.Handoff(
            system_fingerprint=fingerprint, salt=request.salt, reuse=request.reuse
        )

    def _block_hashes(self) -> list[bytes]:
        """The names of the blocks that a decode worker could pull rather than compute."""
        known = self._hashes.setdefault(self.limits.fingerprint, [])
        root, marks = root_of(self._handoff_message()), tile_marks(self._request.tiles)
        return extend_chain(known, root, self._tokens, marks)[: reusable_blocks(len(self._tokens))]

    async def _eligible_workers(self) -> list[Member]:
        fingerprint, total = self.limits.fingerprint, self.limits.max_total_tokens
        if self._is_pinned:
            # Prefer a worker with room for max_tokens. Otherwise take any with room for one more.
            workers = await self._wait_for_workers(fingerprint, len(self._tokens) + 1)
            return [worker for worker in workers if worker.max_request_tokens >= total] or workers
        if workers := self._members.ready("decode", fingerprint, total):
            return workers
        raise _WorkersChangedError("the workers changed")

    def _prefer(self, workers: list[Member]) -> list[Member]:
        """Narrows the choice to the preferred worker. A preference lasts for one attempt."""
        preferred, self._preferred_worker = self._preferred_worker, ""
        return [worker for worker in workers if worker.status.id == preferred] or workers

    def _usable_stores(self) -> list[Member]:
        ready = self._members.ready("store")
        return [store for store in ready if store.status.id not in self._failed_stores]

    def _new_handoff(self, blocks: int, cached: CachedBlocks) -> Handoff:
        request = FillRequest(
            request_id=self._request.id,
            token_ids=self._tokens[: blocks * BLOCK_TOKENS],
            handoff=self._handoff_message(),
            tiles=tile_messages(self._request.tiles),
        )
        return Handoff(FillJob(self._dispatcher, request, self.trace, self._budget, cached))

    async def _open_hold(self, attempt: _Attempt, hashes: list[bytes]) -> None:
        if not (store := attempt.placement.store):
            return
        attempt.prompt_claims.enter_context(store.claim(requests=1))
        try:
            await attempt.handoff.open(store, hashes, attempt.placement.min_prefill_tokens)
        except StoreError:
            self._drop_store(store, "a hold failed")
            raise RestartError(f"{store.status.id} was lost") from None

    def _drop_store(self, store: Member, reason: str) -> None:
        self._failed_stores.add(store.status.id)
        store.mark_suspect(reason)

    async def run_on(self, attempt: _Attempt) -> AsyncGenerator[pb.Token, None]:
        """Follows Decode.Generate: pages are reserved, blocks are loaded, and then tokens come."""
        with self._submit(attempt) as call:
            event = await self._wait_for_pages(call)
            while event.HasField("reserved"):
                await self._on_reserved(attempt, event.reserved)
                event = await _read(call)
            self._on_loaded(attempt, event.loaded)
            token = (await _read(call)).token
            self._on_first_token(attempt, token)

            call_later = asyncio.get_running_loop().call_later
            while True:
                has_outgrown = self._append(token)
                pause_timer = call_later(_PAUSE_AFTER_SECONDS, self._pause, attempt)
                try:
                    yield token
                finally:
                    pause_timer.cancel()
                if token.finish_reason:
                    self.done = True
                    return
                self._restart_if_due(attempt, has_outgrown)
                token = (await _read(call)).token

    @contextmanager
    def _submit(self, attempt: _Attempt) -> Iterator[_Call]:
        """Starts the call, and turns the failures that are not its worker's loss into restarts."""
        worker, store = attempt.placement.decode, attempt.placement.store
        request = self._decode_request(attempt)
        call = worker.decode.Generate(request, timeout=self._budget.call_timeout)
        attempt.claims.callback(call.cancel)
        if store:
            # A worker would wait for ever on a pull from a store that has frozen.
            attempt.prompt_claims.enter_context(store.on_silence(call.cancel))
        try:
            with supervised(worker, call, request):
                yield call
        except kvrelay.OverloadedError as error:
            if not self._is_pinned:
                raise
            # The worker gave up waiting for a free grammar slot, whose holder may need this
            # request's pages. Overload never ends a reply that has begun, so it queues again.
            self.trace.restarted = True
            raise RestartError(str(error)) from None
        except MemberLostError:
            if not (store and store.is_lost and not worker.is_lost):
                raise
            self._failed_stores.add(store.status.id)
            self.trace.fall_back("store_lost")
            raise RestartError(f"{store.status.id} was lost") from None

    def _decode_request(self, attempt: _Attempt) -> pb.DecodeGenerateRequest:
        request = pb.DecodeGenerateRequest(
            request_id=self._request.id,
            token_ids=self._tokens,
            prompt_tokens=len(self._request.prompt),
            sampling=self._request.sampling,
            handoff=attempt.handoff.message,
            pull_blocks=attempt.handoff.pull_blocks,
            choice=self._request.choice,
            grammar=self._request.grammar,
            tiles=tile_messages(self._request.tiles),
        )
        request.sampling.MergeFromString(self._request.logit_bias)
        total = min(self.limits.max_total_tokens, attempt.placement.decode.max_request_tokens)
        request.sampling.max_tokens = total - request.prompt_tokens
        return request

    async def _wait_for_pages(self, call: _Call) -> pb.DecodeGenerateResponse:
        # Overload never ends a reply that has begun, so such a one waits as long as it takes.
        seconds = None if self._is_pinned else self._budget.queue_seconds
        event = await self._dispatcher.wait_for_room(_read(call), seconds)
        self._was_accepted = True
        self.trace.end_stage("queue_ms")
        return event

    async def _on_reserved(self, attempt: _Attempt, reserved: pb.Reserved) -> None:
        await attempt.handoff.on_reserved(reserved.cached_blocks)
        blocks = max(reserved.cached_blocks, attempt.handoff.message.stored_blocks)
        uncached_tokens = len(self._tokens) - blocks * BLOCK_TOKENS
        self._dispatcher.admission.mark_placed(self._ticket, uncached_tokens)

    def _on_loaded(self, attempt: _Attempt, loaded: pb.Loaded) -> None:
        placement, handoff = attempt.placement, attempt.handoff
        handoff.on_loaded(loaded)
        self.trace.proto.pulled_tokens += loaded.pulled_blocks * BLOCK_TOKENS
        missing = len(self._tokens) - loaded.blocks * BLOCK_TOKENS
        if loaded.shortfall == "store_lost" and placement.store:
            self._drop_store(placement.store, "a pull failed")
            if self._usable_stores() and handoff.is_worth_prefill(loaded.blocks):
                raise RestartError(f"{placement.store.status.id} was lost")
        elif missing >= placement.min_prefill_tokens + BLOCK_TOKENS and not loaded.shortfall:
            self._count_unsplit_prompt(placement)
        self.trace.end_stage("transfer_ms")

    def _count_unsplit_prompt(self, placement: Placement) -> None:
        """Decode computes a long prompt itself. That is a fallback if a loss is the reason."""
        has_lost_all = partial(self._members.has_lost_all, fingerprint=self.limits.fingerprint)
        if placement.store is None and (self._failed_stores or has_lost_all("store")):
            self.trace.fall_back("no_store")
        elif has_lost_all("prefill"):
            self.trace.fall_back("no_prefill")

    def _on_first_token(self, attempt: _Attempt, token: pb.Token) -> None:
        self._has_token = True
        self._budget.note_progress()
        self.trace.end_stage("first_step_ms")
        if len(self._tokens) == len(self._request.prompt):
            self.trace.proto.decode_prompt_tokens = token.computed_tokens
        attempt.prompt_claims.close()

    def _append(self, token: pb.Token) -> bool:
        """Returns True if the worker stopped at its own limit, short of the reply's."""
        self._tokens.append(token.id)
        self.trace.count_token()
        if token.finish_reason == "length" and len(self._tokens) < self.limits.max_total_tokens:
            token.finish_reason = ""
            return True
        return False

    def _pause(self, attempt: _Attempt) -> None:
        """Frees the worker of a client that has stopped reading. A timer calls this."""
        attempt.is_paused = True
        self.trace.pause()
        attempt.claims.close()

    def _restart_if_due(self, attempt: _Attempt, has_outgrown: bool) -> None:
        """Raises RestartError if the reply is to go on elsewhere, or afresh on the same worker."""
        worker, store = attempt.placement.decode, attempt.placement.store
        if has_outgrown:
            raise RestartError(f"it has outgrown {worker.status.id}")
        if attempt.is_paused:
            raise RestartError("its client is reading again")
        if worker.status.state == "draining":
            if successor := self._reserve_successor():
                self.trace.resume()
                self._preferred_worker = successor.status.id
                raise RestartError(f"{worker.status.id} is draining")
        elif (
            store
            and store.status.state == "lost"
            and self._usable_stores()
            and not worker.status.queued_requests
        ):
            # The reply's blocks must be published to some store, or a failover would have to
            # compute them all again.
            self.trace.restarted, self._preferred_worker = True, worker.status.id
            raise RestartError(f"{store.status.id} was lost")

    def _reserve_successor(self) -> Member | None:
        """A decode worker that can take the reply over at once, if there is one."""
        peers = self._members.ready("decode", self.limits.fingerprint, self.limits.max_total_tokens)
        return next((peer for peer in peers if peer.try_reserve(len(self._tokens))), None)

    def record(self, interruption: Interruption) -> None:
        is_loss = isinstance(interruption, MemberLostError)
        if is_loss and self._was_accepted:
            self._budget.count_death()
            self.trace.resume()
        never_started = is_loss and not (self._was_accepted or self._has_token)
        if never_started or isinstance(interruption, _WorkersChangedError):
            # The request is still waiting for its first worker, so its time keeps running.
            self._budget.check_deadline(interruption)
        else:
            self._budget.renew_deadline()


async def _read(call: _Call) -> pb.DecodeGenerateResponse:
    event = await call.read()
    if not isinstance(event, pb.DecodeGenerateResponse):
        raise kvrelay.ServerError("a decode worker ended its stream before the reply")
    return event
