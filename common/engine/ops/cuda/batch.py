"""A step's positions, block tables and sequence lengths, on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.ops.cuda.device import Device
from common.engine.ops.interface import Span
from common.engine.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.kv.blocks import blocks_covering

SEGMENT_TOKENS = 1024  # part of the arithmetic: another size gives other bits
MOST_PARTIALS = 2048  # segments of all the streams in a step; further streams pass for prompts
_FEW_QUERIES = 16  # a stream's, with its drafts

Ints = NDArray[Any]


@dataclass
class Sequences:
    """The sequences of one call of attention, whose queries are their last tokens.

    Each of a stream's tokens is a sequence of its own. The tensors are int32.
    """

    rows: slice  # of the step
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
    """The same on the host. The scheduler puts streams first, and they get a call of their own."""

    def __init__(self, spans: Sequence[Span], causal: bool) -> None:
        self.counts = np.array([len(span.tokens) for span in spans])
        self.ends = self.counts + [span.start for span in spans]
        self.table, row_starts = _block_table(spans, self.ends), _running_sums(self.counts)
        self.rows = int(row_starts[-1])
        owners = np.repeat(np.arange(len(spans)), self.counts)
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


def upload_batch(spans: Sequence[Span], causal: bool, device: Device) -> DeviceBatch:
    plan = BatchPlan(spans, causal)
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
    """Up to so many rows of streams, in memory that never moves, as a CUDA graph needs."""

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
        own = slice(plan.rows)
        positions[own], slots[own], lengths[own] = plan.positions, plan.slots, plan.positions + 1
        table[own, : plan.table.shape[1]] = plan.stream_table
        partial_starts[own] = plan.partial_starts
        self._packed.copy_(self._device.upload(_pack(arrays)))


def _offsets(arrays: Sequence[Ints]) -> list[int]:
    """Each is a multiple of 16 bytes, or Triton would compile a kernel for each alignment."""
    offsets: list[int] = _running_sums(np.array([-(-own.size // 4) * 4 for own in arrays])).tolist()
    return offsets


def _pack(arrays: Sequence[Ints]) -> NDArray[np.int32]:
    """So that one copy takes them all to the device."""
    *offsets, size = _offsets(arrays)
    packed = np.zeros(size, np.int32)
    for own, offset in zip(arrays, offsets, strict=True):
        packed[offset : offset + own.size] = own.ravel()
    return packed


def _unpack(packed: Tensor, arrays: Sequence[Ints]) -> list[Tensor]:
    pairs = zip(arrays, _offsets(arrays), strict=False)
    return [packed[offset : offset + own.size].view(own.shape) for own, offset in pairs]


def _running_sums(counts: Ints) -> NDArray[np.int32]:
    sums = np.zeros(len(counts) + 1, np.int32)
    sums[1:] = counts.cumsum()
    return sums


def _block_table(spans: Sequence[Span], ends: Ints) -> NDArray[np.int32]:
    table = np.zeros((len(spans), -(-ends.max() // WIDE_TOKENS)), np.int32)
    for row, span, end in zip(table, spans, ends.tolist(), strict=True):
        last = blocks_covering(end) - 1
        firsts = span.pages[: last + 1 : WIDE_PAGES]
        if firsts[-1] % WIDE_PAGES or span.pages[last] != firsts[-1] + last % WIDE_PAGES:
            raise ValueError("a sequence's pages must be whole wide pages")
        row[: len(firsts)] = firsts
    return table // WIDE_PAGES
