"""An engine as a member of a cluster."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from operator import attrgetter
from typing import TYPE_CHECKING, Protocol

import kvrelay
from common.cluster.pace import Pace
from common.cluster.service import Service
from common.cluster.settings import WorkerSettings
from common.engine.client import EngineClient, Job
from common.engine.core.events import (
    EngineError,
    NotFiniteError,
    Progress,
    Reservation,
    Sampled,
    Scored,
)
from common.engine.core.pacing import Pacing
from common.engine.core.page_pool import Pool
from common.engine.core.scheduler import Limits
from common.engine.core.seams import StepPlugin
from common.engine.core.sequence import Goal
from common.engine.images import ImageFeatures
from common.engine.speculation.speculator import Speculator
from common.kv.blocks import BLOCK_TOKENS
from common.kv.client import Pulled
from common.kv.handoff import root_of, split_fingerprint, with_adapter
from common.machine.allocator import keep_freed_memory
from common.machine.core_share import CoreShare
from common.machine.errors import StartupError, exit_now
from common.model.shards import Shard
from common.telemetry import tracing
from common.worker.adapters import WorkerAdapters
from common.worker.images import ImageLoader, read_tiles
from common.worker.loaders import InputLoader
from common.worker.loading import LoadedModel, load_model, new_runner
from common.worker.page_counts import count_pages
from common.worker.transfers import Transfers, links_to_stores
from common.worker.updates.following import WeightUpdates
from common.worker.updates.loader import VersionLoader
from common.worker.updates.served import Served
from common.worker.updates.versions import LoadedVersions
from common.worker.warming import measure_costs, time_first_steps
from kvrelay.v1 import store_pb2
from kvrelay.v1.cluster_pb2 import WorkerStatus
from kvrelay.v1.store_pb2 import Handoff

if TYPE_CHECKING:
    from common.worker.group.leader import Leader


class SideModel(Protocol):
    """A small model that a worker serves beside its own, between its steps."""

    def load(self) -> None: ...
    def describe(self, status: WorkerStatus) -> None: ...


class Worker:
    def __init__(self, service: Service, settings: WorkerSettings) -> None:
        self.service, self._settings = service, settings
        self._model: LoadedModel | None = None
        self.stores = links_to_stores(service)
        self.loaders: list[InputLoader] = []
        self.side_models: list[SideModel] = []
        self._adapters = WorkerAdapters(service, settings.engine.lora_bytes, lambda: self.model)
        self._updates = WeightUpdates(
            service, settings.model.name, settings.engine.cluster_weights or ""
        )
        self._leader: Leader | None = None
        self._cores = CoreShare(share) if (share := settings.engine.core_share) else None
        self.takes_streams = False  # whether it serves Decode
        if settings.shards.are_asked_for:
            from common.worker.group import leader  # which brings in torch

            self._leader = leader.Leader(service, settings.shards)

    async def run(self) -> None:
        """Loads the model and serves it until the service stops or the engine fails."""
        keep_freed_memory()
        async with self.service:
            for side_model in self.side_models:  # first, so that KV gets the memory that is left
                await asyncio.to_thread(side_model.load)
            loaded = await asyncio.to_thread(load_model, self._settings, self.service.settings)
            if loaded.decoder.shard == Shard.whole(loaded.decoder.spec):  # a plan of one shard
                self._leader = None
            try:
                await self._start_engine(loaded)
            except EngineError as error:
                exit_now(f"{error}; stopping, so that the group is restarted whole")
            serving = self.service.spawn(self._serve())
            failing = self.service.spawn(self._wait_for_failure())
            await asyncio.wait([serving, failing], return_when=asyncio.FIRST_COMPLETED)
            failed = self.engine.failed.is_set()
            if self._leader:
                self._leader.dismiss(failed=failed)
        problem = "the engine failed; stopping, so as to be restarted" if failed else ""
        if self._leader:
            exit_now(problem)
        if problem:
            raise StartupError(problem)
        await self.engine.stop()
        self._versions.loader.close(self._versions.by_digest.values())

    async def _serve(self) -> None:
        await self._updates.start(self._versions)
        await self.service.serve(self)

    async def _start_engine(self, loaded: LoadedModel) -> None:
        decoder, leader, settings = loaded.decoder, self._leader, self._settings.engine
        pages = await leader.assemble(loaded) if leader else loaded.pages
        aside = leader.unless_broken if leader else asyncio.to_thread
        trials = await aside(time_first_steps, decoder, pages)
        self._images = images = ImageFeatures() if loaded.version.vision_encoder else None
        plugins: list[StepPlugin] = [images] if images else []
        if loaded.drafter:
            costs = await aside(measure_costs, decoder, loaded.drafter)
            plugins.append(Speculator(loaded.drafter, costs))
        limits = Limits(decoder.step_budget, settings.max_num_seqs)
        self.engine = engine = EngineClient(
            new_runner(decoder, pages, limits, speculates=bool(loaded.drafter)),
            self.service.note_blocks,
            plugins,
            Pacing(trials, settings.gap_target, self._cores),
        )
        if images:
            self.loaders.insert(0, ImageLoader(engine, images, self.stores))
        self.transfers = Transfers(engine, self.stores)
        if leader:
            from common.worker.group.transfers import GroupTransfers

            leader.attach(engine)
            self.transfers = GroupTransfers(engine, self.stores, leader)
        loaded.identity.kv_bytes_total = self._bytes_of(attrgetter("size"))
        for group in engine.scheduler.tails.groups:  # each sequence needs at least a page of each
            loaded.identity.max_num_seqs = min(loaded.identity.max_num_seqs, group.unclaimed)
        loaded.identity.kv_tokens_total = pages * BLOCK_TOKENS
        others = leader.following_ranks() if leader else None
        loader = VersionLoader(self._settings, loaded, engine.run_own_work, others)
        self._versions = LoadedVersions(
            self.service, loader, Served.first(loaded, self._settings.model)
        )
        self._model = loaded

    async def _wait_for_failure(self) -> None:
        await self.engine.watch(self._settings.engine.watchdog_timeout)
        await self.service.set_state("lost")

    @asynccontextmanager
    async def admit(
        self,
        tokens: Sequence[int],
        new_tokens: int,
        handoff: Handoff,
        goal: Goal,
        *,
        tiles: Sequence[store_pb2.Tile] = (),
        tenant: str = "",
        priority: int = 0,
    ) -> AsyncIterator[Job]:
        """Checks a request and queues it. It has its pages, weights and adapter until the end."""
        served, model, own = self.version_for(handoff), self.model, list(tokens)
        self.check_token_ids(own)
        room = min(model.identity.max_model_len, model.identity.kv_tokens_total)
        if not own or len(own) + new_tokens > room:
            raise kvrelay.ContextLengthError(
                f"{len(own) + new_tokens:,} tokens do not fit this worker's 1 to {room:,}"
            )
        own_tiles = read_tiles(tiles, model.decoder.spec.vision)
        preloaded = (run for loader in self.loaders for run in loader.preloaded(handoff, len(own)))
        job = Job(own, root_of(handoff), goal, own_tiles, tuple(preloaded), handoff.shared_blocks)
        job.tenant, job.priority, job.version = tenant, priority, served.weights
        try:
            # The adapter comes before the pages. A job that held pages while it waited for an
            # adapter's room could keep the jobs that have that room from ever finishing.
            with self._versions.running(served):
                async with self._adapters.use(handoff.adapter) as job.adapter:
                    with self.engine.admit(job):
                        yield job
        except EngineError as error:
            raise kvrelay.UnavailableError(str(error)) from None
        except NotFiniteError as error:
            raise kvrelay.ServerError(str(error)) from None

    def version_for(self, handoff: Handoff) -> Served:
        base, _ = split_fingerprint(handoff.system_fingerprint)
        served = self._versions.with_fingerprint(base) if self._model else None
        if served is None or handoff.system_fingerprint != with_adapter(base, handoff.adapter):
            raise kvrelay.UnavailableError("this worker does not serve that system_fingerprint")
        return served

    @property
    def model(self) -> LoadedModel:
        """As it was started, for what all versions have in common. Its weights may be gone."""
        if self._model is None:
            raise kvrelay.UnavailableError("this worker is starting")
        return self._model

    def check_token_ids(self, tokens: Sequence[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.model.decoder.spec.vocab_size:
            raise kvrelay.InvalidRequestError("a token id is outside the vocabulary")

    async def load(
        self,
        job: Job,
        handoff: Handoff,
        blocks: int,
        on_reserved: Callable[[Reservation], Awaitable[None]] | None = None,
    ) -> tuple[Reservation, Pulled]:
        """Waits for pages, pulls what it lacks of the first `blocks` blocks, and starts the job."""

        async def pull(reservation: Reservation) -> Pulled:
            if on_reserved:
                await on_reserved(reservation)
            wanted = range(reservation.cached_blocks, min(blocks, job.reusable))
            if wanted and handoff.store_address:
                return await self.transfers.pull(job, reservation.page_generation, handoff, wanted)
            return Pulled(wanted.start)

        queried = job.reusable  # read now, since it grows once the job runs
        reservation, pulled = await self._start(job, handoff, pull)
        self.service.counters["queried_blocks"] += queried
        self.service.counters["hit_blocks.pages"] += reservation.cached_blocks
        return reservation, pulled

    async def next_result(self, job: Job, handoff: Handoff) -> Progress | Sampled | Scored:
        """The job's next event. If it was preempted, it is first loaded again from its store."""

        async def pull(reservation: Reservation) -> Pulled:
            wanted = range(reservation.cached_blocks, job.reusable)
            if wanted and handoff.store_address:
                return await self.transfers.pull_stored(
                    job, reservation.page_generation, handoff, wanted
                )
            return Pulled(wanted.start)

        while isinstance(event := await job.next_event(), Reservation):
            await self._start(job, handoff, pull, event)
        return event

    async def _start(
        self,
        job: Job,
        handoff: Handoff,
        pull: Callable[[Reservation], Awaitable[Pulled]],
        reservation: Reservation | None = None,
    ) -> tuple[Reservation, Pulled]:
        """Loads the job's pages and starts it. If it loses them meanwhile, this begins again."""
        async with AsyncExitStack() as claims:
            loads = [load for own in self.loaders if (load := own.begin(job, handoff, claims))]
            while True:
                event, reservation = reservation or await job.next_event(), None
                assert isinstance(event, Reservation)
                tracing.event("reserved", cached_blocks=event.cached_blocks)
                pulled, generation = await pull(event), event.page_generation
                kept_pages = all([await load(generation, pulled.end) for load in loads])
                if kept_pages and await self.engine.start(job, generation, pulled.end):
                    self.service.counters["pulled_blocks"] += pulled.end - event.cached_blocks
                    if pulled.shortfall == "checksum":
                        self.service.counters["checksum_failures"] += 1
                    tracing.event("loaded", blocks=pulled.end, shortfall=pulled.shortfall)
                    return event, pulled

    def describe(self, status: WorkerStatus) -> None:
        assert self._model
        scheduler, jobs = self.engine.scheduler, self.engine.jobs
        status.MergeFrom(self._model.identity)
        (current := self._versions.current).describe_current(status)
        status.active_requests = len(jobs) + self._adapters.waiting
        status.queued_requests = len(scheduler.waiting) + self._adapters.waiting
        # A prompt that is still loading may yet be computed by a prefill worker, so it is left out.
        own = (job.remaining for job in jobs if job.loaded or not job.goal.generates)
        status.queued_tokens = sum(tokens for tokens in own if tokens > 1)
        self._describe_pace(status)
        self.stores.describe(status)
        self._adapters.describe(status)
        status.pinned_blocks = scheduler.pool.pinned + sum(
            own.pool.pinned for own in scheduler.tails.groups
        )
        status.pages.CopyFrom(count_pages(scheduler.pool, jobs))
        status.cached_blocks = len(scheduler.pool.cached)
        status.kv_bytes_used = self._bytes_of(attrgetter("used"))
        for layer, tokens in current.weights.decoder.routed_tokens().items():
            status.expert_loads.add(layer=layer, tokens=tokens)
        status.expert_loads.extend(self._leader.expert_loads() if self._leader else ())
        status.counters.update(dict(self.engine.counters), preemptions=scheduler.preemptions)
        if self._images and self._images.encoded:
            status.counters["encoded_tiles"] = self._images.encoded
        for side_model in self.side_models:
            side_model.describe(status)

    def _bytes_of(self, count: Callable[[Pool], int]) -> int:
        """The size of this many of each cache group's pages."""
        scheduler = self.engine.scheduler
        pools = [scheduler.pool, *(group.pool for group in scheduler.tails.groups)]
        groups = zip(pools, self.engine.decoder.groups, strict=True)
        return sum(count(pool) * group.layout.block_bytes for pool, group in groups)

    def _describe_pace(self, status: WorkerStatus) -> None:
        pacing, machine = self.engine.pacing, self._cores.machine if self._cores else ""
        step_tokens = self.engine.scheduler.limits.step_tokens
        status.pace.CopyFrom(Pace(pacing.speed, step_tokens, pacing.gap_target, machine).to_proto())
        status.pace.last_gap_ms = pacing.last_gap * 1000
        status.prompt_tokens_per_second = pacing.prompt_tokens_per_second
        status.takes_streams = status.restricts_tokens = self.takes_streams
        status.replays_sampling = True

    def cached_blocks(self) -> Collection[bytes]:
        return self.engine.cached_blocks
