"""From settings to a decoder, and the identity that it serves under."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import kvrelay
from common.cluster.settings import EngineSettings, ModelSettings, ServiceSettings, WorkerSettings
from common.engine.backends import choose_ops
from common.engine.core.cache_groups import tail_layouts
from common.engine.core.scheduler import Limits
from common.engine.core.wide_pool import WIDE_PAGES, WidePool
from common.engine.ops.interface import Ops
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.footprint import weight_values
from common.engine.runner.memory import (
    MOST_PAGES,
    CacheSizes,
    commit_pages,
    fit_pages,
    paged_scheduler,
)
from common.engine.runner.model_runner import ModelRunner
from common.engine.runner.stored_model import StoredModel, open_model, short_digest
from common.engine.runner.version import Version
from common.engine.runner.vision_encoder import VisionEncoder
from common.engine.selftest.numerics import model_numerics, numerics_digest
from common.engine.speculation.drafter import Drafter
from common.engine.speculation.hidden import HiddenDecoder
from common.engine.speculation.network import NetworkDrafter
from common.engine.speculation.ngram import NgramDrafter
from common.engine.speculation.sources import Source, StoredHead, check_worker, kind_of, open_source
from common.kv.blocks import BLOCK_TOKENS
from common.kv.layout import StateLayout
from common.machine.errors import StartupError
from common.machine.folders import cache_folder
from common.machine.gpus import gpus_for
from common.machine.limits import available_memory, usable_cores
from common.machine.sizes import format_size
from common.model.edits import with_context
from common.model.families import read_spec
from common.model.files import ModelFiles
from common.model.lookup import find_model
from common.model.opening import check_model
from common.model.plans import choose_grid
from common.model.quantization.formats import Format
from common.model.shards import Grid, Shard
from common.model.spec import LatentAttentionSpec, ModelSpec
from common.model.text import text_digests
from common.model.weights import Checkpoint
from common.worker.drafting import DrafterPlan
from common.worker.gpu_ops import cuda_ops
from kvrelay.v1.cluster_pb2 import TextDigests, WorkerStatus

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    version: Version
    pages: int
    identity: WorkerStatus
    files: ModelFiles
    drafter: Drafter | None
    shared_settings: dict[str, str]  # on which the ranks of a group must agree
    formats: list[Format]
    weight_files: list[Path]
    weight_bytes: int

    @property
    def decoder(self) -> Decoder:
        return self.version.decoder


def new_runner(decoder: Decoder, pages: int, limits: Limits, *, speculates: bool) -> ModelRunner:
    """A runner, with the scheduler and the kind of page pool that suit the decoder's back end."""
    parts = decoder.spec, decoder.ops.kv_dtype, decoder.capacity, pages, limits
    if decoder.ops.backend != "cuda":
        return ModelRunner(decoder, paged_scheduler(*parts))
    from common.engine.gpu.ahead import AheadRunner  # which brings in torch
    from common.engine.gpu.graphs import GraphDecoder

    # A shard's pages have no `copy`: every rank would have to make it, in step with its transfers.
    scheduler = paged_scheduler(
        *parts, partial(WidePool, copy=getattr(decoder.pages, "copy", None))
    )
    # Drafts are made on the host from the last token, so their steps cannot be queued ahead.
    if isinstance(decoder, GraphDecoder) and not speculates:
        return AheadRunner(decoder, scheduler)
    return ModelRunner(decoder, scheduler)


