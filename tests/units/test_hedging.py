import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

import kvrelay
from router_svc.dispatch import hedging


class Race:
    def __init__(self):
        self.counters, self.claims, self.starts = Counter(), 0, 0
        self.hedges = hedging.Hedges(self.counters)

    @asynccontextmanager
    async def _start(self):
        self.claims, self.starts = self.claims + 1, self.starts + 1
        try:
            yield await self.spare
        finally:
            self.claims -= 1

    async def begin(self, has_spare=True):
        loop = asyncio.get_running_loop()
        self.silence, self.spare = loop.create_future(), loop.create_future()
        start = self._start if has_spare else lambda: None
        task = asyncio.create_task(self.hedges.race(self.silence, start))
        await settle()
        return task


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def run(scenario):
    asyncio.run(scenario(race := Race()))
    assert race.claims == 0
    return race


@pytest.mark.parametrize("worker_is_lost", [False, True])
def test_winner_keeps_its_claims_until_it_is_left(worker_is_lost):
    async def scenario(race):
        task = await race.begin()
        if worker_is_lost:
            race.silence.set_result(False)
            await settle()
        race.spare.set_result("token")
        async with await task as token:
            assert (token, race.claims) == ("token", 1)

    assert run(scenario).counters == {"hedges.won": 1}


@pytest.mark.parametrize("is_tie", [False, True])
def test_worker_that_speaks_again_keeps_the_reply(is_tie):
    async def scenario(race):
        task = await race.begin()
        if is_tie:
            race.spare.set_result("token")
        race.silence.set_result(True)
        assert (await task, race.claims) == (None, 0)

    assert run(scenario).counters == {"hedges.lost": 1}


def test_hedge_that_fails_is_not_repeated_and_fails_no_reply():
    async def scenario(race):
        task = await race.begin()
        race.spare.set_exception(kvrelay.OverloadedError("no room"))
        await settle()
        assert not task.done()
        race.silence.set_result(True)
        assert await task is None

    assert run(scenario).starts == 1


def test_client_that_leaves_ends_its_hedge_but_not_the_silence_of_others():
    async def scenario(race):
        (task := await race.begin()).cancel()
        await asyncio.wait([task])
        assert (race.claims, race.silence.done()) == (0, False)

    run(scenario)


def test_only_finished_replies_refill_the_budget(monkeypatch):
    monkeypatch.setattr(hedging, "_MOST_HEDGES", 2)

    async def scenario(race):
        async def silences(count, has_spare=True):
            before = race.starts
            for _ in range(count):
                task = await race.begin(has_spare)
                race.silence.set_result(True)
                await task
            return race.starts - before

        assert await silences(5, has_spare=False) == 0
        assert await silences(5) == 2
        race.counters["replies"] += 11
        assert await silences(5) == 1
        race.counters["replies"] += 1000
        assert await silences(5) == 2

    run(scenario)
