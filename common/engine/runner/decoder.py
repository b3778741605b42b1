"""A language model on a back end: the embedding, the stack of layers, and the head."""

import copy
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple, Self

from common.engine.core.cache_groups import Group, block_layout, group_layers, tail_layouts
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.layers.adapters import Adapters
from common.engine.layers.image_rope import InterleavedRope
from common.engine.layers.linear import TensorGroup
from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters, load_parameters
from common.engine.layers.site import Tensors
from common.engine.layers.stack import LayerStack
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Columns, Ops, Pages, Weight
from common.kv.layout import BlockLayout, TailLayout, WindowLayout
from common.model.shards import Shard
from common.model.spec import AttentionSpec, ModelSpec
from common.model.tensors import Matrix, linear_part
from common.model.weights import Weights

# Scoring wants logits for a whole chunk. They are made this many rows at a time, or more.
_LEAST_LOGIT_ROWS = 32


@dataclass(frozen=True)
class Capacity:
    """What the buffers are sized for."""

    step_tokens: int
    sequences: int
    context: int
    pages: int
    tail_pages: tuple[int, ...] = ()  # for each tail group; by default as many as `pages`


class CacheGroup(NamedTuple):
    """As transfers see it."""

    layout: BlockLayout | TailLayout
    pages: Pages


