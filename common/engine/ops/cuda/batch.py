"""A step's positions, block tables, sequence lengths and legs, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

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
        self._owners, self._partial_starts = owners[:rows], partial_starts[:rows]
        self._lengths = self.positions[:rows] + 1

    def stream_arrays(self) -> list[Ints]:
        """In the order of their fields in `Sequences`."""
        table, firsts = self.table[self._owners], self.first_blocks[self._owners]
        return [table, np.arange(self.stream_rows + 1), self._lengths, self._partial_starts, firsts]

    def prompt_arrays(self, runs: slice, first_row: int) -> list[Ints]:
        """As `stream_arrays`, for a call whose rows begin at `first_row`."""
        starts = self.row_starts[runs.start :][: len(self.ends[runs]) + 1] - first_row
        return [self.table[runs], starts, self.ends[runs], self.first_blocks[runs]]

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
    stored_pages: frozenset[int] | None = None  # those that `slots` are in; None in a graph


def upload_batch(
    chunks: Sequence[ScheduledChunk], causal: bool, device: Device, window: int = 0
) -> DeviceBatch:
    plan = BatchPlan(chunks, causal, window)
    prompts = [(runs, int(plan.row_starts[runs.start])) for runs in plan.prompt_calls()]
    arrays = [plan.positions, plan.slots, *plan.stream_arrays()]
    arrays += (array for runs, first in prompts for array in plan.prompt_arrays(runs, first))
    positions, slots, *tensors = _unpack(device.upload(_pack(arrays)), arrays)
    calls = [_streams(plan.stream_rows, tensors[:5], window)] if plan.streams else []
    for (runs, first), at in zip(prompts, range(5, len(tensors), 4), strict=True):
        rows, most = slice(first, int(plan.row_starts[runs.stop])), int(plan.counts[runs].max())
        calls.append(_prompts(rows, plan.causal[runs.start], most, tensors[at : at + 4], window))
    pages = frozenset((plan.slots // BLOCK_TOKENS).tolist())
    return DeviceBatch(plan.rows, positions, slots, calls, pages)


def _streams(rows: int, tensors: Sequence[Tensor], window: int) -> Sequences:
    return Sequences(slice(0, rows), True, 1, *tensors[: 5 if window else 4])


def _prompts(
    rows: slice, causal: bool, most: int, tensors: Sequence[Tensor], window: int
) -> Sequences:
    table, starts, lengths, firsts = tensors
    return Sequences(rows, causal, most, table, starts, lengths, None, firsts if window else None)


class Room(NamedTuple):
    """The largest step that a CUDA graph takes."""

    rows: int
    streams: int  # counted in tokens
    prompts: int = 0

    def holds(self, plan: BatchPlan) -> bool:
        prompts = plan.causal[plan.streams :]
        fits = plan.rows <= self.rows and plan.stream_rows <= self.streams
        return fits and len(prompts) <= self.prompts and all(prompts)


class PaddedBatch(DeviceBatch):
    """A batch in memory that never moves, as a CUDA graph needs. Unused sequences are empty.

    The prompts' call comes second and spans all rows, since the streams' call writes to all of its
    own rows, used or not.
    """

    def __init__(self, room: Room, context: int, device: Device, window: int = 0) -> None:
        self.rows, self._room, self._device = room.rows, room, device
        self._width = -(-context // WIDE_TOKENS)
        if window:
            longest = room.rows if room.prompts else _FEW_QUERIES
            self._width = blocks_covering(min(window + longest, context)) + 1
        arrays = self._padding()
        self._packed = device.upload(_pack(arrays))
        self.positions, self.slots, *tensors = _unpack(self._packed, arrays)
        self.calls = [_streams(room.streams, tensors[:5], window)]
        if room.prompts:
            self.calls.append(_prompts(slice(0, room.rows), True, room.rows, tensors[5:], window))

    def _padding(self) -> list[Ints]:
        (rows, streams, prompts), zeros = self._room, partial(np.zeros, dtype=np.int32)
        arrays: list[Ints] = [zeros(rows), zeros(rows) - 1]
        arrays += zeros((streams, self._width)), np.arange(streams + 1), *zeros((3, streams))
        return [*arrays, zeros((prompts, self._width)), zeros(prompts + 1), *zeros((2, prompts))]

    def fill(self, plan: BatchPlan) -> None:
        arrays, runs = self._padding(), slice(plan.streams, None)
        arrays[-3][:] = plan.rows  # where the unused prompts' queries start and end
        used = [plan.positions, plan.slots, *plan.stream_arrays(), *plan.prompt_arrays(runs, 0)]
        for array, values in zip(arrays, used, strict=True):
            array[tuple(map(slice, values.shape))] = values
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

    def __init__(self, room: Room, device: Device) -> None:
        self.rows, self.sequences, self._device = room.rows, room.streams + room.prompts, device
        self.longest = room.rows if room.prompts else 1
        self._packed = device.upload(_pack(arrays := self._padded([])))
        self.starts, self.legs = _unpack(self._packed, arrays)

    def _padded(self, legs: Legs) -> list[Ints]:
        starts, used = _leg_arrays(legs + [[]] * (self.sequences - len(legs)))
        return [starts, np.concatenate([used, np.zeros((self.rows - len(used), 4), np.int32)])]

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
