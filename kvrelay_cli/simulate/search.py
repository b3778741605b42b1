"""Searches for each split's goodput, and for the fewest workers that carry a rate."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from common.machine.errors import StartupError
from common.machine.limits import usable_cores
from kvrelay_cli.bench.goodput import Goodput, goodput, next_rate
from kvrelay_cli.bench.settings import Targets
from kvrelay_cli.bench.workload import Request
from kvrelay_cli.simulate.cluster import Setup
from kvrelay_cli.simulate.hardware import Hardware
from kvrelay_cli.simulate.replay import Run, repeated, replay

MOST_WORKERS = 4096
# A queue needs time to grow, so by default a run lasts this many targets for the first token.
_RUN_TARGETS = 30
_LEAST_REQUESTS, _MOST_REQUESTS = 500, 20_000
# A load too light to fill a cluster passes at any rate, so a search must end.
_MOST_RUNS = 12
_PREFILL_EIGHTHS = range(7)


@dataclass(frozen=True)
class Load:
    requests: list[Request]  # the whole trace
    targets: Targets
    num_prompts: int | None  # in a run; None for as many as it needs

    def for_rate(self, rate: float) -> list[Request]:
        wanted = round(rate * _RUN_TARGETS * self.targets.ttft_ms / 1000)
        count = self.num_prompts or min(max(wanted, _LEAST_REQUESTS), _MOST_REQUESTS)
        return repeated(self.requests, count)


@dataclass(frozen=True)
class Split:
    prefill_workers: int
    decode_workers: int
    requests: int  # in each run
    runs: list[Run]

    @property
    def goodput(self) -> Goodput:
        return goodput([(run.request_rate, run.passed) for run in self.runs])

    @property
    def best_run(self) -> Run | None:
        passed = (run for run in self.runs if run.passed)
        return max(passed, key=lambda run: run.request_rate, default=None)

    @property
    def first_failure(self) -> Run | None:
        return next((run for run in self.runs if run.request_rate == self.goodput.below), None)


def rough_capacity(hardware: Hardware, requests: list[Request], workers: int) -> float:
    """Requests a second with full steps and no cache hits. Searches start from it."""
    costs = hardware.decode.speed.alone

    def seconds(own: Request) -> float:
        context = own.output_len * (own.input_len + own.output_len / 2)
        prompt = costs.of_prompt(0, own.input_len, hardware.decode.step_tokens)
        return prompt + costs.of_streams(own.output_len, context)

    return (1 if hardware.shares_cores else workers) / fmean(map(seconds, requests))


def splits_of(setup: Setup, workers: int, prefill_workers: Sequence[int] = ()) -> list[Setup]:
    counts = prefill_workers or sorted({(workers * n + 4) // 8 for n in _PREFILL_EIGHTHS})
    return [
        replace(setup, prefill_workers=count, decode_workers=workers - count)
        for count in counts
        if count < workers
    ]


def search(load: Load, setup: Setup) -> Split:
    workers = setup.prefill_workers + setup.decode_workers
    rate: float | None = (capacity := rough_capacity(setup.hardware, load.requests, workers))
    requests, runs = load.for_rate(capacity), list[Run]()
    while rate and len(runs) < _MOST_RUNS:
        runs.append(replay(setup, requests, rate, load.targets))
        rate = next_rate([(run.request_rate, run.passed) for run in runs])
    return Split(setup.prefill_workers, setup.decode_workers, len(requests), runs)


@contextmanager
def _processes() -> Iterator[ProcessPoolExecutor]:
    pool = ProcessPoolExecutor(usable_cores())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def search_all(load: Load, setups: list[Setup]) -> Iterator[Split]:
    with _processes() as pool:
        yield from pool.map(partial(search, load), setups)


def fewest_workers(load: Load, setup: Setup, rate: float) -> int:
    """The smallest cluster of which some split meets the targets at this rate, within 5%."""
    run = partial(replay, requests=load.for_rate(rate), rate=rate, targets=load.targets)

    def carries(workers: int) -> bool:
        with _processes() as pool:
            return any(own.passed for own in pool.map(run, splits_of(setup, workers)))

    guess = min(
        max(round(rate / rough_capacity(setup.hardware, load.requests, 1)), 1), MOST_WORKERS
    )
    too_few, enough = 0, guess
    while not carries(enough):
        if enough >= min(32 * guess, MOST_WORKERS):
            raise StartupError(
                f"not even {enough:,} workers meet the targets at {rate:g} requests a second; "
                "raise --ttft-target-ms or --itl-target-ms, or give --workers to see why"
            )
        too_few, enough = enough, min(2 * enough, MOST_WORKERS)
    while enough - too_few > max(1, enough // 20):
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if carries(middle) else (middle, enough)
    return enough
