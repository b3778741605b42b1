"""One simulated run: a trace's requests at one rate."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvrelay_cli.bench import workload
from kvrelay_cli.bench.goodput import allowed_misses
from kvrelay_cli.bench.reply import Reply
from kvrelay_cli.bench.settings import Targets
from kvrelay_cli.bench.summary import percentile
from kvrelay_cli.bench.workload import Request
from kvrelay_cli.simulate.attempt import Attempt
from kvrelay_cli.simulate.cluster import Cluster, Setup

_TOKEN_IDS = 2**32


@dataclass(frozen=True)
class Run:
    request_rate: float
    passed: bool
    # The rest are of the requests that had ended, which is all of them if it passed.
    ttft_p90_ms: float
    itl_p90_ms: float  # of each request's p99 gap
    misses: dict[str, int]
    prompts_helped: float  # the share of requests whose prompt a decode worker took from prefill
    streams_helped: float  # the share whose reply began on a prefill worker


def repeated(requests: list[Request], count: int) -> list[Request]:
    """Replays a short trace until there are `count` requests. No two passes share a prefix."""
    period = len(requests) / workload.mean_rate(requests)

    def again(turn: int, request: Request) -> Request:
        pieces = tuple(hash((turn, piece)) for piece in request.pieces)
        return replace(request, at=request.at + turn * period, pieces=pieces)

    passes = (again(turn, request) for turn in itertools.count() for request in requests)
    return list(itertools.islice(passes, count))


def _tokens(request: Request, own_ids: Iterator[int]) -> list[int]:
    """A piece is one id many times over, and so is the request's own part."""
    tokens: list[int] = []
    for piece, end in request.piece_ends():
        tokens += [piece % _TOKEN_IDS] * (end - len(tokens))
    return tokens + [next(own_ids)] * (request.input_len - len(tokens))


def replay(setup: Setup, requests: list[Request], rate: float, targets: Targets) -> Run:
    """It stops once so many requests have missed a target that the run cannot pass."""
    cluster, own_ids = Cluster(setup), itertools.count(1)
    clock, schedule = cluster.clock, iter(workload.at_rate(requests, rate))
    first_tokens, gaps, misses = list[float](), list[float](), Counter[str]()
    spare_misses = allowed_misses(len(requests))

    def arrive(request: Request) -> None:
        Attempt(cluster, _tokens(request, own_ids), Reply(request, clock.now), on_end)
        send_next()

    def send_next() -> None:
        if request := next(schedule, None):
            clock.after(request.at - clock.now, lambda: arrive(request))

    def on_end(reply: Reply) -> None:
        nonlocal spare_misses
        assert reply.first is not None
        first_tokens.append(reply.first - reply.due)
        gaps.append(percentile(sorted(reply.gaps) or [0.0], 99))
        if miss := reply.miss(targets, clock.now):
            misses[miss] += 1
            spare_misses -= 1

    send_next()
    clock.run(until=lambda: spare_misses < 0)
    assert spare_misses < 0 or len(gaps) == len(requests), "a simulated request never ended"
    ttft_ms, itl_ms = (1000 * percentile(sorted(each), 90) for each in (first_tokens, gaps))
    prompts, streams = (cluster.counters[kind] / len(requests) for kind in ("prompt", "stream"))
    return Run(rate, spare_misses >= 0, ttft_ms, itl_ms, dict(misses), prompts, streams)
