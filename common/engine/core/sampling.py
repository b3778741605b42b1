"""What a back end's sampler is told about one row of logits, and what it answers."""

from collections.abc import Sequence
from typing import NamedTuple

from common.engine.core.chunk import Array

NOT_FINITE, NOTHING_ALLOWED = -1, -2


class LogitAdjustments(NamedTuple):
    """Changes to the logits before a token is chosen, applied in this order."""

    bias: Sequence[tuple[int, float]] = ()
    history: Array | None = None  # of int32: the prompt, then the reply so far
    prompt_tokens: int = 0
    repetition_penalty: float = 1.0  # for tokens anywhere in the history
    frequency_penalty: float = 0.0  # for each use in the reply
    presence_penalty: float = 0.0  # for any use in the reply
    allowed: bytes = b""  # a bit for each token, lowest first; empty allows all


class SamplingParams(NamedTuple):
    """How to choose one token: adjust and suppress, then temperature, top-k, top-p and min-p."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    uniform: float = 0.0  # the random number, in [0, 1)
    top_logprobs: int = -1  # negative for no logprobs at all
    suppress: Sequence[int] = ()
    min_p: float = 0.0
    adjustments: LogitAdjustments | None = None
    forced_token: int = -1  # a token whose logprob is reported, in place of choosing one
    processed: bool = False  # also report logprobs as they are after all of the above


class Sample(NamedTuple):
    token: int  # or NOT_FINITE or NOTHING_ALLOWED
    logprob: float  # under the model itself
    top: list[tuple[int, float]]  # if processed, only of tokens that could have been chosen
    # If asked for; -inf for a token that was ruled out. As in vLLM, a greedy choice's is that of
    # the adjusted logits, with nothing cut off.
    processed_logprob: float | None = None
