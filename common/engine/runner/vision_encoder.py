"""From a tile's pixels to the rows that replace its tokens' embeddings."""

from collections import OrderedDict
from collections.abc import Generator

import numpy as np

from common.engine.core.cache_groups import kv_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.layers.norm import Norm
from common.engine.layers.parameters import load_parameters
from common.engine.layers.site import Tensors
from common.engine.layers.stack import LayerStack
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Floats, Ops
from common.kv.blocks import blocks_covering
from common.kv.tiles import Tile
from common.model.shards import Shard
from common.model.spec import Vision
from common.model.tensors import Matrix, Part
from common.model.weights import Weights

_CACHE_BYTES = 32 << 20


class VisionEncoder:
    @staticmethod
    def tensors(vision: Vision, text_width: int) -> list[Tensors]:
        """Those of each layer, and last those before and after the layers."""
        spec, side = vision.encoder, vision.patch_size
        width, names, corners = spec.hidden_size, spec.names, vision.shuffle**2
        patch = Part(
            f"{names.embedding}.weight", (width, 3, side, side), bias=f"{names.embedding}.bias"
        )
        positions = Part(f"{names.positions}.weight", (spec.context, width))
        outer: Tensors = {
            "patch": Matrix((patch,)),
            "positions": Matrix((positions,), multiplied=False),
            "final_norm": Norm.tensors(spec.final_norm, names.final_norm, width),
        }
        # A token is projected from a square of patches laid side by side. Each place in the square,
        # or corner, has its own columns of the projection.
        for corner in range(corners):
            inputs = range(corner * width, (corner + 1) * width)
            part = Part(f"{names.head}.weight", (text_width, corners * width), inputs=inputs)
            outer[f"corner {corner}"] = Matrix((part,))
        return [*LayerStack.tensors(spec, Shard.whole(spec)), outer]

    def __init__(
        self, vision: Vision, text_width: int, weights: Weights, ops: Ops, levels: Floats
    ) -> None:
        """`levels` has, for each channel, what each value of a byte is normalized to."""
        spec, self.tokens, self.encoded = vision.encoder, vision.tokens, 0
        self._vision, self._ops, self._levels = vision, ops, levels
        self._space = Workspace(ops, spec.hidden_size, spec.context, spec.context)
        *by_layer, self._outer = load_parameters(ops, weights, self.tensors(vision, text_width))
        # No KV outlives its layer, so one layer of pages serves them all.
        dtype = "bfloat16" if ops.kv_dtype == "int8" else ops.kv_dtype
        self._pages = list(range(blocks_covering(spec.context)))
        slot = KvSlot(ops.pages(kv_layout(spec.attentions[0], dtype), len(self._pages)), 0)
        slots = [slot] * len(spec.layers)
        self._stack = LayerStack(spec, Shard.whole(spec), by_layer, self._space, slots)
        self._final_norm = Norm(spec.final_norm, self._outer, "final_norm")
        self._pixels = self._space.rows("pixels", 3 * vision.patch_size**2)
        self._patches = self._space.operand("pixels", 3 * vision.patch_size**2)
        self._features = ops.rows(vision.tokens, text_width)
        # Patches are ordered by corner and then by token, so that each corner's are adjacent.
        across, shuffle = vision.tile_size // vision.patch_size // vision.shuffle, vision.shuffle
        numbers = np.arange(spec.context).reshape(across, shuffle, across, shuffle)
        self._order = numbers.transpose(1, 3, 0, 2).ravel()
        self._cache: OrderedDict[bytes, Floats] = OrderedDict()

    def encode(self, tile: Tile) -> Generator[None, None, Floats]:
        """Yields once in each layer, at a point where the ops are free for other work."""
        if (features := self._cache.pop(tile.digest, None)) is None:
            features = yield from self._compute(tile.pixels)
            self.encoded += 1
        self._cache[tile.digest] = features
        while len(self._cache) * features.nbytes > _CACHE_BYTES:
            self._cache.popitem(last=False)
        return features

    def _cut_into_patches(self, pixels: bytes) -> Floats:
        side = self._vision.patch_size
        across = self._vision.tile_size // side
        values = np.take_along_axis(self._levels, np.frombuffer(pixels, np.uint8).reshape(3, -1), 1)
        patches = values.reshape(3, across, side, across, side).transpose(1, 3, 0, 2, 4)
        ordered: Floats = patches.reshape(across * across, -1)[self._order]
        return ordered

    def _compute(self, pixels: bytes) -> Generator[None, None, Floats]:
        ops, space, tokens, rows = self._ops, self._space, self.tokens, self._vision.encoder.context
        ops.from_numpy(self._cut_into_patches(pixels), self._pixels)
        ops.to_operand(self._pixels, self._patches, rows)
        self._outer.linear("patch").write(self._patches, space.residual, rows)
        ops.embed_add(self._outer.weight("positions"), self._order.tolist(), space.residual)
        chunks = [ScheduledChunk([0] * rows, 0, self._pages, 0)]
        for _ in self._stack.forward(chunks, ops.batch(chunks, causal=False), all_rows=True):
            ops.run()
            yield
        for corner, first in enumerate(range(0, rows, tokens)):
            ops.keep_rows(space.residual, list(range(first, first + tokens)))
            self._final_norm.write(space.residual, space.normed, tokens)
            projection = self._outer.linear(f"corner {corner}")
            (projection.add if corner else projection.write)(space.normed, self._features, tokens)
        return ops.to_numpy(self._features, tokens)
