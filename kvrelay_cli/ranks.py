"""`--local-ranks`: several ranks of one worker under one command, as a container needs them."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from subprocess import Popen

from common.cluster.addresses import join_address, local_host
from common.cluster.settings import EngineSettings, ServiceSettings, WorkerSettings
from common.machine.errors import StartupError
from common.machine.gpus import gpus_for
from common.machine.limits import memory_budget, usable_cores
from common.model.plans import choose_grid
from common.telemetry.logs import start_logging
from kvrelay_cli.children import reserve_port, service_child
from kvrelay_cli.cluster_plan import fetch_model
from kvrelay_cli.devices import assign_devices
from kvrelay_cli.supervisor import POLL_SECONDS, Child, Supervisor, describe_exit, wait_for_all

# Once one rank has ended, the others end by themselves. Any that take longer are stuck.
_LAST_SECONDS = 10.0


def run_ranks(role: str, service: ServiceSettings, settings: WorkerSettings) -> int:
    """Returns the exit status. No rank is restarted, since a worker can only start whole."""
    start_logging(role, service.log_format)
    with ExitStack() as ports, Supervisor(plan_ranks(role, service, settings, ports)) as supervisor:
        for child in supervisor.children:
            supervisor.start(child)
        processes = [child.process for child in supervisor.children if child.process]
        signals = _forward_signals(processes)
        while not supervisor.dead():
            supervisor.kill_frozen(settings.engine.watchdog_timeout)
            time.sleep(POLL_SECONDS)
        if not any(map(_is_cause, supervisor.dead())):
            wait_for_all(processes, _LAST_SECONDS)
        return _exit_status(supervisor.dead(), signals)


def plan_ranks(
    role: str,
    service: ServiceSettings,
    settings: WorkerSettings,
    ports: ExitStack,
    find_gpus: Callable[[str], Sequence[str]] = gpus_for,
) -> list[Child]:
    """Downloads the model, once. The first rank gets the ports of `service`."""
    shards, engine = settings.shards, settings.engine
    ranks = range(shards.rank, shards.rank + shards.local_ranks)
    devices = assign_devices(
        engine, {role: None}, [(role, n) for n in range(len(ranks))], find_gpus
    )
    model, _, stored = fetch_model(settings.model, engine)
    grid = choose_grid(
        stored.spec, shards.pipeline_parallel_size, shards.tensor_parallel_size, shards.plan
    )
    if ranks.stop > grid.size:
        raise StartupError(
            f"--local-ranks {len(ranks)} from --rank {ranks.start} is outside this worker's "
            f"ranks, 0 to {grid.size - 1}"
        )
    settings.check_group(grid.size)
    leader = join_address(local_host(service.host), service.grpc_port)
    shards = replace(shards, local_ranks=1, group_address=shards.group_address or leader)
    weight_bytes = sum(stored.weight_bytes(grid.shard(rank), "native") for rank in ranks)
    # A stage's ranks compute at the same time, and stages take turns.
    threads = engine.threads or max(1, usable_cores() // min(len(ranks), grid.columns))

    children = []
    for rank, (on_device, environment) in zip(ranks, devices, strict=True):
        memory = _kv_memory(on_device, weight_bytes, len(ranks))
        own = replace(on_device, threads=threads, kv_cache_memory=memory)
        if rank != ranks.start:
            service = replace(service, grpc_port=reserve_port(ports), metrics_port=None)
        child = service_child(role, model, service, own, replace(shards, rank=rank))
        child.environment.update(environment)
        children.append(replace(child, role=f"rank {rank}"))
    return children


def _kv_memory(engine: EngineSettings, weight_bytes: int, ranks: int) -> str:
    """Left to itself, each rank on a CPU would take half of the memory that they all share."""
    if engine.backend == "cuda" or engine.kv_cache_memory != "auto":
        return engine.kv_cache_memory
    return str(memory_budget("auto", "--kv-cache-memory", reserved=weight_bytes) // ranks)


def _forward_signals(processes: list[Popen[bytes]]) -> set[int]:
    """Returns the set of those that have come, which grows."""
    received = set()

    def forward(number: int, _: object) -> None:
        received.add(number)
        for process in processes:
            process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)
    return received


def _is_cause(ended: Child) -> bool:
    """Whether it was killed, or said what went wrong. The other ranks fail because they lost it."""
    return bool(ended.error() or (ended.process and ended.process.returncode < 0))


def _exit_status(ended: list[Child], signals: set[int]) -> int:
    for child in sorted(ended, key=_is_cause, reverse=True):
        assert child.process
        if -child.process.returncode in signals:  # it was still starting
            return 128 - child.process.returncode
        if child.process.returncode:
            error = child.error()
            ending = f"failed: {error}" if error else describe_exit(child.process)
            raise StartupError(f"{child.role} {ending}")
    return 0
