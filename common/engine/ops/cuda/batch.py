"""A step's positions, block tables, sequence lengths and legs, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.core.chunk import Attending, ScheduledChunk, attending
from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.ops.cuda.device import Device
from common.engine.ops.interface import Legs
from common.kv.blocks import BLOCK_TOKENS, blocks_covering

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
    # In the window group `table` has single pages, from each sequence's block of this number on.
    first_blocks: Tensor | None = None

    @cached_property
    def key_starts(self) -> Tensor:
        return torch.nn.functional.pad(self.lengths.cumsum(0, dtype=torch.int32), (1, 0))


class BatchPlan:
    """A step's positions, block tables and lengths, computed on the host.

    The scheduler puts streams first, and they get an attention call of their own. With `window`,
    the chunks' pages are the window group's.
    """

    def __init__(self, chunks: Sequence[ScheduledChunk], causal: bool, window: int = 0) -> None:
        runs = list(attending(chunks, causal))
        self.counts, self.causal = np.array([run.tokens for run in runs]), [r.causal for r in runs]
        self.ends = self.counts + [run.start for run in runs]
        self.row_starts = row_starts = _running_sums(self.counts)
        self.rows, owners = int(row_starts[-1]), np.repeat(np.arange(len(runs)), self.counts)
        self.positions = np.arange(self.rows) + (self.ends - row_starts[1:])[owners]
        if window:
            self.first_blocks = np.maximum(self.ends - self.counts + 1 - window, 0) // BLOCK_TOKENS
            self.table = _window_table(runs, self.first_blocks, self.ends)
            entries = self.positions // BLOCK_TOKENS - self.first_blocks[owners]
        else:
            self.first_blocks = np.zeros_like(self.ends)
            self.table, entries = _wide_table(runs, self.ends), self.positions // WIDE_TOKENS
        page_tokens = BLOCK_TOKENS if window else WIDE_TOKENS
        self.slots = self.table[owners, entries] * page_tokens + self.positions % page_tokens

        partial_starts = _running_sums(self.positions // SEGMENT_TOKENS + 1)
        has_room = partial_starts[row_starts[1:]] <= MOST_PARTIALS
        self.streams = int(((self.counts <= _FEW_QUERIES) & has_room & self.causal).cumprod().sum())
        self.stream_rows = rows = int(row_starts[self.streams])
        self.stream_owners, self.partial_starts = owners[:rows], partial_starts[:rows]
        self.stream_lengths = self.positions[:rows] + 1

    def prompt_calls(self) -> list[slice]:
        """The runs after the streams, cut wherever a bidirectional tile begins or ends."""
        groups = groupby(range(self.streams, len(self.causal)), self.causal.__getitem__)
        return [slice(runs[0], runs[-1] + 1) for runs in (list(own) for _, own in groups)]


@dataclass
class DeviceBatch:
    rows: int
    positions: Tensor
    slots: Tensor  # negative for a row that only pads the step
    calls: list[Sequences]


def upload_batch(
    chunks: Sequence[ScheduledChunk], causal: bool, device: Device, window: int = 0
) -> DeviceBatch:
    plan = BatchPlan(chunks, causal, window)
    rows, owners, prompts = plan.stream_rows, plan.stream_owners, plan.prompt_calls()
    arrays = [plan.positions, plan.slots, plan.table[owners], np.arange(rows + 1)]
    arrays += plan.stream_lengths, plan.partial_starts, plan.first_blocks[owners]
    for runs in prompts:
        arrays += plan.table[runs], _running_sums(plan.counts[runs])
        arrays += plan.ends[runs], plan.first_blocks[runs]
    positions, slots, *tensors = _unpack(device.upload(_pack(arrays)), arrays)
    calls = [_streams(rows, tensors[:5], window)] if rows else []
    for runs, at in zip(prompts, range(5, len(tensors), 4), strict=True):
        own_rows = slice(int(plan.row_starts[runs.start]), int(plan.row_starts[runs.stop]))
        kind = own_rows, plan.causal[runs.start], int(plan.counts[runs].max())
        table, query_starts, lengths, firsts = tensors[at : at + 4]
        calls += [Sequences(*kind, table, query_starts, lengths, None, firsts if window else None)]
    return DeviceBatch(plan.rows, positions, slots, calls)


def _streams(rows: int, tensors: Sequence[Tensor], window: int) -> Sequences:
    return Sequences(slice(0, rows), True, 1, *tensors[: 5 if window else 4])


class PaddedBatch(DeviceBatch):
    """A batch of streams, padded to `rows`, in memory that never moves, as a CUDA graph needs."""

    def __init__(self, rows: int, context: int, device: Device, window: int = 0) -> None:
        self.rows, self._width, self._device = rows, -(-context // WIDE_TOKENS), device
        if window:
            self._width = blocks_covering(min(window + _FEW_QUERIES, context)) + 1
        arrays = self._padding()
        self._packed = device.upload(_pack(arrays))
        self.positions, self.slots, *tensors = _unpack(self._packed, arrays)
        self.calls = [_streams(rows, tensors, window)]

    def _padding(self) -> list[Ints]:
        positions, slots, *by_sequence = np.zeros((5, self.rows), np.int32)
        table = np.zeros((self.rows, self._width), np.int32)
        return [positions, slots - 1, table, np.arange(self.rows + 1), *by_sequence]

    def fill(self, plan: BatchPlan) -> None:
        positions, slots, table, _, lengths, partial_starts, firsts = arrays = self._padding()
        used, owners = slice(plan.rows), plan.stream_owners
        positions[used], slots[used] = plan.positions, plan.slots
        table[used, : plan.table.shape[1]] = plan.table[owners]
        lengths[used], firsts[used] = plan.stream_lengths, plan.first_blocks[owners]
        partial_starts[used] = plan.partial_starts
        self._packed.copy_(self._device.upload(_pack(arrays)))


@dataclass
class DeviceLegs:
    """The tensors are int32."""

    rows: int
    sequences: int
    longest: int  # the most rows in a leg; it only tunes the kernels
    starts: Tensor  # running sums of the sequences' counts of legs
    legs: Tensor  # [leg][first row, rows, source page, target page]


def _leg_arrays(legs: Legs) -> list[Ints]:
    starts = _running_sums(np.array([len(own) for own in legs]))
    return [starts, np.array([leg for own in legs for leg in own], np.int32).reshape(-1, 4)]


def upload_legs(legs: Legs, device: Device) -> DeviceLegs:
    arrays = _leg_arrays(legs)
    counts = arrays[1][:, 1]
    sizes = int(counts.sum()), len(legs), int(counts.max(initial=0))
    return DeviceLegs(*sizes, *_unpack(device.upload(_pack(arrays)), arrays))


class PaddedLegs(DeviceLegs):
    """The legs of a `PaddedBatch`. The sequences that pad it have none."""

    def __init__(self, rows: int, device: Device) -> None:
        self.rows, self.sequences, self.longest, self._device = rows, rows, 1, device
        self._packed = device.upload(_pack(arrays := self._padded([])))
        self.starts, self.legs = _unpack(self._packed, arrays)

    def _padded(self, legs: Legs) -> list[Ints]:
        starts, used = _leg_arrays(legs + [[]] * (self.sequences - len(legs)))
        return [starts, np.concatenate([used, np.zeros((self.sequences - len(used), 4), np.int32)])]

    def fill(self, legs: Legs) -> None:
        self._packed.copy_(self._device.upload(_pack(self._padded(legs))))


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


def _wide_table(runs: Sequence[Attending], ends: Ints) -> NDArray[np.int32]:
    table = np.zeros((len(runs), -(-ends.max() // WIDE_TOKENS)), np.int32)
    for row, run, end in zip(table, runs, ends.tolist(), strict=True):
        last = blocks_covering(end) - 1
        firsts = run.pages[: last + 1 : WIDE_PAGES]
        if firsts[-1] % WIDE_PAGES or run.pages[last] != firsts[-1] + last % WIDE_PAGES:
            raise ValueError("a sequence's pages must be whole wide pages")
        row[: len(firsts)] = firsts
    return table // WIDE_PAGES


def _window_table(runs: Sequence[Attending], firsts: Ints, ends: Ints) -> NDArray[np.int32]:
    counts = -(-ends // BLOCK_TOKENS) - firsts
    table = np.zeros((len(runs), counts.max()), np.int32)
    for row, run, first, count in zip(table, runs, firsts.tolist(), counts.tolist(), strict=True):
        row[:count] = run.pages[first : first + count]
    return table
