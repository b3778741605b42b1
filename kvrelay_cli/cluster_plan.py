"""Works out the processes of a cluster on one machine, and refuses one that cannot run."""

import json
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated, Any

from common.cluster.addresses import join_address
from common.cluster.more_models import MoreModels, check_names, router_entry, settings_for
from common.cluster.settings import (
    LATE_REQUEST_SECONDS,
    Backend,
    EngineSettings,
    Flag,
    ModelSettings,
    RouterSettings,
    ServiceSettings,
    ShardSettings,
    StoreSettings,
)
from common.engine.core.cache_groups import block_layout, tail_layouts
from common.engine.ops import has_native_ops
from common.kv.blocks import BLOCK_TOKENS
from common.machine.errors import StartupError
from common.machine.folders import cache_folder
from common.machine.limits import available_memory, memory_budget
from common.machine.sizes import format_size
from common.model.encoders.lookup import find_encoder
from common.model.files import ModelFiles
from common.model.lookup import find_model
from common.model.plans import choose_grid
from common.model.shards import Shard
from common.model.spec import ModelSpec
from kvrelay_cli.children import LOOPBACK, reserve_port, service_child
from kvrelay_cli.devices import assign_devices
from kvrelay_cli.supervisor import Child

if TYPE_CHECKING:  # it brings in numpy
    from common.engine.runner.stored_model import StoredModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Topology:
    prefill_workers: Annotated[int, Flag("0 is colocated serving.", min=0)] = 1
    decode_workers: Annotated[int, Flag("How many decode workers to run.", min=1)] = 1
    store_nodes: Annotated[int, Flag("How many stores to run.", min=0)] = 1
    prefill_backend: Annotated[Backend | None, Flag("For prefill alone.")] = None
    decode_backend: Annotated[Backend | None, Flag("For decode alone.")] = None
    prefill_pipeline_parallel_size: Annotated[int | None, Flag("For prefill alone.", min=1)] = None
    decode_pipeline_parallel_size: Annotated[int | None, Flag("For decode alone.", min=1)] = None
    prefill_tensor_parallel_size: Annotated[int | None, Flag("For prefill alone.", min=1)] = None
    decode_tensor_parallel_size: Annotated[int | None, Flag("For decode alone.", min=1)] = None


@dataclass(frozen=True)
class ClusterSettings:
    model: ModelSettings
    topology: Topology
    service: ServiceSettings
    router: RouterSettings
    engine: EngineSettings
    shards: ShardSettings
    store: StoreSettings


@dataclass(frozen=True)
class _Pool:
    """One model, fetched, and its workers' processes."""

    settings: ClusterSettings  # which name the model's local copy
    files: ModelFiles
    stored: "StoredModel"
    ranks: list[tuple[str, ShardSettings]]  # each with its role


@dataclass(frozen=True)
class _Worker:
    """One process of a worker."""

    pool: _Pool
    role: str
    shards: ShardSettings
    engine: EngineSettings
    environment: dict[str, str]


def with_more_models(first: ClusterSettings, more: MoreModels) -> list[ClusterSettings]:
    """The settings of each model's part of the cluster."""
    groups = vars(first).values()
    further = [
        ClusterSettings(*(settings_for(entry, group) for group in groups))
        for entry in more.entries()
    ]
    check_names([own.model for own in (first, *further)])
    return [first, *further]


def plan_children(
    models: list[ClusterSettings], folder: Path, resources: ExitStack, updates_fd: int
) -> list[Child]:
    """The processes to start. Their ports and shared table of cores last as long as `resources`."""
    settings = models[0]
    stores = settings.topology.store_nodes
    if not stores and any(own.topology.prefill_workers for own in models):
        raise StartupError("prefill workers need a store; with --store-nodes 0, run none of them")
    pools = [_fetch_pool(own) for own in models]
    workers, store = _plan_workers(pools)
    for pool in pools if stores else ():  # a store does not know the models, so it cannot say this
        _log_capacity(store, pool)
    # With keys set, the machine's other users must not get in through the inner ports either.
    secret = secrets.token_urlsafe(32) if settings.router.has_keys else None
    redis_url, children = _redis(settings.service.redis_url, secret, resources)
    public = replace(settings.service, redis_url=redis_url)
    if public.cluster_token is None and public.cluster_certfile is None:
        public = replace(public, cluster_token=secret)

    cores = resources.enter_context(_shared_memory(8 * len(workers)))
    loopback = replace(public, host=LOOPBACK, advertise_host=None)
    addresses = []
    for slot, worker in enumerate(workers):
        service, engine = replace(loopback, grpc_port=reserve_port(resources)), worker.engine
        if worker.shards.rank == 0:
            addresses.append(join_address(service.host, service.grpc_port))
        if engine.backend != "cuda":
            engine = replace(engine, core_share=f"{slot}:/dev/fd/{cores}")
        shards = replace(worker.shards, group_address=addresses[-1])
        child = service_child(worker.role, worker.pool.settings.model, service, engine, shards)
        child.environment.update(worker.environment)
        children.append(replace(child, descriptors=(cores,)))
    for number in range(stores):
        service = replace(loopback, grpc_port=reserve_port(resources))
        addresses.append(join_address(service.host, service.grpc_port))
        store_folder = str(folder.absolute() / f"store-{number}")
        children.append(service_child("store", service, replace(store, data_dir=store_folder)))
    # The router comes first, since it is the slowest to start.
    return [_router(pools, public, addresses, updates_fd), *children]


