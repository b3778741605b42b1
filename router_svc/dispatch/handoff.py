"""Gets a prompt's KV ready for one decode worker: holds it in a store, and has it filled."""

import asyncio
import secrets

from common.kv.blocks import BLOCK_TOKENS
from common.kv.client import Hold
from kvrelay import ServerError
from kvrelay.v1 import store_pb2
from kvrelay.v1.decode_pb2 import Loaded
from router_svc.cluster.member import Member
from router_svc.dispatch.fill import FillJob

_REPORT_SECONDS = 1.0
# Causes that mean prefill computed blocks again, even though decode then got them all.
_PULL_FAILURES = ("checksum", "missing", "store_lost")


class Handoff:
    """Its steps are `open`, `on_reserved` and `on_loaded`. The last releases the hold.

    The fill runs in a task of its own, while the generation reads from its decode worker.
    """

    def __init__(self, fill: FillJob) -> None:
        self.pull_blocks = 0  # how many blocks, from the first, decode asks the store for
        self._fill, self._trace = fill, fill.trace
        self._prompt_blocks = len(fill.request.token_ids) // BLOCK_TOKENS
        self._expected_blocks = 0  # decode has had a fallback if it loads fewer
        self._min_prefill_tokens = 0
        self._hold: Hold | None = None
        self._is_fill_decided = False
        self._fill_task: asyncio.Task[None] | None = None
        self._fill_error: ServerError | None = None

    @property
    def message(self) -> store_pb2.Handoff:
        """Tells prefill and decode alike where the blocks are held."""
        return self._fill.request.handoff

    async def open(self, store: Member, hashes: list[bytes], min_prefill_tokens: int) -> None:
        """Pins what the store has of the prompt. Raises StoreError if the store is gone."""
        self._min_prefill_tokens = min_prefill_tokens
        message = self.message
        message.store_address, self._trace.proto.store_worker = store.address, store.status.id
        if not hashes:
            return
        message.request_key = secrets.token_hex(12)
        self._hold = Hold(store.store)
        with store.on_silence(self._hold.release):
            message.stored_blocks = await self._hold.open(message.request_key, hashes)
        self._trace.hold_opened(store, message.request_key)
        self.pull_blocks = self._expected_blocks = message.stored_blocks
        if self.is_worth_prefill(message.stored_blocks):
            self.pull_blocks = self._prompt_blocks

    def is_worth_prefill(self, cached_blocks: int) -> bool:
        uncached = (self._prompt_blocks - cached_blocks) * BLOCK_TOKENS
        # However few its tokens, a new image would stall a decode worker's streams.
        tiles = self._fill.request.tiles
        has_new_tile = any(tile.start >= cached_blocks * BLOCK_TOKENS for tile in tiles)
        is_long_enough = uncached >= (1 if has_new_tile else self._min_prefill_tokens)
        return is_long_enough and bool(self._fill.eligible_workers())

    async def on_reserved(self, cached_blocks: int) -> None:
        """The decode worker has pages for the prompt, so prefill's work will not be wasted.

        `cached_blocks` are those that it has itself. If they leave too little to be worth a fill,
        the hold is sealed, which tells its pull not to wait for more.
        """
        stored = self.message.stored_blocks
        if self._trace.cached_at_first is None:
            self._trace.cached_at_first = max(stored, cached_blocks) * BLOCK_TOKENS
        if self._hold is None or self._is_fill_decided or self.pull_blocks == stored:
            return
        self._is_fill_decided = True
        if self.is_worth_prefill(cached_blocks):
            self._expected_blocks = self._prompt_blocks
            self._fill_task = asyncio.create_task(self._fill_and_seal())
        else:
            await self._hold.seal()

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
            if self._fill_task:
                self._fill_task.cancel()
                self._fill_task = None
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
        if self._hold:
            self._hold.release()
            self._hold = None

    def close(self) -> None:
        if self._fill_task:
            self._fill_task.cancel()
        self._release_hold()
