"""Several running servers' goodput, taking turns. Each rate that decides it is run three times.

    python -m benchmarks.goodput TRACE --server split http://127.0.0.1:8000 2.5 --server ...

A server's search starts at the given rate, and moves in steps of a tenth.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from kvrelay_cli.bench.settings import Load, Settings, Targets
from kvrelay_cli.bench.sweep import sweep

_RUNG = 1.1
_RUNS = 3
_MOST_RUNGS = 8  # from the first rate


@dataclass
class Search:
    name: str
    url: str
    first_rate: float
    verdicts: dict[int, list[bool]] = field(default_factory=lambda: defaultdict(list))  # by rung

    def rate(self, rung: int) -> float:
        return self.first_rate * _RUNG**rung

    def highest_passed(self) -> int | None:
        passed = (rung for rung, runs in self.verdicts.items() if 2 * sum(runs) >= len(runs))
        return max(passed, default=None)

    def next_rung(self) -> int | None:
        """Finds neighbouring rungs that pass and fail, and repeats those until most runs agree."""
        if (low := self.highest_passed()) is None:
            rung = min(self.verdicts, default=1) - 1
        else:
            rung = min((low, low + 1), key=lambda own: len(self.verdicts.get(own, ())))
        is_settled = len(self.verdicts.get(rung, ())) >= _RUNS
        return None if is_settled or abs(rung) > _MOST_RUNGS else rung

    def __str__(self) -> str:
        rungs = sorted(self.verdicts.items())
        tried = (f"{self.rate(rung):.3g} ({sum(runs)} of {len(runs)})" for rung, runs in rungs)
        return f"{self.name} passed at: {', '.join(tried)}"


def run_once(search: Search, rung: int, load: Load, targets: Targets) -> None:
    rates = (search.rate(rung),)
    settings = Settings(search.url, None, load, targets, rates, (), 0, True, 300, 32_000)
    with TemporaryDirectory() as folder:
        (run,) = uvloop.run(sweep(settings, None, search.name, Path(folder, "run.json"))).runs
    assert not run.fallbacks, run
    search.verdicts[rung].append(run.passed)
    print(search, json.dumps(run.misses), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("--server", nargs=3, action="append", metavar=("NAME", "URL", "RATE"))
    parser.add_argument("--num-prompts", type=int, default=150)
    parser.add_argument("--length-scale", type=float, default=1)
    parser.add_argument("--ttft-target-ms", type=float, default=2000)
    parser.add_argument("--itl-target-ms", type=float, default=250)
    flags = parser.parse_args()
    load = Load(flags.trace, flags.num_prompts, length_scale=flags.length_scale, max_model_len=4096)
    targets = Targets(flags.ttft_target_ms, flags.itl_target_ms)
    searches = [Search(name, url, float(rate)) for name, url, rate in flags.server or ()]
    while turns := [(own, rung) for own in searches if (rung := own.next_rung()) is not None]:
        for search, rung in turns:
            run_once(search, rung, load, targets)
    print(*searches, sep="\n")


if __name__ == "__main__":
    main()