def _open_model(model: ModelSettings, engine: EngineSettings) -> tuple[ModelFiles, StoredModel]:
    files, _ = check_model(model.model, model.revision, model.tokenizer, model.quantization)
    if not files.has_weights():
        files = find_model(model.model, model.revision, weights=True, tokenizer=model.tokenizer)
    stored = open_model(
        files, cache_folder(engine.cache_dir), engine.cache_bytes, model.quantization
    )
    if engine.cluster_weights not in (None, stored.digest):
        raise StartupError(
            f"the model in {files.location} has changed since the cluster started; put its files "
            "back, or restart `kvrelay serve` to use the new ones"
        )
    if read_spec(files.json("config.json")).tied_embeddings != stored.spec.tied_embeddings:
        log.warning(
            "config.json sets tie_word_embeddings, but %s.weight differs from the embeddings; "
            "using both, as transformers does",
            stored.spec.names.head,
        )
    return files, stored


def _runs_on_cuda(engine: EngineSettings) -> bool:
    return (engine.cuda_on_cpu and engine.backend == "cuda") or bool(gpus_for(engine.backend))


def _choose_ops(settings: WorkerSettings, spec: ModelSpec, dtype: str, compress: bool) -> Ops:
    engine = settings.engine
    int8 = engine.kv_cache_dtype == "int8"
    if int8 and any(isinstance(mixer, LatentAttentionSpec) for mixer in spec.mixers):
        raise StartupError("--kv-cache-dtype int8 does not work with latent attention; use auto")
    threads = engine.threads or usable_cores()
    if _runs_on_cuda(engine):
        return cuda_ops(engine, spec, threads)
    dtype = "bfloat16" if engine.mixed_numerics else dtype  # to share blocks with other ops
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
        has_head = kind_of(settings.engine.speculate) == "head"
        return (HiddenDecoder if has_head else Decoder)(spec, *parts)
    # Imported here, since they bring in torch.
    from common.engine.sharding.decoder import ShardDecoder
    from common.engine.sharding.links import Links
    from common.engine.sharding.tensors import device_of

    # A wait may last for every layer of a step. The watchdog finds a freeze much sooner.
    seconds = max(2 * len(spec.layers) * settings.engine.watchdog_timeout, 60)
    links = Links(grid, settings.shards.rank, seconds, device_of(parts[1]))
    return ShardDecoder(spec, *parts, links)


def _wants_compression(settings: WorkerSettings, grid: Grid, stored: StoredModel) -> bool:
    """Only steps of a few rows gain from the compressed copy, so a prefill worker makes none.

    A quantised model was chosen for its size, so it gets no second copy unless asked.
    """
    if (setting := settings.engine.compress_weights) == "auto":
        has_room = 16 * weight_values(stored.spec, Shard.whole(stored.spec)) < available_memory()
        return settings.samples and grid.size == 1 and has_room and not stored.quantization
    return settings.samples and setting == "on"


@contextmanager
def _loading_errors(ops: Ops, weight_bytes: int, step_tokens: int) -> Iterator[None]:
    try:
        yield
    except ops.out_of_memory:
        raise StartupError(
            f"the GPU has no room for {format_size(weight_bytes)} of weights and a step of "
            f"{step_tokens:,} tokens; shard the model, or lower --max-num-batched-tokens"
        ) from None
    except MemoryError:
        raise StartupError("out of memory while loading; lower --kv-cache-memory") from None
    except ValueError as error:
        raise StartupError(f"this model cannot run on {ops.backend} ops: {error}") from None


def _open_source(settings: WorkerSettings, files: ModelFiles, stored: StoredModel) -> Source | None:
    """A worker that does not draft needs no draft model, but a head changes its blocks."""
    engine = settings.engine
    if not (_drafts(settings) or kind_of(engine.speculate) == "head"):
        return None
    cache = cache_folder(engine.cache_dir), engine.cache_bytes
    return open_source(engine.speculate, files, stored, cache, settings.model.quantization)


def _drafts(settings: WorkerSettings) -> bool:
    return settings.samples and settings.shards.rank == 0


