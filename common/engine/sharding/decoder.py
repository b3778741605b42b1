"""One rank's part of a decoder. All ranks are given the same steps, in the same order."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from common.engine.core.cache_groups import group_layers, held_pieces
from common.engine.core.chunk import ScheduledChunk
from common.engine.layers.parameters import Parameters
from common.engine.ops.interface import Ops
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.sharding.links import Links
from common.engine.sharding.microbatches import Microbatches, split_step
from common.engine.sharding.pages import ShardPages
from common.engine.sharding.tensor_group import LinkedGroup
from common.engine.sharding.tensors import put, take
from common.model.spec import ModelSpec
from common.model.weights import Weights


class ShardDecoder(Decoder):
    """Its layers read the previous pipeline stage's output, and feed the next stage."""

    can_abandon = False  # the other ranks would wait for its part

    # Rank 0's: how it tells the others of a step, and from how many tokens on it cuts one in two.
    announce: Callable[[Microbatches, str], None]
    overlap_tokens = 0

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights | list[Parameters],
        ops: Ops,
        capacity: Capacity,
        links: Links,
    ) -> None:
        shard, group = links.shard, None
        if shard.columns > 1:
            group = LinkedGroup(ops, links, spec.hidden_size, capacity.step_tokens)
        super().__init__(spec, weights, ops, capacity, shard, group)
        self.links, self.is_eager = links, True
        self.shard_pages = [
            ShardPages(pages, layout, held_pieces(layers, shard), shard)
            for (layout, pages), layers in zip(
                self.groups, group_layers(spec).values(), strict=True
            )
        ]
        self.pages, *tails = self.shard_pages
        self.tails = [
            own._replace(pages=pages) for own, pages in zip(self.tails, tails, strict=True)
        ]
        # Of the step that is running, by microbatch.
        self._arriving: list[Callable[[], Tensor]] = []
        self._outputs: list[Tensor] = []

    def apart(self, spec: ModelSpec, parameters: list[Parameters], capacity: Capacity) -> Decoder:
        other = ShardDecoder(spec, parameters, self.ops, capacity, self.links)
        if self.shard.has_head(spec):
            other.announce = self.announce
        return other

    def forward(self, chunks: Sequence[ScheduledChunk]) -> Iterator[int]:
        """For rank 0, which is in the last stage and has the head."""
        has_stages = len(self.links.grid.stages) > 1
        microbatches = split_step(chunks, self.overlap_tokens if has_stages else 0)
        self.announce(microbatches, self.version_name)
        yield from self.run(microbatches)
        yield self.layout.pieces - 1
        put(self.ops, output := torch.cat(self._outputs), self._space.residual)
        self._queue_head(len(output))

    def run(self, microbatches: Microbatches) -> Iterator[int]:
        """This rank's part of a step. Yields the last piece that every rank has surely stored."""
        self._outputs = []
        if self.shard.layers.start:
            width = self.spec.hidden_size
            self._arriving = [self.links.expect(_count_rows(own), width) for own in microbatches]
        for number, chunks in enumerate(microbatches, 1):
            for piece in super().forward(chunks):
                yield max(piece - 1, -1) if number == len(microbatches) else -1
        if not self.shard.has_head(self.spec):
            self.ops.rest()
        self.links.finish_sending()

    def _read_input(self, chunks: Sequence[ScheduledChunk]) -> None:
        ops, shard, residual = self.ops, self.shard, self._space.residual
        if shard.layers.start:
            ops.rest()
            return put(ops, self._arriving.pop(0)(), residual)
        if shard.embeds:
            super()._read_input(chunks)
        if shard.columns > 1:  # only the first column has the embedding
            rows = _count_rows(chunks)
            sizes = [rows * self.spec.hidden_size] + [0] * (shard.columns - 1)
            embedded, *_ = self.links.gather(take(ops, residual, rows * shard.embeds), sizes)
            put(ops, embedded.reshape(rows, -1), residual)

    def _write_output(self, chunks: Sequence[ScheduledChunk], rows: int) -> Iterable[int]:
        self._outputs.append(output := take(self.ops, self._space.residual, rows))
        if self.shard.layers.stop < len(self.spec.layers):
            self.links.send(output)
        elif not rows and self.shard.columns > 1:
            # No gather followed the last layer's KV, so this one proves that all have stored it.
            self.links.gather(output, [0] * self.shard.columns)
        return ()


def _count_rows(chunks: Sequence[ScheduledChunk]) -> int:
    return sum(len(chunk.tokens) for chunk in chunks)
