"""Reads some rows of a matrix from the tensors in which AWQ, GPTQ or compressed-tensors keep it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.machine.errors import StartupError
from common.model.quantization.formats import Quantized
from common.model.safetensors.bit_fields import transposed, unpack_awq, unpack_rows
from common.model.safetensors.companions import BY_COLUMN, Role, StoredMatrix, scale_grid, words
from common.model.weights import Checkpoint

_WHOLE_WORDS = 32  # this many codes end at the end of a word, whatever their bits


class _Rows(NamedTuple):
    """Each is [row][input or block]. Integer codes and zero points count from the lowest level."""

    codes: NDArray[Any]
    scales: NDArray[Any]
    zeros: NDArray[np.uint8] | None


@dataclass(frozen=True)
class MatrixReader:
    checkpoint: Checkpoint
    matrix: StoredMatrix

    def read(self, rows: slice | None) -> Quantized:
        """Reads a slice of the first axis: some outputs of a matrix, or some experts of a stack."""
        shape = self.matrix.shape
        taken = range(shape[0])[rows or slice(None)]
        self._check_stated_shape()
        if self.matrix.scheme.layout in BY_COLUMN:
            return self._finish(self._by_column(taken))
        if len(shape) == 2:
            return self._finish(self._by_row(taken))
        experts = (self._by_row(range(shape[1]), expert) for expert in taken)
        return Quantized.stacked([self._finish(expert) for expert in experts])

    def _damaged(self, role: Role, problem: str) -> StartupError:
        return StartupError(f"{self.matrix.keys[role]} {problem}")

    def _stored(self, role: Role, rows: range | None = None) -> NDArray[Any]:
        part = None if rows is None else slice(rows.start, rows.stop)
        values = self.checkpoint.read(self.matrix.keys[role], part)
        assert not isinstance(values, Quantized)
        return values

    def _check_stated_shape(self) -> None:
        if "shape" not in self.matrix.keys:
            return
        if (stated := tuple(self._stored("shape").tolist())) != self.matrix.shape:
            problem = f"says {stated}, but the codes' words hold {self.matrix.shape}"
            raise self._damaged("shape", f"{problem}; kvrelay needs rows that fill whole words")

    def _by_column(self, rows: range) -> _Rows:
        keys, scheme = self.matrix.keys, self.matrix.scheme
        first = rows.start - rows.start % _WHOLE_WORDS
        in_words = slice(words(first, scheme.bits), words(rows.stop, scheme.bits))
        own, kept = slice(rows.start, rows.stop), slice(rows.start - first, rows.stop - first)
        columns = self.checkpoint.read_columns
        if scheme.layout == "awq":
            codes = unpack_awq(columns(keys["codes"], in_words))[kept]
            zeros = unpack_awq(columns(keys["zeros"], in_words))
        else:
            codes = unpack_rows(transposed(columns(keys["codes"], own)), scheme.bits)
            zeros = self._gptq_zeros(columns(keys["zeros"], in_words)).T
        return _Rows(codes, columns(keys["scales"], own).T, zeros[kept])

    def _gptq_zeros(self, stored: NDArray[Any]) -> NDArray[np.uint8]:
        """The first GPTQ format stores each zero point less one."""
        bits = self.matrix.scheme.bits
        if self.matrix.scheme.layout == "gptq_v2":
            return unpack_rows(stored, bits)
        if bits == 3:
            return (unpack_rows(stored, bits) + np.uint8(1)) & np.uint8(7)
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
        ones = 0xFFFFFFFF // ((1 << bits) - 1)
        return unpack_rows(stored.view(np.uint32) + np.uint32(ones), bits)

    def _by_row(self, rows: range, expert: int | None = None) -> _Rows:
        scheme = self.matrix.scheme
        outputs, inputs = self.matrix.shape[-2:]
        down, _ = scale_grid(scheme, outputs, inputs)
        blocks = np.arange(rows.start, rows.stop) // (scheme.block_rows or outputs)

        def some(role: Role, own: range, of: int) -> NDArray[Any]:
            if expert is not None:  # an expert is read whole
                return self._stored(role, range(expert, expert + 1)).reshape(of, -1)
            return self._stored(role, own if of > 1 else None).reshape(len(own), -1)

        def for_each_row(role: Role) -> NDArray[Any]:
            spanned = some(role, range(blocks[0], blocks[-1] + 1), down)
            return np.asarray(spanned[blocks - blocks[0]])

        codes, zeros = some("codes", rows, outputs), None
        if scheme.layout == "packed":
            codes = unpack_rows(codes, scheme.bits)
        elif scheme.layout == "int8":
            codes = self._unsigned("codes", codes)
        elif (codes.view(np.uint8) | 0x80).max() == 0xFF:
            raise self._damaged("codes", "has codes that are NaN; fetch it again")
        key = self.matrix.keys.get("zeros")
        if key and self.checkpoint.tensors[key].dtype == "int32":  # packed down each column
            first = blocks[0] - blocks[0] % _WHOLE_WORDS
            own = range(words(first, scheme.bits), words(blocks[-1] + 1, scheme.bits))
            packed = some("zeros", own, words(down, scheme.bits))
            zeros = unpack_rows(packed.T, scheme.bits).T[blocks - first]
        elif key:
            zeros = self._unsigned("zeros", for_each_row("zeros").view(np.int8))
        return _Rows(codes, for_each_row("scales"), zeros)

    def _unsigned(self, role: Role, signed: NDArray[np.int8]) -> NDArray[np.uint8]:
        bits = self.matrix.scheme.bits
        unsigned = signed.view(np.uint8) + np.uint8(1 << (bits - 1))
        if bits < 8 and unsigned.max() >> bits:
            raise self._damaged(role, f"has values that do not fit in {bits} bits")
        return unsigned

    def _order(self) -> NDArray[np.int32] | None:
        """With act-order, the inputs sorted by their groups."""
        if "groups" not in self.matrix.keys:
            return None
        scheme, groups = self.matrix.scheme, self._stored("groups")
        in_order = np.arange(len(groups)) // (scheme.block or len(groups))
        if not scheme.act_order and (groups == -1).all():  # compressed-tensors' unset value
            return None
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise self._damaged("groups", f"names a group outside 0 to {in_order[-1]}")
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_order):
            raise self._damaged("groups", f"has uneven groups; each needs {scheme.block} inputs")
        if not scheme.act_order and not np.array_equal(groups, in_order):
            raise self._damaged("groups", "reorders the inputs, but the config has no act-order")
        return order if scheme.act_order else None

    def _finish(self, rows: _Rows) -> Quantized:
        own, offsets = self.matrix.format, None
        if not np.isfinite(rows.scales.astype(np.float32)).all():
            raise self._damaged("scales", "has scales that are not finite; fetch it again")
        if rows.zeros is not None and own.offset:
            offsets = np.ascontiguousarray(rows.zeros - np.uint8(own.zero)).view(np.int8)
        elif rows.zeros is not None and (rows.zeros != 1 << (own.bits - 1)).any():
            problem = "has zero points off the middle level, but the config says symmetric"
            raise self._damaged("zeros", problem)
        order = self._order()
        codes = np.ascontiguousarray(rows.codes) if order is None else rows.codes.take(order, 1)
        return Quantized(own, codes, np.ascontiguousarray(rows.scales), offsets, order=order)
