"""LoRA adapters on the device. Kernels find them by address, so one graph serves any of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.kernels import adapters as kernels
from common.engine.ops.interface import MAX_TERM_RANK, AdapterRun, Term, rows_by_adapter
from common.engine.ops.packing import without_tiny_values

_TILE_ROWS = kernels.SIDE.value
_RANK_PROGRAMS, _COLUMNS = 3, 256


class TermOrder(NamedTuple):
    """What decides the order of a term's sums."""

    add_product: Any = kernels.add_on_tensor_cores
    splits: int = 8
    depth: int = 128


class DeviceAdapter:
    def __init__(self, terms: Sequence[Term | None], device: Device) -> None:
        table, flattened, end = np.zeros((len(terms), 3), np.int64), [np.zeros(0, np.uint16)], 0
        for entry, term in zip(table, terms, strict=True):
            if term:
                # Gate and up outputs alternate, as they do in the base's weight.
                up = np.stack(np.split(term.up, 2), 1) if term.is_gated else term.up
                entry[:] = end, end + term.down.nbytes, len(term.down)
                flattened += (without_tiny_values(own).ravel() for own in (term.down, up))
                end += term.down.nbytes + up.nbytes
        self._values = torch.from_numpy(np.concatenate(flattened).view(np.int16)).to(device.where)
        table[:, :2] += self._values.data_ptr()
        self.table = torch.from_numpy(table).to(device.where)


def _tiles(runs: Sequence[AdapterRun]) -> NDArray[np.int64]:
    """An adapter's rows share tiles, so that its matrices are read once for 16 streams."""
    tiles = [
        [weights.table.data_ptr(), *own, *[-1] * (_TILE_ROWS - len(own))]
        for weights, rows in rows_by_adapter(runs).items()
        for own in (rows[first : first + _TILE_ROWS] for first in range(0, len(rows), _TILE_ROWS))
    ]
    return np.array(tiles, np.int64)


class PaddedTiles:
    """A batch of adapters in memory that never moves, as a CUDA graph needs."""

    def __init__(self, rows: int, sequences: int, device: Device) -> None:
        self._device, most = device, min(rows, sequences + rows // _TILE_ROWS)
        self.tiles = torch.zeros(most, 1 + _TILE_ROWS, dtype=torch.int64, device=device.where)

    def fill(self, runs: Sequence[AdapterRun]) -> None:
        used = _tiles(runs)
        self.tiles.copy_(
            self._device.upload(np.pad(used, ((0, len(self.tiles) - len(used)), (0, 0))))
        )


class AdapterOps:
    device: Device
    _term_order = TermOrder()

    def adapter(self, terms: Sequence[Term | None]) -> DeviceAdapter:
        return DeviceAdapter(terms, self.device)

    def adapter_batch(self, runs: Sequence[AdapterRun]) -> Tensor:
        return self.device.upload(_tiles(runs))

    def add_terms(self, x: Tensor, batch: Tensor, site: int, out: Tensor) -> None:
        device, (add_product, splits, depth), outputs = self.device, self._term_order, out.shape[1]
        partials = out.new_empty(len(batch), _TILE_ROWS, splits, MAX_TERM_RANK)
        options = {"ADD_PRODUCT": add_product, "SPLITS": splits, **device.early}
        grid = len(batch), min(splits * _RANK_PROGRAMS, device.processors)
        device.launch(
            kernels.shrink, grid, x, partials, batch, site, x.shape[1], DEPTH=depth, **options
        )
        device.launch(
            kernels.expand,
            (len(batch), -(-outputs // _COLUMNS)),
            *(x, partials, out, batch, site, outputs),
            COLUMNS=_COLUMNS,
            **options,
        )
