"""The one decoder, which a ModelSpec describes and a back end's ops run."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from common.engine.layer import Layer, Workspace, load_gain
from common.engine.matrices import load_named, named_matrices
from common.engine.ops.interface import Batch, Draw, Ops, Pages, Sample, Span, Weight
from common.engine.weights import Weights
from common.kv.layout import KvLayout
from common.model.shards import Shard
from common.model.spec import ModelSpec

# Scoring wants logits for a whole chunk. They are made this many rows at a time, or more.
_LEAST_LOGIT_ROWS = 32


@dataclass(frozen=True)
class Capacity:
    """What the buffers are sized for."""

    step_tokens: int
    sequences: int
    context: int
    pages: int


def kv_layout(spec: ModelSpec, dtype: str) -> KvLayout:
    return KvLayout(spec.layers, spec.kv_heads, spec.head_dim, dtype, bool(spec.latent))


class Decoder:
    can_abandon = True  # a step that has begun

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        ops: Ops,
        capacity: Capacity,
        shard: Shard | None = None,
    ) -> None:
        self.spec, self.ops, self.shard = spec, ops, shard or Shard.whole(spec)
        self.is_eager = ops.backend != "native"  # `forward` computes, rather than only queues
        self.layout = kv_layout(spec, ops.kv_dtype)
        own, layers = self.shard.narrowed(spec), self.shard.layers
        own_layout = replace(self.layout, layers=len(layers), kv_heads=own.kv_heads)
        self.own_pages = ops.pages(own_layout, capacity.pages)  # which `pages` may come to wrap
        self.pages: Pages = self.own_pages
        self._space = Workspace(own, ops, self.pages, capacity.step_tokens, capacity.context)
        *by_layer, self._tables = load_named(ops, weights, named_matrices(spec, self.shard))
        pairs = zip(layers, by_layer, strict=True)
        self._layers = [self._make_layer(at, weights, matrices) for at, matrices in pairs]
        # Past this layer's keys and values, only rows that lead to logits matter.
        self._thinned_layer: int | None = spec.layers - 1
        if self.shard.has_head(spec):
            self._logit_rows = max(capacity.sequences, _LEAST_LOGIT_ROWS)
            self.logits = ops.rows(self._logit_rows, spec.vocab_size)
            name, width = spec.names.final_norm, spec.hidden_size
            self._final_gain = load_gain(ops, weights, name, width, bias=spec.layer_norm)

    def _make_layer(self, index: int, weights: Weights, matrices: dict[str, Weight]) -> Layer:
        return Layer(self.spec, index, self.ops, weights, matrices, index - self.shard.layers.start)

    @property
    def embedding(self) -> Weight:
        return self._tables["embedding" if "embedding" in self._tables else "head"]

    def forward(self, spans: Sequence[Span]) -> Iterator[int]:
        """Queues a step, yielding the last of each block's pieces that is queued so far.

        When the ops have run, `logits` has a row for each token that wants one, as far as they fit.
        """
        self._embed(spans)
        self._queue_head((yield from self._run_layers(spans)))

    def _run_layers(self, spans: Sequence[Span], batch: Batch = None) -> Generator[int, None, int]:
        """Returns how many rows are left."""
        rows, batch = sum(len(span.tokens) for span in spans), batch or self.ops.batch(spans)
        self._queued_batches = [batch]
        for index, layer in zip(self.shard.layers, self._layers, strict=True):
            layer.store_kv(self._space, batch, rows)
            yield index
            if index == self._thinned_layer and sum(span.logits for span in spans) < rows:
                if not (last_tokens := self._keep_last_tokens(spans)):
                    return 0
                rows, batch = sum(span.logits for span in last_tokens), self.ops.batch(last_tokens)
                self._queued_batches.append(batch)
            layer.finish(self._space, batch, rows)
        return rows

    def routed_tokens(self) -> dict[int, list[int]]:
        """By layer and expert."""
        layers = zip(self.shard.layers, self._layers, strict=True)
        return {at: layer.experts.routed_tokens() for at, layer in layers if layer.experts}

    def _embed(self, spans: Sequence[Span]) -> None:
        ops, residual, row = self.ops, self._space.residual, 0
        tokens = [token for span in spans for token in span.tokens]
        ops.embed(self.embedding, tokens, self.spec.embedding_scale, residual)
        for span in spans:
            for position, features in span.features:
                ops.from_numpy(features, residual, row + position - span.start)
            row += len(span.tokens)
        if "positions" in self._tables:
            positions = [span.start + at for span in spans for at in range(len(span.tokens))]
            ops.embed_add(self._tables["positions"], positions, residual)

    def sample(self, draws: Sequence[Draw]) -> list[Sample]:
        """Runs the step. There is a draw for each token that wanted logits."""
        room = self._logit_rows
        samples = self.ops.sample(self.logits, draws[:room])
        for done in range(room, len(draws), room):
            left = len(draws) - done
            self.ops.keep_rows(self._space.residual, list(range(room, room + left)))
            self._queue_head(left)
            samples += self.ops.sample(self.logits, draws[done : done + room])
        return samples

    def _queue_head(self, rows: int) -> None:
        if rows := min(rows, self._logit_rows):
            ops, space = self.ops, self._space
            norm = ops.layer_norm if self.spec.layer_norm else ops.rms_norm
            norm(space.residual, self._final_gain, self.spec.norm_eps, space.normed, rows)
            ops.linear(space.normed, self._tables["head"], self.logits, rows)

    def _keep_last_tokens(self, spans: Sequence[Span]) -> list[Span]:
        rows: list[int] = []
        kept, end = [], 0
        for span in spans:
            end += len(span.tokens)
            if count := span.logits:
                rows += range(end - count, end)
                start = span.start + len(span.tokens) - count
                kept.append(Span(span.tokens[-count:], start, span.pages, count))
        self.ops.keep_rows(self._space.residual, rows)
        self.ops.keep_rows(self._space.qkv, rows)
        return kept

    def queue(self, spans: Sequence[Span]) -> None:
        """Queues a whole step."""
        for _ in self.forward(spans):
            pass
