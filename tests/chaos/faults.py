"""Which faults happen, and when. A seed fixes the plan; the machine decides the timing."""

import asyncio
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

from tests.chaos import corruption
from tests.chaos.adapters import EVENTS
from tests.chaos.fleet import ROLES
from tests.chaos.updates import UPDATE

_GAP_SECONDS = 0.8
_MOST_AT_ONCE = 3
# Services give up on a frozen peer after 6 seconds, and the SDK on a router after 15.
_STOPPED_SECONDS = {"freeze": 8, "long-freeze": 17}
# gRPC waits up to this long before it dials a restarted process again.
_REDIAL_SECONDS = {"router": 1.5}


@dataclass(frozen=True, eq=False)
class Fault:
    # kill, terminate, pause, freeze, long-freeze, corrupt-memory, corrupt-disk, or an event
    kind: str
    role: str
    seed: int

    @property
    def deaths(self):
        """How many deaths of workers this fault may count as, for one request."""
        if self.role == "router":  # a thawed router has lost both of a request's workers
            return 2 * (self.kind in _STOPPED_SECONDS)
        return int(self.role in ("prefill", "decode") and self.kind in ("kill", "freeze"))


def plan(total, rng):
    """Deals from decks, each of which has every kind of fault for every role."""
    kinds = ("kill", "kill", "terminate", "pause", "freeze")
    deck = [(kind, role) for kind in kinds for role in ROLES]
    deck += [("corrupt-memory", "store"), ("corrupt-disk", "store")] * 2
    deck += [("long-freeze", "router")]
    deck += [(event, "router") for event in (*EVENTS, UPDATE, UPDATE)] * 2
    dealt = []
    while len(dealt) < total:
        dealt += rng.sample(deck, len(deck))
    return [Fault(*card, rng.getrandbits(32)) for card in dealt[:total]]


class Saboteur:
    def __init__(self, fleet, load, worker, say):
        """`worker` is any worker's status, which says what the model's blocks are like."""
        self._fleet, self._load, self._worker, self._say = fleet, load, worker, say
        self._troubled = set()
        self.done = Counter()

    async def inflict(self, faults):
        """Runs the faults, several at a time. Returns when every process is back."""
        waiting = list(faults)
        async with asyncio.TaskGroup() as group:
            while waiting:
                fault = next(filter(self._is_fair, waiting), None)
                if fault:
                    waiting.remove(fault)
                    group.create_task(self._run(fault, self._claim(fault)))
                await asyncio.sleep(_GAP_SECONDS if fault else 0.1)

    def _healthy(self, role):
        return [node for node in self._fleet.of(role) if node not in self._troubled]

    def _is_fair(self, fault):
        """False if it could fail a request by design: with no router, or three deaths in a row."""
        needed = 2 if fault.role == "router" else 1
        if len(self._troubled) >= _MOST_AT_ONCE or len(self._healthy(fault.role)) < needed:
            return False
        exposures = [self._load.deadly_faults, *self._load.exposure.values()]
        return all(sum(each.deaths for each in (*seen, fault)) < 3 for seen in exposures)

    def _claim(self, fault):
        node = random.Random(fault.seed).choice(self._healthy(fault.role))
        self._troubled.add(node)
        if fault.deaths:
            for seen in (self._load.deadly_faults, *self._load.exposure.values()):
                seen.add(fault)
        return node

    async def _run(self, fault, node):
        rng = random.Random(fault.seed)
        node.check_alive()
        await _wait_until_busy(node)
        self._say(f"{fault.kind} {node}")
        if fault.kind in EVENTS:
            await self._load.adapters.change(fault.kind, node)
        elif fault.kind == UPDATE:
            await self._load.updates.change(node)
        elif fault.kind.startswith("corrupt"):
            wanted = corruption.chains(self._load.upcoming(40), self._load.updates.fingerprint)
            if fault.kind == "corrupt-memory":
                await corruption.corrupt_memory(node, wanted, self._worker.reaches, rng)
            else:
                corruption.corrupt_disk(node, wanted, rng)
        elif fault.kind in ("pause", *_STOPPED_SECONDS):
            node.process.popen.send_signal(signal.SIGSTOP)
            await asyncio.sleep(_STOPPED_SECONDS.get(fault.kind, rng.uniform(0.2, 1.5)))
            node.process.popen.send_signal(signal.SIGCONT)
        else:
            node.process.popen.send_signal(
                signal.SIGKILL if fault.kind == "kill" else signal.SIGTERM
            )
            code = await node.wait_for_exit()
            assert fault.kind == "kill" or code == 0, f"{node} exited with {code} on SIGTERM"
            await asyncio.sleep(rng.uniform(0, 0.5))
            node.start()
        await node.wait_until_ready()
        await asyncio.sleep(_REDIAL_SECONDS.get(node.role, 0.3))
        self._troubled.remove(node)
        self._load.deadly_faults.discard(fault)
        self.done[fault.kind] += 1


async def _wait_until_busy(node):
    """A fault on an idle process shows little. Asking also saves the counters that it has."""
    deadline = time.monotonic() + 1
    while node.channel and time.monotonic() < deadline:
        if (status := await node.status()) and status.active_requests:
            return
        await asyncio.sleep(0.005)