def _prepare_backend(
    decoder: Decoder, engine: EngineSettings, formats: list[Format]
) -> tuple[int, str]:
    """Returns how many pages the decoder has, and the digest of its arithmetic."""
    if decoder.ops.backend == "cuda":
        from common.worker.gpu_start import prepare_card  # which brings in torch

        pages, shared = prepare_card(decoder, engine, MOST_PAGES, formats)
    else:
        commit_pages(decoder)
        pages, shared = decoder.capacity.pages, numerics_digest(decoder.ops)
    return pages, model_numerics(shared, decoder.ops, decoder.spec, formats)


def numerics_beside(
    serving: Ops, settings: WorkerSettings, spec: ModelSpec, stored: StoredModel
) -> str:
    """The digest that a worker started on this model would have. It leaves `serving` alone."""
    threads = 1 if serving.backend == "native" else settings.engine.threads  # torch has one pool
    engine = replace(settings.engine, threads=threads, core_share=None)
    ops = _choose_ops(replace(settings, engine=engine), spec, stored.dtype, compress=False)
    if ops.kv_dtype != serving.kv_dtype:
        raise StartupError(
            f"the {ops.backend} ops would keep its KV as {ops.kv_dtype}, and the served model's is "
            f"{serving.kv_dtype}; save it in the same type"
        )
    if ops.backend == "cuda":
        from common.worker.gpu_start import certify_beside  # which brings in torch

        shared = certify_beside(serving, ops, spec, stored.formats)
    else:
        shared = numerics_digest(ops)
    return model_numerics(shared, ops, spec, stored.formats)


def _why_it_cannot_encode(decoder: Decoder) -> str:
    """A corpus's passages are encoded to, and reused from, every layer's KV of every token."""
    if decoder.shard != Shard.whole(decoder.spec):
        return "a sharded worker has no process with all the KV"
    if decoder.layout.kv.layers < len(decoder.spec.layers):
        return "some of this model's layers do not keep every token's KV"
    return ""


def identity_of(
    settings: WorkerSettings,
    files: ModelFiles,
    stored: StoredModel,
    decoder: Decoder,
    numerics: str,
) -> WorkerStatus:
    engine, ops, layout = settings.engine, decoder.ops, decoder.layout
    return WorkerStatus(
        model=settings.model.name,
        revision=files.revision,
        weights=stored.digest,
        quantization=stored.quantization,
        backend=ops.backend,
        isa=ops.isa,
        numerics=numerics,
        kv_dtype=layout.kv.dtype,
        system_fingerprint=short_digest(
            stored.digest,
            "mixed" if engine.mixed_numerics else numerics,
            layout.kv.dtype,
            layout.parts,
            layout.hidden.width if layout.hidden else 0,
            *(["short rope"] if decoder.spec != stored.spec else []),
        ),
        reproducible=ops.reproducible and not engine.mixed_numerics,
        max_model_len=decoder.capacity.context,
        max_num_seqs=engine.max_num_seqs,
        cannot_encode=_why_it_cannot_encode(decoder),
        reaches=[own.reach for own in tail_layouts(decoder.spec, ops.kv_dtype)],
    )


def _shared_settings(decoder: Decoder, grid: Grid, fingerprint: str) -> dict[str, str]:
    return {
        "version": kvrelay.__version__,
        "its model, --backend or --kv-cache-dtype": f"{fingerprint} {decoder.ops.backend}",
        "--pipeline-parallel-size or --plan": str(grid.cuts),
        "--tensor-parallel-size": str(grid.columns),
        "--max-model-len": str(decoder.capacity.context),
        "--max-num-batched-tokens": str(decoder.step_budget),
    }


