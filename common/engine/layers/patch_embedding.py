"""The first part of a vision encoder: from a tile's pixels to a row for each patch."""

import numpy as np

from common.engine.layers.image_rope import AxialRope, Integers
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Tensors
from common.engine.layers.workspace import Workspace
from common.engine.ops.interface import Floats
from common.kv.tiles import Tile
from common.model.spec import Vision
from common.model.tensors import Matrix, Part


class PatchEmbedding:
    @staticmethod
    def tensors(vision: Vision) -> Tensors:
        spec, side = vision.encoder, vision.patch_size
        width, names = spec.hidden_size, spec.names
        shape = (width, 3, vision.frames, side, side) if vision.frames else (width, 3, side, side)
        patch = Part(f"{names.embedding}.weight", shape, bias=f"{names.embedding}.bias")
        places = vision.learned_side**2 or spec.context
        positions = Part(f"{names.positions}.weight", (places, width))
        return {"patch": Matrix((patch,)), "positions": Matrix((positions,), multiplied=False)}

    def __init__(
        self, vision: Vision, parameters: Parameters, space: Workspace, levels: Floats
    ) -> None:
        """`levels` has, for each channel, what each value of a byte is normalized to."""
        self._vision, self._space, self._levels = vision, space, levels
        self._project, self._positions = parameters.linear("patch"), parameters.weight("positions")
        inputs = 3 * (vision.frames or 1) * vision.patch_size**2
        self._pixels, self._patches = space.rows("pixels", inputs), space.operand("pixels", inputs)
        attention = vision.encoder.attentions[0]
        self._rope = AxialRope(attention, space) if attention.rope else None
        if side := vision.learned_side:
            table = space.ops.rows(side**2, vision.encoder.hidden_size)
            space.ops.embed(self._positions, list(range(side**2)), 1.0, table)
            self._learned = space.ops.to_numpy(table, side**2).reshape(side, side, -1)

    def write(self, tile: Tile) -> int:
        """Puts the patches in the residual, in the order that mergers want. Returns how many."""
        ops, residual, shuffle = self._space.ops, self._space.residual, self._vision.shuffle
        down, across = tile.span.rows * shuffle, tile.span.columns * shuffle
        numbers = np.arange(count := down * across).reshape(-1, shuffle, tile.span.columns, shuffle)
        order = numbers.transpose(1, 3, 0, 2).ravel()
        ops.from_numpy(self._cut(tile.pixels, down, across)[order], self._pixels)
        ops.to_operand(self._pixels, self._patches, count)
        if self._vision.learned_side:
            stretched = _stretch(_stretch(self._learned, down).swapaxes(0, 1), across)
            ops.from_numpy(stretched.swapaxes(0, 1).reshape(count, -1)[order], residual)
            self._project.add(self._patches, residual, count)
        else:
            self._project.write(self._patches, residual, count)
            ops.embed_add(self._positions, order.tolist(), residual)
        if self._rope:
            self._rope.prepare(*divmod(order, across))
        return count

    def _cut(self, pixels: bytes, down: int, across: int) -> Floats:
        """A row for each patch. An encoder of video sees a picture in each of its frames."""
        side, frames = self._vision.patch_size, self._vision.frames or 1
        values = np.take_along_axis(self._levels, np.frombuffer(pixels, np.uint8).reshape(3, -1), 1)
        patches = values.reshape(3, 1, down, side, across, side).transpose(2, 4, 0, 1, 3, 5)
        return patches.repeat(frames, 3).reshape(down * across, -1)


def _stretch(table: Floats, size: int) -> Floats:
    """Interpolates the first axis linearly to this size, and keeps its two ends."""
    last = len(table) - 1
    places = np.arange(size, dtype=np.float32) * np.float32(last) / np.float32(max(size - 1, 1))
    lower: Integers = places.astype(np.int_)
    share = (places - np.floor(places))[:, None, None]
    stretched: Floats = table[lower] * (1 - share) + table[np.minimum(lower + 1, last)] * share
    return stretched
