"""One run: requests with no faults (their twins), the same under faults, and the verdict."""

import asyncio
import random
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from itertools import cycle

import kvrelay
from tests.chaos.adapters import Adapters
from tests.chaos.faults import Fault, Saboteur
from tests.chaos.fleet import Fleet
from tests.chaos.load import Load, make_requests
from tests.chaos.updates import UPDATE, Updates

# Counters that show that faults reached requests, each with a fault that raises it.
EFFECTS = {
    "resumes": ("kill", "decode"),
    "changed_router": ("kill", "router"),
    "outlived_weights": (UPDATE, "router"),
    "fallbacks.prefill_lost": ("kill", "prefill"),
    "fallbacks.store_lost": ("kill", "store"),
    "fallbacks.checksum": ("corrupt-memory", "store"),
    "disk_errors.corrupt": ("corrupt-disk", "store"),
}
_EXTRA_ROUNDS = 12


@dataclass
class Outcome:
    faults: Counter
    counts: Counter
    problems: list[str]

    def __str__(self):
        counts = self.counts

        def listed(counter, prefix=""):
            chosen = [item for item in sorted(counter.items()) if item[0].startswith(prefix)]
            return ", ".join(f"{n:,.0f} {name.removeprefix(prefix)}" for name, n in chosen)

        lines = [
            f"{self.faults.total()} faults: {listed(self.faults)}",
            f"{counts['replies']:,} replies of {counts['tokens']:,} tokens compared with twins",
            f"{counts['adapted']:,} of them had an adapter, and {counts['found_unloaded']:,} more "
            "requests found theirs unloaded",
            f"{counts['outlived_weights']:,} ended on weights that had been replaced meanwhile",
            f"{counts['disturbed']:,} were disturbed: {counts['resumed']:,} resumed "
            f"({counts['changed_router']:,} on another router), {counts['fell_back']:,} fell back",
            f"fallbacks: {listed(counts, 'fallbacks.')}",
            f"blocks found in stores: {listed(counts, 'hit_blocks.')}",
            f"bytes moved: {listed(counts, 'transport_bytes.')}",
            f"disk errors: {listed(counts, 'disk_errors.')}",
            *(self.problems or ["every reply equals its twin, and every count is back at 0"]),
        ]
        return "\n".join(lines)


async def run_chaos(
    launcher, redis_program, requests, faults, seed, transports, say=print, versions=3
):
    adapters = Adapters(launcher.model, launcher.folder / "adapters")
    updates = Updates(launcher.model, launcher.folder / "weights", versions)
    async with aclosing(Fleet(launcher, redis_program, transports, adapters.router_flags)) as fleet:
        await fleet.wait_until_whole()
        routers = [node.address for node in fleet.of("router")]
        async with kvrelay.AsyncClient(routers, timeout=120) as client:
            load = Load(client, make_requests(requests, seed), adapters, updates)
            say(f"making {requests:,} twins, with no faults")
            await load.make_twins()
            problems = await _check_transports(fleet)
            saboteur = Saboteur(fleet, load, await fleet.of("decode")[0].status(), say)
            async with asyncio.TaskGroup() as group:
                group.create_task(load.run())
                await saboteur.inflict(faults)
                await _repeat_what_missed(fleet, load, saboteur, random.Random(seed))
                load.stop()
            # The clients are still connected here, since their leaving would hide a leak.
            await fleet.wait_until_whole()
            await fleet.wait_until_idle()
        counts = await fleet.counters() | load.tally
    problems += load.failures + [f"{path} has an error" for path in fleet.logs_with_errors()]
    problems += [f"the faults caused no {name}" for name in EFFECTS if not counts[name]]
    return Outcome(saboteur.done, counts, problems)


async def _check_transports(fleet):
    """Before any fault, each store's KV must all have gone by its own transport."""
    problems = []
    for store, transport in zip(fleet.of("store"), cycle(fleet.transports)):
        counters = (await store.status()).counters
        moved = counters["pushed_bytes"] + counters["pulled_bytes"]
        if not moved or counters[f"transport_bytes.{transport}"] != moved:
            problems.append(f"{store} did not move all its KV by {transport}: {counters}")
    return problems


async def _repeat_what_missed(fleet, load, saboteur, rng):
    """Repeats faults that left no trace. A hand-off is brief, and easily missed."""
    for _ in range(_EXTRA_ROUNDS):
        counts = await fleet.counters() | load.tally
        missed = [cause for name, cause in EFFECTS.items() if not counts[name]]
        await saboteur.inflict([Fault(*cause, rng.getrandbits(32)) for cause in missed])
