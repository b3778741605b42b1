"""Gets a prompt's KV ready for one decode worker: holds it in a store, and has it filled."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from common.kv.blocks import BLOCK_TOKENS
from common.kv.client import Hold
from kvrelay import ServerError
from kvrelay.v1 import store_pb2
from kvrelay.v1.decode_pb2 import Loaded
from router_svc.cluster.member import Member
from router_svc.dispatch.balancer import Placement
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.fill import FillJob
from router_svc.dispatch.prefixes import Leader

_REPORT_SECONDS = 1.0
# Causes that mean prefill computed blocks again, even though decode then got them all.
_PULL_FAILURES = ("checksum", "missing", "store_lost")


class Handoff:
    """Its steps are `open`, `on_reserved` and `on_loaded`. The last releases the hold.

    The fill runs in a task of its own, while the generation reads from its decode worker.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        placement: Placement,
        tokens: int,
        fill: FillJob,
        leader: Leader | None,
    ) -> None:
        self._dispatcher, self._placement, self._tokens = dispatcher, placement, tokens
        self._policy, self._leader = dispatcher.balancer.policy, leader
        self._reaches = placement.decode.status.reaches
        self.pull_blocks = 0  # how many blocks, from the first, decode asks the store for
        self._fill, self._trace = fill, fill.trace
        self._prompt_blocks = len(fill.request.token_ids) // BLOCK_TOKENS
        self._expected_blocks = 0  # decode has had a fallback if it loads fewer
        self._cached_blocks = 0  # that the decode worker has itself
        self._hold: Hold | None = None
        self._may_fill = self._is_fill_decided = False
        self._fill_task: asyncio.Task[None] | None = None
        self._fill_error: ServerError | None = None
        self._fill_began = 0.0
        self._offer = ExitStack()  # open while the decode worker may take the fill over
        self._is_taken_over = False

    @property
    def message(self) -> store_pb2.Handoff:
        """Tells prefill and decode alike where the blocks are held."""
        return self._fill.request.handoff

    @contextmanager
    def claim_prompt(self) -> Iterator[None]:
        """Counts the decode worker's part of the prompt in its load, until the first token."""
        worker, start = self._placement.decode, self._tokens - self._placement.local_tokens
        ledger = worker.ledger
        with ledger.claim(starting=1), ledger.queue(start, self._tokens) as self._local_part:
            yield
        self._dispatcher.takeovers.reconsider(worker)

    async def open(self, store: Member, hashes: list[bytes]) -> None:
        """Pins what the store has of the prompt. Raises StoreError if the store is gone."""
        message = self.message
        message.store_address, self._trace.proto.store_worker = store.address, store.status.id
        if not hashes:
            return
        message.request_key = secrets.token_hex(12)
        self._hold = Hold(store.store)
        with store.on_silence(self._hold.release):
            message.stored_blocks = await self._hold.open(
                message.request_key, hashes, self._reaches
            )
        message.shared_blocks = self._hold.shared_blocks
        self._trace.hold_opened(store, message.request_key)
        if self._leader:
            self._leader.on_held(message.stored_blocks)
        self.pull_blocks = self._expected_blocks = message.stored_blocks
        self._may_fill = self.is_worth_prefill(message.stored_blocks)
        # A prompt that decode keeps needs no pull that waits for a fill, and so no seal.
        is_kept = self._placement.keeps_prompt and not self._has_new_tile(message.stored_blocks)
        if self._may_fill and not is_kept:
            self.pull_blocks = self._prompt_blocks

    def is_worth_prefill(self, cached_blocks: int) -> bool:
        uncached = (self._prompt_blocks - cached_blocks) * BLOCK_TOKENS
        least = 1 if self._has_new_tile(cached_blocks) else self._placement.min_prefill_tokens
        is_elsewhere = not self._placement.decode.is_prefill
        return uncached >= least and is_elsewhere and bool(self._fill.eligible_workers())

    def _has_new_tile(self, cached_blocks: int) -> bool:
        """However few its tokens, a new image would stall a decode worker's streams."""
        return any(tile.start >= cached_blocks * BLOCK_TOKENS for tile in self._fill.request.tiles)

    async def on_reserved(self, cached_blocks: int) -> None:
        """The decode worker has pages for the prompt, so prefill's work will not be wasted.

        `cached_blocks` are those that it has itself. If it is to compute the rest too, the hold is
        sealed, which tells its pull not to wait for more.
        """
        stored = self.message.stored_blocks
        if self._trace.cached_at_first is None:
            self._trace.cached_at_first = max(stored, cached_blocks) * BLOCK_TOKENS
        if self._is_fill_decided:
            return
        self._is_fill_decided, self._cached_blocks = True, cached_blocks
        is_filled = self._may_fill and self._start_fill()
        self._expect_locally(self._prompt_blocks if is_filled else stored)
        if self._leader:
            self._leader.on_reserved(cached_blocks, is_filled=is_filled)
        if self._hold and self.pull_blocks > stored and not is_filled:
            await self._hold.seal()

    def _expect_locally(self, pulled_blocks: int) -> None:
        start = max(pulled_blocks, self._cached_blocks) * BLOCK_TOKENS
        self._placement.decode.ledger.resize(self._local_part, start, self._tokens)

    def _start_fill(self) -> bool:
        """Returns False if the decode worker had better compute the prompt itself."""
        fill, decode = self._fill, self._placement.decode
        if not self.is_worth_prefill(self._cached_blocks):
            return False
        worker = fill.best_worker()
        if not self._has_new_tile(self.message.stored_blocks):
            loads = decode.load(self._cached_blocks), fill.load_of(worker)
            if self._placement.keeps_prompt or self._policy.decode_helps(*loads, fill.prompt):
                self._dispatcher.counters["helped.prompt"] += 1
                decode.ledger.note_help()
                return False
            if not self._reaches:  # a store has no window from the middle of a fill to go on from
                self._offer.enter_context(self._dispatcher.takeovers.offer(decode, self))
        fill.assign(worker)
        self._expected_blocks, self._fill_began = self._prompt_blocks, time.monotonic()
        self._fill_task = asyncio.create_task(self._fill_and_seal())
        return True

    def take_over_if_sooner(self) -> bool:
        """Ends the fill where it has got to, if the decode worker would finish the prompt first."""
        if not (self._fill.assigned and self._fill_task and self._hold):
            return False
        worker, queued = self._fill.assigned
        loads = self._placement.decode.load(self._cached_blocks), self._fill.load_of(worker)
        waited, left = time.monotonic() - self._fill_began, worker.ledger.seconds_until_done(queued)
        if not self._policy.takes_over(*loads, self._fill.prompt, waited, left):
            return False
        self._dispatcher.counters["helped.takeover"] += 1
        self._stop_fill()
        self._is_taken_over, self._expected_blocks = True, self.message.stored_blocks
        self._expect_locally(self._expected_blocks)
        self._fill_task = asyncio.create_task(self._hold.seal())
        return True

    def _stop_fill(self) -> None:
        if self._fill_task:
            self._fill_task.cancel()
            self._fill_task = None
        self._fill.release()

    async def _fill_and_seal(self) -> None:
        try:
            await self._fill.run()
            self._trace.end_stage("prefill_ms")
        except ServerError as error:
            self._fill_error = error
        if self._hold:
            await self._hold.seal()

    def on_loaded(self, loaded: Loaded) -> None:
        """Releases the hold, and counts whatever the decode worker should have got and did not."""
        self._release_hold()
        if self._fill_error:
            raise self._fill_error
        if loaded.recomputed_passages:
            self._trace.fall_back("passage_missing")
        if loaded.blocks < self._expected_blocks:
            # Decode sees only that blocks never came. The fill may know why.
            is_missing = loaded.shortfall == "missing"
            self._trace.fall_back((is_missing and self._fill.failure) or loaded.shortfall)
            self._stop_fill()
            self._expect_locally(loaded.blocks)
        elif self._is_taken_over:
            self._expect_locally(loaded.blocks)
            filled = loaded.blocks - max(self.message.stored_blocks, self._cached_blocks)
            self._trace.proto.prefilled_tokens += max(filled, 0) * BLOCK_TOKENS
            self._trace.end_stage("prefill_ms")
        elif self._fill_task:
            if loaded.encoded_tiles:
                self._trace.fall_back("features_missing")
            self._trace.end_stage("prefill_ms")

    async def wait_for_report(self) -> None:
        """The last piece can reach decode before prefill's own report reaches the router."""
        if self._fill_task:
            await asyncio.wait([self._fill_task], timeout=_REPORT_SECONDS)
            self._trace.fill_unreported = not self._fill_task.done()
            if self._fill.failure in _PULL_FAILURES:
                self._trace.fall_back(self._fill.failure)

    def _release_hold(self) -> None:
        self._fill.stop_retrying()
        self._offer.close()
        if self._hold:
            self._hold.release()
            self._hold = None

    def close(self) -> None:
        self._stop_fill()
        self._release_hold()
