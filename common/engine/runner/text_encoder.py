"""From texts' tokens to their embeddings, or to a cross-encoder's scores."""

from collections.abc import Callable, Generator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from common.engine.core.cache_groups import kv_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters, load_parameters
from common.engine.layers.pooling import POOLINGS
from common.engine.layers.site import Tensors
from common.engine.layers.stack import LayerStack
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Columns, Floats, Ops
from common.kv.blocks import blocks_covering
from common.model.encoders.spec import Backbone, Dense, EncoderSpec
from common.model.encoders.vectors import unit_length
from common.model.shards import Shard
from common.model.tensors import Matrix, linear_part
from common.model.weights import Weights

# A pass takes texts until it has this many tokens. Larger ones are no faster on a CPU.
PASS_TOKENS = 512
PASS_TEXTS = 128


class Text(NamedTuple):
    tokens: list[int]
    second_type: int = 0  # how many of the tokens, from the last, are of the second token type
    unpooled: int = 0  # how many, from the first, pooling leaves out
    sigmoid: bool = False  # whether its result goes through one


def _embedding_tensors(backbone: Backbone) -> Tensors:
    spec, names = backbone.model, backbone.model.names
    tables = {
        "words": (names.embedding, spec.vocab_size),
        "positions": (names.positions, spec.context),
        "types": (backbone.types_name, backbone.token_types),
    }
    return {"norm": Norm.tensors(spec.final_norm, names.final_norm, spec.hidden_size)} | {
        key: Matrix((linear_part(name, rows, spec.hidden_size),), multiplied=False)
        for key, (name, rows) in tables.items()
        if rows
    }


class _DenseLayer:
    def __init__(self, spec: Dense, weights: Weights, space: Workspace) -> None:
        matrix = Matrix((linear_part(spec.name, spec.outputs, spec.inputs, bias=spec.bias),))
        (parameters,) = load_parameters(space.ops, weights, [{"dense": matrix}])
        self._spec, self._space, self._linear = spec, space, parameters.linear("dense")
        self._inputs = space.ops.rows(PASS_TEXTS, spec.inputs)
        self._operand = space.ops.operand(PASS_TEXTS, spec.inputs)
        self._outputs = Columns(space.ops.rows(PASS_TEXTS, spec.outputs), 0, spec.outputs)

    def apply(self, x: Floats) -> Floats:
        ops, rows = self._space.ops, len(x)
        ops.from_numpy(x, self._inputs)
        ops.to_operand(self._inputs, self._operand, rows)
        self._linear.write(self._operand, self._outputs.rows, rows)
        if self._spec.activation == "tanh":
            ops.combine("soft_cap", self._outputs, self._space.number(1), rows)
        outputs = ops.to_numpy(self._outputs.rows, rows)
        return np.maximum(outputs, 0) if self._spec.activation == "relu" else outputs


class TextEncoder:
    """Texts are packed end to end, with no padding, and each attends only to itself."""

    def __init__(self, spec: EncoderSpec, weights_in: Callable[[str], Weights], ops: Ops) -> None:
        """`weights_in` gives the weights in a subfolder, or for an empty name the backbone's."""
        self.spec, self.ops, model = spec, ops, spec.backbone.model
        # The last text of a pass may begin just short of its budget.
        rows, shard = PASS_TOKENS + spec.max_tokens, Shard.whole(model)
        self._space = space = Workspace(ops, model.hidden_size, rows, spec.max_tokens)
        tensors = [*LayerStack.tensors(model, shard), _embedding_tensors(spec.backbone)]
        *by_layer, tables = load_parameters(ops, weights_in(""), tensors)
        self._tables: Parameters = tables
        self._norm = Norm(model.final_norm, tables, "norm")
        # No KV outlives its layer, so one layer of pages serves them all.
        layout = kv_layout(model.attentions[0], ops.kv_dtype)
        slot = KvSlot(ops.pages(layout, blocks_covering(rows) + PASS_TEXTS), 0)
        self._stack = LayerStack(model, shard, by_layer, space, [slot] * len(model.layers))
        self._head = [_DenseLayer(own, weights_in(own.folder), space) for own in spec.head]
        self._logits, self._chances = (Columns(ops.rows(PASS_TEXTS, 1), 0, 1) for _ in range(2))
        self._pools_one_row = spec.pooling == ("cls",)

    def encode(self, texts: Sequence[Text]) -> Generator[None, None, Floats]:
        """Returns a row for each text of one pass. Yields once in each layer."""
        chunks, ops = self._embed(texts), self.ops
        batch = ops.batch(chunks, causal=False)
        for _ in self._stack.forward(chunks, batch, all_rows=not self._pools_one_row):
            ops.run()
            yield
        results = self._pool(texts)
        for layer in self._head:
            results = layer.apply(results)
        if self.spec.normalize:
            results = unit_length(results)
        if any(wanted := [text.sigmoid for text in texts]):
            results = np.where(np.c_[wanted], self._sigmoid(results), results)
        return results

    def _embed(self, texts: Sequence[Text]) -> list[ScheduledChunk]:
        """Writes the texts' rows to the residual, and returns a chunk for each text."""
        backbone, ops, residual = self.spec.backbone, self.ops, self._space.residual
        words, positions, types, chunks, page = [], [], [], [], 0
        for text in texts:
            count = len(text.tokens)
            # Attention does not care for the order of rows. If only one token is pooled it goes
            # last, since the stack can take a chunk's last row alone through the last layer.
            turn = text.unpooled + 1 if self._pools_one_row else 0
            order = [*range(turn, count), *range(turn)]
            words += [text.tokens[at] for at in order]
            positions += [backbone.first_position + at for at in order]
            types += [int(at >= count - text.second_type) for at in order]
            pages = list(range(page, page := page + blocks_covering(count)))
            chunks.append(ScheduledChunk(words[-count:], 0, pages, 1))
        ops.embed(self._tables.weight("words"), words, 1.0, residual)
        if backbone.token_types:
            ops.embed_add(self._tables.weight("types"), types, residual)
        ops.embed_add(self._tables.weight("positions"), positions, residual)
        self._norm.apply(residual, len(words))
        return chunks

    def _pool(self, texts: Sequence[Text]) -> Floats:
        if self._pools_one_row:
            return self.ops.to_numpy(self._space.residual, len(texts))
        ends = list(accumulate((len(text.tokens) for text in texts), initial=0))
        rows = self.ops.to_numpy(self._space.residual, ends[-1])
        pooled = [
            [
                POOLINGS[kind](rows[start + text.unpooled : end], text.unpooled)
                for kind in self.spec.pooling
            ]
            for text, (start, end) in zip(texts, pairwise(ends), strict=True)
        ]
        return np.array(pooled, np.float32).reshape(len(texts), -1)

    def _sigmoid(self, logits: Floats) -> Floats:
        """By the ops, since numpy's `exp` differs between machines."""
        self.ops.from_numpy(logits, self._logits.rows)
        self.ops.from_numpy(np.ones_like(logits), self._chances.rows)
        self.ops.combine("times_sigmoid", self._chances, self._logits, len(logits))
        return self.ops.to_numpy(self._chances.rows, len(logits))

    def encode_now(self, texts: Sequence[Text]) -> Floats:
        passing = self.encode(texts)
        while True:
            try:
                next(passing)
            except StopIteration as end:
                results: Floats = end.value
                return results
