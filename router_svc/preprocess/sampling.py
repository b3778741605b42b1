"""Checks a request's sampling, and fills in what it leaves unset."""

import math
import secrets

from kvrelay.protocol.logprobs import PROCESSED_LOGPROBS, RAW_LOGPROBS
from kvrelay.v1.inference_pb2 import Sampling
from router_svc.preprocess.checks import MAX_CHOICES, check_ids, require
from router_svc.preprocess.request import ResolvedRequest
from router_svc.preprocess.served_model import ServedModel

MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
_MAX_BIAS = 100
_TOKEN_FIELDS = ("stop_token_ids", "suppress_tokens", "allowed_token_ids", "logit_bias")

_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, math.inf),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "min_tokens": (0, math.inf),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "n": (1, MAX_CHOICES),
}


def check_range(field: str, value: float) -> None:
    low, high = _RANGES[field.removeprefix("prompt_")]
    if not (low <= value <= high and math.isfinite(value)):
        allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        require(False, field, f"must be {allowed}, not {value}")


def check_logprobs_mode(mode: str) -> None:
    rule = f"must be {RAW_LOGPROBS} or {PROCESSED_LOGPROBS}"
    if mode in ("raw_logits", "processed_logits"):
        rule = f"{mode} is not supported, as no route reports logits; it {rule}"
    require(mode in ("", RAW_LOGPROBS, PROCESSED_LOGPROBS), "logprobs_mode", rule)


def new_seed() -> int:
    return secrets.randbits(31)


def resolve_sampling(
    wire: Sampling, model: ServedModel, *, echo: bool = False
) -> tuple[Sampling, bytes]:
    """Returns the sampling without its logit_bias, and that alone as a serialized Sampling."""
    for field in _TOKEN_FIELDS:
        require(
            len(getattr(wire, field)) <= model.vocab_size, field, "is longer than the vocabulary"
        )
    sampling = Sampling(seed=new_seed(), n=1)
    sampling.MergeFrom(model.defaults)
    # The model's default max_tokens gives way to a worker's memory, so it is applied in dispatch.
    sampling.ClearField("max_tokens")
    # A request's list replaces the model's, to which MergeFrom would append it.
    if wire.suppress_tokens:
        sampling.ClearField("suppress_tokens")
    if wire.stop:
        sampling.ClearField("stop")
    if wire.HasField("max_tokens") and sampling.min_tokens > wire.max_tokens >= 0:
        sampling.min_tokens = wire.max_tokens
    sampling.MergeFrom(wire)
    check_logprobs_mode(sampling.logprobs_mode)
    for field in _RANGES:
        check_range(field, getattr(sampling, field))
    penalty = sampling.repetition_penalty
    require(0 < penalty < math.inf, "repetition_penalty", f"must be above 0, not {penalty}")
    if sampling.HasField("max_tokens"):
        max_tokens = sampling.max_tokens
        require(
            max_tokens >= (0 if echo else 1), "max_tokens", f"must be at least 1, not {max_tokens}"
        )
        rule = f"of {sampling.min_tokens:,} is more than the {max_tokens:,} that the reply may have"
        require(sampling.min_tokens <= max_tokens, "min_tokens", rule)
    require(len(sampling.stop) <= MAX_STOPS, "stop", f"may have at most {MAX_STOPS} strings")
    for stop in sampling.stop:
        rule = f"strings must have 1 to {MAX_STOP_CHARACTERS:,} characters"
        require(0 < len(stop) <= MAX_STOP_CHARACTERS, "stop", rule)
    _check_tokens(sampling, model)
    bias = Sampling()
    bias.logit_bias.MergeFrom(sampling.logit_bias)
    sampling.ClearField("logit_bias")
    return sampling, bias.SerializeToString()


def worker_sampling(request: ResolvedRequest, model: ServedModel) -> Sampling:
    """Workers stop at tokens. Stop strings are for the output stage, which has the text."""
    sampling = Sampling()
    sampling.CopyFrom(request.sampling)
    sampling.ClearField("stop")
    sampling.ClearField("bad_words")  # they get these as tokens
    sampling.stop_token_ids[:] = model.stop_tokens(sampling)
    if not sampling.HasField("logprobs"):
        sampling.ClearField("logprobs_mode")
        if request.for_receipt:
            sampling.logprobs = 0
    return sampling


def _check_tokens(sampling: Sampling, model: ServedModel) -> None:
    for field in _TOKEN_FIELDS:
        if ids := getattr(sampling, field):
            check_ids(ids, field, model.vocab_size)
    for bias in sampling.logit_bias.values():
        if not abs(bias) <= _MAX_BIAS:
            rule = f"values must be from {-_MAX_BIAS} to {_MAX_BIAS}, not {bias}"
            require(False, "logit_bias", rule)
    allowed, barred = set(sampling.allowed_token_ids), set(sampling.suppress_tokens)

    def leaves_a_token() -> bool:
        return bool(allowed - barred) if allowed else len(barred) < model.vocab_size

    require(leaves_a_token(), "suppress_tokens", "leaves no token to choose")
    if sampling.min_tokens:
        barred.update(model.stop_tokens(sampling))
        rule = "cannot be reached, since every token that is not suppressed ends the reply"
        require(leaves_a_token(), "min_tokens", rule)
