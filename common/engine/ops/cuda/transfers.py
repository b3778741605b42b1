"""What pages of every kind do on the device: they go to and from the wire's layout."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor

from common.engine.ops import has_native_ops
from common.engine.ops.cuda.device import Device, Event
from common.kv.layout import KvLayout, StateLayout
from common.kv.pieces import CHECKSUM_BYTES, MAX_COPY_BYTES, Grid

if TYPE_CHECKING:
    from common.engine.ops._native import StagedPieces

T = TypeVar("T")

# One core copies and checksums far less than the bus carries, so a copy is shared among several.
_THREAD_BYTES = 2 << 20
_copiers = ThreadPoolExecutor(MAX_COPY_BYTES // _THREAD_BYTES, "kv-staging")


class Planes(ABC):
    """A cache group's pages, in tensors called planes: [layer][page][the rest].

    Transfers use preallocated buffers, so that they never run out of memory, and the side stream,
    so that they never wait for the layer being computed.
    """

    layout: KvLayout | StateLayout
    _run = 1  # pages are allocated in runs of this many

    def __init__(self, count: int, device: Device) -> None:
        self._device, piece_bytes = device, self.layout.piece_bytes
        # For each layer, the event that follows its writes up to the last `CudaOps.run`. A transfer
        # of that layer waits for it.
        self.stored: dict[int, Event] = {}
        # For each run of pages, the event that ends the last step queued ahead to write to it.
        self._stored_ahead: dict[int, Event] = {}

        self._lock, pieces = threading.Lock(), max(1, MAX_COPY_BYTES // piece_bytes)
        self._host = device.staging((pieces, piece_bytes), torch.uint8)
        self._host_places = device.staging((pieces,), torch.int64)
        self._wire = torch.empty_like(self._host, device=device.where)
        self._places = torch.empty_like(self._host_places, device=device.where)
        self._gathered = self._new_planes(pieces)
        self._wire_planes = self._planes_of(self._wire)
        self.resize(count)

    @abstractmethod
    def _new_planes(self, *outer: int) -> list[Tensor]: ...

    @abstractmethod
    def _planes_of(self, wire: Tensor) -> list[Tensor]:
        """Views of these pieces' bytes, in the planes' shapes."""

    def bytes_for(self, count: int) -> int:
        return -(-count // self._run) * self._run * self.layout.block_bytes

    def resize(self, count: int) -> None:
        """Reallocates `count` pages, rounded up to whole runs. Their contents are lost."""
        self.count = -(-count // self._run) * self._run
        self._planes = self._new_planes(self.layout.pieces, self.count)
        self._device.record_event().synchronize()

    def note_step_ahead(self, pages: Iterable[int]) -> None:
        """Notes that a step queued ahead writes to these pages.

        Their sequences may end before that step does, so a `write` for a page's next owner must
        wait for the step.
        """
        runs = (page // self._run for page in pages)
        self._stored_ahead.update(dict.fromkeys(runs, self._device.record_event()))

    def read(self, layers: list[int], pages: list[int]) -> bytes:
        parts = []
        with self._lock:
            for part in self._parts(len(layers)):
                self._download(layers[part], pages[part])
                parts.append(self._host.numpy()[: len(layers[part])].tobytes())
        return b"".join(parts)

    def write(self, layers: list[int], pages: list[int], data: bytes) -> None:
        pieces = np.frombuffer(data, np.uint8).reshape(len(layers), self.layout.piece_bytes)
        with self._lock:
            for part in self._parts(len(layers)):
                self._host.numpy()[: len(layers[part])] = pieces[part]
                self._upload(layers[part], pages[part])

    def can_copy(self) -> bool:
        if not has_native_ops():
            return False
        from common.engine.ops._native import MIN_CHECKSUM_BYTES

        return self.layout.piece_bytes >= MIN_CHECKSUM_BYTES

    def copy_out(
        self,
        first_layer: int,
        layers: int,
        pages: Sequence[int],
        seeds: Sequence[int],
        offsets: Sequence[int],
        memory: memoryview,
    ) -> bytes:
        """As ChecksummingPages has it. The pinned buffer has room for any one copy."""
        with self._lock:
            self._download(*Grid(pages, range(first_layer, first_layer + layers)).each_piece())
            staged, places = self._staged(first_layer, layers), range(len(pages))

            def copy(own: slice) -> bytes:
                where = places[own], seeds[own], offsets[own]
                return staged.copy_out(first_layer, layers, *where, memory)

            return b"".join(self._share_out(copy, len(pages), layers))

    def copy_in(
        self,
        first_layer: int,
        layers: int,
        pages: Sequence[int],
        seeds: Sequence[int],
        offsets: Sequence[int],
        memory: memoryview,
        checksums: bytes,
    ) -> list[int]:
        with self._lock:
            staged, places = self._staged(first_layer, layers), range(len(pages))

            def copy(own: slice) -> list[int]:
                where, size = (places[own], seeds[own], offsets[own]), CHECKSUM_BYTES * layers
                expected = checksums[own.start * size : own.stop * size]
                found = staged.copy_in(first_layer, layers, *where, memory, expected)
                return [own.start + at for at in found]

            corrupt = list(chain(*self._share_out(copy, len(pages), layers)))
            if corrupt:  # the sound blocks close up
                sound = np.delete(places, corrupt)
                runs = self._host.numpy()[: len(pages) * layers].reshape(len(pages), -1)
                runs[: len(sound)], pages = runs[sound], [pages[at] for at in sound]
            if pages:
                self._upload(*Grid(pages, range(first_layer, first_layer + layers)).each_piece())
        return corrupt

    def _share_out(self, copy: Callable[[slice], T], blocks: int, layers: int) -> list[T]:
        """Calls `copy` on runs of the blocks, on several threads, and waits for them all."""
        step = -(-_THREAD_BYTES // (layers * self.layout.piece_bytes))
        if blocks <= step:
            return [copy(slice(0, blocks))]
        runs = [_copiers.submit(copy, slice(at, at + step)) for at in range(0, blocks, step)]
        wait(runs)
        return [run.result() for run in runs]

    def _staged(self, first_layer: int, layers: int) -> "StagedPieces":
        from common.engine.ops._native import StagedPieces

        memory = self._host.numpy().reshape(-1)
        return StagedPieces(memory, self.layout.piece_bytes, first_layer, layers)

    def _download(self, layers: list[int], pages: list[int]) -> None:
        """Brings these pieces to the start of the pinned buffer."""
        count = len(layers)
        with self._transfer(layers, pages) as places:
            for plane, gathered, wire in zip(
                self._planes, self._gathered, self._wire_planes, strict=True
            ):
                torch.index_select(plane.flatten(0, 1), 0, places, out=gathered[:count])
                wire[:count].copy_(gathered[:count])
            self._host[:count].copy_(self._wire[:count], non_blocking=True)

    def _upload(self, layers: list[int], pages: list[int]) -> None:
        """Stores the pieces that are at the start of the pinned buffer."""
        count, ahead = len(layers), {self._stored_ahead.get(page // self._run) for page in pages}
        with self._transfer(layers, pages, ahead) as places:
            self._wire[:count].copy_(self._host[:count], non_blocking=True)
            for plane, wire in zip(self._planes, self._wire_planes, strict=True):
                plane.flatten(0, 1).index_copy_(0, places, wire[:count])

    def _parts(self, pieces: int) -> Iterator[slice]:
        room = len(self._host)
        return (slice(first, first + room) for first in range(0, pieces, room))

    @contextmanager
    def _transfer(
        self, layers: list[int], pages: list[int], after: Iterable[Event | None] = ()
    ) -> Iterator[Tensor]:
        """Enters the side stream, and yields the pieces' indices in a flattened plane.

        The stream first waits for the events in `after` and for these layers' events. Writes wait
        as reads do, since an abandoned step may still be storing in their pages.
        """
        # numpy checks the bounds here, since on a GPU an index out of range would end the process.
        places = np.ravel_multi_index((layers, pages), (self.layout.pieces, self.count))
        count = len(places)
        self._host_places.numpy()[:count] = places
        with self._device.on_side_stream(
            filter(None, [*after, *map(self.stored.get, set(layers))])
        ):
            yield self._places[:count].copy_(self._host_places[:count], non_blocking=True)
