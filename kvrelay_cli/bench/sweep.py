"""A whole benchmark: shape the load, then run it at one rate after another."""

import hashlib
import resource
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from common.machine.errors import StartupError
from kvrelay_cli.bench import report, workload
from kvrelay_cli.bench.client import connect
from kvrelay_cli.bench.goodput import next_rate
from kvrelay_cli.bench.reply import Reply
from kvrelay_cli.bench.results import Result, save
from kvrelay_cli.bench.run import Runner
from kvrelay_cli.bench.settings import Load, Settings
from kvrelay_cli.bench.summary import summarize
from kvrelay_cli.bench.traces import read_trace
from kvrelay_cli.bench.workload import Request


async def sweep(settings: Settings, api_key: str | None, label: str | None, path: Path) -> Result:
    requests = _requests(settings.load)
    trace_rate = workload.mean_rate(requests)
    rates = list(settings.request_rate) or [scale * trace_rate for scale in settings.rate_scale]
    _allow_open_files(len(requests) + 256)

    async with connect(settings.base_url, api_key, settings.request_timeout) as client:
        model = await client.find_model(settings.model)
        context = settings.load.max_model_len or model.max_model_len
        requests = [workload.clipped(request, context) for request in requests]
        load = replace(settings.load, max_model_len=context)
        settings = replace(settings, model=model.name, load=load)
        started = datetime.now(UTC).isoformat(timespec="seconds")
        result = Result(label or model.name, started, settings, _digest(requests), [])
        runner = Runner(client, model.name, settings)

        for rate in _rates(rates, result):
            warm_up = await runner.warm_up()
            if not result.runs:
                _check_accepted(warm_up)
            schedule = workload.at_rate(requests, rate)
            with report.progress(rate, schedule) as show:
                replies = await runner.run(schedule, show)
                end = time.perf_counter()
            result.runs.append(summarize(rate, schedule, replies, settings.targets, end))
            print(report.describe_run(result.runs[-1]), flush=True)
            save(result, path)  # after every run, so that an interrupt loses only the current one
    return result


def _requests(load: Load) -> list[Request]:
    requests = (
        read_trace(Path(load.trace), load.num_prompts) if load.trace else workload.synthetic(load)
    )
    return [workload.scaled(request, load.length_scale) for request in requests]


def _rates(requested: list[float], result: Result) -> Iterator[float]:
    """The given rates, then the search's, each chosen from the runs that `result` has by then."""
    yield from requested
    for _ in range(result.settings.search_runs):
        if (rate := next_rate(result.trials)) is None:
            return
        yield rate


def _check_accepted(reply: Reply) -> None:
    """Stops if the server can never serve our requests. Overload is a result, so it goes on."""
    advice = {
        "http_400": "check --model and --vocab-size, and that the server takes token ids",
        "http_401": "pass a valid --api-key",
        "http_403": "pass a valid --api-key",
        "http_404": "check --model and --base-url",
        "http_422": "check that the server takes token ids as a prompt",
    }
    if reply.error in advice:
        raise StartupError(
            f"the server rejected a trial request ({reply.error}: {reply.detail}); "
            f"{advice[reply.error]}"
        )


def _digest(requests: list[Request]) -> str:
    shapes = [
        (round(r.at, 6), r.input_len, r.output_len, r.pieces, float(r.piece_len)) for r in requests
    ]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


def _allow_open_files(count: int) -> None:
    """Every request in flight holds a socket, and the usual limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            limit = count if hard == resource.RLIM_INFINITY else min(count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
