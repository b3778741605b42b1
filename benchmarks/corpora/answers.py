"""Recall, F1 and first-token time: python -m benchmarks.corpora.answers DOCUMENTS QUESTIONS [COUNT]

Both files are JSON Lines: "id" and "text"; and "question", "answers" and the id of its "document".
COUNT of the questions are also answered, the same ones each time.
"""

import json
import random
import re
import secrets
import string
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvrelay
from benchmarks.corpora.selecting import (
    CHUNK_TOKENS,
    CORPUS,
    Question,
    Selecting,
    add,
    chat,
    first_token_ms,
)
from benchmarks.serving import serving

_MODEL, _LAYERS = "HuggingFaceTB/SmolLM2-360M-Instruct", 32
_TOP = 11  # about 2,000 tokens of XQuAD's paragraphs
_ASKING = "Question: {}\nAnswer with a few words only."


def _records(path: str) -> list[dict[str, Any]]:
    lines = Path(path).read_text("utf-8-sig").split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def _f1(reply: str, answer: str) -> float:
    """The F1 score of a reply's words against an answer's, as SQuAD defines it."""

    def words(text: str) -> Counter[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())

    said, wanted = words(reply), words(answer)
    return 2 * (said & wanted).total() / max(said.total() + wanted.total(), 1)


def _compare_layers(
    selecting: Selecting, documents: Sequence[kvrelay.Document], questions: Sequence[Question]
) -> None:
    def keys(text: str, chunk_tokens: int) -> NDArray[np.float32]:
        """The text's pooled keys, as [layer][chunk][head and dimension]."""
        pooled = selecting.encode(text, range(_LAYERS), chunk_tokens)
        values = np.frombuffer(pooled.data, np.int8).reshape(pooled.chunks, _LAYERS, -1)
        return values.swapaxes(0, 1).astype(np.float32)

    by_document = [keys(document.text + "\n\n", CHUNK_TOKENS) for document in documents]
    chunks, firsts = (
        np.concatenate(by_document, 1),
        np.cumsum([0, *(part.shape[1] for part in by_document[:-1])]),
    )
    places = {document.id: at for at, document in enumerate(documents)}
    for name, chunk_tokens in (("pooled", CHUNK_TOKENS), ("by token", 1)):
        found = []
        for question in questions:
            best = (keys(question.question, chunk_tokens) @ chunks.swapaxes(1, 2)).max(1)
            scores = np.maximum.reduceat(best, firsts, 1)
            found.append((scores >= scores[:, [places[question.document]]]).sum(1) <= 4)
        print(f"recall at 4 by layer, the question {name}:", np.mean(found, 0).round(2), flush=True)


def _compare_modes(client: kvrelay.Client, questions: Sequence[Question]) -> None:
    runs = defaultdict(list)
    for question in questions:
        for mode in ("no corpus", "recompute", "reuse"):
            corpus = {"name": CORPUS, "mode": mode, "top": _TOP, "query": question.question}
            reply = client.generate(
                chat(_ASKING.format(question.question)),
                corpus=None if mode == "no corpus" else corpus,
                max_tokens=20,
                temperature=0,
                stop=["\n"],
                cache_salt=secrets.token_hex(8),
            )
            wait = first_token_ms(reply.trace)
            computed = reply.trace.prefilled_tokens + reply.trace.decode_prompt_tokens
            f1 = max(_f1(reply.text, answer) for answer in question.answers)
            runs[mode].append((f1, wait, reply.usage.prompt_tokens, computed))
            print(mode, *runs[mode][-1], repr(reply.text), question.answers, file=sys.stderr)
    print("| mode | F1 | first token | prompt tokens | computed |")
    for mode, rows in runs.items():
        f1s, waits, tokens, computeds = zip(*rows, strict=True)
        sizes = f"{mean(tokens):,.0f} | {mean(computeds):,.0f}"
        print(f"| {mode} | {mean(f1s):.3f} | {median(waits):,.0f} ms | {sizes} |")
    changes = [a[0] - b[0] for a, b in zip(runs["reuse"], runs["recompute"], strict=True)]
    print(
        f"reuse less recompute: {mean(changes):+.3f} ± {stdev(changes) / len(changes) ** 0.5:.3f}"
    )


def main(documents_path: str, questions_path: str, count: str = "150") -> None:
    documents = [kvrelay.Document(**record) for record in _records(documents_path)]
    questions = [Question(**record) for record in _records(questions_path)]
    sample = random.Random(0).sample(questions, int(count))
    # Each question leaves 160 MB of its own in the store, which must not evict the passages.
    sizes = ("--kv-cache-memory=2GiB", "--store-memory=4GiB", "--store-disk=30GiB")
    with serving(_MODEL, *sizes) as client:
        add(client, documents)
        selecting = Selecting(client, _LAYERS)
        _compare_layers(selecting, documents, sample)
        selecting.report(questions)
        _compare_modes(client, sample)


if __name__ == "__main__":
    main(*sys.argv[1:])
