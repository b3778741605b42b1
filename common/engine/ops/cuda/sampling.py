"""Samples all of a step's rows together, with one copy back to the host at the end.

Each torch op here is exact or elementwise, so no row's result depends on the others.
A row of NaN must come through without an index out of range, which would end the process.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from triton import next_power_of_2

from common.engine.core.sampling import NOT_FINITE, NOTHING_ALLOWED, Sample, SamplingParams
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.kernels import rowwise

# As in the native sampler, probabilities are summed as integers, so that the order of a sum does
# not matter. The likeliest token has this mass.
_MASS_OF_BEST = 2.0**40
_SUMMED_AT_ONCE = 8192


class Sampler:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.tokens = torch.empty(0)  # the tokens of the last queued sampling, still on the device

    def begin(self, logits: Tensor, params: Sequence[SamplingParams]) -> Callable[[], list[Sample]]:
        results = self._device.begin_download(self.queue(logits, params))
        return lambda: list(map(_read_sample, results().tolist(), params))

    def queue(self, logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
        """Queues the sampling, and returns its results on the device.

        Each row holds the token, its logprob, the likeliest tokens, and then their logprobs.
        """
        logits = logits[: len(params)]
        is_adjusted = any(row.adjustments or len(row.suppress) for row in params)
        scores = self._adjusted(logits, params) if is_adjusted else logits
        best, tokens = scores.max(1)
        if rows := [
            at for at, row in enumerate(params) if row.temperature and row.forced_token < 0
        ]:
            chosen = self._upload(rows)
            tokens[chosen] = self._pick(scores[chosen], [params[at] for at in rows])
        problems = torch.where(best < 0, NOTHING_ALLOWED, NOT_FINITE)
        tokens = torch.where(best.isfinite(), tokens, problems)
        if any(row.forced_token >= 0 for row in params):
            forced = self._upload([row.forced_token for row in params])
            tokens = torch.where(forced >= 0, forced, tokens)
        if scores is not logits:
            best = logits.amax(1)
        tokens = torch.where(best.isfinite(), tokens, NOT_FINITE)[:, None]
        self.tokens = tokens[:, 0]

        if (most := max(row.top_logprobs for row in params)) < 0:
            return tokens.expand(-1, 2)
        top = tokens[:, :0]
        if most:
            top = logits.argsort(dim=1, descending=True, stable=True)[:, :most]
        log_mass, width = torch.empty_like(best), logits.shape[1]
        columns = min(next_power_of_2(width), _SUMMED_AT_ONCE)
        self._device.launch(
            rowwise.log_mass, (len(params),), logits, best, log_mass, width, columns, num_warps=16
        )
        wanted = logits.gather(1, torch.cat([tokens.clamp(min=0), top], 1))
        logprobs = wanted - best[:, None] - log_mass[:, None]
        results = tokens, logprobs[:, :1], top, logprobs[:, 1:]
        return torch.cat([part.double() for part in results], 1)

    def _upload(self, values: ArrayLike, dtype: type[np.generic] = np.int64) -> Tensor:
        return self._device.upload(np.asarray(values, dtype))

    def _places(self, width: int, tokens: Iterable[tuple[int, Any]]) -> Tensor | None:
        """Turns (row, its tokens) pairs into indices in the flattened scores; None if empty."""
        places = [np.asarray(ids, np.int64) + row * width for row, ids in tokens if len(ids)]
        return self._upload(np.concatenate(places)) if places else None

    def _adjusted(self, logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
        scores, width = logits.clone(), logits.shape[1]
        flat = scores.view(-1)
        adjusted_rows = {
            row: row_params.adjustments
            for row, row_params in enumerate(params)
            if row_params.adjustments
        }

        biased = (
            (row, [token for token, _ in adjustments.bias])
            for row, adjustments in adjusted_rows.items()
        )
        if (places := self._places(width, biased)) is not None:
            biases = [
                bias for adjustments in adjusted_rows.values() for _, bias in adjustments.bias
            ]
            flat.index_add_(0, places, self._upload(biases, np.float32))

        penalised = [
            (row, adjustments, adjustments.history)
            for row, adjustments in adjusted_rows.items()
            if adjustments.history is not None
        ]
        if penalised:
            penalties = np.zeros((3, len(params)), np.float32)
            for row, adjustments, _ in penalised:
                repetition, presence = adjustments.repetition_penalty, adjustments.presence_penalty
                penalties[:, row] = repetition, adjustments.frequency_penalty, presence
            repetitions, frequencies, presences = self._device.upload(penalties)
            # A token that recurs is written once for each time, always with the same value.
            seen = (
                (row, tokens)
                for row, adjustments, tokens in penalised
                if adjustments.repetition_penalty != 1
            )
            if (places := self._places(width, seen)) is not None:
                old, factors = flat[places], repetitions[places // width]
                flat.index_copy_(0, places, torch.where(old < 0, old * factors, old / factors))
            used = (
                (row, tokens[adjustments.prompt_tokens :]) for row, adjustments, tokens in penalised
            )
            if (places := self._places(width, used)) is not None:
                ones, rows = torch.ones_like(places, dtype=flat.dtype), places // width
                uses = torch.zeros_like(flat).index_add_(0, places, ones)[places]
                costs = uses * frequencies[rows] + presences[rows]
                flat.index_copy_(0, places, flat[places] - costs)

        if masks := {
            row: adjustments.allowed
            for row, adjustments in adjusted_rows.items()
            if adjustments.allowed
        }:
            size, chosen = -(-width // 8), self._upload(list(masks))
            packed = [np.frombuffer(mask, np.uint8, size) for mask in masks.values()]
            bits = self._upload(1 << np.arange(8), np.uint8)
            is_barred = (self._upload(packed, np.uint8)[:, :, None] & bits) == 0
            scores[chosen] = scores[chosen].masked_fill(is_barred.flatten(1)[:, :width], -torch.inf)

        if (places := self._places(width, enumerate(row.suppress for row in params))) is not None:
            flat.index_fill_(0, places, -torch.inf)
        return scores

    def _pick(self, scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
        """Top-k, top-p, min-p and the random choice each keep a prefix of the sorted tokens."""
        width = scores.shape[1]
        settings = [
            (
                row.temperature,
                min(row.top_k or width, width),
                row.top_p,
                row.min_p,
                row.uniform,
            )
            for row in params
        ]
        columns = self._upload(np.transpose(settings), np.float64)[:, :, None]
        temperature, top_k, top_p, min_p, uniform = columns
        ranked, tokens = scores.sort(dim=1, descending=True, stable=True)
        weights = ((ranked - ranked[:, :1]) / temperature.float()).exp_().nan_to_num_(0.0)
        likely = (weights >= min_p.float()).sum(1, keepdim=True)
        mass = weights.mul_(_MASS_OF_BEST).long().cumsum_(1)

        def reaching(wanted: Tensor) -> Tensor:
            return torch.searchsorted(mass, wanted).clamp_(max=width - 1)

        kept = mass.gather(1, top_k.long() - 1)
        kept = mass.gather(1, reaching((top_p * kept).long().minimum(kept)))
        kept = kept.minimum(mass.gather(1, likely.clamp_(min=1) - 1))
        return tokens.gather(1, reaching(((uniform * kept).long() + 1).minimum(kept)))[:, 0]


def _read_sample(result: list[float], params: SamplingParams) -> Sample:
    token, logprob, *top = result
    if token < 0 or params.top_logprobs < 0:
        return Sample(int(token), 0.0, [])
    top_logprobs = list(zip(map(int, top), top[len(top) // 2 :], strict=False))
    return Sample(int(token), logprob, top_logprobs[: params.top_logprobs])
