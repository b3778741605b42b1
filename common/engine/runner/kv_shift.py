"""Moves cached state to other positions, by rotating its keys.

It works on pieces in their wire layout. Every operation is elementwise, so its bits are fixed.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.engine.layers.rope import rotations
from common.engine.ops.interface import Floats
from common.kv.blocks import BLOCK_TOKENS
from common.kv.layout import BlockLayout, HiddenLayout
from common.model.spec import AnyAttentionSpec, ModelSpec

Pieces = NDArray[np.uint8]  # [piece][block][byte]
Parts = dict[str, NDArray[Any]]

_STORED_AS = {"bfloat16": np.uint16, "float32": np.float32, "int8": np.int8}
# As in the ops, a bfloat16 below this becomes zero, and no int8 scale is below it.
_LEAST = np.float32(2.0**-56)


def _widen(stored: NDArray[np.uint16]) -> Floats:
    return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)


def _narrow(values: Floats, rounding: int) -> NDArray[np.uint16]:
    return ((values.view(np.uint32) + np.uint32(rounding)) >> 16).astype(np.uint16)


class KvShift:
    def __init__(self, spec: ModelSpec, layout: BlockLayout) -> None:
        self._layout, self._keys = layout, "latent" if layout.kv.latent else "k"
        mixers = (layer.mixer for layer in spec.layers)
        self._ropes = [
            (own.rope, own.rope_dim) for own in mixers if isinstance(own, AnyAttentionSpec)
        ]

    def move(self, source: Pieces, skipped: int, blocks: int, distance: int) -> Pieces:
        """Makes `blocks` blocks of the tokens after the first `skipped`, `distance` places on."""
        moved = np.zeros((len(source), blocks, source.shape[2]), np.uint8)
        for group, pieces in self._layout.groups:
            own = slice(pieces.start, pieces.stop)
            if isinstance(group, HiddenLayout):
                _move_hidden(group, source[own], skipped, moved[own])
            else:
                self._move_kv(source[own], skipped, distance, moved[own])
        return moved

    def unrotated_keys(self, source: Pieces, layers: Sequence[int], positions: range) -> Floats:
        """The keys at `positions` with rope undone, as [token][layer and head][dimension].

        `source` has a sequence's first blocks, of only these `layers`.
        """
        parts, angles, by_layer = self._parts(source), self._angles([-at for at in positions]), []
        for index, layer in enumerate(layers):
            keys = self._load_keys(parts, index).swapaxes(1, 2)
            keys = keys.reshape(-1, *keys.shape[2:])[positions.start : positions.stop]
            own_angles = angles[layer]
            by_layer.append(keys if own_angles is None else _rotate(keys, own_angles[:, None]))
        return np.concatenate(by_layer, 1)

    def _move_kv(self, source: Pieces, skipped: int, distance: int, moved: Pieces) -> None:
        source_parts, parts = self._parts(source), self._parts(moved)
        blocks, rest = moved.shape[1], BLOCK_TOKENS - skipped
        for name, part in parts.items():
            part[:, :, :, :rest] = source_parts[name][:, :blocks, :, skipped:]
            if skipped:
                part[:, :, :, rest:] = source_parts[name][:, 1 : blocks + 1, :, :skipped]
        # One layer at a time, since that much fits in the processor's cache.
        for layer, angles in enumerate(self._angles([distance]) if distance else ()):
            if angles is not None:
                self._store_keys(parts, layer, _rotate(self._load_keys(parts, layer), angles[0]))

    def _angles(self, positions: Sequence[int]) -> list[Floats | None]:
        """Each layer's rotations at these positions, or None for a layer without rope."""
        tables = {
            (rope, width): rotations(rope, width, np.array(positions)).astype(np.float32)
            for rope, width in set(self._ropes)
            if rope
        }
        return [tables[rope, width] if rope else None for rope, width in self._ropes]

    def _parts(self, pieces: Pieces) -> Parts:
        """Views of the KV's parts, each [layer][block][head][token][dimension]."""
        layout, parts = self._layout.kv, {}
        shape = (*pieces.shape[:2], layout.kv_heads, BLOCK_TOKENS, -1)
        for (name, size), end in zip(
            layout.parts.items(), accumulate(layout.parts.values()), strict=True
        ):
            kind = np.uint16 if name.endswith("_scale") else _STORED_AS[layout.dtype]
            parts[name] = pieces[:, :, end - size : end].view(kind).reshape(shape)
        return parts

    def _load_keys(self, parts: Parts, layer: int) -> Floats:
        stored = parts[self._keys][layer]
        keys = _widen(stored) if stored.dtype == np.uint16 else stored.astype(np.float32)
        if "k_scale" in parts:
            keys *= _widen(parts["k_scale"][layer])
        return keys

    def _store_keys(self, parts: Parts, layer: int, keys: Floats) -> None:
        stored = parts[self._keys][layer]
        if "k_scale" in parts:
            exact = np.maximum(np.abs(keys).max(-1, keepdims=True) / np.float32(127), _LEAST)
            parts["k_scale"][layer] = scale = _narrow(exact, 0xFFFF)  # up, so no code passes 127
            stored[:] = np.rint(keys / _widen(scale))
        elif stored.dtype == np.uint16:
            keys[np.abs(keys) < _LEAST] = 0
            stored[:] = _narrow(keys, 0x8000)
        else:
            stored[:] = keys


def _rotate(keys: Floats, angles: Floats) -> Floats:
    """Rotates in place as many of each key's dimensions as `angles` is wide."""
    cosines, sines = np.split(angles, 2, -1)
    half = cosines.shape[-1]
    rotated = keys[..., : 2 * half]
    swapped = np.concatenate([rotated[..., half:], rotated[..., :half]], -1)
    swapped *= np.concatenate([-sines, sines], -1)
    rotated *= np.concatenate([cosines, cosines], -1)
    rotated += swapped
    return keys


def _move_hidden(layout: HiddenLayout, source: Pieces, skipped: int, moved: Pieces) -> None:
    size, (pieces, blocks, _) = layout.state_bytes, moved.shape
    states = source.swapaxes(0, 1).reshape(source.shape[1], -1)[:, :size].ravel()
    padded = np.zeros((blocks, pieces * moved.shape[2]), np.uint8)
    first = skipped * size // BLOCK_TOKENS
    padded[:, :size] = states[first : first + blocks * size].reshape(blocks, size)
    moved[:] = padded.reshape(blocks, pieces, -1).swapaxes(0, 1)
