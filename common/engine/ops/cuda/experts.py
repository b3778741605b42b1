"""A layer's experts as two grouped products. The host never learns which were chosen."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from common.engine.ops.cuda.device import PROGRAM_VALUES, Device
from common.engine.ops.cuda.interface import Queues, Stack, Weight
from common.engine.ops.cuda.kernels.experts import add_terms
from common.engine.ops.cuda.kernels.routing import route
from common.engine.ops.cuda.tiles import Tile
from common.model.spec import Routing


class DeviceExperts:
    def __init__(
        self,
        sides: tuple[list[Weight], list[Weight]],
        routing: Routing,
        bias: list[float],
        first: int,
        device: Device,
    ) -> None:
        self._routing, self._device = routing, device
        self._ups, self._downs = (_stacks(side, first) for side in sides)
        self._down = sides[1][0].matrix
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
        chosen, weights, counts, queues = self._route(scores, slots)
        self._routed[self.held] += counts[self.held]
        activated = x.new_empty(chosen.numel(), self._down.inputs)
        terms = scores.new_empty(chosen.numel(), self._down.outputs)
        for first, stack in self._ups:
            own = Queues(chosen, counts, queues, first, self._routing.per_token)
            stack.multiply(x, activated, own, tiles)
        for first, stack in self._downs:
            own = Queues(chosen, counts, queues, first, 1, weights)
            stack.multiply(activated, terms, own, tiles)
        return chosen, terms.view(*chosen.shape, -1)

    def add(self, terms: Tensor, out: Tensor) -> None:
        rows, per_token, width = terms.shape
        self._device.launch(
            add_terms,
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
            route,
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


def _stacks(weights: list[Weight], first: int) -> list[tuple[int, Stack]]:
    """A stack for each run of experts that are quantised alike, with the number of its first."""
    stacks = []
    for _, alike in groupby(weights, lambda weight: weight.kind):
        run = list(alike)
        stacks.append((first, run[0].stack(run)))
        first += len(run)
    return stacks
