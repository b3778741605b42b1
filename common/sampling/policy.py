"""Sampling policy. It is a pure function of the resolved request and the tokens so far."""

import hashlib
import struct
from concurrent.futures import Future
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from common.engine.core.sampling import LogitAdjustments, SamplingParams
from common.engine.goals import MOST_DRAFTS
from common.sampling.restrictions import Restrictions
from kvrelay.protocol.logprobs import PROCESSED_LOGPROBS
from kvrelay.v1.inference_pb2 import Sampling

# Beyond these, scaling the logits would overflow long before it changed a choice.
_LEAST_SCALE, _MOST_SCALE = 1e-6, 1e6
_KEY = struct.Struct("<qII")


def uniform(seed: int, choice: int, position: int) -> float:
    """A counter-based generator: no state to lose when a reply moves to another worker."""
    digest = hashlib.blake2b(_KEY.pack(seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


class GrammarState(Protocol):
    """What a grammar allows next."""

    mask: bytes
    must_end: bool

    def advance(self, token: int) -> Future[None] | None: ...


class SamplingPolicy:
    def __init__(
        self,
        sampling: Sampling,
        prompt_tokens: int,
        choice: int = 0,
        matcher: GrammarState | None = None,
        restrictions: Restrictions | None = None,
    ) -> None:
        """`matcher` has been given the reply so far, and is ready by the first token."""
        self.end = prompt_tokens + sampling.max_tokens
        self._earliest_stop = prompt_tokens + sampling.min_tokens
        self._seed, self._choice, self._matcher = sampling.seed, choice, matcher
        self._restrictions, self._prompt_tokens = restrictions, prompt_tokens
        self._stops = frozenset(sampling.stop_token_ids)
        repetition = min(max(sampling.repetition_penalty or 1.0, _LEAST_SCALE), _MOST_SCALE)
        penalties = (repetition, sampling.frequency_penalty, sampling.presence_penalty)
        self._history = _History() if penalties != (1, 0, 0) else None
        adjustments = LogitAdjustments(
            list(sampling.logit_bias.items()), None, prompt_tokens, *penalties
        )
        is_masked = matcher or (restrictions and restrictions.has_mask)
        greedy = not (sampling.temperature >= _LEAST_SCALE and sampling.top_p > 0)
        self._params = SamplingParams(
            temperature=0.0 if greedy else min(sampling.temperature, _MOST_SCALE),
            top_k=max(sampling.top_k, 0),
            top_p=sampling.top_p,
            top_logprobs=sampling.logprobs if sampling.HasField("logprobs") else -1,
            suppress=list(sampling.suppress_tokens),
            min_p=sampling.min_p,
            adjustments=adjustments if adjustments.bias or self._history or is_masked else None,
            processed=sampling.logprobs_mode == PROCESSED_LOGPROBS,
        )

    def prepare(self, tokens: list[int]) -> Future[None] | None:
        return self._matcher.advance(tokens[-1]) if self._matcher else None

    def sampling_params(self, tokens: list[int]) -> SamplingParams:
        params, matcher, restrictions = self._params, self._matcher, self._restrictions
        if params.adjustments:
            history = self._history.of(tokens) if self._history else None
            allowed = matcher.mask if matcher else b""
            allowed = restrictions.mask(allowed) if restrictions else allowed
            params = params._replace(
                adjustments=params.adjustments._replace(history=history, allowed=allowed)
            )
        if restrictions and (barred := restrictions.barred_after(tokens, self._prompt_tokens)):
            params = params._replace(suppress=[*params.suppress, *barred])
        # A grammar that has nothing more to say outranks min_tokens.
        if len(tokens) < self._earliest_stop and not (matcher and matcher.must_end):
            params = params._replace(suppress=[*params.suppress, *self._stops])
        if params.temperature == 0:
            return params
        return params._replace(uniform=uniform(self._seed, self._choice, len(tokens)))

    def most_drafts(self, tokens: list[int]) -> int:
        # A grammar's next mask is not known until the token before it is certain.
        return 0 if self._matcher else self.end - len(tokens) - 1

    def finish_reason(self, tokens: list[int]) -> str:
        if tokens[-1] in self._stops:
            return "stop"
        return "length" if len(tokens) >= self.end else ""


class _History:
    """A growing list of tokens as an array, without converting all of it for each token."""

    def __init__(self) -> None:
        self._array, self._count = np.empty(0, np.int32), 0

    def of(self, tokens: list[int]) -> NDArray[np.int32]:
        if len(tokens) > len(self._array):
            self._array, self._count = np.empty(2 * len(tokens), np.int32), 0
        certain = max(0, self._count - MOST_DRAFTS)
        self._array[certain : len(tokens)] = tokens[certain:]
        self._count = len(tokens)
        return self._array[: self._count]
