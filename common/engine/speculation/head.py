"""A next-token head in the MTP and EAGLE style: one layer over (token, previous hidden state)."""

import copy
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from common.engine.core.cache_groups import block_layout
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import Sample, SamplingParams
from common.engine.core.sequence import Sequence
from common.engine.layers.norm import Norm
from common.engine.layers.parameters import Parameters, load_parameters
from common.engine.layers.site import Tensors
from common.engine.layers.stack import LayerStack
from common.engine.layers.workspace import KvSlot, Workspace
from common.engine.ops.interface import Floats
from common.engine.runner.decoder import Capacity
from common.engine.speculation.hidden import HiddenDecoder
from common.engine.speculation.network import Pass
from common.model.mtp import HeadSpec
from common.model.shards import Shard
from common.model.tensors import Matrix, linear_part
from common.model.weights import Weights


class Head:
    """A Network. For the first guess it reads the model's hidden states, and then its own."""

    keeps_guesses = False

    @staticmethod
    def tensors(head: HeadSpec) -> list[Tensors]:
        spec = head.model
        width, norm = spec.hidden_size, spec.final_norm
        joined = linear_part(head.projection, width, 2 * width)
        outer: Tensors = {
            "token": Matrix((replace(joined, inputs=range(width)),)),
            "state": Matrix((replace(joined, inputs=range(width, 2 * width)),)),
            "token_norm": Norm.tensors(norm, head.token_norm, width),
            "state_norm": Norm.tensors(norm, head.state_norm, width),
            "final_norm": Norm.tensors(norm, spec.names.final_norm, width),
        }
        if not head.is_mtp:
            outer["head"] = Matrix((linear_part(spec.names.head, spec.vocab_size, width),))
        return [*LayerStack.tensors(spec, Shard.whole(spec)), outer]

    def __init__(
        self, decoder: HiddenDecoder, head: HeadSpec, weights: Weights, capacity: Capacity
    ) -> None:
        ops, spec, width = decoder.ops, head.model, head.model.hidden_size
        self.spec, self.capacity, self.kv_dtype = spec, capacity, ops.kv_dtype
        self.known_tokens, self.skipped = decoder.spec.vocab_size, int(head.is_mtp)
        self._ops, self._is_mtp = ops, head.is_mtp
        self._slot = KvSlot(ops.pages(block_layout(spec, ops.kv_dtype).kv, capacity.pages), 0)
        self._space = Workspace(ops, width, capacity.step_tokens, capacity.context)
        self._inputs = ops.rows(capacity.step_tokens, width)
        self._logits = ops.rows(capacity.sequences, spec.vocab_size)
        self._outputs = WeakKeyDictionary[Sequence, Floats]()  # behind each reply's last guess
        self._build(decoder, load_parameters(ops, weights, self.tensors(head)))

    def _build(self, decoder: HiddenDecoder, parameters: list[Parameters]) -> None:
        spec, (layer, outer) = self.spec, parameters
        self._decoder, self._parameters = decoder, parameters
        self._stack = LayerStack(spec, Shard.whole(spec), [layer], self._space, [self._slot])
        self._from_token, self._from_state = outer.linear("token"), outer.linear("state")
        self._head = decoder.head if self._is_mtp else outer.linear("head")
        self._token_norm, self._state_norm, self._final_norm = (
            Norm(spec.final_norm, outer, f"{name}_norm") for name in ("token", "state", "final")
        )

    def beside(self, decoder: HiddenDecoder, parameters: list[Parameters] | None) -> "Head":
        """The head for another version, on the same pages. By default it has the same weights."""
        other = copy.copy(self)
        other._build(decoder, parameters or self._parameters)
        return other

    def unload(self) -> None:
        del self._stack, self._from_token, self._from_state, self._head
        if self._is_mtp:  # a head from a file keeps its weights for later versions
            del self._parameters

    def predict(self, chunks: Pass, params: list[SamplingParams], *, guessed: bool) -> list[Sample]:
        version = chunks[0][0].version  # the same for a whole step
        head: Head = version.head if version else self
        return head._predict(chunks, params, guessed)

    def _predict(self, chunks: Pass, params: list[SamplingParams], guessed: bool) -> list[Sample]:
        ops, space = self._ops, self._space
        states = [
            self._outputs[reply] if guessed else self._states_before(reply, chunk)
            for reply, chunk in chunks
        ]
        tokens = [token for _, chunk in chunks for token in chunk.tokens]
        final_norm = self._final_norm if guessed else self._decoder.final_norm
        self._read_input(tokens, np.concatenate(states), final_norm)
        for _ in self._stack.forward([chunk for _, chunk in chunks]):
            pass
        outputs = ops.to_numpy(space.residual, len(params))
        if not params:
            return []
        sampled = (reply for reply, chunk in chunks if chunk.logits)
        self._outputs.update(zip(sampled, outputs[:, None], strict=True))
        self._final_norm.write(space.residual, space.normed, len(params))
        self._head.write(space.normed, self._logits, len(params))
        return ops.sample(self._logits, params)

    def _states_before(self, reply: Sequence, chunk: ScheduledChunk) -> Floats:
        first = chunk.start + self.skipped - 1
        states = self._decoder.hidden.load(reply.pages, range(first, first + len(chunk.tokens)))
        if first < 0:
            states[0] = 0
        return states

    def _read_input(self, tokens: list[int], states: Floats, final_norm: Norm) -> None:
        """`final_norm` is that of whichever network made the states."""
        ops, space, rows = self._ops, self._space, len(tokens)
        ops.from_numpy(np.nan_to_num(states), self._inputs)
        if self._is_mtp:
            final_norm.write(self._inputs, space.normed, rows)
            ops.to_rows(space.normed, self._inputs, rows)
        self._state_norm.write(self._inputs, space.normed, rows)
        self._from_state.write(space.normed, space.residual, rows)
        ops.embed(self._decoder.embedding, tokens, 1.0, self._inputs)
        self._token_norm.write(self._inputs, space.normed, rows)
        self._from_token.add(space.normed, space.residual, rows)
