"""An adapter in the native kernels' layout. csrc/adapters.h describes it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.engine.ops import _native
from common.engine.ops.interface import Term
from common.engine.ops.packing import as_squares

Squares = NDArray[np.uint32]
_LINE_WORDS = 16


class _Block(NamedTuple):
    squares: Squares
    first_step: int
    panels: range  # of the whole product


def native_adapter(terms: Sequence[Term | None]) -> _native.Adapter:
    downs = {site: as_squares(term.down) for site, term in enumerate(terms) if term}
    ups = {site: list(_blocks(term)) for site, term in enumerate(terms) if term}
    in_order = [own for site in downs for own in (downs[site], *(up.squares for up in ups[site]))]
    weights = map(_native.Weight, _in_one_buffer(in_order))

    def fields(site: int) -> "_native.TermFields":
        down = next(weights)
        places = [
            (up.first_step, up.panels.start, len(up.panels), up.panels.step) for up in ups[site]
        ]
        return down, [(next(weights), *place) for place in places]

    return _native.Adapter([fields(site) if term else None for site, term in enumerate(terms)])


def _blocks(term: Term) -> Iterator[_Block]:
    """The parts of `up` that are not zero. The zeros would be a third of a usual adapter."""
    squares, stride = as_squares(term.up, is_gated=term.is_gated), 1 + term.is_gated
    is_used = squares.max(axis=2) > 0
    firsts, ends = is_used.argmax(1), is_used.shape[1] - is_used[:, ::-1].argmax(1)
    steps = list(map(range, firsts.tolist(), (ends * is_used.any(axis=1)).tolist()))
    for side in range(stride):
        for own_steps, run in groupby(range(side, len(squares), stride), steps.__getitem__):
            if own_steps:
                own = squares[panels := list(run), own_steps.start : own_steps.stop]
                even = np.pad(own, ((0, len(own) % 2), (0, 0), (0, 0)))
                yield _Block(even, own_steps.start, range(panels[0], panels[-1] + 1, stride))


def _in_one_buffer(parts: Sequence[Squares]) -> Iterator[Squares]:
    """A step then reads it from end to end, in huge pages and whole cache lines."""
    buffer = np.empty(sum(part.size for part in parts) + _LINE_WORDS, np.uint32)
    first = -buffer.ctypes.data // buffer.itemsize % _LINE_WORDS
    for part in parts:
        copy = buffer[first : (first := first + part.size)].reshape(part.shape)
        copy[...] = part
        yield copy