def _router(
    pools: list[_Pool], service: ServiceSettings, peers: list[str], updates_fd: int
) -> Child:
    first, *further = (pool.settings for pool in pools)
    router = replace(first.router, peers=",".join(peers), wait_for_peers=True)
    if router.drain_delay is None:
        router = replace(router, drain_delay=LATE_REQUEST_SECONDS)
    entries = [router_entry(own.model, own.router) for own in further]
    more = MoreModels(more_models=json.dumps(entries) if entries else None)
    without_flag = (own.model.name for own in (first, *further) if not own.model.tokenizer)
    router = replace(router, updates_fd=updates_fd, stand_in_tokenizers=",".join(without_flag))
    child = service_child("router", first.model, more, service, router)
    return replace(child, descriptors=(updates_fd,))


def _fetch_pool(settings: ClusterSettings) -> _Pool:
    topology = settings.topology
    model, files, stored = fetch_model(_fetch_encoders(settings.model), settings.engine)
    roles = ["prefill"] * topology.prefill_workers + ["decode"] * topology.decode_workers
    ranks = [(role, rank) for role in roles for rank in _ranks(settings, role, stored.spec)]
    return _Pool(replace(settings, model=model), files, stored, ranks)


def _plan_workers(pools: list[_Pool]) -> tuple[list[_Worker], StoreSettings]:
    """Gives each worker process its device and its memory. Also returns the stores' settings."""
    first = pools[0].settings
    backends = {"prefill": first.topology.prefill_backend, "decode": first.topology.decode_backend}
    processes = [(role, shards.rank) for pool in pools for role, shards in pool.ranks]
    devices = iter(assign_devices(first.engine, backends, processes))
    workers, weight_bytes = list[_Worker](), 0
    for pool in pools:
        placed = [(role, shards, next(devices)) for role, shards in pool.ranks]
        ranks = [(role, shards.rank, device.engine.backend) for role, shards, device in placed]
        speculate, drafter_bytes = _fetch_drafter(pool.settings, pool.files, pool.stored, ranks)
        weight_bytes += _host_bytes(pool.stored, ranks) + drafter_bytes
        for role, shards, (on_device, environment) in placed:
            engine = replace(
                pool.settings.engine,
                backend=on_device.backend,
                gpu_memory_utilization=on_device.gpu_memory_utilization,
                cluster_weights=pool.stored.digest,
                speculate=speculate,
            )
            workers.append(_Worker(pool, role, shards, engine, environment))
    return _share_memory(first, workers, weight_bytes)


def _log_capacity(store: StoreSettings, pool: _Pool) -> None:
    spec, dtype = pool.stored.spec, pool.settings.engine.kv_cache_dtype.replace("auto", "bfloat16")
    tokens = int(store.store_memory) // block_layout(spec, dtype).block_bytes * BLOCK_TOKENS
    less = ", less its windows or snapshots" if tail_layouts(spec, dtype) else ""
    name = pool.settings.model.name
    log.info("each store's memory holds %s tokens of %s%s", f"{tokens:,}", name, less)


def _ranks(settings: ClusterSettings, role: str, spec: ModelSpec) -> list[ShardSettings]:
    """The settings of each process of one worker in this role."""
    shards, topology = settings.shards, settings.topology
    if stages := getattr(topology, f"{role}_pipeline_parallel_size"):
        shards = replace(shards, pipeline_parallel_size=stages, plan=None)
    if columns := getattr(topology, f"{role}_tensor_parallel_size"):
        shards = replace(shards, tensor_parallel_size=columns)
    grid = choose_grid(
        spec, shards.pipeline_parallel_size, shards.tensor_parallel_size, shards.plan
    )
    return [replace(shards, rank=rank) for rank in range(grid.size)]


def fetch_model(
    model: ModelSettings, engine: EngineSettings
) -> tuple[ModelSettings, ModelFiles, "StoredModel"]:
    """Downloads and opens the model. Also returns the settings that name its local copy.

    Children are given the folder and the digest, so a restarted one serves the same weights.
    """
    from common.engine.runner.stored_model import open_model  # these bring in numpy
    from common.model.opening import check_model

    files, spec = check_model(model.model, model.revision, model.tokenizer, model.quantization)
    tokenizer = files.tokenizer
    spec.context_within(model.max_model_len)
    if not files.has_weights():
        # A GGUF file's tokenizer may be refused, which is better known before the download.
        files.text_files.read("tokenizer.json")
        files = find_model(model.model, model.revision, weights=True)
    local = replace(
        model,
        model=str(files.fixed_location),
        tokenizer=str(tokenizer.fixed_location) if tokenizer else None,
        served_model_name=",".join(model.names),
    )
    stored = open_model(
        files, cache_folder(engine.cache_dir), engine.cache_bytes, model.quantization
    )
    return local, files, stored


