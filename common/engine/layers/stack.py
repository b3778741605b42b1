"""The one forward pass. The decoder, its shards, the vision encoder and draft heads all run it."""

from collections.abc import Generator, Iterable, Sequence
from itertools import pairwise

from common.engine.core.cache_groups import Group, group_layers, kept_window
from common.engine.core.chunk import ScheduledChunk, logit_rows
from common.engine.layers.experts import MixtureOfExperts
from common.engine.layers.layer import Layer
from common.engine.layers.layer_inputs import LayerInputs
from common.engine.layers.parameters import Parameters
from common.engine.layers.site import Site, Tensors
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Batch, Legs
from common.model.shards import Shard
from common.model.spec import ModelSpec


def legs_of(chunks: Iterable[ScheduledChunk]) -> Legs:
    legs, row = Legs(), 0
    for chunk in chunks:
        legs.append(
            [
                (row + start - chunk.start, end - start, source if start else -1, target)
                for (start, source), (end, target) in pairwise(chunk.state_pages)
            ]
        )
        row += len(chunk.tokens)
    return legs


class LayerStack:
    @staticmethod
    def tensors(spec: ModelSpec, shard: Shard) -> list[Tensors]:
        """Those of each of the shard's layers. The first layer's include what all of them share."""
        by_layer = [Layer.tensors(Site(spec, index, shard)) for index in shard.layers]
        if spec.layer_input_size and by_layer and shard.layers.start == 0:
            by_layer[0] |= LayerInputs.tensors(spec)
        return by_layer

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        parameters: Sequence[Parameters],
        space: Workspace,
        slots: Iterable[KvSlot],
    ) -> None:
        """`parameters` and `slots` each have one entry for each of the shard's layers."""
        self._space, self._window = space, kept_window(spec)
        self._adapters = parameters[0].adapters if parameters else None
        self._layers = {
            index: Layer(Site(spec, index, shard), loaded, space, slot)
            for index, loaded, slot in zip(shard.layers, parameters, slots, strict=True)
        }
        self._groups = {layer.group for layer in self._layers.values()}
        self._inputs = LayerInputs(spec, parameters[0], space) if spec.layer_input_size else None
        self._last_for_all = -1  # the last layer that tokens without logits go through
        if shard.layers.stop == len(spec.layers):
            self._last_for_all = max(shard.layers.start, *map(max, group_layers(spec).values()))
        self._queued_batches: list[object] = []  # they must stay alive until their ops have run

    def forward(
        self, chunks: Sequence[ScheduledChunk], batch: Batch = None, *, all_rows: bool = False
    ) -> Generator[int, None, int]:
        """Queues the layers over the residual, and yields each one's number once its KV is queued.

        Returns how many rows the residual is left with. Once the last layer that keeps anything has
        stored it, only the tokens that want logits go on, unless `all_rows` is set.
        """
        self._queued_batches = [batch]
        batches: dict[Group, Batch] = {"full": batch} if batch else self._batches(chunks)
        self.look_up(chunks)
        return (yield from self.run(chunks, batches, all_rows=all_rows))

    def look_up(self, chunks: Sequence[ScheduledChunk]) -> None:
        """The part of `forward` that reads the tokens."""
        if self._inputs:
            self._inputs.look_up([token for chunk in chunks for token in chunk.tokens])

    def run(
        self, chunks: Sequence[ScheduledChunk], batches: dict[Group, Batch], *, all_rows: bool
    ) -> Generator[int, None, int]:
        """The rest of `forward`. With `all_rows` it only counts the tokens, as a graph needs."""
        rows = sum(len(chunk.tokens) for chunk in chunks)
        if self._inputs:
            self._inputs.write(rows)
        for index, layer in self._layers.items():
            layer.store_kv(batches[layer.group], rows)
            yield index
            if index == self._last_for_all and not all_rows:
                if not (wanted := logit_rows(chunks)):
                    return 0
                if len(wanted) < rows:
                    self._keep_rows(layer, wanted)
                    rows = len(wanted)
                    batches = self._batches([chunk.tail() for chunk in chunks if chunk.logits])
            layer.finish(batches[layer.group], rows)
        return rows

    def _batches(self, chunks: Sequence[ScheduledChunk]) -> dict[Group, Batch]:
        batches = {group: self._batch(group, chunks) for group in self._groups}
        self._queued_batches += batches, self._adapters and self._adapters.begin(chunks)
        return batches

    def _batch(self, group: Group, chunks: Sequence[ScheduledChunk]) -> Batch:
        ops = self._space.ops
        if group == "window":
            return ops.window_batch([chunk.in_window_group() for chunk in chunks], self._window)
        return ops.state_batch(legs_of(chunks)) if group == "state" else ops.batch(chunks)

    def _keep_rows(self, layer: Layer, rows: list[int]) -> None:
        self._space.ops.keep_rows(self._space.residual, rows)
        for part in (layer.mixer, self._inputs):
            if part:
                part.keep_rows(rows)

    def routed_tokens(self) -> dict[int, list[int]]:
        """For each layer that has experts, how many tokens each of them has been given."""
        return {
            index: layer.feed_forward.routed_tokens()
            for index, layer in self._layers.items()
            if isinstance(layer.feed_forward, MixtureOfExperts)
        }
