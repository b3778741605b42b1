"""Sizes a CPU worker's pages from its memory budget, and claims that memory at start."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from common.engine.core.cache_groups import block_layout, group_layers, held_pieces, tail_layouts
from common.engine.core.page_pool import PagePool, Pool
from common.engine.core.scheduler import Limits, Scheduler
from common.engine.core.tail_pages import SLACK_BLOCKS, SNAPSHOT_BLOCKS
from common.engine.core.tails import Tails, least_pages
from common.engine.runner.decoder import Capacity, Decoder
from common.kv.blocks import BLOCK_TOKENS, blocks_covering
from common.kv.layout import BlockLayout, TailLayout, WindowLayout
from common.machine.allocator import commit_memory
from common.machine.errors import StartupError
from common.machine.limits import memory_budget
from common.machine.sizes import format_size
from common.model.shards import Shard
from common.model.spec import ModelSpec

# 16 million tokens. Only a toy model's budget reaches it, and more would only cost bookkeeping.
MOST_PAGES = 1 << 20
# Memory is divided among the cache groups as sequences of this many tokens would fill it.
_TYPICAL_TOKENS = 4096


def page_bytes(layout: BlockLayout) -> int:
    """The native ops keep a latent twice: once laid out as keys, and once as values."""
    return layout.block_bytes * (2 if layout.kv.latent else 1)


def layer_bytes(spec: ModelSpec, dtype: str, tokens: int) -> list[int]:
    """What each layer keeps of a sequence of this length."""
    blocks, full, sizes = blocks_covering(tokens), block_layout(spec, dtype), [0] * len(spec.layers)
    by_group = [blocks * page_bytes(full) // full.pieces]
    by_group += (min(blocks, own.reach + 1) * own.piece_bytes for own in tail_layouts(spec, dtype))
    for layers, size in zip(group_layers(spec).values(), by_group, strict=True):
        for layer in layers:
            sizes[layer] = size
    return sizes


@dataclass(frozen=True)
class CacheSizes:
    """How many pages each tail group has, given how many the full group has.

    That is the same on every rank of a sharded worker, whichever layers it holds.
    """

    spec: ModelSpec
    dtype: str
    context: int
    step_tokens: int

    @cached_property
    def _shares(self) -> list[tuple[TailLayout, float]]:
        """Each tail group, and its pages for each of the full group's."""
        blocks = blocks_covering(min(self.context, _TYPICAL_TOKENS))
        full = block_layout(self.spec, self.dtype)

        def share(layout: TailLayout) -> float:
            as_large = full.block_bytes / layout.block_bytes  # the share for half of the memory
            if isinstance(layout, WindowLayout):
                # However small the window, many short sequences should fit.
                return min(1, max((layout.reach + 1 + SLACK_BLOCKS) / blocks, as_large / 4))
            return min(1 / SNAPSHOT_BLOCKS + 2 / blocks, as_large)

        return [(layout, share(layout)) for layout in tail_layouts(self.spec, self.dtype)]

    def tail_pages(self, pages: int) -> tuple[int, ...]:
        longest = min(self.context, pages * BLOCK_TOKENS)
        return tuple(
            max(
                math.ceil(pages * share),
                least_pages(layout, longest, min(self.step_tokens, longest)),
            )
            for layout, share in self._shares
        )

    def size(self, pages: int, shard: Shard, *, hidden_states: bool = False) -> int:
        full = block_layout(self.spec, self.dtype, shard, hidden_states=hidden_states)
        tails = zip(tail_layouts(self.spec, self.dtype, shard), self.tail_pages(pages), strict=True)
        return pages * page_bytes(full) + sum(own.block_bytes * count for own, count in tails)


def fit_pages(kv_cache_memory: str, weight_bytes: int, size: Callable[[int], int]) -> int:
    """The most that the full group can have. `size` gives all the KV's bytes for such a number."""
    budget = memory_budget(kv_cache_memory, "--kv-cache-memory", reserved=weight_bytes)
    if not (pages := bisect_right(range(1, MOST_PAGES + 1), budget, key=size)):
        raise StartupError(
            f"--kv-cache-memory of {format_size(budget)} is less than one block of this "
            f"model's KV, {format_size(size(1))}"
        )
    return pages


def paged_scheduler(
    spec: ModelSpec,
    dtype: str,
    capacity: Capacity,
    pages: int,
    limits: Limits,
    new_pool: Callable[[int], Pool] = PagePool,
) -> Scheduler:
    """One that has `pages` of the full group, and each tail group's share for that many."""
    counts = CacheSizes(spec, dtype, capacity.context, capacity.step_tokens).tail_pages(pages)
    step_tokens = min(capacity.step_tokens, capacity.context, pages * BLOCK_TOKENS)
    tails = Tails(zip(tail_layouts(spec, dtype), counts, strict=True), step_tokens)
    return Scheduler(new_pool(pages), limits, tails)


def commit_pages(decoder: Decoder) -> None:
    """Writes to the pages now, so that no request waits for their page faults."""
    counts = (decoder.capacity.pages, *decoder.capacity.tail_pages)

    def touch() -> Iterator[None]:
        by_group = zip(decoder.groups, group_layers(decoder.spec).values(), counts, strict=True)
        for (layout, memory), layers, count in by_group:
            step = max(1, (1 << 20) // layout.piece_bytes)
            for first in range(0, count, step):
                pages = list(range(first, min(first + step, count)))
                zeros = bytes(len(pages) * layout.piece_bytes)
                for piece in held_pieces(layers, decoder.shard):
                    memory.write([piece] * len(pages), pages, zeros)
                yield

    commit_memory(touch())
