"""Sizes a CPU worker's pages from its memory budget, and claims that memory at start."""

from collections.abc import Iterator

from common.engine.runner.decoder import Decoder
from common.kv.layout import BlockLayout
from common.machine.allocator import commit_memory
from common.machine.errors import StartupError
from common.machine.limits import memory_budget
from common.machine.sizes import format_size

# 16 million tokens. Only a toy model's budget reaches it, and more would only cost bookkeeping.
MOST_PAGES = 1 << 20


def page_bytes(layout: BlockLayout) -> int:
    """The native ops keep a latent twice: once laid out as keys, and once as values."""
    return layout.block_bytes * (2 if layout.kv.latent else 1)


def count_pages(kv_cache_memory: str, layout: BlockLayout, weight_bytes: int) -> int:
    budget = memory_budget(kv_cache_memory, "--kv-cache-memory", reserved=weight_bytes)
    if not (pages := budget // page_bytes(layout)):
        raise StartupError(
            f"--kv-cache-memory of {format_size(budget)} is less than one block of this model's "
            f"KV, {format_size(layout.block_bytes)}"
        )
    return min(pages, MOST_PAGES)


def commit_pages(decoder: Decoder, count: int) -> None:
    """Writes to the pages now, so that no request waits for their page faults."""

    def touch() -> Iterator[None]:
        piece_bytes = decoder.layout.piece_bytes
        step = max(1, (1 << 20) // piece_bytes)
        for first in range(0, count, step):
            pages = list(range(first, min(first + step, count)))
            zeros = bytes(len(pages) * piece_bytes)
            for layer in decoder.shard.layers:
                decoder.pages.write([layer] * len(pages), pages, zeros)
            yield

    commit_memory(touch())
