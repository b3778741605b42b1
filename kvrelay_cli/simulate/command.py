"""The flags of `kvrelay simulate`."""

import json
import math
import sys
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from common.cluster.placement import Policy
from common.cluster.settings import Flag, ModelSettings, Roles
from common.machine.errors import StartupError
from common.machine.sizes import size_of
from kvrelay.v1.cluster_pb2 import StatusRequest
from kvrelay.v1.cluster_pb2_grpc import ClusterStub
from kvrelay_cli.bench import checks, workload
from kvrelay_cli.bench.settings import Targets
from kvrelay_cli.bench.traces import read_trace
from kvrelay_cli.connection import Connection
from kvrelay_cli.simulate import hardware, report, search
from kvrelay_cli.simulate.cluster import Setup
from kvrelay_cli.simulate.hardware import Hardware
from kvrelay_cli.simulate.search import MOST_WORKERS, Load

_MOST_PROMPTS = 1_000_000
_MOST_SHARING_WORKERS = 64


@dataclass(frozen=True)
class LoadFlags:
    trace: Annotated[Path, Flag("A Mooncake or Azure trace to replay.")]
    request_rate: Annotated[
        float | None, Flag("Find the fewest workers for this rate. Default: the trace's own.")
    ] = None
    num_prompts: Annotated[
        int | None, Flag("Requests in each run. Default: by the rate.", min=2, max=_MOST_PROMPTS)
    ] = None
    length_scale: Annotated[float, Flag("Multiplies all lengths, keeping prefix sharing.")] = 1.0
    ttft_target_ms: Annotated[float, Flag("Target for the time to first token.")] = 2000
    itl_target_ms: Annotated[float, Flag("Target for each request's p99 gap.")] = 200


@dataclass(frozen=True)
class ClusterFlags:
    workers: Annotated[
        int | None, Flag("Split this many. Default: the fewest needed.", min=1, max=MOST_WORKERS)
    ] = None
    prefill_workers: Annotated[
        str | None, Flag("How many of them to try as prefill, such as 0,2,4. Default: eighths.")
    ] = None
    roles: Annotated[Roles, Flag("Whether prefill and decode workers help each other.")] = (
        "adaptive"
    )
    max_num_batched_tokens: Annotated[
        int | None, Flag("Steps of this many tokens, in place of steps sized by time.", min=1)
    ] = None
    default_targets: Annotated[
        bool, Flag("The cluster is not told the targets, and goes by its defaults.")
    ] = False


@dataclass(frozen=True)
class HardwareFlags:
    status: Annotated[
        Path | None, Flag("A saved `kvrelay status --json`. Default: ask --target.")
    ] = None
    tflops: Annotated[float | None, Flag("A worker's peak dense TFLOP/s, for MODEL.")] = None
    memory_bandwidth: Annotated[float | None, Flag("Its memory's peak GB/s.")] = None
    memory: Annotated[str | None, Flag("Its memory, such as 80GiB.")] = None
    link_gbps: Annotated[float, Flag("Gbit/s between a worker and the store.")] = 100
    store_memory: Annotated[
        str | None, Flag("All stores' memory. Default: as much as the workers' KV.")
    ] = None
    cores: Annotated[
        Literal["auto", "own", "shared"], Flag("Whether workers share one machine's cores.")
    ] = "auto"


@dataclass(frozen=True)
class OutputFlags:
    plot: Annotated[Path, Flag("A .png or .svg file.")] = Path("simulation.png")
    json: Annotated[bool, Flag("Print every run, as JSON.")] = False


def _workers_hardware(
    flags: HardwareFlags, model: ModelSettings, connection: Connection
) -> Hardware:
    tflops, bandwidth, memory = flags.tflops, flags.memory_bandwidth, flags.memory
    if not flags.status and tflops is not None and bandwidth is not None and memory is not None:
        flops = checks.positive("--tflops", tflops) * 1e12
        bandwidth = checks.positive("--memory-bandwidth", bandwidth) * 1e9
        return hardware.stated(model, flops, bandwidth, size_of(memory, "--memory"))
    if (tflops, bandwidth, memory) != (None, None, None) or model.model != ModelSettings.model:
        raise StartupError(
            "to state the hardware, give MODEL with all of --tflops, --memory-bandwidth and "
            "--memory, and no --status; to use a cluster's own figures, give none of them"
        )
    if flags.status:
        return hardware.measured(hardware.read_status(flags.status))
    with closing(connection.routers()) as routers:
        status = routers.call(lambda on: ClusterStub(on).Status, StatusRequest(), 10)
    return hardware.measured(status)


