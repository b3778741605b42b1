"""Requests as lengths and arrival times, before they have any content."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from common.machine.errors import StartupError
from kvrelay_cli.bench.settings import Load


@dataclass(frozen=True, slots=True)
class Request:
    """The prompt begins with `pieces`, as far as they reach; the rest is this request's alone."""

    at: float  # seconds after the first request
    input_len: int
    output_len: int
    pieces: tuple[int, ...] = ()  # equal ids mean equal tokens
    piece_len: float = 0.0  # fractional after scaling, so that rounding doesn't add up
    clipped: bool = False

    def piece_ends(self) -> Iterator[tuple[int, int]]:
        """Each piece's id, and the position in the prompt at which it ends."""
        for count, piece in enumerate(self.pieces, 1):
            yield piece, min(round(count * self.piece_len), self.input_len)


def synthetic(load: Load) -> list[Request]:
    """Poisson arrivals at about one request a second."""
    rng = random.Random(load.seed)
    prefix = load.random_prefix_len
    requests, at = [], 0.0
    for _ in range(load.num_prompts):
        requests.append(
            Request(at, prefix + load.random_input_len, load.random_output_len, (0,), prefix)
        )
        at += rng.expovariate(1.0)
    return requests


def scaled(request: Request, scale: float) -> Request:
    return replace(
        request,
        input_len=max(1, round(request.input_len * scale)),
        output_len=max(1, round(request.output_len * scale)),
        piece_len=request.piece_len * scale,
    )


def clipped(request: Request, context: int | None) -> Request:
    """Cut the prompt's end, which is the least shared; the reply may keep half the context."""
    if context is None or request.input_len + request.output_len <= context:
        return request
    output_len = min(request.output_len, max(context - request.input_len, context // 2))
    return replace(request, input_len=context - output_len, output_len=output_len, clipped=True)


def mean_rate(requests: list[Request]) -> float:
    if requests[-1].at <= 0:
        raise StartupError(
            f"the {len(requests)} requests taken from the trace all arrive at once, so they have "
            "no rate; raise --num-prompts or use a longer trace"
        )
    return (len(requests) - 1) / requests[-1].at


def at_rate(requests: list[Request], rate: float) -> list[Request]:
    """Stretch time to a mean of exactly `rate`. Bursts keep their shape."""
    stretch = mean_rate(requests) / rate
    return [replace(request, at=request.at * stretch) for request in requests]
