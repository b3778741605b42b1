"""What pages of every kind do on the device: they go to and from the wire's layout."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.ops import has_native_ops
from common.engine.ops.cuda.device import Device, Event
from common.kv.layout import KvLayout, StateLayout
from common.kv.pieces import MAX_COPY_BYTES, MAX_SOURCE_BYTES, Grid
from common.machine.limits import usable_cores

if TYPE_CHECKING:
    from common.engine.ops._native import Copiers, StagedPieces

_MOST_COPIERS = 6
# Uploads that may be under way at once. On a card that another process is using, their kernels
# wait for this one's turn.
_UPLOADS = 4

# Layers with queued writes that have no event yet, and the pages written, or None for any.
Unrecorded = dict[tuple["Planes", int], frozenset[int] | None]


class Stored(NamedTuple):
    """A layer's last writes."""

    ended: Event
    pages: frozenset[int] | None  # None stands for any

    def touches(self, pages: list[int]) -> bool:
        return self.pages is None or not self.pages.isdisjoint(pages)


@cache
def _copiers() -> "Copiers":
    from common.engine.ops._native import Copiers

    return Copiers(max(1, min(_MOST_COPIERS, usable_cores() // 2)))


def _in_words(values: Tensor) -> Tensor:
    """The same memory in wider elements if they fit, since torch moves one element at a time."""
    fits = values.shape[-1] * values.element_size() % torch.int64.itemsize == 0
    return values.view(torch.int64) if fits else values


class _Buffer:
    """One copy's pieces in the wire's layout, and their places, on the host and on the device."""

    def __init__(
        self,
        piece_bytes: int,
        planes_of: Callable[[Tensor], list[Tensor]],
        device: Device,
        size: int,
    ) -> None:
        pieces = max(1, size // piece_bytes)
        self.host = device.staging((pieces, piece_bytes), torch.uint8)
        self.wire = torch.empty_like(self.host, device=device.where)
        self.planes = list(map(_in_words, planes_of(self.wire)))
        self._host_places = device.staging((pieces,), torch.int64)
        self._places = torch.empty_like(self._host_places, device=device.where)
        self.released: Event = device.record_event()

    def parts(self, pieces: int) -> Iterator[slice]:
        room = len(self.host)
        return (slice(first, first + room) for first in range(0, pieces, room))

    def staged(self) -> "StagedPieces":
        from common.engine.ops._native import StagedPieces

        return StagedPieces(self.host.numpy().reshape(-1), self.host.shape[1], _copiers())

    def upload_places(self, places: NDArray[np.intp]) -> Tensor:
        count = len(places)
        self._host_places.numpy()[:count] = places
        return self._places[:count].copy_(self._host_places[:count], non_blocking=True)


class Planes(ABC):
    """A cache group's pages, in tensors called planes: [layer][page][the rest].

    Transfers use preallocated buffers, so that they never run out of memory, and the side stream,
    so that they never wait for a step that writes to other pages.
    """

    layout: KvLayout | StateLayout
    _run = 1  # pages are allocated in runs of this many

    def __init__(self, count: int, device: Device) -> None:
        self._device = device
        # Each layer's writes up to the last `CudaOps.run`. Transfers of those pages wait for them.
        self.stored: dict[int, Stored] = {}
        # For each run of pages, the event that ends the last step queued ahead to write to it.
        self._stored_ahead: dict[int, Event] = {}

        buffer = partial(_Buffer, self.layout.piece_bytes, self._planes_of, device)
        self._outgoing, self._reading = buffer(MAX_SOURCE_BYTES), threading.Lock()
        self._incoming = deque(buffer(MAX_COPY_BYTES) for _ in range(_UPLOADS))
        self._writing = threading.Lock()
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
        self._by_piece = [_in_words(plane.flatten(0, 1)) for plane in self._planes]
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
        with self._reading:
            for part in self._outgoing.parts(len(layers)):
                self._download(layers[part], pages[part])
                parts.append(self._outgoing.host.numpy()[: len(layers[part])].tobytes())
        return b"".join(parts)

    def write(self, layers: list[int], pages: list[int], data: bytes) -> None:
        pieces = np.frombuffer(data, np.uint8).reshape(len(layers), self.layout.piece_bytes)
        with self._writing:
            for part in self._incoming[0].parts(len(layers)):
                buffer = self._free_buffer()
                buffer.host.numpy()[: len(layers[part])] = pieces[part]
                self._upload(buffer, layers[part], pages[part])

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
        """As ChecksummingPages has it. A buffer has room for any one copy."""
        grid, places = Grid(pages, range(first_layer, first_layer + layers)), range(len(pages))
        with self._reading:
            self._download(*grid.each_piece())
            staged = self._outgoing.staged()
            return staged.copy_out(first_layer, layers, places, seeds, offsets, memory)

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
        with self._writing:
            buffer, places = self._free_buffer(), range(len(pages))
            where = first_layer, layers, places, seeds, offsets, memory
            if corrupt := buffer.staged().copy_in(*where, checksums):  # the sound blocks close up
                sound = np.delete(places, corrupt)
                runs = buffer.host.numpy()[: len(pages) * layers].reshape(len(pages), -1)
                runs[: len(sound)], pages = runs[sound], [pages[at] for at in sound]
            if pages:
                grid = Grid(pages, range(first_layer, first_layer + layers))
                self._upload(buffer, *grid.each_piece())
        return corrupt

    def _free_buffer(self) -> _Buffer:
        self._incoming.rotate()
        self._incoming[0].released.synchronize()
        return self._incoming[0]

    def _download(self, layers: list[int], pages: list[int]) -> None:
        """Brings these pieces to the start of the outgoing buffer."""
        buffer, count = self._outgoing, len(layers)
        with self._device.on_side_stream(self._writes_to(layers, pages)):
            places = buffer.upload_places(self._places(layers, pages))
            for plane, wire in zip(self._by_piece, buffer.planes, strict=True):
                torch.index_select(plane, 0, places, out=wire[:count])
            buffer.host[:count].copy_(buffer.wire[:count], non_blocking=True)
            self._device.record_event().synchronize()

    def _upload(self, buffer: _Buffer, layers: list[int], pages: list[int]) -> None:
        """Queues the storing of the pieces at the start of `buffer`, ahead of all later work.

        It waits for earlier writes too, since an abandoned step may still be storing in the pages.
        """
        count, ahead = len(layers), {self._stored_ahead.get(page // self._run) for page in pages}
        arrived = self._device.upload_aside(buffer.host[:count], buffer.wire[:count])
        after = [arrived, *filter(None, ahead), *self._writes_to(layers, pages)]
        with self._device.on_side_stream(after):
            places = buffer.upload_places(self._places(layers, pages))
            for plane, wire in zip(self._by_piece, buffer.planes, strict=True):
                plane.index_copy_(0, places, wire[:count])
            buffer.released = self._device.record_event()
        buffer.released.wait()  # the steps' stream waits, and this thread does not

    def _writes_to(self, layers: list[int], pages: list[int]) -> list[Event]:
        last = filter(None, map(self.stored.get, set(layers)))
        return [own.ended for own in last if own.touches(pages)]

    def _places(self, layers: list[int], pages: list[int]) -> NDArray[np.intp]:
        """The pieces' indices in a flattened plane."""
        # numpy checks the bounds here, since on a GPU an index out of range would end the process.
        return np.ravel_multi_index((layers, pages), (self.layout.pieces, self.count))
