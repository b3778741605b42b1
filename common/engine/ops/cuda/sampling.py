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
from common.engine.ops.cuda.kernels import sampling as kernels

_SUMMED_AT_ONCE = 8192
_AT_ONCE = 4096  # how many of a row's scores the random choice reads at a time


class Sampler:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.tokens = torch.empty(0)  # the tokens of the last queued sampling, still on the device

    def begin(self, logits: Tensor, params: Sequence[SamplingParams]) -> Callable[[], list[Sample]]:
        results = self._device.begin_download(self.queue(logits, params))
        return lambda: list(map(_read_sample, results().tolist(), params))

    def queue(self, logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
        """Queues the sampling, and returns its results on the device.

        Each row holds the token, its raw logprob, its reported one, the likeliest tokens, and then
        their logprobs.
        """
        logits = logits[: len(params)]
        is_adjusted = any(row.adjustments or len(row.suppress) for row in params)
        scores = self._adjusted(logits, params) if is_adjusted else logits
        best, tokens = scores.max(1)
        self._draw(scores, best, params, tokens)
        problems = torch.where(best < 0, NOTHING_ALLOWED, NOT_FINITE)
        tokens = torch.where(best.isfinite(), tokens, problems)
        if any(row.forced_token >= 0 for row in params):
            forced = self._upload([row.forced_token for row in params])
            tokens = torch.where(forced >= 0, forced, tokens)
        best_score = best
        if scores is not logits:
            best = logits.amax(1)
        tokens = torch.where(best.isfinite(), tokens, NOT_FINITE)[:, None]
        self.tokens = tokens[:, 0]

        if (most := max(row.top_logprobs for row in params)) < 0:
            return tokens.expand(-1, 3)
        top = _likeliest(logits, most) if most else tokens[:, :0]
        logprobs = self._logprobs(logits, best, tokens, top)
        results = tokens, logprobs[:, :1], logprobs[:, :1], top, logprobs[:, 1:]
        table = torch.cat([part.double() for part in results], 1)
        if processed := [at for at, row in enumerate(params) if row.processed]:
            rows, own = self._upload(processed), [params[at] for at in processed]
            table[rows, 2:] = self._processed(
                scores[rows], best_score[rows], tokens[rows], own, most
            )
        return table

    def _logprobs(self, logits: Tensor, best: Tensor, tokens: Tensor, top: Tensor) -> Tensor:
        """Each row's logprob of its token, and then those of its `top`."""
        log_mass, width = torch.empty_like(best), logits.shape[1]
        columns = min(next_power_of_2(width), _SUMMED_AT_ONCE)
        self._device.launch(
            kernels.log_mass, (len(logits),), logits, best, log_mass, width, columns, num_warps=16
        )
        wanted = logits.gather(1, torch.cat([tokens.clamp(min=0), top], 1))
        return wanted - best[:, None] - log_mass[:, None]

    def _processed(
        self,
        scores: Tensor,
        best: Tensor,
        tokens: Tensor,
        params: Sequence[SamplingParams],
        most: int,
    ) -> Tensor:
        """Each row's processed logprob, its `most` likeliest tokens, and then their logprobs."""
        top = _likeliest(scores, most) if most else tokens[:, :0]
        # With a random number of 1, a draw finds the last of the tokens that are kept.
        cuts = [
            row._replace(uniform=1.0, forced_token=-1)
            if row.top_k or row.top_p < 1 or row.min_p
            else SamplingParams()
            for row in params
        ]
        last = torch.full_like(tokens[:, 0], -1)
        self._draw(scores, best, cuts, last)
        least, last = scores.gather(1, last[:, None].clamp(min=0)), last[:, None]
        ids = torch.arange(scores.shape[1], device=scores.device)
        is_cut = (last >= 0) & ((scores < least) | ((scores == least) & (ids > last)))
        sharpness = self._upload([1 / (row.temperature or 1) for row in params], np.float32)
        scaled = ((scores - best[:, None]) * sharpness[:, None]).masked_fill_(is_cut, -torch.inf)
        logprobs = self._logprobs(scaled, torch.zeros_like(best), tokens, top)
        logprobs = torch.where(best[:, None].isfinite(), logprobs, -torch.inf)
        return torch.cat([part.double() for part in (logprobs[:, :1], top, logprobs[:, 1:])], 1)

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

    def _draw(
        self, scores: Tensor, best: Tensor, params: Sequence[SamplingParams], tokens: Tensor
    ) -> None:
        """Replaces the likeliest token of each row that has a temperature."""
        width = scores.shape[1]
        settings = [
            (
                at,
                1 / row.temperature,
                min(row.top_k or width, width),
                row.top_p,
                row.min_p,
                row.uniform,
            )
            for at, row in enumerate(params)
            if row.temperature and row.forced_token < 0
        ]
        if not settings:
            return
        count, launch = len(settings), self._device.launch
        rows = min(next_power_of_2(count), self._device.sampled_rows)
        columns = min(next_power_of_2(width), _AT_ONCE) if rows > 1 else _AT_ONCE
        tallies = tokens.new_zeros(count, kernels.TALLY.value)
        shared = scores, best, self._upload(settings, np.float64), tallies
        constants = {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": 16}
        grid = -(-count // rows), -(-width // columns)
        launch(kernels.tally_scores, grid, *shared, count, **constants)
        launch(
            kernels.pick,
            grid[:1],
            *shared,
            tokens.new_empty(count, width),
            tokens,
            count,
            **constants,
        )


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """Each row's likeliest tokens. `topk` orders ties as it likes, so each key ends in its id."""
    bits = (logits + 0.0).view(torch.int32)  # adding zero turns -0 into 0
    ranks = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    keys = (ranks << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(min(count, logits.shape[1])).indices


def _read_sample(result: list[float], params: SamplingParams) -> Sample:
    token, logprob, reported, *top = result
    if token < 0 or params.top_logprobs < 0:
        return Sample(int(token), 0.0, [])
    top_logprobs = list(zip(map(int, top), top[len(top) // 2 :], strict=False))
    del top_logprobs[params.top_logprobs :]
    if not params.processed:
        return Sample(int(token), logprob, top_logprobs)
    possible = [entry for entry in top_logprobs if entry[1] > -torch.inf]
    return Sample(int(token), logprob, possible, reported)
