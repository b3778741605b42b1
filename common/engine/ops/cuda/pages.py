"""KV in wide pages on the device, and its conversion to and from the wire's layout."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.ops.cuda.device import Device, Event
from common.kv.blocks import BLOCK_TOKENS
from common.kv.layout import KvLayout

_STAGING_BYTES = 1 << 20  # a larger transfer goes in several parts


class LayerKv(NamedTuple):
    """One layer's KV. Both tensors are [wide page][token][head][dimension].

    With latent attention, the same heads serve as keys and as values.
    """

    heads: Tensor
    scales: Tensor | None = None


class DevicePages:
    """Every layer's KV, in tensors called planes: [layer][page][token][head][dimension].

    The keys' heads come before the values'. int8 has a second plane, of scales. Transfers use
    preallocated buffers, so that they never run out of memory, and the side stream, so that they
    never wait for the layer being computed.
    """

    def __init__(self, layout: KvLayout, count: int, device: Device) -> None:
        self.layout, self._device = layout, device
        self.heads = layout.kv_heads * (1 if layout.latent else 2)
        self._kinds = [(getattr(torch, layout.dtype), layout.head_dim)]
        self._kinds += [(torch.bfloat16, 1)] * (layout.dtype == "int8")
        # For each layer, the event that follows its KV writes up to the last `CudaOps.run`. A
        # transfer of that layer waits for it.
        self.stored: dict[int, Event] = {}
        # For each wide page, the event that ends the last step queued ahead to write to that page.
        self._stored_ahead: dict[int, Event] = {}

        self._lock, pieces = threading.Lock(), max(1, _STAGING_BYTES // layout.piece_bytes)
        self._host = device.staging((pieces, layout.piece_bytes), torch.uint8)
        self._host_places = device.staging((pieces,), torch.int64)
        self._wire = torch.empty_like(self._host, device=device.where)
        self._places = torch.empty_like(self._host_places, device=device.where)
        self._gathered = self._new_planes(pieces)
        ends = np.cumsum([plane[0].nbytes for plane in self._gathered]).tolist()
        self._wire_planes = [
            self._wire[:, first:end]
            .view(dtype)
            .unflatten(1, (self.heads, BLOCK_TOKENS, width))  # type: ignore[no-untyped-call]
            .transpose(1, 2)
            for (dtype, width), first, end in zip(self._kinds, [0, *ends], ends, strict=False)
        ]
        self.resize(count)

    def _new_planes(self, *outer: int) -> list[Tensor]:
        shape, where = (*outer, BLOCK_TOKENS, self.heads), self._device.where
        return [torch.zeros(*shape, width, dtype=kind, device=where) for kind, width in self._kinds]

    def resize(self, count: int) -> None:
        """Reallocates `count` pages, rounded up to whole wide pages. Their contents are lost."""
        layout, self.count = self.layout, -(-count // WIDE_PAGES) * WIDE_PAGES
        self._planes = self._new_planes(layout.layers, self.count)
        wide = [
            plane.view(layout.layers, -1, WIDE_TOKENS, *plane.shape[3:]) for plane in self._planes
        ]
        self.layers = [LayerKv(*planes) for planes in zip(*wide, strict=True)]
        self._device.record_event().synchronize()

    def note_step_ahead(self, pages: Iterable[int]) -> None:
        """Notes that a step queued ahead writes to these pages.

        Their sequences may end before that step does, so a `write` for a page's next owner must
        wait for the step.
        """
        wide_pages = (page // WIDE_PAGES for page in pages)
        self._stored_ahead.update(dict.fromkeys(wide_pages, self._device.record_event()))

    def copy(self, source: int, target: int, count: int) -> None:
        """Copies `count` adjacent pages, and waits, since a transfer may use them next."""
        for plane in self._planes:
            plane[:, target : target + count] = plane[:, source : source + count]
        self._device.record_event().synchronize()

    def read(self, layers: list[int], pages: list[int]) -> bytes:
        parts = []
        with self._lock:
            for part in self._parts(len(layers)):
                count = len(layers[part])
                with self._transfer(layers[part], pages[part]) as places:
                    for plane, gathered, wire in zip(
                        self._planes, self._gathered, self._wire_planes, strict=True
                    ):
                        torch.index_select(plane.flatten(0, 1), 0, places, out=gathered[:count])
                        wire[:count].copy_(gathered[:count])
                    self._host[:count].copy_(self._wire[:count], non_blocking=True)
                parts.append(self._host.numpy()[:count].tobytes())
        return b"".join(parts)

    def write(self, layers: list[int], pages: list[int], data: bytes) -> None:
        pieces = np.frombuffer(data, np.uint8).reshape(len(layers), self.layout.piece_bytes)
        with self._lock:
            for part in self._parts(len(layers)):
                count = len(layers[part])
                self._host.numpy()[:count] = pieces[part]
                ahead = {self._stored_ahead.get(page // WIDE_PAGES) for page in pages[part]}
                with self._transfer(layers[part], pages[part], ahead) as places:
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
        places = np.ravel_multi_index((layers, pages), (self.layout.layers, self.count))
        count = len(places)
        self._host_places.numpy()[:count] = places
        with self._device.on_side_stream(
            filter(None, [*after, *map(self.stored.get, set(layers))])
        ):
            yield self._places[:count].copy_(self._host_places[:count], non_blocking=True)