def _fetch_encoders(model: ModelSettings) -> ModelSettings:
    """Downloads the encoders, and returns the settings that name their local copies."""
    for choice in model.encoders:
        files = find_encoder(choice, weights=True).files
        local: dict[str, Any] = {
            f"{choice.task}_model": str(files.fixed_location),
            f"served_{choice.task}_name": ",".join(choice.names),
        }
        model = replace(model, **local)
    return model


def _fetch_drafter(
    settings: ClusterSettings,
    files: ModelFiles,
    model: "StoredModel",
    processes: Sequence[tuple[str, int, Backend]],
) -> tuple[str, int]:
    """Returns the `--speculate` that names a local copy, and the size of the drafter's weights.

    `processes` has the role, the rank and the back end of each worker process.
    """
    if (engine := settings.engine).speculate in ("off", "ngram"):
        return engine.speculate, 0
    from common.engine.speculation import sources  # which brings in the layers

    for role, rank, backend in processes:
        on_gpu = backend == "cuda"
        sources.check_worker(engine.speculate, rank + 1, on_gpu=on_gpu, samples=role == "decode")
    cache = cache_folder(engine.cache_dir), engine.cache_bytes
    source = sources.open_source(engine.speculate, files, model, cache, settings.model.quantization)
    size = source.weight_bytes("native") if source else 0
    if isinstance(source, sources.StoredDraftModel):
        return str(source.files.fixed_location), size
    return engine.speculate, size


def _host_bytes(model: "StoredModel", processes: Sequence[tuple[str, int, Backend]]) -> int:
    """The memory to leave for one model's weights."""
    on_cpu = [(rank, backend) for _, rank, backend in processes if backend != "cuda"]
    mapped = model.weight_bytes(whole := Shard.whole(model.spec), "native")
    if not on_cpu:  # the weights are on GPUs, but a larger model still wants a larger store
        return min(mapped, available_memory() // 4)
    if any(backend == "torch" for _, backend in on_cpu) or not has_native_ops():
        copies = sum(rank == 0 for rank, _ in on_cpu)  # one for each worker
        return copies * model.weight_bytes(whole, "torch")
    return mapped


def _share_memory(
    settings: ClusterSettings, workers: list[_Worker], weight_bytes: int
) -> tuple[list[_Worker], StoreSettings]:
    """Divides this machine's memory for KV among the stores and the workers that have no GPU."""
    stores = settings.topology.store_nodes
    on_cpu = [index for index, worker in enumerate(workers) if worker.engine.backend != "cuda"]
    share = partial(memory_budget, reserved=weight_bytes, sharers=max(len(on_cpu) + stores, 1))
    sizes = {
        size: share(size, "--kv-cache-memory")
        for size in {workers[index].engine.kv_cache_memory for index in on_cpu}
    }
    stored = share(settings.store.store_memory, "--store-memory")
    total, workers = stored * stores, list(workers)
    for index in on_cpu:
        engine = workers[index].engine
        total += (kv := sizes[engine.kv_cache_memory])
        workers[index] = replace(workers[index], engine=replace(engine, kv_cache_memory=str(kv)))
    each = " or ".join(map(format_size, sorted(sizes.values()) or [0]))
    what = f"KV memory for {len(on_cpu)} workers of {each} and {stores} stores"
    memory_budget(str(total), f"{what} of {format_size(stored)}", reserved=weight_bytes)
    return workers, replace(settings.store, store_memory=str(stored))


def _redis(url: str | None, password: str | None, ports: ExitStack) -> tuple[str, list[Child]]:
    if url and url != "none":
        return url, []
    program = None if url else shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        reason = "as asked" if url else "since neither redis-server nor valkey-server is on PATH"
        log.info("running on the embedded index, %s", reason)
        return "none", []
    port = reserve_port(ports)
    log.info("starting %s for the index on port %d", Path(program).name, port)
    # It saves nothing, and must not load a dump.rdb from the current folder.
    options = {"port": port, "bind": LOOPBACK, "save": "", "dir": "/", "dbfilename": "unsaved"}
    # The options go to its standard input, since `ps` would show a password among arguments.
    options["requirepass"] = password or ""
    configuration = "".join(f'{key} "{value}"\n' for key, value in options.items())
    child = Child("redis", [program, "-"], dict(os.environ), configuration=configuration)
    return f"redis://{f':{password}@' if password else ''}{LOOPBACK}:{port}", [child]


@contextmanager
def _shared_memory(size: int) -> Iterator[int]:
    """Zeros in a file with no name, which on Linux needs no disk either."""
    is_linux = sys.platform == "linux"
    with os.fdopen(os.memfd_create("cores"), "r+b") if is_linux else TemporaryFile() as file:
        file.truncate(size)
        yield file.fileno()
