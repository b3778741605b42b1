"""Chooses where each attempt at a reply runs, and holds that attempt's claims."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass

import kvrelay
from common.cluster.placement import RETURN_SECONDS
from common.kv.blocks import BLOCK_TOKENS, extend_chain, reusable_blocks
from common.kv.client import StoreError
from common.kv.handoff import root_of
from common.kv.tiles import tile_cut_at, tile_marks
from kvrelay.v1 import store_pb2
from kvrelay.v1.prefill_pb2 import FillRequest
from router_svc.cluster.adapters import why_none_runs_adapters
from router_svc.cluster.member import Member
from router_svc.dispatch.adapter_workers import AdapterWorkers
from router_svc.dispatch.admission import Ticket
from router_svc.dispatch.balancer import CachedBlocks, Placement
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.fill import FillJob
from router_svc.dispatch.handoff import Handoff
from router_svc.dispatch.limits import ResolvedLimits, resolve_limits
from router_svc.dispatch.prefixes import Leader
from router_svc.dispatch.retry import RestartError, RetryBudget
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.images import tile_messages
from router_svc.preprocess.request import ResolvedRequest


class WorkersChangedError(RestartError):
    """The workers that the limits were resolved for left while the index was being asked."""


@dataclass
class Attempt:
    """One stay on one worker."""

    placement: Placement
    handoff: Handoff
    claims: ExitStack  # released when the attempt ends or pauses
    prompt_claims: ExitStack  # released at the first token, if not before
    is_paused: bool = False


class Placer:
    limits: ResolvedLimits  # may change from attempt to attempt, until the first token

    def __init__(
        self,
        dispatcher: Dispatcher,
        request: ResolvedRequest,
        tokens: list[int],
        ticket: Ticket,
        trace: RequestTrace,
        budget: RetryBudget,
    ) -> None:
        """`tokens` are the prompt and the reply so far. The reply's job appends to them."""
        self.preferred_worker = ""  # the next attempt goes to the worker with this id, if it can
        self.has_token = False  # whether any attempt has given one
        # A store that the router can reach may be out of the workers' reach, so each gets one try.
        self.failed_stores: set[str] = set()
        self.adapter = AdapterWorkers(request.adapter)
        self._dispatcher, self._members = dispatcher, dispatcher.members
        self._request, self._tokens, self._ticket = request, tokens, ticket
        self._trace, self._budget = trace, budget
        self._hashes: dict[str, list[bytes]] = {}  # of the tokens' blocks, by fingerprint
        self._next_return = 0.0

    @property
    def is_pinned(self) -> bool:
        """Whether the reply has begun, here or elsewhere, and so must end on the same weights."""
        return self.has_token or bool(self._request.fingerprint)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Attempt]:
        """Picks a worker and a store, and holds the prompt's blocks on the store.

        A reply that has a token may have two attempts open at once.
        """
        admission, balancer = self._dispatcher.admission, self._dispatcher.balancer
        with ExitStack() as claims, ExitStack() as prompt_claims:
            prompt_claims.callback(admission.mark_started, self._ticket)
            if not self.has_token:
                workers = await self._wait_for_workers(self._request.fingerprint, 0)
                self.limits = resolve_limits(self._request, self._members, workers)
            hashes = self._block_hashes()
            cached = await balancer.locate(self.limits.fingerprint, hashes)
            if not self.has_token:
                await self._follow_leader(hashes, cached)
            workers, guests = await self._eligible_workers()

            admission.mark_unplaced(self._ticket, tokens := len(self._tokens))
            fingerprint, stores = self.limits.fingerprint, self.usable_stores()
            placement = balancer.place(fingerprint, workers, guests, stores, tokens, cached)
            worker = placement.decode
            claims.enter_context(worker.ledger.claim(requests=1, streams=1))
            self._trace.proto.decode_worker = worker.status.id
            self._dispatcher.counters["helped.stream"] += worker.is_prefill

            fill = self._new_fill(len(hashes), cached)
            leader = self._lead(placement, hashes, prompt_claims)
            handoff = Handoff(self._dispatcher, placement, tokens, fill, leader)
            prompt_claims.enter_context(handoff.claim_prompt())
            claims.enter_context(closing(handoff))
            attempt = Attempt(placement, handoff, claims, prompt_claims)
            await self._open_hold(attempt, hashes)
            yield attempt

    async def _wait_for_workers(self, fingerprint: str, tokens: int) -> list[Member]:
        def find() -> list[Member]:
            self.adapter.check(workers := self._members.decode_workers(fingerprint, tokens))
            return self._obeying(workers)

        if workers := find():
            return workers
        # While this request has no worker, it must not keep others from being admitted.
        self._dispatcher.admission.mark_started(self._ticket)
        try:
            return await self._dispatcher.wait_for_workers(find, self._budget.deadline, fingerprint)
        except kvrelay.UnavailableError:
            if not (workers := self._members.decode_workers(fingerprint, tokens)):
                raise
            if not self.adapter.among(workers):
                raise kvrelay.UnavailableError(why_none_runs_adapters(workers)) from None
            options = " and ".join(self._request.needs.values())
            problem = f"every decode worker is too old for {options}; upgrade one"
            raise kvrelay.UnavailableError(problem) from None

    def _obeying(self, workers: list[Member]) -> list[Member]:
        """Leaves out the workers that would ignore or refuse part of the request."""
        workers = self.adapter.among(workers)
        for flag in self._request.needs:
            workers = [worker for worker in workers if getattr(worker.status, flag)]
        return workers

    def _peers(self) -> list[Member]:
        """The decode workers that could take the whole reply."""
        limits = self.limits
        return self._obeying(
            self._members.ready("decode", limits.fingerprint, limits.max_total_tokens)
        )

    def _guests(self) -> list[Member]:
        """The prefill workers that could."""
        limits, balancer = self.limits, self._dispatcher.balancer
        return self._obeying(balancer.guests(limits.fingerprint, limits.max_total_tokens))

    def _handoff_message(self) -> store_pb2.Handoff:
        request = self._request
        return self.adapter.handoff(self.limits.fingerprint, request.salt, request.reuse)

    def _block_hashes(self) -> list[bytes]:
        """The names of the blocks that a decode worker could pull rather than compute."""
        known = self._hashes.setdefault(self.limits.fingerprint, [])
        root, marks = root_of(self._handoff_message()), tile_marks(self._request.tiles)
        return extend_chain(known, root, self._tokens, marks)[: reusable_blocks(len(self._tokens))]

    async def _follow_leader(self, hashes: list[bytes], cached: CachedBlocks) -> None:
        """If another request is computing this one's prefix, waits until a store has it."""
        while found := self._dispatcher.prefixes.find(hashes):
            leader, shared = found
            if not await leader.computes(shared):
                return
            own_tokens = len(self._tokens) - shared * BLOCK_TOKENS
            self._dispatcher.admission.mark_placed(self._ticket, own_tokens)
            self._dispatcher.counters["shared_prefixes"] += 1
            cached[leader.store] = await leader.wait_until_stored(shared)
            self._budget.renew_deadline()
            if not leader.has_failed:
                return

    def _lead(self, placement: Placement, hashes: list[bytes], claims: ExitStack) -> Leader | None:
        if self.has_token or not placement.store:
            return None
        prefixes, has_tails = self._dispatcher.prefixes, bool(placement.decode.status.reaches)
        leader = claims.enter_context(prefixes.lead(placement.store, hashes, has_tails=has_tails))
        claims.callback(lambda: setattr(leader, "has_token", self.has_token))
        return leader

    async def _eligible_workers(self) -> tuple[list[Member], list[Member]]:
        """The workers to choose from, and the prefill workers that may stand in for them."""
        preferred, self.preferred_worker = self.preferred_worker, ""
        workers, guests = self._peers(), self._guests()
        if chosen := [worker for worker in (*workers, *guests) if worker.status.id == preferred]:
            return chosen, []
        if workers:
            return workers, guests
        if not self.is_pinned:
            raise WorkersChangedError("the workers changed")
        # No decode worker has room for max_tokens, so take any with room for one more.
        return await self._wait_for_workers(self.limits.fingerprint, len(self._tokens) + 1), []

    def usable_stores(self) -> list[Member]:
        ready = self._members.ready("store")
        return [store for store in ready if store.status.id not in self.failed_stores]

    def drop_store(self, store: Member, reason: str) -> None:
        self.failed_stores.add(store.status.id)
        store.mark_suspect(reason)

    def _new_fill(self, blocks: int, cached: CachedBlocks) -> FillJob:
        # The KV of a bidirectional tile's first tokens needs its last ones, which may be in the
        # block after the fill's. They are computed, and not sent.
        spans = (tile.span for tile in self._request.tiles)
        request = FillRequest(
            request_id=self._request.id,
            token_ids=self._tokens[: tile_cut_at(spans, blocks * BLOCK_TOKENS).stop],
            handoff=self._handoff_message(),
            tiles=tile_messages(self._request.tiles),
        )
        return FillJob(self._dispatcher, request, self._trace, self._budget, cached)

    async def _open_hold(self, attempt: Attempt, hashes: list[bytes]) -> None:
        if not (store := attempt.placement.store):
            return
        attempt.prompt_claims.enter_context(store.ledger.claim(requests=1))
        try:
            await attempt.handoff.open(store, hashes)
        except StoreError:
            self.drop_store(store, "a hold failed")
            raise RestartError(f"{store.status.id} was lost") from None

    def reserve_spare(self, worker: Member) -> Member | None:
        """Another worker than this that can take the reply over at once, if there is one.

        It is a decode worker if possible, and otherwise a prefill worker. To place an attempt on
        it, set `preferred_worker` to its id.
        """
        peers = self._peers() + self._guests()
        others = (peer for peer in peers if peer is not worker and not peer.is_silent)
        return next((peer for peer in others if peer.try_reserve(len(self._tokens))), None)

    def reserve_successor(self, worker: Member) -> Member | None:
        """Where the reply should move from a worker that `sheds_streams`, if it can move now."""
        peers, tokens = self._peers(), len(self._tokens)
        if worker.status.state == "draining":
            if peer := next((peer for peer in peers if peer.try_reserve(tokens)), None):
                self._trace.resume()
            return peer
        if (now := time.monotonic()) < self._next_return:
            return None
        self._next_return = now + RETURN_SECONDS
        answering = [peer for peer in peers if not peer.is_silent]
        peer = self._dispatcher.balancer.pick_return(answering, tokens)
        if not (peer and peer.try_reserve(tokens)):
            return None
        self._trace.restarted = True  # and not resumed, since nothing has gone wrong
        self._dispatcher.counters["helped.return"] += 1
        return peer
