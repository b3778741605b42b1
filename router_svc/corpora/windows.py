"""Cuts a passage into windows of about a sentence, for the embedding and rerank models to read.

One vector for a whole passage would blur a fact with the unrelated sentences around it.
"""

import re
from collections.abc import Iterator

# This is part of the name of stored vectors. Raise it if the same text would be cut otherwise.
VERSION = 1

# A sentence's end, a blank line, or the start of a heading, a list's item or a table's row.
_BREAK = re.compile(
    r"""[.!?]["')\]\u2019\u201d]*\s+(?![a-z\s])|[\u3002\uff01\uff1f\u0964\u061f]\s*"""
    r"|\n[^\S\n]*\n\s*|\n(?=[^\S\n]{0,8}(?:[-*+|] |#{1,6} |\d{1,3}[.)] ))"
)
# Anything shorter, such as "Dr." or a heading, means little alone and joins what follows it.
_MIN_BYTES = 24
_MAX_BYTES = 512
# Windows are cut by bytes, which needs no tokenizer. Even digits and code take this many a token.
_BYTES_PER_TOKEN = 2


def room_for(tokens: int) -> int:
    """How many bytes of UTF-8 a model that reads this many tokens can be given."""
    return max(_BYTES_PER_TOKEN * tokens, 2 * _MIN_BYTES)


def size(text: str) -> int:
    return len(text.strip().encode())


def windows(passage: str, max_tokens: int) -> list[str]:
    """They join to exactly the passage, and each suits a model that reads `max_tokens`."""
    limit, start = min(room_for(max_tokens), _MAX_BYTES), 0
    sentences = []
    for found in _BREAK.finditer(passage):
        if size(passage[start : found.end()]) >= _MIN_BYTES:
            sentences.append(passage[start : found.end()])
            start = found.end()
    if sentences and size(passage[start:]) < _MIN_BYTES:
        sentences[-1] += passage[start:]
    else:
        sentences.append(passage[start:])
    return [window for sentence in sentences for window in _halves(sentence, limit)]


def _halves(text: str, limit: int) -> Iterator[str]:
    """Halves a text until its parts are within the limit: at a line's end, or else a word's."""
    if size(text) <= limit:
        yield text
        return
    first, end = len(text) - len(text.lstrip()), len(text.rstrip())
    middle, reach = (first + end) // 2, (end - first) // 4
    cuts = (
        [at + 1 for at in range(middle - reach, middle + reach) if text[at] == gap] for gap in "\n "
    )
    cut = min(next(filter(None, cuts), [middle]), key=lambda at: abs(at - middle))
    yield from _halves(text[:cut], limit)
    yield from _halves(text[cut:], limit)


def ending(query: str, max_tokens: int) -> str:
    """As much of a query as such a model can be given. The question usually comes at the end."""
    return query.strip().encode()[-room_for(max_tokens) :].decode(errors="ignore")
