"""The CPU time that a hand-off costs: python -m benchmarks.transfer [TRANSPORT or COMMAND]...

Each argument starts a cluster of the default model: `shm`, `grpc`, `mooncake`, or the path of
another version's `kvrelay`. The clusters take turns to serve cold prompts through prefill.

A figure is the median CPU time of every thread of every service during one request, except the two
threads that run the model, and less what they use when idle for as long just after it. The figure
for one block is what a request costs however little it moves. Linux only.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import kvrelay
from benchmarks.serving import KVRELAY, first_token_seconds, random_prompt, serving
from common.cluster.settings import DEFAULT_MODEL

_TRANSPORTS = ("shm", "grpc", "mooncake")
_ROLES = ("prefill", "store", "decode", "router")
_FLAGS = (
    *("--threads=1", "--min-prefill-tokens=1", "--redis-url=none"),
    *("--kv-cache-memory=256MiB", "--store-memory=256MiB"),
)
_SETTLE_SECONDS = 0.05  # for the calls that end after the reply


def _process_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid gives


def _thread_seconds(thread: Path) -> float:
    return int((thread / "schedstat").read_text().split()[0]) / 1e9


class Meter:
    def __init__(self, client: kvrelay.Client, transport: str | None) -> None:
        self._client, self._transport = client, transport
        self._pids = {worker["role"]: worker["pid"] for worker in client.status()["workers"]}
        self._engines = self._find_engines()

    def _find_engines(self) -> dict[str, Path]:
        """In each worker, the thread that is busiest during a reply."""
        threads = {
            role: list(Path(f"/proc/{self._pids[role]}/task").iterdir())
            for role in ("prefill", "decode")
        }
        before = {thread: _thread_seconds(thread) for own in threads.values() for thread in own}
        self._client.generate(random_prompt(256), max_tokens=24, ignore_eos=True)
        gained = {own: _thread_seconds(own) - then for own, then in before.items() if own.exists()}
        return {role: max(own, key=lambda at: gained.get(at, 0)) for role, own in threads.items()}

    def _used(self) -> dict[str, float]:
        used = {role: _process_seconds(pid) for role, pid in self._pids.items()}
        for role, engine in self._engines.items():
            used[role] -= _thread_seconds(engine)
        return used

    def hand_off(self, tokens: int) -> dict[str, float]:
        """Each role's CPU seconds to move this many tokens' KV."""
        before, began = self._used(), time.monotonic()
        first_token_seconds(self._client, random_prompt(tokens + 1))
        time.sleep(_SETTLE_SECONDS)
        after = self._used()
        # Idling for that long can cost more than the transfer, and its cost drifts.
        time.sleep(time.monotonic() - began)
        later = self._used()
        return {role: (after[role] - before[role]) - (later[role] - after[role]) for role in _ROLES}

    def check_transport(self) -> None:
        (store,) = [own for own in self._client.status()["workers"] if own["role"] == "store"]
        counters = store["counters"]
        moved = counters["pushed_bytes"] + counters["pulled_bytes"]
        assert counters["pulled_bytes"] > 0.9 * counters["pushed_bytes"], "decode computed prompts"
        if self._transport:
            assert counters.get(f"transport_bytes.{self._transport}") == moved, counters


def _start(name: str, model: str, clusters: ExitStack) -> Meter:
    # Variables, since a version that lacks a flag ignores its variable.
    transport = name if name in _TRANSPORTS else None
    variables = ("KVRELAY_ROLES=fixed", f"KVRELAY_KV_TRANSPORT={transport or 'auto'}")
    command = ("env", *variables, *(KVRELAY if transport else [name]))
    return Meter(clusters.enter_context(serving(model, *_FLAGS, command=command)), transport)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clusters", nargs="*", default=["shm", "grpc"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 192, 16])
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    samples = defaultdict(list)
    with ExitStack() as clusters:
        meters = {name: _start(name, arguments.model, clusters) for name in arguments.clusters}
        for tokens in arguments.tokens:
            for _ in range(arguments.turns):
                for name, meter in meters.items():
                    samples[tokens, name].append(meter.hand_off(tokens))
        for meter in meters.values():
            meter.check_transport()
    print("tokens", *(f"{role:>8}" for role in _ROLES), "  all, ms (range)")
    for (tokens, name), own in samples.items():
        by_role = (1000 * statistics.median(sample[role] for sample in own) for role in _ROLES)
        totals = [1000 * sum(sample.values()) for sample in own]
        whole = f"{statistics.median(totals):9.1f} ({min(totals):.1f} to {max(totals):.1f})"
        print(f"{tokens:6}", *(f"{ms:8.1f}" for ms in by_role), whole, name)


if __name__ == "__main__":
    main()
