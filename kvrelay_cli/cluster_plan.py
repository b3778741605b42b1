"""Works out the processes of a cluster on one machine, and refuses one that cannot run."""

import logging
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated, Any

from common.cluster.addresses import bind, join_address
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
from kvrelay_cli.devices import assign_devices
from kvrelay_cli.flags import to_environment
from kvrelay_cli.supervisor import Child

if TYPE_CHECKING:  # it brings in numpy
    from common.engine.runner.stored_model import StoredModel

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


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


def plan_children(settings: ClusterSettings, folder: Path, resources: ExitStack) -> list[Child]:
    """The processes to start. Their ports and shared table of cores last as long as `resources`."""
    topology = settings.topology
    if topology.prefill_workers and not topology.store_nodes:
        raise StartupError("prefill workers need a store; with --store-nodes 0, run none of them")
    model, files, stored = _fetch_model(_fetch_encoders(settings.model), settings.engine)
    roles = ["prefill"] * topology.prefill_workers + ["decode"] * topology.decode_workers
    ranks = [(role, rank) for role in roles for rank in _ranks(settings, role, stored.spec)]
    backends = {"prefill": topology.prefill_backend, "decode": topology.decode_backend}
    devices = assign_devices(settings.engine, backends, [(role, s.rank) for role, s in ranks])
    on_cpu = [
        (device.engine, shards.rank)
        for device, (_, shards) in zip(devices, ranks, strict=True)
        if device.engine.backend != "cuda"
    ]
    workers = [
        (role, shards.rank, device.engine.backend)
        for device, (role, shards) in zip(devices, ranks, strict=True)
    ]
    speculate, drafter_bytes = _fetch_drafter(settings, files, stored, workers)
    kv_memory, store = _share_memory(settings, stored, drafter_bytes, on_cpu)
    if topology.store_nodes:  # a store does not know the model, so it cannot say this itself
        dtype = settings.engine.kv_cache_dtype.replace("auto", "bfloat16")
        layout = block_layout(stored.spec, dtype)
        tokens = int(store.store_memory) // layout.block_bytes * BLOCK_TOKENS
        less = ", less its windows or snapshots" if tail_layouts(stored.spec, dtype) else ""
        log.info("each store's memory holds %s tokens%s", f"{tokens:,}", less)
    # With keys set, the machine's other users must not get in through the inner ports either.
    secret = secrets.token_urlsafe(32) if settings.router.has_keys else None
    redis_url, children = _redis(settings.service.redis_url, secret, resources)
    public = replace(settings.service, redis_url=redis_url)
    if public.cluster_token is None and public.cluster_certfile is None:
        public = replace(public, cluster_token=secret)

    cores = resources.enter_context(_shared_memory(8 * len(ranks)))
    loopback = replace(public, host=_LOOPBACK, advertise_host=None)
    addresses = []
    for slot, (role, shards) in enumerate(ranks):
        service = replace(loopback, grpc_port=_reserve_port(resources))
        if shards.rank == 0:
            addresses.append(join_address(service.host, service.grpc_port))
        engine, environment = devices[slot]
        engine = replace(engine, cluster_weights=stored.digest, speculate=speculate)
        if engine.backend != "cuda":
            core_share = f"{slot}:/dev/fd/{cores}"
            engine = replace(engine, kv_cache_memory=kv_memory, core_share=core_share)
        child = _service(role, model, service, engine, replace(shards, group_address=addresses[-1]))
        child.environment.update(environment)
        children.append(replace(child, descriptors=(cores,)))
    for number in range(topology.store_nodes):
        service = replace(loopback, grpc_port=_reserve_port(resources))
        addresses.append(join_address(service.host, service.grpc_port))
        store_folder = str(folder.absolute() / f"store-{number}")
        children.append(_service("store", service, replace(store, data_dir=store_folder)))
    router = replace(settings.router, peers=",".join(addresses), wait_for_peers=True)
    if router.drain_delay is None:
        router = replace(router, drain_delay=LATE_REQUEST_SECONDS)
    # The router comes first, since it is the slowest to start.
    return [_service("router", model, public, router), *children]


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


def _fetch_model(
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


def _share_memory(
    settings: ClusterSettings,
    model: "StoredModel",
    drafter_bytes: int,
    on_cpu: list[tuple[EngineSettings, int]],
) -> tuple[str, StoreSettings]:
    """Divides this machine's memory. Returns each worker's share for KV, and the stores' settings.

    `on_cpu` has the settings and the rank of each worker process that has no GPU.
    """
    processes, stores = len(on_cpu), settings.topology.store_nodes
    weight_bytes = model.weight_bytes(whole := Shard.whole(model.spec), "native")
    if not on_cpu:  # the weights are on GPUs, but a larger model still wants a larger store
        weight_bytes = min(weight_bytes, available_memory() // 4)
    elif any(engine.backend == "torch" for engine, _ in on_cpu) or not has_native_ops():
        copies = sum(rank == 0 for _, rank in on_cpu)  # one for each worker
        weight_bytes = copies * model.weight_bytes(whole, "torch")
    weight_bytes += drafter_bytes
    sizes = (settings.engine.kv_cache_memory if on_cpu else "0", settings.store.store_memory)
    kv, stored = (
        memory_budget(size, flag, reserved=weight_bytes, sharers=max(processes + stores, 1))
        for size, flag in zip(sizes, ("--kv-cache-memory", "--store-memory"), strict=True)
    )
    total = kv * processes + stored * stores
    what = f"KV memory for {processes} workers of {format_size(kv)} and {stores} stores"
    memory_budget(str(total), f"{what} of {format_size(stored)}", reserved=weight_bytes)
    return str(kv), replace(settings.store, store_memory=str(stored))


def _redis(url: str | None, password: str | None, ports: ExitStack) -> tuple[str, list[Child]]:
    if url and url != "none":
        return url, []
    program = None if url else shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        reason = "as asked" if url else "since neither redis-server nor valkey-server is on PATH"
        log.info("running on the embedded index, %s", reason)
        return "none", []
    port = _reserve_port(ports)
    log.info("starting %s for the index on port %d", Path(program).name, port)
    # It saves nothing, and must not load a dump.rdb from the current folder.
    options = {"port": port, "bind": _LOOPBACK, "save": "", "dir": "/", "dbfilename": "unsaved"}
    # The options go to its standard input, since `ps` would show a password among arguments.
    options["requirepass"] = password or ""
    configuration = "".join(f'{key} "{value}"\n' for key, value in options.items())
    child = Child("redis", [program, "-"], dict(os.environ), configuration=configuration)
    return f"redis://{f':{password}@' if password else ''}{_LOOPBACK}:{port}", [child]


@contextmanager
def _shared_memory(size: int) -> Iterator[int]:
    """Zeros in a file with no name, which on Linux needs no disk either."""
    is_linux = sys.platform == "linux"
    with os.fdopen(os.memfd_create("cores"), "r+b") if is_linux else TemporaryFile() as file:
        file.truncate(size)
        yield file.fileno()


def _reserve_port(ports: ExitStack) -> int:
    bound = bind(_LOOPBACK, 0, "port")
    port: int = bound.getsockname()[1]
    # On Linux a child can listen on a port that we only bind, and nobody else is given it.
    if sys.platform == "linux":
        ports.enter_context(bound)
    else:
        bound.close()
    return port


def _service(role: str, *settings: object) -> Child:
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("KVRELAY_")}
    # -P, or a folder called `common` in the current folder would be imported in place of ours.
    command = [sys.executable, "-P", "-m", "kvrelay_cli", role]
    return Child(role, command, inherited | to_environment(*settings))
