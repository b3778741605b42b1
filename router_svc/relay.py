"""Carries one reply from decode worker to decode worker until it is done."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, closing

import grpc

import kvrelay
from common.kv.blocks import BLOCK_TOKENS, extend_chain, reusable_blocks
from common.kv.client import StoreError, is_own_cancellation
from common.kv.grafts import root_of
from common.kv.tiles import tile_marks
from kvrelay._errors import from_rpc_error
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import store_pb2
from kvrelay.v1.prefill_pb2 import FillRequest
from router_svc.admission import Ticket
from router_svc.balancer import Balancer, Placement
from router_svc.handoff import Handoff
from router_svc.images import tile_messages
from router_svc.journey import Journey
from router_svc.member import Member
from router_svc.terms import Terms, choose_terms
from router_svc.validation import Request

log = logging.getLogger(__name__)

_Call = grpc.aio.UnaryStreamCall[pb.DecodeGenerateRequest, pb.DecodeGenerateResponse]

# A client that takes no token for this long loses its worker, until it reads again.
_PAUSE_AFTER_SECONDS = 2.0


class _TryAgainError(Exception):
    """This attempt is over, but another may succeed."""


class Relay:
    """Failover, drain and a pause are one thing: submit it again with the tokens so far."""

    terms: Terms  # settled by the first token

    def __init__(
        self,
        balancer: Balancer,
        journey: Journey,
        request: Request,
        ticket: Ticket,
        context: int,
        beside: str = "",
    ) -> None:
        """It begins `beside` an earlier choice, on the decode worker with that id, if it can."""
        self._balancer, self._journey, self._request = balancer, journey, request
        self._ticket, self._context, self._beside = ticket, context, beside
        self._tokens = [*request.prompt, *request.so_far]
        self._begun = self._paused = False
        self._tied_to = request.fingerprint
        self._hashes: dict[str, list[bytes]] = {}  # by fingerprint
        self._deadline = journey.arrived + balancer.settings.queue_timeout
        self._handoff: Handoff | None = None
        # A store that we can reach may be out of the workers' reach, so each gets one try.
        self._failed_stores: set[str] = set()

    async def tokens(self) -> AsyncGenerator[pb.Token, None]:
        await self._balancer.admission.wait(self._ticket, len(self._tokens), self._tied_to)
        while True:
            try:
                async with aclosing(self._attempt()) as tokens:
                    async for token in tokens:
                        yield token
                return
            except _TryAgainError as reason:
                log.info("request %s: trying again: %s", self._request.id, reason)
                if time.monotonic() > self._deadline:
                    raise kvrelay.UnavailableError(str(reason)) from None

    async def settle(self) -> None:
        """Completes the journey's figures."""
        if self._handoff:
            await self._handoff.finish()

    async def _attempt(self) -> AsyncGenerator[pb.Token, None]:
        with ExitStack() as claims, ExitStack() as until_first_token:
            placement, handoff = await self._place(claims, until_first_token)
            worker = placement.decode
            request = self._request_for(worker, handoff)
            call = worker.decode.Generate(request, timeout=self._journey.timeout)
            claims.callback(call.cancel)
            claims.enter_context(worker.unless_silent(call.cancel))
            if store := placement.store:
                until_first_token.enter_context(store.unless_silent(call.cancel))
            accepted = False
            try:
                event = await self._wait_in_queue(call)
                accepted = True
                while event.HasField("reserved"):
                    await self._reserved(handoff, event.reserved.cached_blocks)
                    event = await _read(call)
                self._loaded(placement, handoff, event.loaded)
                token = (await _read(call)).token
                self._first_token(token)
                until_first_token.close()
                loop = asyncio.get_running_loop()
                while True:
                    self._tokens.append(token.id)
                    outgrown = (
                        token.finish_reason == "length" and len(self._tokens) < self.terms.end
                    )
                    if outgrown:
                        token.finish_reason = ""
                    letting_go = loop.call_later(_PAUSE_AFTER_SECONDS, self._pause, claims)
                    try:
                        yield token
                    finally:
                        letting_go.cancel()
                    if token.finish_reason:
                        return
                    if outgrown:
                        raise self._try_again(f"it has outgrown {worker.status.id}")
                    self._stay_with(worker, store)
                    token = (await _read(call)).token
            except grpc.aio.AioRpcError as error:
                typed = from_rpc_error(error)
                if isinstance(typed, kvrelay.OverloadedError) and (self._begun or self._tied_to):
                    # It waited in vain for a grammar's place, whose holder may need its pages.
                    self._journey.restarted = True
                    raise self._try_again(str(typed)) from None
                if not isinstance(typed, kvrelay.UnavailableError):
                    raise typed from None
                worker.doubt(str(typed))
                raise self._decode_lost(worker, accepted) from None
            except asyncio.CancelledError:
                if is_own_cancellation():
                    raise
                if store and store.status.state == "lost" and worker.status.state != "lost":
                    self._failed_stores.add(store.status.id)
                    self._journey.fall_back("store_lost")
                    raise self._try_again(f"{store.status.id} was lost") from None
                raise self._decode_lost(worker, accepted) from None

    def _pause(self, claims: ExitStack) -> None:
        self._paused = True
        self._journey.pause()
        claims.close()

    def _stay_with(self, worker: Member, store: Member | None) -> None:
        """Raises if the reply is to go on elsewhere, or afresh."""
        if self._paused:
            raise self._try_again("its client is reading again")
        if worker.status.state == "draining":
            for peer in self._balancer.members.ready(
                "decode", self.terms.fingerprint, self.terms.end
            ):
                if peer.takes_over(len(self._tokens)):
                    self._journey.resume()
                    self._beside = peer.status.id
                    raise self._try_again(f"{worker.status.id} is draining")
        elif (
            store
            and store.status.state == "lost"
            and self._stores()
            and not worker.status.queued_requests
        ):
            # Its blocks must be published somewhere, or a failover would start from the prompt.
            self._journey.restarted, self._beside = True, worker.status.id
            raise self._try_again(f"{store.status.id} was lost")

    async def _place(
        self, claims: ExitStack, until_first_token: ExitStack
    ) -> tuple[Placement, Handoff]:
        balancer, blocks = self._balancer, reusable_blocks(len(self._tokens))
        self._paused = False
        until_first_token.callback(balancer.admission.started, self._ticket)
        if not self._begun:
            workers = await self._wait_for_decode(self._tied_to, 0)
            self.terms = choose_terms(self._request, workers, self._context)
        fingerprint, end = self.terms.fingerprint, self.terms.end
        named = store_pb2.Handoff(
            system_fingerprint=fingerprint, salt=self._request.salt, reuse=self._request.reuse
        )
        known, marks = self._hashes.setdefault(fingerprint, []), tile_marks(self._request.tiles)
        hashes = extend_chain(known, root_of(named), self._tokens, marks)[:blocks]
        cached = await balancer.locate(fingerprint, hashes)
        if self._begun or self._tied_to:
            # Failing one with room for the longest that it may be, any that it can go on with.
            decodes = await self._wait_for_decode(fingerprint, len(self._tokens) + 1)
            decodes = [each for each in decodes if each.room >= end] or decodes
        elif not (decodes := balancer.members.ready("decode", fingerprint, end)):
            raise _TryAgainError("the workers changed")
        if self._beside:
            decodes = [each for each in decodes if each.status.id == self._beside] or decodes
        self._beside = ""
        balancer.admission.starting(self._ticket, len(self._tokens))
        placement = balancer.place(decodes, self._stores(), len(self._tokens), cached)
        claims.enter_context(placement.decode.claim(requests=1))
        until_first_token.enter_context(placement.decode.claim(tokens=placement.local_tokens))
        self._journey.trace.decode_worker = placement.decode.status.id

        prompt = FillRequest(
            request_id=self._request.id,
            token_ids=self._tokens[: blocks * BLOCK_TOKENS],
            handoff=named,
            tiles=tile_messages(self._request.tiles),
        )
        self._handoff = handoff = Handoff(balancer, self._journey, prompt, cached)
        claims.enter_context(closing(handoff))
        if store := placement.store:
            until_first_token.enter_context(store.claim(requests=1))
            try:
                await handoff.open(store, hashes, placement.min_prefill_tokens)
            except StoreError:
                self._store_failed(store, "a hold failed")
                raise self._try_again(f"{store.status.id} was lost") from None
        return placement, handoff

    async def _wait_for_decode(self, fingerprint: str, tokens: int) -> list[Member]:
        members = self._balancer.members
        while not (workers := members.decoders(fingerprint, tokens)):
            self._balancer.admission.started(self._ticket)  # so that it holds up no other
            try:
                async with asyncio.timeout(self._deadline - time.monotonic()):
                    await members.changed.wait()
            except TimeoutError:
                raise self._balancer.admission.no_worker(fingerprint) from None
        return workers

    def _stores(self) -> list[Member]:
        ready = self._balancer.members.ready("store")
        return [store for store in ready if store.status.id not in self._failed_stores]

    def _store_failed(self, store: Member, reason: str) -> None:
        self._failed_stores.add(store.status.id)
        store.doubt(reason)

    def _request_for(self, worker: Member, handoff: Handoff) -> pb.DecodeGenerateRequest:
        request = pb.DecodeGenerateRequest(
            request_id=self._request.id,
            token_ids=self._tokens,
            prompt_tokens=len(self._request.prompt),
            sampling=self._request.sampling,
            handoff=handoff.message,
            pull_blocks=handoff.pull_blocks,
            choice=self._request.choice,
            grammar=self._request.grammar,
            tiles=tile_messages(self._request.tiles),
        )
        request.sampling.MergeFromString(self._request.logit_bias)
        request.sampling.max_tokens = min(self.terms.end, worker.room) - request.prompt_tokens
        return request

    async def _wait_in_queue(self, call: _Call) -> pb.DecodeGenerateResponse:
        try:
            # Even with no time to wait, a worker needs a moment to say that it has room. And a
            # reply that has begun is not ended by overload.
            seconds = max(self._deadline - time.monotonic(), 1.0)
            async with asyncio.timeout(None if self._begun or self._tied_to else seconds):
                event = await _read(call)
        except TimeoutError:
            raise self._balancer.admission.no_room() from None
        self._journey.end_stage("queue_ms")
        return event

    async def _reserved(self, handoff: Handoff, cached_blocks: int) -> None:
        await handoff.reserved(cached_blocks)
        cached = max(cached_blocks, handoff.message.stored_blocks) * BLOCK_TOKENS
        self._balancer.admission.placed(self._ticket, len(self._tokens) - cached)

    def _loaded(self, placement: Placement, handoff: Handoff, loaded: pb.Loaded) -> None:
        handoff.loaded(loaded)
        self._journey.trace.pulled_tokens += loaded.pulled_blocks * BLOCK_TOKENS
        missing = len(self._tokens) - loaded.blocks * BLOCK_TOKENS
        lost, fingerprint = self._balancer.members.has_lost_all, self.terms.fingerprint
        if loaded.shortfall == "store_lost" and placement.store:
            self._store_failed(placement.store, "a pull failed")
            if self._stores() and handoff.worth_prefill(loaded.blocks):
                raise self._try_again(f"{placement.store.status.id} was lost")
        elif missing >= placement.min_prefill_tokens + BLOCK_TOKENS and not loaded.shortfall:
            if placement.store is None and (self._failed_stores or lost("store", fingerprint)):
                self._journey.fall_back("no_store")
            elif lost("prefill", fingerprint):
                self._journey.fall_back("no_prefill")
        self._journey.end_stage("transfer_ms")

    def _first_token(self, token: pb.Token) -> None:
        self._begun = True
        self._journey.progressed()
        self._journey.end_stage("first_step_ms")
        if len(self._tokens) == len(self._request.prompt):
            self._journey.trace.decode_prompt_tokens = token.computed_tokens

    def _decode_lost(self, worker: Member, accepted: bool) -> _TryAgainError:
        reason = f"{worker.status.id} was lost"
        if not accepted:
            return self._try_again(reason) if self._begun else _TryAgainError(reason)
        self._journey.worker_died()
        self._journey.resume()
        return self._try_again(reason)

    def _try_again(self, reason: str) -> _TryAgainError:
        self._renew_deadline()
        return _TryAgainError(reason)

    def _renew_deadline(self) -> None:
        self._deadline = time.monotonic() + max(self._balancer.settings.queue_timeout, 1.0)


async def _read(call: _Call) -> pb.DecodeGenerateResponse:
    event = await call.read()
    if not isinstance(event, pb.DecodeGenerateResponse):
        raise kvrelay.ServerError("a decode worker ended its stream before the reply")
    return event
