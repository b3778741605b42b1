"""Compares rules for which reused tokens to compute: python -m benchmarks.corpora.recomputing

Its arguments are DOCUMENTS QUESTIONS [COUNT], with the files of benchmarks.corpora.answers. It asks
none of the questions that are answered there. A rule's score is the KL divergence of its logits
from those of `recompute`, summed over that mode's reply, which is far less noisy than F1.
With --f1 it does ask those questions, and grades the replies of CacheBlend's rule.
"""

import argparse
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import kvrelay
from benchmarks.corpora import answers
from benchmarks.corpora.blending import BlendedPrompt, Mask, encode_alone
from benchmarks.corpora.selecting import CORPUS, Question, add, chat
from benchmarks.serving import serving
from common.corpora.passages import plan_reuse, reused_positions
from common.engine.core.chunk import ScheduledChunk
from common.engine.ops._native import runnable_kernels
from common.engine.ops.interface import Floats
from common.engine.ops.native import NativeOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.stored_model import open_model
from common.kv.blocks import BLOCK_TOKENS
from common.machine.limits import usable_cores
from common.model.lookup import find_model

_CAPACITY = Capacity(step_tokens=4096, sequences=32, context=4096, pages=256)
_QUESTIONS, _RECOMPUTE_TOKENS = 24, 4
_SHIPPED = "best passages first"

Scores = dict[str, tuple[float, int]]  # each rule's divergence, and the tokens that it computed


def planned(prompt: BlendedPrompt, ratio: float) -> Mask:
    """The tokens that a worker computes."""
    computed = np.ones(len(prompt.tokens), bool)
    plan = plan_reuse(prompt.tokens, prompt.spans, prompt.head, _RECOMPUTE_TOKENS, ratio)
    for run in reused_positions(plan, len(computed)):
        computed[run.start : run.stop] = False
    return computed


def _highest(prompt: BlendedPrompt, scores: NDArray[Any], fewer: int = 0) -> Mask:
    """Plain reuse's tokens and then those that score highest, as many as the shipped rule's."""
    computed = planned(prompt, 0)
    extra = max(planned(prompt, answers.RATIO).sum() - computed.sum() - fewer, 0)
    # The first passage stands where it was encoded, so its KV is exact.
    candidates = np.flatnonzero(~computed & (np.arange(len(computed)) >= prompt.spans[0].stop))
    computed[candidates[np.argsort(-scores[candidates], kind="stable")[:extra]]] = True
    return computed


def _rules(prompt: BlendedPrompt, layers: int) -> Iterator[tuple[str, Mask]]:
    """Each rule's tokens. The first must have been run before the others are asked for."""
    yield "none", planned(prompt, 0)
    attention, tokens = prompt.attention(), len(prompt.tokens)
    yield _SHIPPED, planned(prompt, answers.RATIO)

    def by_block(scores: NDArray[Any]) -> NDArray[Any]:
        return np.add.reduceat(scores, range(0, len(scores), BLOCK_TOKENS)).repeat(BLOCK_TOKENS)

    offsets = np.zeros(tokens)
    for span in prompt.spans:
        offsets[span.start : span.stop] = range(len(span))
    yield "every passage's start", _highest(prompt, by_block(-offsets))
    yield "deviation, by token", _highest(prompt, prompt.deviation)
    yield "deviation, by block", _highest(prompt, by_block(prompt.deviation))
    weighted = attention * np.sqrt(prompt.deviation)
    yield "deviation times attention", _highest(prompt, weighted)
    # To choose takes one layer for every token, and then every layer for the question.
    choosing = tokens // layers + tokens - prompt.spans[-1].stop
    yield "the same, less the cost of choosing", _highest(prompt, weighted, choosing)


def _divergence(exact: Floats, approximate: Floats) -> float:
    wanted, given = (
        logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        for logits in (exact.astype(np.float64), approximate.astype(np.float64))
    )
    return float((np.exp(wanted) * (wanted - given)).sum())


def score(prompt: BlendedPrompt, layers: int, exact: Floats) -> Scores:
    """`exact` has the logits of each token of `recompute`'s greedy reply."""
    reply = exact.argmax(-1).tolist()
    return {
        name: (_divergence(exact, prompt.logits(computed, reply)), int(computed.sum()))
        for name, computed in _rules(prompt, layers)
    }


