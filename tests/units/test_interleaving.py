import asyncio
from functools import partial

import pytest

from kvrelay import InvalidRequestError, OverloadedError
from router_svc.dispatch.interleaving import interleave


class Server:
    """Has room for only so many parts at once."""

    def __init__(self, room):
        self.room, self.running, self.most = room, 0, 0

    async def part(self, name, fails=False):
        if self.running >= self.room:
            raise OverloadedError("no room")
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            for step in range(3):
                await asyncio.sleep(0)
                if fails and step:
                    raise InvalidRequestError("bad")
                yield name, step
        finally:
            self.running -= 1

    def run(self, count, at_once, failing=None):
        async def gather():
            parts = [partial(self.part, name, name == failing) for name in range(count)]
            try:
                return [item async for item in interleave(parts, at_once)]
            finally:
                assert self.running == 0

        return asyncio.run(gather())


@pytest.mark.parametrize(("room", "most"), [(99, 4), (2, 2), (1, 1)])
def test_every_part_runs_once_within_the_lanes_and_the_room(room, most):
    server = Server(room)
    items = server.run(10, 4)
    assert sorted(items, key=lambda item: item[0]) == [(n, s) for n in range(10) for s in range(3)]
    assert server.most == most


def test_overload_that_no_sibling_causes_is_an_error():
    with pytest.raises(OverloadedError):
        Server(0).run(10, 4)


def test_first_error_ends_every_part():
    with pytest.raises(InvalidRequestError):
        Server(99).run(10, 4, failing=5)
