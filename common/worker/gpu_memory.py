"""Sizes a GPU worker's pages from the memory that its largest steps leave."""

from bisect import bisect_right
from dataclasses import replace

import numpy as np

from common.cluster.settings import EngineSettings
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import LogitAdjustments, SamplingParams
from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.gpu.graphs import GraphDecoder
from common.engine.ops.cuda.device import Memory
from common.engine.ops.cuda.ops import CudaOps
from common.engine.ops.cuda.transfers import Planes
from common.engine.runner.decoder import Decoder
from common.engine.runner.memory import CacheSizes
from common.machine.errors import StartupError
from common.machine.sizes import format_size, parse_size

_MARGIN = 0.05  # of what is free, for the allocator's gaps and for kernels yet to be loaded
_GROUP_WORKING_SHARE = 0.05  # of the card


def size_pages(decoder: Decoder, settings: EngineSettings, most: int) -> int:
    """Grows the decoder's one wide page to all that fit, and returns how many pages that is.

    Each tail group grows to its share for that many.
    """
    ops, capacity = decoder.ops, decoder.capacity
    assert isinstance(ops, CudaOps)
    groups = [own for own in decoder.own_pages.values() if isinstance(own, Planes)]
    sizes = CacheSizes(decoder.spec, ops.kv_dtype, capacity.context, capacity.step_tokens)

    def counts_for(pages: int) -> list[tuple[Planes, int]]:
        return list(zip(groups, (pages, *sizes.tail_pages(pages)), strict=True))

    def bytes_for(pages: int) -> int:
        return sum(group.bytes_for(count) for group, count in counts_for(pages))

    memory = ops.device.memory()
    if isinstance(decoder, GraphDecoder):
        rehearse(decoder)
        memory = ops.device.memory()
        decoder.working_bytes = memory.working
    else:  # a rank cannot run a step before its group has formed
        memory = memory._replace(working=int(_GROUP_WORKING_SHARE * memory.total))
    budget = kv_budget(memory, settings.kv_cache_memory, settings.gpu_memory_utilization)
    choices = range(WIDE_PAGES, most + 1, WIDE_PAGES)
    if not (pages := WIDE_PAGES * bisect_right(choices, budget, key=bytes_for)):
        raise StartupError(
            f"{format_size(max(budget, 0))} is left for KV, and {WIDE_TOKENS} tokens need "
            f"{format_size(bytes_for(WIDE_PAGES))}; raise --kv-cache-memory or "
            "--gpu-memory-utilization, or lower --max-num-batched-tokens or --max-num-seqs"
        )
    for group, count in counts_for(pages):
        group.resize(count)
    decoder.capacity = replace(capacity, pages=pages, tail_pages=sizes.tail_pages(pages))
    return pages


def kv_budget(memory: Memory, setting: str, utilization: float) -> int:
    room = int((1 - _MARGIN) * memory.free) - memory.working
    if setting == "auto":
        return min(room, int(utilization * memory.total) - memory.held - memory.working)
    try:
        size = parse_size(setting)
    except ValueError as error:
        raise StartupError(f"--kv-cache-memory: {error}") from None
    if size > room:
        raise StartupError(
            f"--kv-cache-memory asks for {format_size(size)}, but only "
            f"{format_size(max(room, 0))} of the GPU's memory is left; lower it"
        )
    return size


def rehearse(decoder: Decoder) -> None:
    """Runs the longest chunk and then the most streams, to learn the peak memory of a step.

    One wide page will do for them, since a step needs no more memory after a longer context.
    """
    capacity = decoder.capacity
    context, vocabulary = capacity.context, decoder.spec.vocab_size
    chunk, streams = (min(capacity.step_tokens, most) for most in (context, capacity.sequences))
    pages = list(range(WIDE_PAGES)) * -(-chunk // WIDE_TOKENS)
    stream = ScheduledChunk([0], 0, pages, 1)
    adjustments = LogitAdjustments(
        [(0, 1.0)], np.zeros(2, np.int32), 1, 1.1, 1, 1, b"\xff" * vocabulary
    )
    costliest = SamplingParams(
        temperature=1.0, top_p=0.9, top_logprobs=1, adjustments=adjustments, processed=True
    )
    longest = ScheduledChunk([0] * chunk, 0, pages, 1, adapter=decoder.adapters.blank())
    for chunks in ([longest], [stream] * streams):
        decoder.queue(chunks)
        decoder.sample([costliest] * len(chunks))
