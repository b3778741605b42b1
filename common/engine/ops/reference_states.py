"""Recurrent layers in plain torch. Their states are laid out as the native ops' are."""

import torch
from torch import Tensor
from torch.nn import functional

from common.engine.core.cache_groups import LANES, whole_vectors
from common.engine.ops.interface import Legs, RecurrenceShape
from common.engine.ops.reference_pages import PieceBytes
from common.kv.layout import StateLayout


class TorchStates(PieceBytes):
    def __init__(self, layout: StateLayout, count: int) -> None:
        super().__init__(layout, count)
        self.floats = self._bytes.view(torch.float32)  # [layer][page][float]


class RecurrentOps:
    def state_batch(self, legs: Legs) -> Legs:
        return legs

    def convolve(
        self,
        x: Tensor,
        first_column: int,
        weights: Tensor,
        silu: bool,
        states: TorchStates,
        layer: int,
        legs: Legs,
    ) -> None:
        earlier, channels = len(weights) - 2, weights.shape[1]
        histories = states.floats[layer, :, : earlier * whole_vectors(channels)]
        histories = histories.unflatten(1, (earlier, whole_vectors(channels)))  # type: ignore[no-untyped-call]
        for row, tokens, source, target in (leg for own in legs for leg in own):
            new = x[row : row + tokens, first_column : first_column + channels]
            before = (
                histories[source, :, :channels] if source >= 0 else new.new_zeros(earlier, channels)
            )
            inputs = torch.cat([before, new])
            histories[target] = functional.pad(inputs[tokens:], (0, -channels % LANES))
            taps = enumerate(weights[:-1])
            result = weights[-1] + sum(inputs[at : at + tokens] * weight for at, weight in taps)
            new.copy_(functional.silu(result) if silu else result)

    def recur(
        self,
        x: Tensor,
        shape: RecurrenceShape,
        constants: Tensor,
        states: TorchStates,
        layer: int,
        legs: Legs,
        out: Tensor,
    ) -> None:
        heads, key_dim, width = shape.heads, shape.key_dim, whole_vectors(shape.value_dim)
        stored = states.floats[layer, :, shape.state_first :]
        stored = stored.unflatten(1, (heads, -1, key_dim, LANES)).transpose(2, 3)  # type: ignore[no-untyped-call]
        for row, tokens, source, target in (leg for own in legs for leg in own):
            state = stored[source].flatten(2) if source >= 0 else torch.zeros(heads, key_dim, width)
            state, read = _recur(x[row : row + tokens], shape, constants, state)
            stored[target], out[row : row + tokens] = state.view(heads, key_dim, -1, LANES), read


def _recur(
    x: Tensor, shape: RecurrenceShape, constants: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The state after these rows, as [head][key dimension][value dimension], and their results."""

    def by_head(first: int, heads: int, width: int) -> Tensor:
        own = x[:, first : first + heads * width].reshape(len(x), heads, 1, width)
        return own.repeat_interleave(shape.heads // heads, 1)

    queries, keys = (
        by_head(at, shape.key_heads, shape.key_dim) for at in (shape.queries, shape.keys)
    )
    values = by_head(shape.values, shape.heads, shape.value_dim)
    values = functional.pad(values, (0, state.shape[2] - shape.value_dim))
    log_rates, step_bias, skip = constants[:, :, None, None]
    steps = functional.softplus(by_head(shape.steps, shape.heads, 1) + step_bias)
    steps = steps.clamp(shape.shortest_step, shape.longest_step)
    is_delta, decays, read = shape.strengths >= 0, (-log_rates.exp() * steps).exp(), []
    strengths = by_head(shape.strengths, shape.heads, 1).sigmoid() if is_delta else steps
    for query, key, value, decay, strength in zip(
        queries, keys, values, decays, strengths, strict=True
    ):
        state = state * decay
        state = state + key.mT * (strength * (value - key @ state if is_delta else value))
        read.append(query @ state)
    return state, (torch.stack(read) + skip * values)[..., : shape.value_dim].flatten(1)
