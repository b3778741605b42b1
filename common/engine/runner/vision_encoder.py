"""From a tile's pixels to the rows that replace its tokens' embeddings."""

from collections import OrderedDict
from collections.abc import Generator

from common.engine.core.cache_groups import kv_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.layers.mergers import MERGERS
from common.engine.layers.norm import Norm
from common.engine.layers.parameters import load_parameters
from common.engine.layers.patch_embedding import PatchEmbedding
from common.engine.layers.site import Tensors
from common.engine.layers.stack import LayerStack
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Floats, Ops
from common.kv.blocks import blocks_covering
from common.kv.tiles import Tile
from common.model.shards import Shard
from common.model.spec import Vision
from common.model.weights import Weights

_CACHE_BYTES = 32 << 20


class VisionEncoder:
    @staticmethod
    def tensors(vision: Vision, text_width: int) -> list[Tensors]:
        """Those of each layer, and last those before and after the layers."""
        spec = vision.encoder
        outer: Tensors = {
            **PatchEmbedding.tensors(vision),
            "final_norm": Norm.tensors(spec.final_norm, spec.names.final_norm, spec.hidden_size),
            **MERGERS[vision.merger].tensors(vision, text_width),
        }
        return [*LayerStack.tensors(spec, Shard.whole(spec)), outer]

    def __init__(
        self, vision: Vision, text_width: int, weights: Weights, ops: Ops, levels: Floats
    ) -> None:
        """`levels` has, for each channel, what each value of a byte is normalized to."""
        spec, self.vision, self.encoded, self._ops = vision.encoder, vision, 0, ops
        space = Workspace(ops, spec.hidden_size, spec.context, spec.context)
        *by_layer, outer = load_parameters(ops, weights, self.tensors(vision, text_width))
        # No KV outlives its layer, so one layer of pages serves them all.
        dtype = "bfloat16" if ops.kv_dtype == "int8" else ops.kv_dtype
        self._pages = list(range(blocks_covering(spec.context)))
        slot = KvSlot(ops.pages(kv_layout(spec.attentions[0], dtype), len(self._pages)), 0)
        slots = [slot] * len(spec.layers)
        self._embedding = PatchEmbedding(vision, outer, space, levels)
        self._stack = LayerStack(spec, Shard.whole(spec), by_layer, space, slots)
        self._merger = MERGERS[vision.merger](vision, outer, space)
        self._features = ops.rows(vision.tokens, text_width)
        self._cache: OrderedDict[bytes, Floats] = OrderedDict()

    def encode(self, tile: Tile) -> Generator[None, None, Floats]:
        """Yields once in each layer, at a point where the ops are free for other work."""
        if (features := self._cache.pop(tile.digest, None)) is None:
            features = yield from self._compute(tile)
            self.encoded += 1
        self._cache[tile.digest] = features
        while sum(own.nbytes for own in self._cache.values()) > _CACHE_BYTES:
            self._cache.popitem(last=False)
        return features

    def _compute(self, tile: Tile) -> Generator[None, None, Floats]:
        ops, patches = self._ops, self._embedding.write(tile)
        chunks = [ScheduledChunk([0] * patches, 0, self._pages, 0)]
        for _ in self._stack.forward(chunks, ops.batch(chunks, causal=False), all_rows=True):
            ops.run()
            yield
        self._merger.write(self._features, tile.span.tokens)
        return ops.to_numpy(self._features, tile.span.tokens)