class Decoder:
    """A subclass may change where the layers' input comes from, and where their output goes."""

    can_abandon = True  # whether a step that has begun may be left unfinished
    version_name = ""  # by which a group's ranks know these weights
    _keeps_all_rows = False  # whether the last layer also finishes tokens that want no logits

    @staticmethod
    def tensors(spec: ModelSpec, shard: Shard | None = None) -> list[Tensors]:
        """Those of each of the shard's layers, and last those before and after the layers."""
        shard = shard or Shard.whole(spec)
        return [*LayerStack.tensors(spec, shard), _outer_tensors(spec, shard)]

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights | list[Parameters],
        ops: Ops,
        capacity: Capacity,
        shard: Shard | None = None,
        group: TensorGroup | None = None,
    ) -> None:
        """`weights` may be its `tensors`, already loaded."""
        shard = shard or Shard.whole(spec)
        self.spec, self.ops, self.capacity, self.shard = spec, ops, capacity, shard
        self._group = group
        self.is_eager = ops.backend != "native"  # `forward` computes, rather than only queues
        self.layout = block_layout(spec, ops.kv_dtype)
        # Attention reads `kv_pages`. Transfers use `pages`, which has every piece of a block.
        self.kv_pages = ops.pages(block_layout(spec, ops.kv_dtype, shard).kv, capacity.pages)
        self.pages: Pages = self.kv_pages
        counts = capacity.tail_pages or repeat(capacity.pages)
        tails = [
            ops.pages(own.kv if isinstance(own, WindowLayout) else own, count)
            for own, count in zip(tail_layouts(spec, ops.kv_dtype, shard), counts, strict=False)
        ]
        self.tails = list(map(CacheGroup, tail_layouts(spec, ops.kv_dtype), tails))
        # Each cache group's pages as the layers use them, with only this shard's part.
        self.own_pages = dict(zip(group_layers(spec), [self.kv_pages, *tails], strict=True))
        self._full_layers = group_layers(spec)["full"]
        self._space = Workspace(ops, spec.hidden_size, capacity.step_tokens, capacity.context)
        sections = spec.vision and spec.vision.rope_sections
        self._rope = (
            InterleavedRope(spec.attentions[0], sections, self._space) if sections else None
        )
        self._logit_rows = max(capacity.sequences, _LEAST_LOGIT_ROWS)
        if not isinstance(weights, list):
            weights = self.load(spec, weights)
        self._build(weights)

    def load(self, spec: ModelSpec, weights: Weights) -> list[Parameters]:
        return load_parameters(self.ops, weights, self.tensors(spec, self.shard), self._group)

    def _build(self, parameters: list[Parameters]) -> None:
        """Makes all that belongs to one version of the weights."""
        spec, shard = self.spec, self.shard
        *by_layer, self._outer = parameters
        self.adapters = Adapters(self._space, is_sharded=shard != Shard.whole(spec))
        by_layer = [replace(own, adapters=self.adapters) for own in by_layer]
        slots = _slots(spec, shard, self.own_pages)
        self._stack = LayerStack(spec, shard, by_layer, self._space, slots)
        if shard.has_head(spec):
            # Not shared, since a step that is queued ahead leaves its logits here between steps.
            self.logits = self.ops.rows(self._logit_rows, spec.vocab_size)
            self.final_norm = Norm(spec.final_norm, self._outer, "final_norm")
            self.head = self._outer.linear("head")

    def with_parameters(self, spec: ModelSpec, parameters: list[Parameters]) -> Self:
        """A decoder of other weights, on the same pages and buffers. Any thread may call this."""
        other = copy.copy(self)
        other.spec = spec
        other._build(parameters)
        return other

    def apart(self, spec: ModelSpec, parameters: list[Parameters], capacity: Capacity) -> "Decoder":
        """As `with_parameters`, but with pages and buffers of its own."""
        return Decoder(spec, parameters, self.ops, capacity)

    def unload(self) -> None:
        """Frees the weights. Its pages and sizes may still be used, and it still loads adapters."""
        del self._outer, self._stack
        if self.shard.has_head(self.spec):
            del self.logits, self.final_norm, self.head

    @property
    def groups(self) -> list[CacheGroup]:
        return [CacheGroup(self.layout, self.pages), *self.tails]

    @property
    def step_budget(self) -> int:
        """The scheduler's. The buffers also have room for a step to finish a tile."""
        return self.capacity.step_tokens - self.spec.step_overrun

    @property
    def embedding(self) -> Weight:
        return self._outer.weight("embedding" if "embedding" in self._outer.matrices else "head")

    def forward(self, chunks: Sequence[ScheduledChunk]) -> Iterator[int]:
        """Queues a step. As it goes, it yields the last piece of a block that is queued so far.

        When the ops have run, `logits` has a row for each token that wants one, as far as they fit.
        """
        if self._rope:
            self._rope.prepare(chunks)
        self._read_input(chunks)
        layers = self._stack.forward(chunks, all_rows=self._keeps_all_rows)
        try:
            while True:
                yield bisect_right(self._full_layers, next(layers)) - 1
        except StopIteration as end:
            rows: int = end.value
        yield from self._write_output(chunks, rows)

    def queue(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Queues a whole step."""
        for _ in self.forward(chunks):
            pass

    def sample(self, params: Sequence[SamplingParams]) -> list[Sample]:
        """Runs the step. `params` has an entry for each token that wanted logits."""
        room = self._logit_rows
        samples = self.ops.sample(self.logits, params[:room])
        for done in range(room, len(params), room):
            left = len(params) - done
            self.ops.keep_rows(self._space.residual, list(range(room, room + left)))
            self._queue_head(left)
            samples += self.ops.sample(self.logits, params[done : done + room])
        return samples

    def routed_tokens(self) -> dict[int, list[int]]:
        return self._stack.routed_tokens()

    def _read_input(self, chunks: Sequence[ScheduledChunk]) -> None:
        """Puts each token's embedding, or the features that replace it, in the residual."""
        ops, residual, row = self.ops, self._space.residual, 0
        tokens = [token for chunk in chunks for token in chunk.tokens]
        ops.embed(self.embedding, tokens, self.spec.embedding_scale, residual)
        for chunk in chunks:
            for position, features in chunk.features:
                ops.from_numpy(features, residual, row + position - chunk.start)
            row += len(chunk.tokens)
        if self.spec.learned_positions:
            positions = [chunk.start + at for chunk in chunks for at in range(len(chunk.tokens))]
            ops.embed_add(self._outer.weight("positions"), positions, residual)

    def _write_output(self, chunks: Sequence[ScheduledChunk], rows: int) -> Iterable[int]:
        """Makes logits of the residual's `rows`. Returns any further pieces that it has stored."""
        self._queue_head(rows)
        return ()

    def _queue_head(self, rows: int) -> None:
        if rows := min(rows, self._logit_rows):
            self.final_norm.write(self._space.residual, self._space.normed, rows)
            self.head.write(self._space.normed, self.logits, rows)
            if cap := self.spec.logit_cap:
                logits = Columns(self.logits, 0, self.spec.vocab_size)
                self.ops.combine("soft_cap", logits, self._space.number(cap), rows)


def _slots(spec: ModelSpec, shard: Shard, pages: dict[Group, Pages]) -> Iterator[KvSlot]:
    """Each of the shard's layers' slot."""
    slots = {
        index: KvSlot(pages[group], piece, group)
        for group, layers in group_layers(spec).items()
        for piece, index in enumerate(index for index in layers if index in shard.layers)
    }
    for index in shard.layers:
        mixer = spec.layers[index].mixer
        source = mixer.kv_of if isinstance(mixer, AttentionSpec) else None
        yield slots[index if source is None else source] if mixer else KvSlot(None, 0)


def _outer_tensors(spec: ModelSpec, shard: Shard) -> Tensors:
    def table(name: str, rows: int) -> Matrix:
        return Matrix((linear_part(name, rows, spec.hidden_size),), multiplied=False)

    names = spec.names
    tensors: Tensors = {}
    if shard.has_head(spec):
        head = table(names.embedding if spec.tied_embeddings else names.head, spec.vocab_size)
        tensors["head"] = replace(head, multiplied=True, scale=spec.logit_scale)
        tensors["final_norm"] = Norm.tensors(spec.final_norm, names.final_norm, spec.hidden_size)
    if shard.embeds and not (spec.tied_embeddings and "head" in tensors):
        tensors["embedding"] = table(names.embedding, spec.vocab_size)
    if shard.embeds and spec.learned_positions:
        tensors["positions"] = table(names.positions, spec.context)
    return tensors
