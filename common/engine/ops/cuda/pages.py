"""KV and recurrent states in pages on the device."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.transfers import Planes
from common.kv.blocks import BLOCK_TOKENS
from common.kv.layout import KvLayout, StateLayout


class LayerKv(NamedTuple):
    """One layer's KV. Both tensors are [wide page][token][head][dimension].

    With latent attention, the same heads serve as keys and as values.
    """

    heads: Tensor
    scales: Tensor | None = None


class DevicePages(Planes):
    """KV, as [layer][page][token][head][dimension], in whole wide pages.

    The keys' heads come before the values'. int8 has a second plane, of scales.
    """

    layout: KvLayout
    _run = WIDE_PAGES

    def __init__(self, layout: KvLayout, count: int, device: Device) -> None:
        self.layout, self.heads = layout, layout.kv_heads * (1 if layout.latent else 2)
        self._kinds = [(getattr(torch, layout.dtype), layout.head_dim)]
        self._kinds += [(torch.bfloat16, 1)] * (layout.dtype == "int8")
        super().__init__(count, device)

    def _new_planes(self, *outer: int) -> list[Tensor]:
        shape, where = (*outer, BLOCK_TOKENS, self.heads), self._device.where
        return [torch.zeros(*shape, width, dtype=kind, device=where) for kind, width in self._kinds]

    def _planes_of(self, wire: Tensor) -> list[Tensor]:
        ends = list(accumulate(plane.nbytes for plane in self._new_planes()))
        return [
            wire[:, first:end]
            .view(dtype)
            .unflatten(1, (self.heads, BLOCK_TOKENS, width))  # type: ignore[no-untyped-call]
            .transpose(1, 2)
            for (dtype, width), first, end in zip(self._kinds, [0, *ends], ends, strict=False)
        ]

    def resize(self, count: int) -> None:
        super().resize(count)
        outer = self.layout.layers, self.count // WIDE_PAGES, WIDE_TOKENS
        wide = [plane.view(*outer, *plane.shape[3:]) for plane in self._planes]
        self.layers = [LayerKv(*planes) for planes in zip(*wide, strict=True)]

    def copy(self, source: int, target: int, count: int) -> None:
        """Copies `count` adjacent pages, and waits, since a transfer may use them next."""
        for plane in self._planes:
            plane[:, target : target + count] = plane[:, source : source + count]
        self._device.record_event().synchronize()


class DeviceStates(Planes):
    """Recurrent states, as [layer][page][float], laid out as they are on the wire."""

    layout: StateLayout

    def __init__(self, layout: StateLayout, count: int, device: Device) -> None:
        self.layout = layout
        super().__init__(count, device)

    @property
    def layers(self) -> Tensor:
        return self._planes[0]

    def _new_planes(self, *outer: int) -> list[Tensor]:
        return [torch.zeros(*outer, self.layout.floats, device=self._device.where)]

    def _planes_of(self, wire: Tensor) -> list[Tensor]:
        return [wire.view(torch.float32)]
