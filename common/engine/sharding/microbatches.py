"""Cuts a step in two, so that one half computes while the other's activations travel."""

from collections.abc import Sequence
from dataclasses import replace

from common.engine.core.chunk import ScheduledChunk

Microbatches = Sequence[Sequence[ScheduledChunk]]


def split_step(chunks: Sequence[ScheduledChunk], least_tokens: int) -> list[list[ScheduledChunk]]:
    """Cuts no image. A step stays whole below `least_tokens`, or if that is 0."""
    total = sum(len(chunk.tokens) for chunk in chunks)
    if not 0 < least_tokens <= total:
        return [list(chunks)]
    left, index = total // 2, 0
    while left >= len(chunks[index].tokens):
        left, index = left - len(chunks[index].tokens), index + 1
    chunk = chunks[index]
    cut = chunk.start + left
    for first, features in chunk.features:
        if first < cut < first + len(features):
            cut = first if cut - first <= first + len(features) - cut else first + len(features)
    before, after = _cut(chunk, cut)
    microbatches = [[*chunks[:index], before], [after, *chunks[index + 1 :]]]
    kept = ([chunk for chunk in half if chunk.tokens] for half in microbatches)
    return [half for half in kept if half]


def _cut(chunk: ScheduledChunk, position: int) -> tuple[ScheduledChunk, ScheduledChunk]:
    first, second = chunk.tokens[: position - chunk.start], chunk.tokens[position - chunk.start :]
    logits = min(chunk.logits, len(second))
    earlier = tuple(each for each in chunk.features if each[0] < position)
    before = replace(chunk, tokens=first, logits=chunk.logits - logits, features=earlier)
    after = replace(
        chunk, tokens=second, start=position, logits=logits, features=chunk.features[len(earlier) :]
    )
    if not chunk.states:
        return before, after
    # At the cut, the state waits in the page that it was on its way to.
    passed = tuple(entry for entry in chunk.states if entry[0] < position)
    ahead = tuple(entry for entry in chunk.states if entry[0] > position)
    waiting = (position, chunk.states[len(passed)][1])
    return replace(before, states=(*passed, waiting)), replace(after, states=(waiting, *ahead))
