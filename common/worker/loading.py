"""From settings to a decoder, and the identity that it serves under."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import kvrelay
from common.cluster.settings import EngineSettings, ServiceSettings, WorkerSettings
from common.engine.backends import choose_ops, cuda_ops
from common.engine.decoder import Capacity, Decoder, kv_layout
from common.engine.footprint import weight_values
from common.engine.job import Job
from common.engine.numerics import numerics_digest
from common.engine.ops.interface import Ops
from common.engine.page_pool import PagePool, Pool
from common.engine.scheduler import Scheduler
from common.engine.speculation.head import HeadDrafter, HeadFile
from common.engine.speculation.hidden import HiddenDecoder
from common.engine.speculation.ngram import NgramDrafter
from common.engine.speculation.speculator import Drafter
from common.engine.stepper import Stepper
from common.engine.stored_model import StoredModel, open_model, short_digest
from common.engine.tower import Tower
from common.engine.weights import Checkpoint
from common.engine.wide_pool import WIDE_PAGES, WidePool
from common.kv.blocks import BLOCK_TOKENS
from common.kv.layout import KvLayout
from common.machine.allocator import commit_memory
from common.machine.errors import StartupError
from common.machine.folders import cache_folder
from common.machine.gpus import gpus_for
from common.machine.limits import available_memory, memory_budget, usable_cores
from common.machine.sizes import format_size
from common.model.families import read_spec
from common.model.files import ModelFiles, find_model
from common.model.plans import choose_grid
from common.model.shards import Grid, Shard
from common.model.spec import ModelSpec
from common.model.text import text_digests
from kvrelay.v1.cluster_pb2 import TextDigests, WorkerStatus

log = logging.getLogger(__name__)

# 16 million tokens. Only a toy model's budget reaches it, and more would only cost bookkeeping.
_MOST_PAGES = 1 << 20


@dataclass(frozen=True)
class LoadedModel:
    decoder: Decoder
    pages: int
    step_tokens: int
    identity: WorkerStatus
    files: ModelFiles
    tower: Tower | None
    drafter: Drafter | None
    shared_settings: dict[str, str]  # on which the ranks of a group must agree


def new_pool(decoder: Decoder, pages: int) -> Pool:
    if decoder.ops.backend != "cuda":
        return PagePool(pages)
    # A shard's pages have no `copy`: every rank would have to make it, in step with its transfers.
    return WidePool(pages, getattr(decoder.pages, "copy", None))


def new_stepper(decoder: Decoder, scheduler: Scheduler[Job], *, speculates: bool) -> Stepper:
    """Drafts are made on the host from the last token, so they cannot be queued ahead."""
    if decoder.ops.backend == "cuda" and not speculates:
        from common.engine.gpu.ahead import AheadStepper  # which brings in torch
        from common.engine.gpu.graphs import GraphDecoder

        if isinstance(decoder, GraphDecoder):
            return AheadStepper(decoder, scheduler)
    return Stepper(decoder, scheduler)


def _count_pages(setting: str, layout: KvLayout, weight_bytes: int) -> int:
    budget = memory_budget(setting, "--kv-cache-memory", reserved=weight_bytes)
    # The native ops keep a latent twice: laid out as keys, and as values.
    pages = budget // layout.block_bytes // (2 if layout.latent else 1)
    if pages == 0:
        raise StartupError(
            f"--kv-cache-memory of {format_size(budget)} is less than one block of this model's "
            f"KV, {format_size(layout.block_bytes)}"
        )
    return min(pages, _MOST_PAGES)


def _touch_pages(decoder: Decoder, count: int) -> Iterator[None]:
    layout = decoder.layout
    step = max(1, (1 << 20) // layout.piece_bytes)
    for first in range(0, count, step):
        pages = list(range(first, min(first + step, count)))
        zeros = bytes(len(pages) * layout.piece_bytes)
        for layer in decoder.shard.layers:
            decoder.pages.write([layer] * len(pages), pages, zeros)
        yield


def _open_model(files: ModelFiles, engine: EngineSettings) -> StoredModel:
    stored = open_model(files, cache_folder(engine.cache_dir), engine.cache_bytes)
    if engine.cluster_weights not in (None, stored.digest):
        raise StartupError(
            f"the model in {files.folder} has changed since the cluster started; put its files "
            "back, or restart `kvrelay serve` to use the new ones"
        )
    if read_spec(files.json("config.json")).tied_embeddings != stored.spec.tied_embeddings:
        log.warning(
            "config.json sets tie_word_embeddings, but %s.weight differs from the embeddings; "
            "using both, as transformers does",
            stored.spec.names.head,
        )
    stored.report_unused_tensors()
    return stored


def _choose_ops(settings: WorkerSettings, spec: ModelSpec, dtype: str, compress: bool) -> Ops:
    engine = settings.engine
    if (int8 := engine.kv_cache_dtype == "int8") and spec.latent:
        raise StartupError("--kv-cache-dtype int8 does not work with latent attention; use auto")
    threads = engine.threads or usable_cores()
    if (on_cpu := engine.cuda_on_cpu and engine.backend == "cuda") or gpus_for(engine.backend):
        if engine.head:
            raise StartupError(
                "the cuda back end cannot --speculate with a head; use ngram, or --backend native"
            )
        return cuda_ops(threads, cache_folder(engine.cache_dir), on_cpu=on_cpu, int8=int8)
    dtype = "bfloat16" if engine.mixed_numerics else dtype  # as every other back end's KV is
    return choose_ops(
        engine.backend,
        engine.isa,
        dtype,
        threads,
        engine.core_share,
        compress=compress,
        int8=int8,
        float32_inputs=spec.float32_inputs,
    )


def _make_decoder(
    settings: WorkerSettings,
    spec: ModelSpec,
    grid: Grid,
    parts: tuple[Checkpoint, Ops, Capacity],
) -> Decoder:
    if grid.size == 1 and parts[1].backend == "cuda":
        from common.engine.gpu.graphs import GraphDecoder  # which brings in torch

        return GraphDecoder(spec, *parts)
    if grid.size == 1:
        return (HiddenDecoder if settings.engine.head else Decoder)(spec, *parts)
    # Imported here, since they bring in torch.
    from common.engine.sharding.decoder import ShardDecoder
    from common.engine.sharding.links import Links
    from common.engine.sharding.tensors import device_of

    # A wait may last for every layer of a step. The watchdog finds a freeze much sooner.
    seconds = max(2 * spec.layers * settings.engine.watchdog_timeout, 60)
    links = Links(grid, settings.shards.rank, seconds, device_of(parts[1]))
    return ShardDecoder(spec, *parts, links)


def _own_layout(layout: KvLayout, shard: Shard) -> KvLayout:
    return replace(layout, layers=len(shard.layers), kv_heads=layout.kv_heads // shard.columns)


def load_model(settings: WorkerSettings, service: ServiceSettings | None = None) -> LoadedModel:
    """`service` is how the process listens, if it does."""
    model, engine, shards = settings.model, settings.engine, settings.shards
    files = find_model(model.model, model.revision, weights=True)
    stored = _open_model(files, engine)
    spec, checkpoint, text = stored.spec, stored.checkpoint, text_digests(files, stored.spec)
    context = spec.context_within(model.max_model_len)
    grid = choose_grid(
        spec, shards.pipeline_parallel_size, shards.tensor_parallel_size, shards.plan
    )
    settings.check_group(grid.size)
    shard, cache = grid.shard(shards.rank), cache_folder(engine.cache_dir)
    head = HeadFile.read(engine.head, spec) if engine.head else None

    values = weight_values(spec, shard)
    roomy = grid.size == 1 and 16 * values < available_memory()
    compress = (
        settings.samples and {"on": True, "off": False, "auto": roomy}[engine.compress_weights]
    )
    ops = _choose_ops(settings, spec, checkpoint.dtype(f"{spec.names.embedding}.weight"), compress)
    on_gpu = ops.backend == "cuda"
    if service and on_gpu and grid.size > 1:
        service.require_loopback_for_nccl()  # now, since the weights may take minutes
    weight_bytes = values * (4 if ops.backend == "torch" else 2)
    weight_bytes = weight_bytes * (7 if compress and not on_gpu else 4) // 4
    layout = replace(kv_layout(spec, ops.kv_dtype), hidden=spec.hidden_size if head else 0)
    pages = WIDE_PAGES  # on a GPU, until it is known what else needs memory
    if not on_gpu:
        pages = _count_pages(engine.kv_cache_memory, _own_layout(layout, shard), weight_bytes)
    step_tokens = settings.step_tokens(len(grid.stages), ops.backend)
    capacity = Capacity(step_tokens, engine.max_num_seqs, context, pages)
    tower = None
    drafter: Drafter | None = NgramDrafter() if engine.speculate == "ngram" else None
    try:
        decoder = _make_decoder(settings, spec, grid, (checkpoint, ops, capacity))
        if spec.vision and shard.has_head(spec):
            tower = Tower(spec.vision, spec.hidden_size, checkpoint, ops, stored.pixel_levels)
        if head and settings.samples and isinstance(decoder, HiddenDecoder):
            head_weights = Checkpoint([head.path], cache, engine.cache_bytes)
            drafter = HeadDrafter(decoder, head.spec, head_weights, capacity)
        if on_gpu:
            from common.worker.gpu_start import prepare_card  # which brings in torch

            pages, numerics = prepare_card(decoder, capacity, engine, _MOST_PAGES)
    except ops.out_of_memory:
        raise StartupError(
            f"the GPU has no room for {format_size(weight_bytes)} of weights and a step of "
            f"{step_tokens:,} tokens; shard the model, or lower --max-num-batched-tokens"
        ) from None
    except MemoryError:
        raise StartupError("out of memory while loading; lower --kv-cache-memory") from None
    except ValueError as error:
        raise StartupError(f"this model cannot run on {ops.backend} ops: {error}") from None
    if not on_gpu:
        commit_memory(_touch_pages(decoder, pages))
        numerics = numerics_digest(ops)

    weights = stored.digest
    ops.rest()
    identity = WorkerStatus(
        model=model.name,
        revision=files.revision,
        weights=weights,
        text=TextDigests(**text),
        backend=ops.backend,
        isa=ops.isa,
        numerics=numerics,
        kv_dtype=layout.dtype,
        system_fingerprint=short_digest(
            weights,
            "mixed" if engine.mixed_numerics else numerics,
            layout.dtype,
            layout.parts,
            layout.hidden,
        ),
        reproducible=ops.reproducible and not engine.mixed_numerics,
        max_model_len=context,
        max_num_seqs=engine.max_num_seqs,
        cannot_encode="a sharded worker has no process with all the KV" if grid.size > 1 else "",
    )
    log.info(
        "%s ops (%s, %d threads); %s of KV holds %s tokens",
        *(ops.backend, ops.isa, engine.threads or usable_cores()),
        format_size(pages * _own_layout(layout, shard).block_bytes),
        f"{pages * BLOCK_TOKENS:,}",
    )
    if grid.size > 1:
        log.info(
            "rank %d has layers %d to %d, part %d of %d: %s of weights",
            *(shards.rank, shard.layers[0], shard.layers[-1], shard.column + 1, shard.columns),
            format_size(weight_bytes),
        )
    shared = {
        "version": kvrelay.__version__,
        "its model, --backend or --kv-cache-dtype": f"{identity.system_fingerprint} {ops.backend}",
        "--pipeline-parallel-size or --plan": str(grid.cuts),
        "--tensor-parallel-size": str(grid.columns),
        "--max-model-len": str(context),
        "--max-num-batched-tokens": str(step_tokens),
    }
    return LoadedModel(decoder, pages, step_tokens, identity, files, tower, drafter, shared)