def load_model(settings: WorkerSettings, service: ServiceSettings | None = None) -> LoadedModel:
    """`service` is how the process listens, if it does."""
    model, engine, shards = settings.model, settings.engine, settings.shards
    files, stored = _open_model(model, engine)
    checkpoint, text = stored.checkpoint, text_digests(files, stored.spec)
    spec = with_context(stored.spec, context := stored.spec.context_within(model.max_model_len))
    grid = choose_grid(
        spec, shards.pipeline_parallel_size, shards.tensor_parallel_size, shards.plan
    )
    settings.check_group(grid.size)
    shard = grid.shard(shards.rank)
    check_worker(
        engine.speculate, grid.size, on_gpu=_runs_on_cuda(engine), samples=settings.samples
    )
    source = _open_source(settings, files, stored)
    head = source.head if isinstance(source, StoredHead) else None
    stored.report_unused_tensors(head.modules if head and head.is_mtp else ())

    compress = _wants_compression(settings, grid, stored)
    ops = _choose_ops(settings, spec, stored.dtype, compress)
    on_gpu = ops.backend == "cuda"
    if service and on_gpu and grid.size > 1:
        service.require_loopback_for_nccl()  # checked now, since the weights may take minutes
    if stored.quantization and ops.backend == "torch":
        log.warning("the %s ops expand quantised weights, which then save no memory", ops.backend)
    own_bytes = stored.weight_bytes(shard, ops.backend)
    weight_bytes = own_bytes * (7 if compress and not on_gpu else 4) // 4
    step_tokens = settings.step_tokens(len(grid.stages), ops.backend) + spec.step_overrun
    sizes = CacheSizes(spec, ops.kv_dtype, context, step_tokens)
    plan = DrafterPlan(source, engine, ops, context) if source and _drafts(settings) else None
    weight_bytes += plan.weight_bytes(model_is_compressed=compress) if plan else 0

    def kv_bytes(pages: int) -> int:
        own = sizes.size(pages, shard, hidden_states=bool(head))
        return own + (plan.kv_bytes(pages) if plan else 0)

    # A GPU gets the rest of its pages once it knows what a step needs.
    pages = WIDE_PAGES if on_gpu else fit_pages(engine.kv_cache_memory, weight_bytes, kv_bytes)
    capacity = Capacity(step_tokens, engine.max_num_seqs, context, pages, sizes.tail_pages(pages))

    with _loading_errors(ops, weight_bytes, step_tokens):
        decoder, encoder = _make_decoder(settings, spec, grid, (checkpoint, ops, capacity)), None
        if vision := spec.vision if shard.has_head(spec) else None:
            encoder = VisionEncoder(vision, spec.hidden_size, checkpoint, ops, stored.pixel_levels)
        drafter: Drafter | None = plan.build(decoder) if plan else None
        if engine.speculate == "ngram" and _drafts(settings):
            drafter = NgramDrafter()
        pages, numerics = _prepare_backend(decoder, engine, stored.formats)
    ops.rest()

    identity = identity_of(settings, files, stored, decoder, numerics)
    identity.text.CopyFrom(TextDigests(**text))
    log.info(
        "%s ops (%s, %d threads); %s of KV holds %s tokens",
        *(ops.backend, ops.isa, engine.threads or usable_cores()),
        *(format_size(kv_bytes(pages)), f"{pages * BLOCK_TOKENS:,}"),
    )
    for (layout, _), count in zip(decoder.tails, decoder.capacity.tail_pages, strict=True):
        what = (
            "recurrent states" if isinstance(layout, StateLayout) else "blocks of sliding windows"
        )
        log.info(
            "that includes %s %s, of %s each", f"{count:,}", what, format_size(layout.block_bytes)
        )
    if grid.size > 1:
        log.info(
            "rank %d has layers %d to %d, part %d of %d: %s of weights",
            *(shards.rank, shard.layers[0], shard.layers[-1], shard.column + 1, shard.columns),
            format_size(weight_bytes),
        )
    shared = _shared_settings(decoder, grid, identity.system_fingerprint)
    network = drafter.network if head and isinstance(drafter, NetworkDrafter) else None
    return LoadedModel(
        *(Version(decoder, encoder, network), pages, identity, files, drafter, shared),
        *(stored.formats, [files.folder / name for name in files.weight_names()], own_bytes),
    )
