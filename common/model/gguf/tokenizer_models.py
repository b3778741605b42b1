"""Builds the BPE of each `tokenizer.ggml.model`, with its steps before and after."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from common.model.gguf.pretokenizers import PRETOKENIZERS
from common.model.gguf.tokenizer_metadata import (
    PREFIX,
    TokenizerMetadata,
    Tokens,
    TokenType,
    unusable,
)

Merges = list[tuple[str, str]]
_SPACE = "\u2581"  # how SentencePiece writes a space


@dataclass(frozen=True)
class TokenizerModel:
    # Returns the tokenizer, and whether a text begins with BOS if the file does not say.
    build: Callable[[TokenizerMetadata, Tokens], tuple[Tokenizer, bool]]
    default_roles: Mapping[str, int] = field(default_factory=dict)


def _listed_merges(metadata: TokenizerMetadata, tokens: Tokens) -> Merges:
    merges, ids = [], tokens.ids
    for merge in metadata.array("merges", str):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise unusable(f"the merge {merge[:64]!r} does not join two tokens into a third")
        merges.append((left, right))
    return merges


def _merges_from_scores(metadata: TokenizerMetadata, tokens: Tokens) -> Merges:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    scores = metadata.array("scores", float, int, length=tokens.listed)
    if any(map(math.isnan, scores)):
        raise unusable(f"{PREFIX}scores holds a NaN")
    ranked, ids = [], tokens.ids
    for token, text in enumerate(tokens.texts):
        if tokens.types[token] != TokenType.NORMAL:
            continue
        # Some converters give every token one score. The ids are then the order of training,
        # except that runs of spaces come last. Those grow from the left, so long left parts win.
        order = token if text.strip(_SPACE) else len(ids)
        for cut in range(1, len(text)):
            if (left := text[:cut]) in ids and (right := text[cut:]) in ids:
                ranked.append((-scores[token], order, -cut, -len(right), left, right))
    return [(left, right) for *_, left, right in sorted(ranked)]


def _byte_level(metadata: TokenizerMetadata, tokens: Tokens) -> tuple[Tokenizer, bool]:
    name = metadata.get(PREFIX + "pre", str)
    if not name or name == "default":
        raise unusable(f"{PREFIX}pre does not say how text is cut into words")
    if name not in PRETOKENIZERS:
        raise unusable(f"{PREFIX}pre is {name[:64]!r}, which kvrelay does not know")
    kind, merges = PRETOKENIZERS[name], _listed_merges(metadata, tokens)
    tokenizer = Tokenizer(BPE(tokens.ids, merges, ignore_merges=kind.ignore_merges))
    if metadata.flag("normalizer.nfc", kind.nfc):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in kind.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, kind.add_bos


def _with_byte_fallback(tokens: Tokens, merges: Merges, *, space_prefix: bool) -> Tokenizer:
    unknown = tokens.texts[tokens.roles["unk"]] if "unk" in tokens.roles else None
    model = BPE(tokens.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    # As in llama.cpp, the prefix also goes after each added token, and before a leading space.
    prefix = [normalizers.Prepend(_SPACE)] if space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    to_text = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", left=1)] if space_prefix else []
    tokenizer.decoder = decoders.Sequence([*to_text, *strip])
    return tokenizer


def _sentencepiece(metadata: TokenizerMetadata, tokens: Tokens) -> tuple[Tokenizer, bool]:
    if metadata.flag("remove_extra_whitespaces", False):
        raise unusable(f"kvrelay does not support {PREFIX}remove_extra_whitespaces")
    merges, prefix = _merges_from_scores(metadata, tokens), metadata.flag("add_space_prefix", True)
    return _with_byte_fallback(tokens, merges, space_prefix=prefix), True


def _gemma4(metadata: TokenizerMetadata, tokens: Tokens) -> tuple[Tokenizer, bool]:
    if metadata.get(PREFIX + "metaspace.prepend_scheme", str) not in (None, "never"):
        raise unusable(f"kvrelay does not support {PREFIX}metaspace.prepend_scheme")
    return _with_byte_fallback(tokens, _listed_merges(metadata, tokens), space_prefix=False), True


TOKENIZER_MODELS = {
    # llama.cpp's default BOS and EOS for "gpt2" is 11, which is a comma in most vocabularies.
    "gpt2": TokenizerModel(_byte_level),
    "llama": TokenizerModel(_sentencepiece, {"unk": 0, "bos": 1, "eos": 2}),
    "gemma4": TokenizerModel(_gemma4),
}
