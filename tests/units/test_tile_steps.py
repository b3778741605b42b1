"""How the scheduler plans steps around tiles whose tokens attend to each other."""

import pytest

from common.engine.core.page_pool import PagePool
from common.engine.core.scheduler import Limits, Scheduler, TimeLimit
from common.engine.core.sequence import Sequence
from common.engine.core.tail_pages import WindowPages
from common.engine.core.tails import Tails
from common.engine.goals import Fill, Generation
from common.kv.layout import KvLayout, WindowLayout
from common.kv.tiles import Tile, TileSpan
from common.machine.step_time import StepTime

TILE = Tile(TileSpan(21, 16, 16, bidirectional=True), b"", 0, b"digest")
WINDOW = WindowLayout(KvLayout(1, 1, 16, "bfloat16", False), 20)


def planned_ends(budget, overrun=255, gap_target=None):
    """Where each step leaves two prompts beside a stream. They claim all of the window's pages."""
    pages = 3 * (WINDOW.reach + 1) + WindowPages.headroom(budget + overrun)
    tails = Tails([(WINDOW, pages)], budget + overrun)
    scheduler = Scheduler(PagePool(256), Limits(budget, 8), tails)
    if gap_target:
        scheduler.time_limit = lambda: TimeLimit(StepTime(1, 1, 1, 1, 1), gap_target)
    stream = Sequence([1] * 50, b"stream", Generation(None))
    ends = {Sequence([2] * 288, root, Fill(), (TILE,)): [] for root in (b"a", b"b")}
    for sequence in (stream, *ends):
        scheduler.add(sequence)
    for sequence in scheduler.reserve():
        scheduler.start(sequence, 0, 0)
    assert len(scheduler.running) == 3
    for _ in range(600):
        plan = scheduler.plan()
        assert sum(count for _, count in plan) <= budget + overrun
        for sequence, count in plan:
            scheduler.advance(sequence, count)
            if sequence is not stream:
                ends[sequence].append(sequence.computed)
            if not sequence.remaining:
                stream.append(1) if sequence is stream else scheduler.remove(sequence)
    return list(ends.values())


@pytest.mark.parametrize(
    "limits",
    [{"budget": 1}, {"budget": 40}, {"budget": 256}, {"budget": 256, "gap_target": 0.001}],
    ids=str,
)
def test_prompts_finish_and_no_step_ends_inside_a_tile(limits):
    for ends in planned_ends(**limits):
        assert ends[-1] == 288
        assert not [end for end in ends if TILE.start < end < TILE.span.end]


def test_without_headroom_for_a_tile_they_would_wait_before_it():
    assert max(map(max, planned_ends(40, overrun=0))) == TILE.start
