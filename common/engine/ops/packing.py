"""Weights in the native kernels' layout, cached on disk and mapped so that workers share them."""

import logging
import math
import mmap
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from common.engine.ops.quantized_packing import Bytes, QuantizedLayout, links_of
from common.machine.folders import replacing
from common.model.quantized_parts import FormatOf
from common.model.tensors import Matrix
from common.model.weight_cache import WeightCache
from common.model.weights import Weights

log = logging.getLogger(__name__)

_VERSION = 1
# A packed file is the matrices, end to end, and then this trailer: `_NAME`, `_VERSION` and the
# matrices' checksum.
_TRAILER = struct.Struct("<16sIQ")
_NAME = b"kvrelay weights\0"
_SMALLEST = (127 - 56) << 7  # kMinExponent in csrc/arithmetic.h, as bf16 bits
_WEIGHTS_AT_ONCE = 1 << 17  # so that temporaries stay in the cache, and no cast holds the GIL long


@dataclass(frozen=True)
class SquaresLayout:
    """A matrix of bfloat16, as squares. See csrc/kernels.h."""

    matrix: Matrix

    @property
    def shape(self) -> tuple[int, int, int]:
        return _squares_shape(self.matrix.outputs, self.matrix.inputs)

    @property
    def bytes(self) -> int:
        return 4 * math.prod(self.shape)

    def squares(self, packed: Bytes) -> NDArray[np.uint32]:
        return packed.view(np.uint32).reshape(self.shape)

    def pack(self, weights: Weights) -> Bytes:
        values = self.matrix.read(weights)
        return as_squares(values, is_gated=self.matrix.is_gated).reshape(-1).view(np.uint8)


def _squares_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    """Panels, steps, and words in a square."""
    return 2 * math.ceil(outputs / 32), math.ceil(inputs / 16), 128


def without_tiny_values(values: NDArray[Any]) -> NDArray[np.uint16]:
    """The bits of these bfloat16 values, with zeros for those that could make a sum subnormal."""
    bits = values.view(np.uint16)
    kept: NDArray[np.uint16] = bits * (bits & 0x7FFF >= _SMALLEST)
    return kept


def as_squares(values: NDArray[Any], *, is_gated: bool = False) -> NDArray[np.uint32]:
    """`values` are floats, as [output][input]. They are rounded to bfloat16."""
    squares = np.empty(_squares_shape(*values.shape), np.uint32)
    panels, steps, _ = squares.shape
    # Gate and up panels alternate, so that one tile has both factors of each output.
    sides = np.split(values, 2) if is_gated else [values]
    by_side = squares.reshape(panels // len(sides), len(sides), steps * 8, 16).swapaxes(0, 1)
    at_once = max(1, _WEIGHTS_AT_ONCE // (256 * steps))
    for side, side_squares in zip(sides, by_side, strict=True):
        for first in range(0, len(side_squares), at_once):
            out = side_squares[first : first + at_once]
            rows = side[16 * first : 16 * (first + at_once)].astype(ml_dtypes.bfloat16, copy=False)
            padded = np.zeros((16 * len(out), 16 * steps), np.uint16)
            padded[: len(rows), : rows.shape[1]] = without_tiny_values(rows)
            out[:] = padded.view(np.uint32).reshape(len(out), 16, steps * 8).swapaxes(1, 2)
    return squares


Layout = SquaresLayout | QuantizedLayout


def layouts_of(matrix: Matrix, format_of: FormatOf) -> list[Layout]:
    """One layout, unless the matrix's parts are quantised differently."""
    links = links_of(matrix, format_of)
    return [QuantizedLayout.of(link, format_of) or SquaresLayout(link) for link in links]


def _file_bytes(wanted: Sequence[Layout]) -> int:
    return sum(layout.bytes for layout in wanted) + _TRAILER.size


def _write(path: Path, weights: Weights, wanted: Sequence[Layout], *, is_kept: bool) -> None:
    log.info("packing the weights into %s%s", path, "; later starts skip this" * is_kept)
    digest = xxh3_64()
    with replacing(path) as file:
        for done, layout in enumerate(wanted, 1):
            data = layout.pack(weights).data
            digest.update(data)
            file.write(data)
            if done * 4 // len(wanted) > (done - 1) * 4 // len(wanted):
                log.info("packed %d%%", done * 100 // len(wanted))
        file.write(_TRAILER.pack(_NAME, _VERSION, digest.intdigest()))
    if hasattr(os, "posix_fadvise"):
        # Drop the file from the page cache, so that mapping it reads it back in huge pages.
        with path.open("rb") as written:
            os.posix_fadvise(written.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _map(cache: WeightCache, path: Path, wanted: Sequence[Layout]) -> list[Bytes] | None:
    """Maps a packed file's matrices. Returns None if the file is missing or damaged."""
    sizes = [layout.bytes for layout in wanted]
    if not path.exists() or path.stat().st_size != _file_bytes(wanted):
        return None
    mapped = cache.map(path)
    with suppress(AttributeError, OSError):  # only some systems have MADV_HUGEPAGE
        mapped.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapped, np.uint8, sum(sizes))
    trailer = _TRAILER.unpack(mapped[-_TRAILER.size :])
    if trailer != (_NAME, _VERSION, xxh3_64_intdigest(data.data)):
        log.warning("%s is damaged", path)
        return None
    return np.split(data, np.cumsum(sizes)[:-1])


def packed_matrices(weights: Weights, wanted: Sequence[Layout]) -> list[Bytes]:
    if cache := weights.cache:
        recipes = [own.matrix if isinstance(own, SquaresLayout) else own for own in wanted]
        key = xxh3_64(repr(recipes).encode()).hexdigest()
        try:
            with cache.locked(f"{weights.identity[:32]}-{key}.v{_VERSION}.packed") as path:
                if (packed := _map(cache, path, wanted)) is None:
                    cache.make_room(_file_bytes(wanted))
                    _write(path, weights, wanted, is_kept=not cache.is_temporary)
                    packed = _map(cache, path, wanted)
            if packed is not None:
                return packed
        except OSError as error:
            log.warning("cannot cache packed weights (%s); keeping a private copy", error)
    return [layout.pack(weights) for layout in wanted]
