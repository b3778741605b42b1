"""Recall, F1 and first-token time: python -m benchmarks.corpora.answers DOCUMENTS QUESTIONS [COUNT]

Both files are JSON Lines: "id" and "text"; and "question", "answers" and the id of its "document".
COUNT of the questions are also answered, the same ones each time. With --first-token, only the time
to the first token of each is measured.
"""

import argparse
import json
import random
import re
import secrets
import string
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any, NamedTuple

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

MODEL, _LAYERS = "HuggingFaceTB/SmolLM2-360M-Instruct", 32
QUESTIONS, REPLY_TOKENS = 150, 20
SELECTION: dict[str, Any] = {"selector": "bm25", "top": 11}  # about 2,000 tokens of XQuAD
RATIO = 0.1  # at which rules are compared
_LARGEST_RATIO = 0.15  # whose first token is still three times sooner than recompute's
_MODES: dict[str, dict[str, Any]] = {
    "no corpus": {},
    "recompute": {"mode": "recompute"},
    "reuse": {"mode": "reuse"},
    **{
        f"reuse, recompute_ratio {ratio}": {"mode": "reuse", "recompute_ratio": ratio}
        for ratio in (RATIO, _LARGEST_RATIO)
    },
}


class _Answer(NamedTuple):
    grade: tuple[float, bool]
    first_token_ms: float
    prompt_tokens: int
    computed_tokens: int


def read(documents_path: str, questions_path: str) -> tuple[list[kvrelay.Document], list[Question]]:
    def records(path: str) -> list[dict[str, Any]]:
        lines = Path(path).read_text("utf-8-sig").split("\n")
        return [json.loads(line) for line in lines if line.strip()]

    documents = [kvrelay.Document(**record) for record in records(documents_path)]
    return documents, [Question(**record) for record in records(questions_path)]


def sample_of(questions: Sequence[Question], count: int) -> list[Question]:
    return random.Random(0).sample(questions, count)


def asking(question: Question) -> list[dict[str, str]]:
    return chat(f"Question: {question.question}\nAnswer with a few words only.")


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _f1(reply: str, answer: str) -> float:
    """The F1 score of a reply's words against an answer's, as SQuAD defines it."""
    said, wanted = Counter(_words(reply)), Counter(_words(answer))
    return 2 * (said & wanted).total() / max(said.total() + wanted.total(), 1)


def grade(reply: str, question: Question) -> tuple[float, bool]:
    """The reply's F1, and whether it contains an answer, however much else it says."""
    said = " ".join(_words(reply))
    has_answer = any(" ".join(_words(answer)) in said for answer in question.answers)
    return max(_f1(reply, answer) for answer in question.answers), has_answer


def paired(ours: Sequence[float], theirs: Sequence[float], digits: int = 3) -> str:
    """The mean difference, and its standard error."""
    changes = [own - other for own, other in zip(ours, theirs, strict=True)]
    return f"{mean(changes):+.{digits}f} ± {stdev(changes) / len(changes) ** 0.5:.{digits}f}"


def report_grades(runs: Mapping[str, Sequence[tuple[float, bool]]]) -> None:
    print("| mode | F1 | less that of recompute | replies with the answer |")
    for mode, run in runs.items():
        f1s, has_answers = zip(*run, strict=True)
        change = paired(f1s, [f1 for f1, _ in runs["recompute"]])
        print(f"| {mode} | {mean(f1s):.3f} | {change} | {sum(has_answers)} |")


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


def _answer(
    client: kvrelay.Client, question: Question, options: dict[str, Any], max_tokens: int
) -> _Answer:
    corpus = {"name": CORPUS, "query": question.question, **SELECTION, **options}
    reply = client.generate(
        asking(question),
        corpus=corpus if options else None,
        max_tokens=max_tokens,
        temperature=0,
        stop=["\n"],
        cache_salt=secrets.token_hex(8),
    )
    answer = _Answer(
        grade(reply.text, question),
        first_token_ms(reply.trace),
        reply.usage.prompt_tokens,
        reply.trace.prefilled_tokens + reply.trace.decode_prompt_tokens,
    )
    print(options, *answer, repr(reply.text), question.answers, file=sys.stderr)
    return answer


def _compare_modes(client: kvrelay.Client, questions: Sequence[Question], max_tokens: int) -> None:
    """The modes take turns, so that a change in the machine's speed falls on all alike."""
    runs = defaultdict(list)
    for question in questions:
        for mode, options in _MODES.items():
            runs[mode].append(_answer(client, question, options, max_tokens))
    waits = {mode: median(own.first_token_ms for own in run) for mode, run in runs.items()}
    print("| mode | first token | times sooner | prompt tokens | computed |")
    for mode, run in runs.items():
        speed = f"{waits[mode] / 1000:.2f} s | {waits['recompute'] / waits[mode]:.1f}"
        tokens = mean(own.prompt_tokens for own in run), mean(own.computed_tokens for own in run)
        print(f"| {mode} | {speed} |", *(f"{count:,.0f} |" for count in tokens))
    if max_tokens > 1:
        report_grades({mode: [own.grade for own in run] for mode, run in runs.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents")
    parser.add_argument("questions")
    parser.add_argument("count", nargs="?", type=int, default=QUESTIONS)
    parser.add_argument("--first-token", action="store_true")
    arguments = parser.parse_args()
    documents, questions = read(arguments.documents, arguments.questions)
    sample = sample_of(questions, arguments.count)
    # Each question leaves 240 MB of its own in the store, which must not evict the passages.
    sizes = ("--kv-cache-memory=2GiB", "--store-memory=4GiB", "--store-disk=45GiB")
    with serving(MODEL, *sizes) as client:
        add(client, documents)
        if not arguments.first_token:
            selecting = Selecting(client, _LAYERS)
            _compare_layers(selecting, documents, sample)
            selecting.report(questions)
        _compare_modes(client, sample, 1 if arguments.first_token else REPLY_TOKENS)


if __name__ == "__main__":
    main()
