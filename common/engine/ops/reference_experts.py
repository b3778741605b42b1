"""The choice of experts, in plain torch."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from common.model.spec import Routing


@dataclass
class TorchExperts:
    ups: list[Any]
    downs: list[Any]
    routing: Routing
    bias: Tensor
    first: int
    _routed: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self._routed = torch.zeros(len(self.bias), dtype=torch.long)
        self.held = range(self.first, self.first + len(self.ups))

    def routed_tokens(self) -> list[int]:
        return self._routed.tolist()

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        chosen, weights = choose_experts(logits, self.routing, self.bias)
        held = slice(self.held.start, self.held.stop)
        self._routed[held] += chosen.flatten().bincount(minlength=len(self.bias))[held]
        return chosen, weights


def choose_experts(logits: Tensor, routing: Routing, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their weights."""
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    choice_scores = (scores + bias).view(len(logits), routing.groups, -1)
    if routing.groups > 1:
        counted = min(2 if routing.sigmoid else 1, choice_scores.shape[2])
        groups = choice_scores.topk(counted).values.sum(2).topk(routing.groups_per_token).indices
        choice_scores += choice_scores.new_full(choice_scores.shape[:2], -torch.inf).scatter(
            1, groups, 0.0
        )[:, :, None]
    chosen = choice_scores.flatten(1).topk(routing.per_token).indices
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return chosen, weights * routing.scale
