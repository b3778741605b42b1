"""A step's positions, block tables and sequence lengths, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.ops.cuda.device import Device
from common.kv.blocks import blocks_covering

SEGMENT_TOKENS = 1024  # keys in a softmax segment; another size gives other bits
# The most partial results, one for each segment of each stream token, that a step has room for.
# Streams beyond this limit are attended as prompts are.
MOST_PARTIALS = 2048
_FEW_QUERIES = 16  # a chunk of up to this many tokens counts as a stream with its draft tokens

Ints = NDArray[Any]


@dataclass
class Sequences:
    """The sequences of one call of attention, whose queries are their last tokens.

    Each of a stream's tokens is a sequence of its own. The tensors are int32.
    """

    rows: slice  # which of the step's rows these sequences are
    causal: bool
    most_queries: int
    table: Tensor  # [sequence][wide page], padded with zeros
    query_starts: Tensor  # running sums of the counts of queries, from 0
    lengths: Tensor
    partial_starts: Tensor | None = None  # for streams, running sums of the counts of segments

    @cached_property
    def key_starts(self) -> Tensor:
        return torch.nn.functional.pad(self.lengths.cumsum(0, dtype=torch.int32), (1, 0))


class BatchPlan:
    """A step's positions, block tables and lengths, computed on the host.

    The scheduler puts streams first, and they get an attention call of their own.
    """

    def __init__(self, chunks: Sequence[ScheduledChunk], causal: bool) -> None:
        self.counts = np.array([len(chunk.tokens) for chunk in chunks])
        self.ends = self.counts + [chunk.start for chunk in chunks]
        self.table, row_starts = _block_table(chunks, self.ends), _running_sums(self.counts)
        self.rows = int(row_starts[-1])
        owners = np.repeat(np.arange(len(chunks)), self.counts)
        self.positions = np.arange(self.rows) + (self.ends - row_starts[1:])[owners]
        wide_pages = self.table[owners, self.positions // WIDE_TOKENS]
        self.slots = wide_pages * WIDE_TOKENS + self.positions % WIDE_TOKENS

        partial_starts = _running_sums(self.positions // SEGMENT_TOKENS + 1)
        is_stream = (self.counts <= _FEW_QUERIES) & (
            partial_starts[row_starts[1:]] <= MOST_PARTIALS
        )
        self.streams = int(is_stream.cumprod().sum()) if causal else 0
        self.stream_rows = int(row_starts[self.streams])
        self.stream_table = self.table[owners[: self.stream_rows]]
        self.partial_starts = partial_starts[: self.stream_rows]


@dataclass
class DeviceBatch:
    rows: int
    positions: Tensor
    slots: Tensor  # negative for a row that only pads the step
    calls: list[Sequences]


def upload_batch(chunks: Sequence[ScheduledChunk], causal: bool, device: Device) -> DeviceBatch:
    plan = BatchPlan(chunks, causal)
    rows, prompts = plan.stream_rows, slice(plan.streams, None)
    streams = plan.stream_table, np.arange(rows + 1), plan.positions[:rows] + 1, plan.partial_starts
    others = plan.table[prompts], _running_sums(plan.counts[prompts]), plan.ends[prompts]
    arrays = [plan.positions, plan.slots, *streams, *others]
    positions, slots, *tensors = _unpack(device.upload(_pack(arrays)), arrays)
    calls = [Sequences(slice(0, rows), causal, 1, *tensors[:4])] if rows else []
    if rows < plan.rows:
        most = int(plan.counts[prompts].max())
        calls.append(Sequences(slice(rows, plan.rows), causal, most, *tensors[4:]))
    return DeviceBatch(plan.rows, positions, slots, calls)


class PaddedBatch(DeviceBatch):
    """A batch of streams, padded to `rows`, in memory that never moves, as a CUDA graph needs."""

    def __init__(self, rows: int, context: int, device: Device) -> None:
        self.rows, self._width, self._device = rows, -(-context // WIDE_TOKENS), device
        arrays = self._padding()
        self._packed = device.upload(_pack(arrays))
        self.positions, self.slots, *tensors = _unpack(self._packed, arrays)
        self.calls = [Sequences(slice(0, rows), True, 1, *tensors)]

    def _padding(self) -> list[Ints]:
        positions, slots, lengths, partial_starts = np.zeros((4, self.rows), np.int32)
        table = np.zeros((self.rows, self._width), np.int32)
        return [positions, slots - 1, table, np.arange(self.rows + 1), lengths, partial_starts]

    def fill(self, plan: BatchPlan) -> None:
        positions, slots, table, _, lengths, partial_starts = arrays = self._padding()
        used = slice(plan.rows)
        positions[used], slots[used], lengths[used] = plan.positions, plan.slots, plan.positions + 1
        table[used, : plan.table.shape[1]] = plan.stream_table
        partial_starts[used] = plan.partial_starts
        self._packed.copy_(self._device.upload(_pack(arrays)))


def _offsets(arrays: Sequence[Ints]) -> list[int]:
    """Where each array starts in the packed buffer, followed by the buffer's size.

    Every offset is a multiple of 16 bytes, or Triton would compile a kernel for each alignment.
    """
    offsets: list[int] = _running_sums(
        np.array([-(-array.size // 4) * 4 for array in arrays])
    ).tolist()
    return offsets


def _pack(arrays: Sequence[Ints]) -> NDArray[np.int32]:
    """Joins the arrays in one buffer, so that a single copy takes them all to the device."""
    *offsets, size = _offsets(arrays)
    packed = np.zeros(size, np.int32)
    for array, offset in zip(arrays, offsets, strict=True):
        packed[offset : offset + array.size] = array.ravel()
    return packed


def _unpack(packed: Tensor, arrays: Sequence[Ints]) -> list[Tensor]:
    pairs = zip(arrays, _offsets(arrays), strict=False)
    return [packed[offset : offset + array.size].view(array.shape) for array, offset in pairs]


def _running_sums(counts: Ints) -> NDArray[np.int32]:
    sums = np.zeros(len(counts) + 1, np.int32)
    sums[1:] = counts.cumsum()
    return sums


def _block_table(chunks: Sequence[ScheduledChunk], ends: Ints) -> NDArray[np.int32]:
    table = np.zeros((len(chunks), -(-ends.max() // WIDE_TOKENS)), np.int32)
    for row, chunk, end in zip(table, chunks, ends.tolist(), strict=True):
        last = blocks_covering(end) - 1
        firsts = chunk.pages[: last + 1 : WIDE_PAGES]
        if firsts[-1] % WIDE_PAGES or chunk.pages[last] != firsts[-1] + last % WIDE_PAGES:
            raise ValueError("a sequence's pages must be whole wide pages")
        row[: len(firsts)] = firsts
    return table // WIDE_PAGES