def report(questions: Sequence[Scores]) -> None:
    print(f"| rule | tokens computed | KL | less that of {_SHIPPED} |")
    for name in questions[0]:
        divergences, tokens = zip(*(scores[name] for scores in questions), strict=True)
        change = answers.paired(divergences, [scores[_SHIPPED][0] for scores in questions], 2)
        print(f"| {name} | {mean(tokens):.0f} | {mean(divergences):.2f} | {change} |")


class _Replier:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._pages = decoder, list(range(_CAPACITY.pages))
        self._tokenizer = Tokenizer.from_pretrained(answers.MODEL)

    def exact(self, prompt: BlendedPrompt) -> Floats:
        return self._greedy(self._logits(prompt.tokens, 0), len(prompt.tokens))

    def by_deviation(self, prompt: BlendedPrompt) -> Floats:
        (first,) = prompt.logits(_highest(prompt, prompt.deviation), [0])
        return self._greedy(first, len(prompt.tokens))

    def text(self, logits: Floats) -> str:
        return str(self._tokenizer.decode(logits.argmax(-1).tolist())).partition("\n")[0]

    def _logits(self, tokens: list[int], start: int) -> Floats:
        self._decoder.queue([ScheduledChunk(tokens, start, self._pages, 1)])
        return np.array(self._decoder.ops.to_numpy(self._decoder.logits, 1)[0])

    def _greedy(self, first: Floats, prompt_tokens: int) -> Floats:
        """The logits of each token of a reply, up to the end of its first line."""
        rows, end = [first], self._tokenizer.token_to_id("<|im_end|>")
        for position in range(prompt_tokens, prompt_tokens + answers.REPLY_TOKENS - 1):
            token = int(rows[-1].argmax())
            if token == end or "\n" in self._tokenizer.decode([token]):
                break
            rows.append(self._logits([token], position))
        return np.array(rows)


def _prompts(
    decoder: Decoder, documents: Sequence[kvrelay.Document], questions: Sequence[Question]
) -> Iterator[BlendedPrompt]:
    """The prompts that a router makes of the questions."""
    parts = []
    with serving(answers.MODEL) as client:
        add(client, documents, prepare=False)
        chatted = client.tokenize(chat("7"))
        head = chatted[: chatted.index(client.tokenize("7")[0])]
        for question in questions:
            sources = client.corpus.search(CORPUS, question.question, **answers.SELECTION)
            passages = [client.tokenize(source.text.strip() + "\n\n") for source in sources]
            parts.append((passages[::-1], client.tokenize(answers.asking(question))[len(head) :]))
    encoded = cache(lambda passage: encode_alone(decoder, head, passage))
    for passages, asked in parts:
        yield BlendedPrompt(decoder, head, passages, asked, lambda own: encoded(tuple(own)))


def _compare_rules(decoder: Decoder, prompts: Iterator[BlendedPrompt]) -> None:
    replier, scores = _Replier(decoder), []
    for prompt in prompts:
        scores.append(score(prompt, len(decoder.spec.layers), replier.exact(prompt)))
        print(scores[-1], file=sys.stderr)
    report(scores)


def _grade_replies(
    decoder: Decoder, prompts: Iterator[BlendedPrompt], questions: Sequence[Question]
) -> None:
    replier, runs = _Replier(decoder), defaultdict(list)
    for prompt, question in zip(prompts, questions, strict=True):
        for name, reply in (("recompute", replier.exact), ("deviation", replier.by_deviation)):
            runs[name].append(answers.grade(text := replier.text(reply(prompt)), question))
            print(name, repr(text), question.answers, file=sys.stderr)
    answers.report_grades(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents")
    parser.add_argument("questions")
    parser.add_argument("count", nargs="?", type=int)
    parser.add_argument("--f1", action="store_true")
    arguments = parser.parse_args()
    documents, questions = answers.read(arguments.documents, arguments.questions)
    answered = answers.sample_of(questions, answers.QUESTIONS)
    others = [own for own in questions if not any(own is taken for taken in answered)]
    random.Random(1).shuffle(others)
    asked = answered[: arguments.count] if arguments.f1 else others[: arguments.count or _QUESTIONS]
    with tempfile.TemporaryDirectory() as folder:
        stored = open_model(find_model(answers.MODEL, None, weights=True), Path(folder))
        ops = NativeOps(runnable_kernels()[0], usable_cores())
        decoder = Decoder(stored.spec, stored.checkpoint, ops, _CAPACITY)
        if arguments.f1:
            _grade_replies(decoder, _prompts(decoder, documents, asked), asked)
        else:
            _compare_rules(decoder, _prompts(decoder, documents, asked))


if __name__ == "__main__":
    main()
