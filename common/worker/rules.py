"""Checks the tokens that a request's sampling names, whether it is to generate or to replay."""

from collections.abc import Iterable

from common.sampling.restrictions import Restrictions
from common.worker.worker import Worker
from kvrelay.v1.decode_pb2 import BadWord
from kvrelay.v1.inference_pb2 import Sampling


def read_restrictions(
    worker: Worker, sampling: Sampling, bad_words: Iterable[BadWord]
) -> Restrictions | None:
    """Refuses a token that is outside the vocabulary, in any of the sampling's fields."""
    allowed = sampling.allowed_token_ids
    words = [word.token_ids for word in bad_words if word.token_ids]
    named = [*sampling.suppress_tokens, *sampling.stop_token_ids, *sampling.logit_bias]
    worker.check_token_ids([*named, *allowed, *(word[-1] for word in words)])
    if not (allowed or words):
        return None
    return Restrictions(allowed, words, worker.model.decoder.spec.vocab_size)
