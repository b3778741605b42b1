"""A layer's experts as two grouped products. The host never learns which were chosen."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from common.engine.ops.cuda.device import PROGRAM_VALUES, Device
from common.engine.ops.cuda.kernels import experts as kernels
from common.engine.ops.cuda.tiles import Tile, choose_tile
from common.engine.ops.cuda.weights import DeviceWeight
from common.model.spec import Routing


class DeviceExperts:
    def __init__(
        self,
        sides: tuple[list[DeviceWeight], list[DeviceWeight]],
        routing: Routing,
        bias: list[float],
        first: int,
        device: Device,
    ) -> None:
        self._routing, self._device = routing, device
        self._ups, self._downs = map(_Stack, sides)
        self.held = slice(first, first + len(sides[0]))
        self._bias = device.upload(np.array(bias, np.float32))
        self._routed = torch.zeros(len(bias), dtype=torch.long, device=device.where)

    def routed_tokens(self) -> list[int]:
        with self._device.on_side_stream():
            counts: list[int] = self._device.download(self._routed).tolist()
        return counts

    def terms(
        self, x: Tensor, scores: Tensor, tiles: Sequence[Tile], slots: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts and their weighted results, both indexed [row][choice].

        A result is valid only if this process holds its expert. A padded step passes its KV
        `slots`, so that its padding rows go to no expert.
        """
        device, per_token, (rows, experts) = self._device, self._routing.per_token, scores.shape
        chosen, weights, counts, queues = self._route(scores, slots)
        self._routed[self.held] += counts[self.held]
        activated = x.new_empty(rows * per_token, self._downs.matrix.inputs)
        terms = scores.new_empty(*chosen.shape, self._downs.matrix.outputs)
        for source, stack, out, factors, terms_per_row in (
            (x, self._ups, activated, None, per_token),
            (activated, self._downs, terms, weights, 1),
        ):
            held, outputs, inputs = stack.values.shape
            busy = min(held, rows * per_token)
            tile = choose_tile(tiles, cdiv(rows * per_token, experts), busy * outputs, device)
            device.launch(
                kernels.expert_linear,
                (cdiv(outputs, tile.columns), held),
                *(source, stack.values, stack.bias, stack.scales, out, factors, counts, queues),
                *(rows, self.held.start, outputs, inputs, out.shape[-1]),
                TERMS_PER_ROW=terms_per_row,
                ACTIVATION=stack.matrix.activation,
                SLOPE=float(stack.matrix.clamp[0]),
                LIMIT=float(stack.matrix.clamp[1]),
                **tile.constants(inputs, device),
            )
        return chosen, terms

    def add(self, terms: Tensor, out: Tensor) -> None:
        rows, per_token, width = terms.shape
        self._device.launch(
            kernels.add_terms,
            (cdiv(rows * width, PROGRAM_VALUES),),
            *(terms, out, rows),
            WIDTH=width,
            PER_TOKEN=per_token,
            VALUES=PROGRAM_VALUES,
        )

    def _route(self, scores: Tensor, slots: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        routing, (rows, experts) = self._routing, scores.shape
        weights = scores.new_empty(rows, routing.per_token)
        chosen = torch.empty_like(weights, dtype=torch.int32)
        counts, queues = chosen.new_zeros(experts), chosen.new_empty(experts, rows)
        padded = next_power_of_2(experts)
        program_rows = max(1, 512 // padded)
        self._device.launch(
            kernels.route,
            (cdiv(rows, program_rows),),
            *(scores, self._bias, slots, chosen, weights, counts, queues),
            *(rows, float(routing.scale)),
            EXPERTS=experts,
            PER_TOKEN=routing.per_token,
            SIGMOID=routing.sigmoid,
            NORMALIZE=routing.normalize,
            GROUPS=routing.groups,
            GROUPS_PER_TOKEN=routing.groups_per_token,
            ROWS=program_rows,
            PADDED=padded,
        )
        return chosen, weights, counts, queues


class _Stack:
    """The experts' weights as [expert][output][input].

    Each weight becomes a view of the stack, which frees its separate copy.
    """

    def __init__(self, weights: list[DeviceWeight]) -> None:
        self.matrix, self.values = weights[0].matrix, torch.stack([own.values for own in weights])
        for weight, view in zip(weights, self.values, strict=True):
            weight.values = view
        biases = [own._bias for own in weights if own._bias is not None]
        self.bias = torch.stack(biases) if biases else None
        self.scales = torch.tensor([float(own.matrix.scale) for own in weights]).to(view.device)
