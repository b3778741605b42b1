"""Turns a request's bad words into the runs of tokens that workers look for."""

from collections.abc import Sequence
from functools import partial

from kvrelay.v1.decode_pb2 import BadWord
from router_svc.preprocess.checks import require
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.threads import offload_if_large

MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 128
# A word takes about as long to tokenize as this many bytes of a request take to read.
_BYTES_PER_WORD = 4000


async def read_bad_words(words: Sequence[str], model: ServedModel) -> list[BadWord]:
    require(len(words) <= MAX_BAD_WORDS, "bad_words", f"may have at most {MAX_BAD_WORDS:,} entries")
    return await offload_if_large(len(words) * _BYTES_PER_WORD, partial(_tokenize, words, model))


def _tokenize(words: Sequence[str], model: ServedModel) -> list[BadWord]:
    runs: set[tuple[int, ...]] = set()
    rule = f"must each have 1 to {MAX_BAD_WORD_CHARACTERS} characters"
    for word in words:
        require(0 < len(word) <= MAX_BAD_WORD_CHARACTERS, "bad_words", rule)
        runs |= model.vocabulary.spellings(word.lstrip() or word)
    # A tokenizer may have tokens that the model lacks, and so never writes.
    return [BadWord(token_ids=run) for run in sorted(runs) if max(run) < model.vocab_size]
