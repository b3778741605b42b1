"""Compares rules for which reused tokens to compute: python -m benchmarks.corpora.recomputing

Its arguments are DOCUMENTS QUESTIONS [COUNT], with the files of benchmarks.corpora.answers. It asks
none of the questions that are answered there. A rule's score is the KL divergence of its logits
from those of `recompute`, summed over that mode's reply, which is far less noisy than F1.
"""

import random
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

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
_RECOMPUTE_TOKENS = 4
_SHIPPED = "best passages first"

Scores = dict[str, tuple[float, int]]  # each rule's divergence, and the tokens that it computed


def planned(prompt: BlendedPrompt, ratio: float) -> Mask:
    """The tokens that a worker computes."""
    computed = np.ones(len(prompt.tokens), bool)
    plan = plan_reuse(prompt.tokens, prompt.spans, prompt.head, _RECOMPUTE_TOKENS, ratio)
    for run in reused_positions(plan, len(computed)):
        computed[run.start : run.stop] = False
    return computed


def _rules(prompt: BlendedPrompt, layers: int) -> Iterator[tuple[str, Mask]]:
    """Each rule's tokens. The first must have been run before the others are asked for."""
    plain, shipped = planned(prompt, 0), planned(prompt, answers.RATIO)
    yield "none", plain
    attention, extra = prompt.attention(), int(shipped.sum() - plain.sum())
    yield _SHIPPED, shipped
    # The first passage stands where it was encoded, so its KV is exact.
    candidates = np.flatnonzero(~plain & (np.arange(len(plain)) >= prompt.spans[0].stop))

    def highest(scores: NDArray[Any], count: int = extra) -> Mask:
        computed = plain.copy()
        computed[candidates[np.argsort(-scores[candidates], kind="stable")[:count]]] = True
        return computed

    def by_block(scores: NDArray[Any]) -> NDArray[Any]:
        return np.add.reduceat(scores, range(0, len(scores), BLOCK_TOKENS)).repeat(BLOCK_TOKENS)

    offsets = np.zeros(len(plain))
    for span in prompt.spans:
        offsets[span.start : span.stop] = range(len(span))
    yield "every passage's start", highest(by_block(-offsets))
    yield "deviation, by token", highest(prompt.deviation)
    yield "deviation, by block", highest(by_block(prompt.deviation))
    weighted = attention * np.sqrt(prompt.deviation)
    yield "deviation times attention", highest(weighted)
    # To choose takes one layer for every token, and then every layer for the question.
    choosing = len(plain) // layers + len(plain) - prompt.spans[-1].stop
    yield "the same, less the cost of choosing", highest(weighted, max(extra - choosing, 0))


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
        changes = [scores[name][0] - scores[_SHIPPED][0] for scores in questions]
        change = f"{mean(changes):+.2f} ± {stdev(changes) / len(changes) ** 0.5:.2f}"
        print(f"| {name} | {mean(tokens):.0f} | {mean(divergences):.2f} | {change} |")


def _exact_logits(decoder: Decoder, tokenizer: Tokenizer, prompt: list[int]) -> Floats:
    rows: list[Floats] = []
    chunk = ScheduledChunk(prompt, 0, list(range(_CAPACITY.pages)), 1)
    while len(rows) < answers.REPLY_TOKENS:
        decoder.queue([chunk])
        rows.append(decoder.ops.to_numpy(decoder.logits, 1)[0].copy())
        token = int(rows[-1].argmax())
        if token == tokenizer.token_to_id("<|im_end|>") or "\n" in tokenizer.decode([token]):
            break
        chunk = ScheduledChunk([token], chunk.end, chunk.pages, 1)
    return np.array(rows)


def main(documents_path: str, questions_path: str, count: str = "24") -> None:
    documents, questions = answers.read(documents_path, questions_path)
    answered = set(map(id, answers.sample_of(questions, answers.QUESTIONS)))
    others: list[Question] = [question for question in questions if id(question) not in answered]
    random.Random(1).shuffle(others)
    prompts = []
    with serving(answers.MODEL) as client:
        add(client, documents, prepare=False)
        chatted = client.tokenize(chat("7"))
        head = chatted[: chatted.index(client.tokenize("7")[0])]
        for question in others[: int(count)]:
            sources = client.corpus.search(CORPUS, question.question, **answers.SELECTION)
            passages = [client.tokenize(source.text.strip() + "\n\n") for source in sources]
            prompts.append((passages[::-1], client.tokenize(answers.asking(question))[len(head) :]))
    files, scores = find_model(answers.MODEL, None, weights=True), []
    tokenizer = Tokenizer.from_pretrained(answers.MODEL)
    with tempfile.TemporaryDirectory() as folder:
        stored = open_model(files, Path(folder))
        ops = NativeOps(runnable_kernels()[0], usable_cores())
        decoder = Decoder(stored.spec, stored.checkpoint, ops, _CAPACITY)
        encoded = cache(lambda passage: encode_alone(decoder, head, passage))
        for passages, asked in prompts:
            prompt = BlendedPrompt(decoder, head, passages, asked, lambda own: encoded(tuple(own)))
            exact = _exact_logits(decoder, tokenizer, prompt.tokens)
            scores.append(score(prompt, len(stored.spec.layers), exact))
            print(scores[-1], file=sys.stderr)
    report(scores)


if __name__ == "__main__":
    main(*sys.argv[1:])