def _hardware(flags: HardwareFlags, model: ModelSettings, connection: Connection) -> Hardware:
    link = checks.positive("--link-gbps", flags.link_gbps) * 1e9 / 8
    found = _workers_hardware(flags, model, connection)
    found = replace(found, context=min(found.context, model.max_model_len or found.context))
    if flags.cores != "auto":
        found = replace(found, shares_cores=flags.cores == "shared", store_bytes=None)
    if flags.store_memory:
        found = replace(found, store_bytes=size_of(flags.store_memory, "--store-memory"))
    return replace(found, link_bytes_per_second=link)


def _prefill_counts(flags: ClusterFlags) -> list[int]:
    if flags.prefill_workers is None:
        return []
    if flags.workers is None:
        raise StartupError("--prefill-workers needs --workers, which is the number to split")
    parts = [part.strip() for part in flags.prefill_workers.split(",")]
    if not all(part.isdecimal() and int(part) < flags.workers for part in parts):
        raise StartupError(
            f"--prefill-workers is {flags.prefill_workers!r}; give numbers from 0 to "
            f"{flags.workers - 1}, with commas"
        )
    return sorted(set(map(int, parts)))


def _setup(found: Hardware, flags: ClusterFlags, targets: Targets) -> Setup:
    ttft, gap = (None, None) if flags.default_targets else (targets.ttft_ms, targets.itl_ms)
    policy = Policy(flags.roles == "adaptive", ttft and ttft / 1000)
    gap_target = math.inf if flags.max_num_batched_tokens else gap and gap / 1000
    return Setup(found, 0, 1, policy, gap_target, flags.max_num_batched_tokens)


def _wanted_rate(flags: LoadFlags, cluster: ClusterFlags, load: Load) -> float | None:
    if flags.request_rate is not None:
        return checks.positive("--request-rate", flags.request_rate)
    return None if cluster.workers else workload.mean_rate(load.requests)


def _worker_count(flags: ClusterFlags, setup: Setup, load: Load, rate: float | None) -> int:
    if setup.hardware.shares_cores:
        if (flags.workers or 0) > _MOST_SHARING_WORKERS or not flags.workers:
            raise StartupError(
                "these workers share one machine's cores, so more of them add no capacity; pass "
                f"--cores own for a machine each, or --workers up to {_MOST_SHARING_WORKERS}"
            )
    elif not flags.workers and rate:
        return search.fewest_workers(load, setup, rate)
    return flags.workers or 1


def simulate(
    flags: LoadFlags,
    cluster: ClusterFlags,
    model: ModelSettings,
    machines: HardwareFlags,
    output: OutputFlags,
    connection: Connection,
) -> None:
    """Find how many prefill and decode workers a load needs, by replaying a trace."""
    checks.plot(output.plot, [flags.trace, *filter(None, [machines.status])])
    targets = Targets(
        checks.positive("--ttft-target-ms", flags.ttft_target_ms),
        checks.positive("--itl-target-ms", flags.itl_target_ms),
    )
    scale, counts = checks.positive("--length-scale", flags.length_scale), _prefill_counts(cluster)
    requests = read_trace(flags.trace, flags.num_prompts or _MOST_PROMPTS)
    found = _hardware(machines, model, connection)
    longest = found.longest_request
    requests = [workload.clipped(workload.scaled(own, scale), longest) for own in requests]
    load, setup = Load(requests, targets, flags.num_prompts), _setup(found, cluster, targets)

    def say(line: str) -> None:
        print(line, file=sys.stderr if output.json else sys.stdout, flush=True)

    if clipped := sum(request.clipped for request in requests):
        say(f"{clipped:,} of {len(requests):,} requests are clipped to {longest:,} tokens.")
    rate = _wanted_rate(flags, cluster, load)
    workers = _worker_count(cluster, setup, load, rate)
    if not cluster.workers:
        say(f"Workers needed for {rate:.3g} requests a second: {workers:,}.")
    say(report.HEADER)
    splits = []
    for split in search.search_all(load, search.splits_of(setup, workers, counts)):
        splits.append(split)
        say(report.row(split))
    say(report.verdict(splits, targets))
    if output.json:
        print(json.dumps(report.to_json(splits), indent=2))
    report.draw(splits, f"{found.model}\n{flags.trace.name}", rate, output.plot)
    say(f"Wrote {output.plot}")
