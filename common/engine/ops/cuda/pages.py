"""KV in wide pages on the device, and its way to and from the wire's layout."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.engine.ops.cuda.device import Device, Event
from common.engine.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.kv.blocks import BLOCK_TOKENS
from common.kv.layout import KvLayout

_STAGING_BYTES = 1 << 20  # a frame


class LayerKv(NamedTuple):
    """Each is [wide page][token][head][dimension]. A latent is both keys and values."""

    heads: Tensor
    scales: Tensor | None = None


class DevicePages:
    """A plane is [layer][page][token][head][dimension], with the keys' heads before the values'.

    int8 has a second plane, of scales. Transfers use buffers of their own, so that they never run
    out of memory, and the side stream, so that they never wait for the layer being computed.
    """

    def __init__(self, layout: KvLayout, count: int, device: Device) -> None:
        self.layout, self._device = layout, device
        self.heads = layout.kv_heads * (1 if layout.latent else 2)
        self._kinds = [(getattr(torch, layout.dtype), layout.head_dim)]
        self._kinds += [(torch.bfloat16, 1)] * (layout.dtype == "int8")
        # For each layer, the event after which what was last reported of it is in its pages.
        self.stored: dict[int, Event] = {}
        # For each wide page, the end of the last step that was queued ahead to store in it.
        self._stored_ahead: dict[int, Event] = {}

        self._lock, pieces = threading.Lock(), max(1, _STAGING_BYTES // layout.piece_bytes)
        self._host = device.staging((pieces, layout.piece_bytes), torch.uint8)
        self._host_places = device.staging((pieces,), torch.int64)
        self._wire = torch.empty_like(self._host, device=device.where)
        self._places = torch.empty_like(self._host_places, device=device.where)
        self._gathered = self._new_planes(pieces)
        ends = np.cumsum([own[0].nbytes for own in self._gathered]).tolist()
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
        """To whole wide pages. What they held is lost."""
        layout, self.count = self.layout, -(-count // WIDE_PAGES) * WIDE_PAGES
        self._planes = self._new_planes(layout.layers, self.count)
        wide = [own.view(layout.layers, -1, WIDE_TOKENS, *own.shape[3:]) for own in self._planes]
        self.layers = [LayerKv(*planes) for planes in zip(*wide, strict=True)]
        self._device.mark().synchronize()

    def note_step_ahead(self, pages: Iterable[int]) -> None:
        """What has been queued stores in these pages, though their owners may end before it."""
        wide_pages = (page // WIDE_PAGES for page in pages)
        self._stored_ahead.update(dict.fromkeys(wide_pages, self._device.mark()))

    def copy(self, source: int, target: int, count: int) -> None:
        """Adjacent pages. It waits, since a transfer may be the next to use either place."""
        for plane in self._planes:
            plane[:, target : target + count] = plane[:, source : source + count]
        self._device.mark().synchronize()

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
        """Yields the pieces' places in a plane.

        A write waits for the events too, since an abandoned step may still be storing there.
        """
        # On a GPU, a place that is out of range would end the process.
        places = np.ravel_multi_index((layers, pages), (self.layout.layers, self.count))
        count = len(places)
        self._host_places.numpy()[:count] = places
        with self._device.aside(filter(None, [*after, *map(self.stored.get, set(layers))])):
            yield self._places[:count].copy_(self._host_places[:count], non_blocking=True)
