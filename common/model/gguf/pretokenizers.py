"""How each kind of byte-level BPE cuts text into words, by its name in `tokenizer.ggml.pre`.

A GGUF file holds only that name. The patterns are part of each model's training, so they are the
makers' own, and not llama.cpp's approximations for its simpler regex engine.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Pretokenizer:
    patterns: tuple[str, ...]  # each cuts the words that the one before it made
    nfc: bool = False  # the text is first put in Unicode's composed form
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False  # for files that do not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# Letters that have a case, as an older Unicode listed them. Today's \p{LC} holds more.
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _gpt4_words(number: str, letter: str = r"\p{L}") -> str:
    word, symbols = f"{_BEFORE_WORD}[{letter}]+", rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join((_CONTRACTION, word, number, symbols, _SPACES))


def _cased_words(number: str, suffix: str = "") -> str:
    """Also cuts before a capital that follows a small letter."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = (f"{_BEFORE_WORD}{word}{suffix}" for word in (f"{upper}*{lower}+", f"{upper}+{lower}*"))
    return "|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_GPT2 = Pretokenizer((_GPT2_WORDS,))
_GPT4 = Pretokenizer((_gpt4_words(_THREE_DIGITS),))
_GPT4O = Pretokenizer((_cased_words(_THREE_DIGITS, _CONTRACTION + "?"),))
_QWEN = Pretokenizer((_gpt4_words(_DIGIT),))
_STARCODER = Pretokenizer((_DIGIT, _GPT2_WORDS))
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_IDEOGRAPHS, _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_IDEOGRAPHS,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

_KINDS = {
    "gpt-2 phi-2 gigachat mellum a.x-4.0 exaone4 trillion granite-docling": _GPT2,
    "olmo mpt": replace(_GPT2, nfc=True),
    "smollm starcoder refact codeshell minerva-7b": _STARCODER,
    "command-r": replace(_STARCODER, nfc=True),
    "dbrx chatglm-bpe": _GPT4,
    "smaug-bpe glm4 glm5": replace(_GPT4, ignore_merges=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": replace(
        _GPT4, ignore_merges=True, add_bos=True
    ),
    "stablelm2 megrez": _QWEN,
    "qwen2 deepseek-r1-qwen": replace(_QWEN, nfc=True),
    "qwen35": Pretokenizer((_gpt4_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "gpt-4o llama4 kanana2 minimax-m2": _GPT4O,
    "tekken pixtral": Pretokenizer((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True),
    "deepseek-coder": Pretokenizer(_DEEPSEEK_CODER),
    "deepseek-llm": Pretokenizer(_DEEPSEEK_LLM),
    "deepseek-v3": Pretokenizer(_DEEPSEEK_V3),
}
PRETOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
