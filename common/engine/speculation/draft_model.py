"""A small model that drafts for a larger one with the same vocabulary."""

from tokenizers import Tokenizer

from common.engine.core.sampling import Sample, SamplingParams
from common.engine.runner.decoder import Decoder
from common.engine.speculation.network import Pass
from common.machine.errors import StartupError
from common.model.files import ModelFiles

# A GGUF file fills its padding with tokens of its own, so one vocabulary may be a little longer.
_MOST_EXTRA_SHARE = 0.02


class DraftModel:
    """A Network. It reads only tokens, so nothing about the larger model's KV changes."""

    skipped, keeps_guesses = 0, True

    def __init__(self, decoder: Decoder, model_vocab_size: int) -> None:
        self._decoder, self.spec, self.capacity = decoder, decoder.spec, decoder.capacity
        self.kv_dtype = decoder.ops.kv_dtype
        self.known_tokens = min(model_vocab_size, decoder.spec.vocab_size)

    def predict(self, chunks: Pass, params: list[SamplingParams], *, guessed: bool) -> list[Sample]:
        self._decoder.queue([chunk for _, chunk in chunks])
        return self._decoder.sample(params)


def _pieces(files: ModelFiles) -> tuple[dict[int, str], set[int]]:
    """What each token id stands for, and which ids are added tokens."""
    if files.tokenizer_json is None:
        raise StartupError(f"{files.location} has no tokenizer, so vocabularies cannot be compared")
    try:
        tokenizer = Tokenizer.from_buffer(files.tokenizer_json)
    except Exception as error:  # the library has no class of its own for errors
        raise StartupError(f"cannot read the tokenizer in {files.location}: {error}") from None
    pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
    return pieces, set(tokenizer.get_added_tokens_decoder())


def check_vocabulary(model: ModelFiles, drafter: ModelFiles) -> None:
    """Added tokens may differ, since a family's models give its reserved ones different names."""
    if model.tokenizer_json == drafter.tokenizer_json:
        return
    (ours, our_added), (theirs, their_added) = _pieces(model), _pieces(drafter)
    shared = sorted((ours.keys() & theirs.keys()) - our_added - their_added)
    if (token := next((own for own in shared if ours[own] != theirs[own]), None)) is not None:
        difference = f"its token {token} is {theirs[token]!r}, and the model's is {ours[token]!r}"
    elif abs(len(ours) - len(theirs)) > _MOST_EXTRA_SHARE * len(ours):
        difference = f"it has {len(theirs):,} tokens, and the model {len(ours):,}"
    else:
        return
    raise StartupError(
        f"it has another vocabulary: {difference}; choose a smaller model of the same family"
    )
