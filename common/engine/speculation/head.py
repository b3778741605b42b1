"""A next-token head in the MTP and EAGLE style: one layer over (token, previous hidden state)."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from safetensors import SafetensorError, safe_open

from common.engine.core.cache_groups import block_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.core.sequence import Sequence
from common.engine.layers.norm import Norm
from common.engine.layers.parameters import load_parameters
from common.engine.layers.site import Tensors
from common.engine.layers.stack import LayerStack
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Floats
from common.engine.runner.decoder import Decoder
from common.engine.runner.footprint import matrix_values
from common.engine.speculation.hidden import HiddenDecoder
from common.engine.speculation.speculator import DraftToken
from common.machine.errors import StartupError
from common.model.families import read_spec
from common.model.shards import Shard
from common.model.spec import ModelSpec
from common.model.tensors import Matrix, Part
from common.model.weights import Weights

HEAD_VERSION = "1"
# The head catches up this many tokens at a time. They are whole blocks, so a page that several
# replies share is never left half written.
_ROWS = 256
_OVERHEAD_STEPS = 0.02  # a guess's fixed cost, as a share of the model's step


@dataclass(frozen=True)
class HeadFile:
    path: Path
    spec: ModelSpec  # of one Llama layer, whose vocabulary is the model's first tokens

    @classmethod
    def read(cls, setting: str, model: ModelSpec) -> "HeadFile":
        flag, path = f"--speculate {setting}", Path(setting).expanduser()
        if not path.is_file():
            raise StartupError(f"{flag} is neither off, nor ngram, nor a head's file")
        try:
            with safe_open(path, "numpy") as file:
                notes = file.metadata() or {}
            version, config = notes["kvrelay_head"], json.loads(notes["config"])
        except (SafetensorError, OSError, LookupError, ValueError):
            raise StartupError(f"{flag} is not a head; scripts/fit_head.py makes one") from None
        if version != HEAD_VERSION:
            raise StartupError(f"{flag} has version {version}; this kvrelay reads {HEAD_VERSION}")
        spec = read_spec(config)
        spec = replace(spec, layers=spec.layers[:1])
        if spec.hidden_size != model.hidden_size or spec.vocab_size > model.vocab_size:
            raise StartupError(f"{flag} is a head for another model")
        return cls(path, spec)


def _tensors(spec: ModelSpec) -> list[Tensors]:
    width, norm = spec.hidden_size, spec.final_norm
    joined = Part("eh_proj.weight", (width, 2 * width))
    outer: Tensors = {
        "token": Matrix((replace(joined, inputs=range(width)),)),
        "state": Matrix((replace(joined, inputs=range(width, 2 * width)),)),
        "head": Matrix((Part("lm_head.weight", (spec.vocab_size, width)),)),
        "token_norm": Norm.tensors(norm, "enorm", width),
        "state_norm": Norm.tensors(norm, "hnorm", width),
        "final_norm": Norm.tensors(norm, spec.names.final_norm, width),
    }
    return [*LayerStack.tensors(spec, Shard.whole(spec)), outer]


class HeadDrafter:
    """The head's KV has pages of its own, under the same numbers as the model's.

    That KV never leaves the worker, and is brought up to date only when a guess is wanted.
    """

    def __init__(self, decoder: HiddenDecoder, spec: ModelSpec, weights: Weights) -> None:
        ops, width, capacity = decoder.ops, spec.hidden_size, decoder.capacity
        self._decoder, self._ops = decoder, ops
        slot = KvSlot(ops.pages(block_layout(spec, ops.kv_dtype).kv, capacity.pages), 0)
        self._space = Workspace(ops, width, _ROWS, capacity.context)
        layer, outer = load_parameters(ops, weights, tensors := _tensors(spec))
        self._stack = LayerStack(spec, Shard.whole(spec), [layer], self._space, [slot])
        self._from_token, self._from_state, self._head = map(
            outer.linear, ("token", "state", "head")
        )
        self._token_norm, self._state_norm, self._final_norm = (
            Norm(spec.final_norm, outer, f"{name}_norm") for name in ("token", "state", "final")
        )
        self._inputs, self._logits = ops.rows(_ROWS, width), ops.rows(1, spec.vocab_size)
        # For each sequence: its page_generation, and for how many positions the head has KV.
        self._known = WeakKeyDictionary[Sequence, tuple[int, int]]()
        share = matrix_values(tensors) / matrix_values(Decoder.tensors(decoder.spec))
        self.cost = _OVERHEAD_STEPS + min(share, 0.2)

    def guesses(self, sequence: Sequence) -> Iterator[DraftToken]:
        self._catch_up(sequence)
        position = len(sequence.tokens)
        while guess := self._guess():
            yield guess
            state = self._ops.to_numpy(self._space.residual, 1)
            self._forward(ScheduledChunk([guess.token], position, sequence.pages, 1), state)
            position += 1

    def _catch_up(self, sequence: Sequence) -> None:
        """Runs the tokens that the head has not seen, and leaves the last one's output."""
        pages, end = sequence.pages, len(sequence.tokens)
        generation, done = self._known.get(sequence, (sequence.page_generation, 0))
        first = min(done, end - 1) if generation == sequence.page_generation else 0
        for start in range(first, end, _ROWS):
            tokens = sequence.tokens[start : start + _ROWS]
            states = self._decoder.hidden.load(pages, range(start - 1, start - 1 + len(tokens)))
            if start == 0:
                states[0] = 0
            self._forward(ScheduledChunk(tokens, start, pages, int(start + _ROWS >= end)), states)
        self._known[sequence] = sequence.page_generation, end

    def _forward(self, chunk: ScheduledChunk, states: Floats) -> None:
        """`states` has the hidden state that comes before each of the chunk's tokens."""
        ops, space, rows = self._ops, self._space, len(states)
        ops.from_numpy(np.nan_to_num(states), self._inputs)
        self._state_norm.write(self._inputs, space.normed, rows)
        self._from_state.write(space.normed, space.residual, rows)
        ops.embed(self._decoder.embedding, chunk.tokens, 1.0, self._inputs)
        self._token_norm.write(self._inputs, space.normed, rows)
        self._from_token.add(space.normed, space.residual, rows)
        for _ in self._stack.forward([chunk]):
            ops.run()

    def _guess(self) -> DraftToken | None:
        self._final_norm.write(self._space.residual, self._space.normed, 1)
        self._head.write(self._space.normed, self._logits, 1)
        (sample,) = self._ops.sample(self._logits, [SamplingParams(top_logprobs=0)])
        return DraftToken(sample.token, math.exp(sample.logprob)) if sample.token >= 0 else None
