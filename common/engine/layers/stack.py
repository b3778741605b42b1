"""The one forward pass. The decoder, its shards, the vision encoder and draft heads all run it."""

from collections.abc import Generator, Iterable, Sequence

from common.engine.core.chunk import ScheduledChunk, logit_rows
from common.engine.layers.experts import MixtureOfExperts
from common.engine.layers.layer import Layer
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Batch
from common.model.shards import Shard
from common.model.spec import ModelSpec


class LayerStack:
    @staticmethod
    def tensors(spec: ModelSpec, shard: Shard) -> list[Tensors]:
        return [Layer.tensors(Site(spec, index, shard)) for index in shard.layers]

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        parameters: Sequence[Parameters],
        space: Workspace,
        slots: Iterable[KvSlot],
    ) -> None:
        """`parameters` and `slots` each have one entry for each of the shard's layers."""
        self._space, self._last_layer = space, len(spec.layers) - 1
        self._layers = {
            index: Layer(Site(spec, index, shard), loaded, space, slot)
            for index, loaded, slot in zip(shard.layers, parameters, slots, strict=True)
        }
        self._queued_batches: list[Batch] = []  # they must stay alive until their ops have run

    def forward(
        self, chunks: Sequence[ScheduledChunk], batch: Batch = None, *, all_rows: bool = False
    ) -> Generator[int, None, int]:
        """Queues the layers over the residual, and yields each one's number once its KV is queued.

        Returns how many rows the residual is left with. The model's last layer needs every token's
        KV, but finishes only the tokens that want logits, unless `all_rows` is set.
        """
        ops, rows = self._space.ops, sum(len(chunk.tokens) for chunk in chunks)
        self._queued_batches = [batch := batch or ops.batch(chunks)]
        for index, layer in self._layers.items():
            layer.store_kv(batch, rows)
            yield index
            if index == self._last_layer and not all_rows:
                if not (wanted := logit_rows(chunks)):
                    return 0
                if len(wanted) < rows:
                    ops.keep_rows(self._space.residual, wanted)
                    layer.mixer.keep_rows(wanted)
                    rows, tails = len(wanted), [chunk.tail() for chunk in chunks if chunk.logits]
                    self._queued_batches.append(batch := ops.batch(tails))
            layer.finish(batch, rows)
        return rows

    def routed_tokens(self) -> dict[int, list[int]]:
        """For each layer that has experts, how many tokens each of them has been given."""
        return {
            index: layer.feed_forward.routed_tokens()
            for index, layer in self._layers.items()
            if isinstance(layer.feed_forward, MixtureOfExperts)
        }
