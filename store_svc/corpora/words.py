"""Text as SQLite's full-text index is to see it. The index itself folds case, accents and stems."""

import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces, so each character counts as a word.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)
_MAX_PHRASES = 128


def searchable(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", text))


def query_phrases(query: str, length: int) -> list[str]:
    """The query's runs of `length` words. None has a quote in it, so FTS5 can take them quoted.

    A long query gives only its last runs, since the question usually comes at the end.
    """
    words = re.findall(r"\w+", searchable(query).lower())
    phrases = [" ".join(words[at : at + length]) for at in range(len(words) - length + 1)]
    return list(dict.fromkeys(reversed(phrases)))[:_MAX_PHRASES]
