"""The job that generates one choice of a reply, on one decode worker after another."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, contextmanager
from functools import partial
from typing import NamedTuple

import grpc

import kvrelay
from common.kv.blocks import BLOCK_TOKENS
from kvrelay.v1 import decode_pb2 as pb
from router_svc.cluster.calls import MemberLostError, supervised
from router_svc.dispatch.admission import Ticket
from router_svc.dispatch.balancer import Placement
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.handoff import Handoff
from router_svc.dispatch.inbox import Inbox, Shortcut, Silence
from router_svc.dispatch.limits import ResolvedLimits
from router_svc.dispatch.placing import Attempt, Placer, WorkersChangedError
from router_svc.dispatch.retry import Interruption, RestartError, RetryBudget
from router_svc.dispatch.stall_timer import StallTimer
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.images import tile_messages
from router_svc.preprocess.request import ResolvedRequest

_Call = grpc.aio.UnaryStreamCall[pb.DecodeGenerateRequest, pb.DecodeGenerateResponse]

# A client that takes no token for this long loses its worker, until it reads again.
_PAUSE_AFTER_SECONDS = 2.0


class Stream(NamedTuple):
    """An attempt whose worker has begun to answer."""

    attempt: Attempt
    call: _Call
    inbox: Inbox
    first_token: pb.Token


class GenerationJob:
    """Failover, drain and a pause are one thing: submit the request again with its tokens so far.

    `place`, `run_on` and `record` are what the retry loop calls. Each has its steps below it.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        request: ResolvedRequest,
        ticket: Ticket,
        trace: RequestTrace,
        budget: RetryBudget,
        preferred_worker: str = "",
    ) -> None:
        """The first attempt goes to the decode worker whose id is `preferred_worker`, if it can."""
        self.trace, self.done = trace, False
        self.shortcut: Shortcut | None = None  # a token that takes it is not yielded
        self._dispatcher, self._members = dispatcher, dispatcher.members
        self._request, self._ticket, self._budget = request, ticket, budget
        self._tokens = [*request.prompt, *request.so_far]
        self._placer = Placer(dispatcher, request, self._tokens, ticket, trace, budget)
        self._placer.preferred_worker = preferred_worker
        self._was_accepted = False  # whether the latest attempt's worker took the request
        self._handoff: Handoff | None = None  # the latest attempt's
        self._winning_hedge: AbstractAsyncContextManager[Stream] | None = None  # the next attempt

    @property
    def limits(self) -> ResolvedLimits:
        return self._placer.limits

    async def complete_trace(self) -> None:
        """Waits briefly for prefill's own counts. Call it before the token stream is closed."""
        if self._handoff:
            await self._handoff.wait_for_report()

    def place(self) -> AbstractAsyncContextManager[Stream]:
        winner, self._winning_hedge = self._winning_hedge, None
        return winner or self._start()

    @asynccontextmanager
    async def _start(self) -> AsyncIterator[Stream]:
        """Follows Decode.Generate: pages are reserved, blocks are loaded, and a token comes."""
        self._was_accepted = False
        async with self._placer.place() as attempt:
            with self._submit(attempt) as (call, inbox):
                event = await self._wait_for_pages(call)
                while event.HasField("reserved"):
                    await self._on_reserved(attempt, event.reserved)
                    event = await _read(call)
                self._on_loaded(attempt, event.loaded)
                await inbox.wait(asyncio.shield)
                token = inbox.take() or (await _read(call)).token
                self._on_first_token(attempt, token)
                yield Stream(attempt, call, inbox, token)

    async def run_on(self, stream: Stream) -> AsyncGenerator[pb.Token, None]:
        attempt, call, inbox, token = stream
        self._handoff, hedge = attempt.handoff, partial(self._hedge, attempt)
        inbox.on_full = pause = partial(self._pause, attempt)
        inbox.shortcut = self.shortcut and self._guarded(self.shortcut, attempt.placement)
        with closing(StallTimer(_PAUSE_AFTER_SECONDS, pause)) as client_timer:
            while True:
                has_outgrown = self._append(token)
                client_timer.start()
                yield token
                client_timer.stop()
                if token.finish_reason:
                    self.done = True
                    return
                self._restart_if_due(attempt, inbox, has_outgrown)
                await inbox.wait(hedge)
                token = inbox.take() or (await _read(call)).token

    def _guarded(self, shortcut: Shortcut, placement: Placement) -> Shortcut:
        """Leaves to `run_on` each token after which the attempt might end."""
        worker, store = placement.decode, placement.store
        append, count_token = self._tokens.append, self.trace.count_token

        def pass_on(token: pb.Token) -> bool:
            may_end = token.finish_reason or worker.sheds_streams or (store and store.is_lost)
            if may_end or not shortcut(token):
                return False
            append(token.id)
            count_token()
            return True

        return pass_on

    async def _hedge(self, attempt: Attempt, silence: Silence) -> None:
        """Returns when the worker's silence is over. Raises RestartError if a spare was sooner."""
        worker, proto = attempt.placement.decode, self.trace.proto
        workers, reserve = (proto.decode_worker, proto.store_worker), self._placer.reserve_spare

        def start_on_spare() -> AbstractAsyncContextManager[Stream] | None:
            if not (spare := reserve(worker)):
                return None
            self._placer.preferred_worker = spare.status.id
            return self._start()

        self._winning_hedge = await self._dispatcher.hedges.race(silence, start_on_spare)
        if self._winning_hedge:
            self.trace.resume()
            raise RestartError(f"{worker.status.id} is silent, and a spare has answered")
        proto.decode_worker, proto.store_worker = workers
        self._was_accepted, self._placer.preferred_worker = True, ""

    @contextmanager
    def _submit(self, attempt: Attempt) -> Iterator[tuple[_Call, Inbox]]:
        """Starts the call, and turns the failures that are not its worker's loss into restarts."""
        worker, store = attempt.placement.decode, attempt.placement.store
        request = self._decode_request(attempt)
        inbox = attempt.claims.enter_context(self._dispatcher.feeds.of(worker).join(request))
        call = worker.decode.Generate(request, timeout=self._budget.call_timeout)
        attempt.claims.callback(call.cancel)
        if store:
            # A worker would wait for ever on a pull from a store that has frozen.
            attempt.prompt_claims.enter_context(store.on_silence(call.cancel))
        try:
            with supervised(worker, call, request):
                yield call, inbox
        except kvrelay.OverloadedError as error:
            if not self._placer.is_pinned:
                raise
            # The worker gave up waiting for a free grammar slot, whose holder may need this
            # request's pages. Overload never ends a reply that has begun, so it queues again.
            self.trace.restarted = True
            raise RestartError(str(error)) from None
        except kvrelay.NotFoundError as error:
            raise self._placer.adapter.pass_over(worker, error) from None
        except MemberLostError:
            if not (store and store.is_lost and not worker.is_lost):
                raise
            self._placer.failed_stores.add(store.status.id)
            self.trace.fall_back("store_lost")
            raise RestartError(f"{store.status.id} was lost") from None

    def _decode_request(self, attempt: Attempt) -> pb.DecodeGenerateRequest:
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
            bad_words=self._request.bad_words,
            tenant=self._ticket.tenant,
            priority=self._ticket.priority,
        )
        request.sampling.MergeFromString(self._request.logit_bias)
        total = min(self.limits.max_total_tokens, attempt.placement.decode.max_request_tokens)
        request.sampling.max_tokens = total - request.prompt_tokens
        return request

    async def _wait_for_pages(self, call: _Call) -> pb.DecodeGenerateResponse:
        # Overload never ends a reply that has begun, so such a one waits as long as it takes.
        seconds = None if self._placer.is_pinned else self._budget.queue_seconds
        event = await self._dispatcher.wait_for_room(_read(call), seconds)
        self._was_accepted = True
        self.trace.end_stage("queue_ms")
        return event

    async def _on_reserved(self, attempt: Attempt, reserved: pb.Reserved) -> None:
        await attempt.handoff.on_reserved(reserved.cached_blocks)
        blocks = max(reserved.cached_blocks, attempt.handoff.message.stored_blocks)
        uncached_tokens = len(self._tokens) - blocks * BLOCK_TOKENS
        self._dispatcher.admission.mark_placed(self._ticket, uncached_tokens)

    def _on_loaded(self, attempt: Attempt, loaded: pb.Loaded) -> None:
        placement, handoff = attempt.placement, attempt.handoff
        handoff.on_loaded(loaded)
        self.trace.proto.pulled_tokens += loaded.pulled_blocks * BLOCK_TOKENS
        missing = len(self._tokens) - loaded.blocks * BLOCK_TOKENS
        if loaded.shortfall == "store_lost" and placement.store:
            self._placer.drop_store(placement.store, "a pull failed")
            if self._placer.usable_stores() and handoff.is_worth_prefill(loaded.blocks):
                raise RestartError(f"{placement.store.status.id} was lost")
        elif missing >= placement.min_prefill_tokens + BLOCK_TOKENS and not loaded.shortfall:
            self._count_unsplit_prompt(placement)
        self.trace.end_stage("transfer_ms")

    def _count_unsplit_prompt(self, placement: Placement) -> None:
        """Decode computes a long prompt itself. That is a fallback if a loss is the reason."""
        has_lost_all = partial(self._members.has_lost_all, fingerprint=self.limits.fingerprint)
        if placement.store is None and (self._placer.failed_stores or has_lost_all("store")):
            self.trace.fall_back("no_store")
        elif has_lost_all("prefill"):
            self.trace.fall_back("no_prefill")

    def _on_first_token(self, attempt: Attempt, token: pb.Token) -> None:
        self._placer.has_token = True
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

    def _pause(self, attempt: Attempt) -> None:
        """Frees the worker of a client that has stopped reading, or has fallen far behind."""
        if not attempt.is_paused:
            attempt.is_paused = True
            self.trace.pause()
            attempt.claims.close()

    def _restart_if_due(self, attempt: Attempt, inbox: Inbox, has_outgrown: bool) -> None:
        """Raises RestartError if the reply is to go on elsewhere, or afresh on the same worker."""
        worker, store = attempt.placement.decode, attempt.placement.store
        if has_outgrown:
            raise RestartError(f"it has outgrown {worker.status.id}")
        if attempt.is_paused:
            if inbox.is_empty:
                raise RestartError("its client is reading again")
        elif worker.sheds_streams:
            if successor := self._placer.reserve_successor(worker):
                self._placer.preferred_worker = successor.status.id
                raise RestartError(f"{worker.status.id} gives up its streams")
        elif (
            store
            and store.status.state == "lost"
            and self._placer.usable_stores()
            and not worker.status.queued_requests
        ):
            # The reply's blocks must be published to some store, or a failover would have to
            # compute them all again.
            self.trace.restarted, self._placer.preferred_worker = True, worker.status.id
            raise RestartError(f"{store.status.id} was lost")

    def record(self, interruption: Interruption) -> None:
        is_loss = isinstance(interruption, MemberLostError)
        if is_loss and self._was_accepted:
            self._budget.count_death()
            self.trace.resume()
        never_started = is_loss and not (self._was_accepted or self._placer.has_token)
        if never_started or isinstance(interruption, WorkersChangedError):
            # The request is still waiting for its first worker, so its time keeps running.
            self._budget.check_deadline(interruption)
        else:
            self._budget.renew_deadline()


async def _read(call: _Call) -> pb.DecodeGenerateResponse:
    event = await call.read()
    if not isinstance(event, pb.DecodeGenerateResponse):
        raise kvrelay.ServerError("a decode worker ended its stream before the reply")
    return event
