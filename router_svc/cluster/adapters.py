"""Which LoRA adapter each name stands for, and the loading and unloading of them."""

import asyncio
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import grpc

import kvrelay
from common.cluster.adapter_paths import AllowedPlaces, read_modules
from common.cluster.catalog import MOST_ADAPTERS, Catalog, resumable_versions, successor
from common.cluster.settings import RouterSettings
from common.kv.handoff import adapter_tag
from common.machine.errors import StartupError
from kvrelay.v1 import adapters_pb2 as pb
from kvrelay.v1.cluster_pb2 import AdapterStatus
from router_svc.cluster.calls import MemberLostError, supervised
from router_svc.cluster.member import Member
from router_svc.cluster.mismatches import ENGINE_ROLES
from router_svc.cluster.pool import Pool

log = logging.getLogger(__name__)

_ASK_SECONDS = 0.25
_SYNC_SECONDS = 2.0
_LOOK_SECONDS = 0.5
_COUNTED_NAMES = 64  # each has a label of its own in metrics
_TOO_OLD = "every decode worker is too old for adapters; upgrade one"


@dataclass(frozen=True)
class Adapter:
    """The version that a request has chosen. The request keeps it, whatever becomes of the name."""

    name: str
    source: pb.AdapterSource


def why_none_runs_adapters(workers: Sequence[Member]) -> str:
    return next(filter(None, (own.status.adapter_cache.problem for own in workers)), _TOO_OLD)


class Adapters:
    """--lora-modules are this router's own. The catalog is the cluster's, and overrides them.

    Routers cannot call each other, so the catalog goes between them by way of the workers.
    """

    def __init__(
        self,
        members: Pool,
        settings: RouterSettings,
        model_names: Collection[str],
        counters: Counter[str],
    ) -> None:
        self._members, self._model_names, self._counters = members, model_names, counters
        self._places = AllowedPlaces(settings.allowed_lora_paths, "--allowed-lora-paths")
        self._allows_loading = bool(settings.allowed_lora_paths)
        self.unread_modules = read_modules(settings.lora_modules)
        if taken := [name for name in self.unread_modules if name in model_names]:
            raise StartupError(f"--lora-modules: {taken[0]!r} is the name of a model")
        self._modules: dict[str, pb.CatalogEntry] = {}
        self._catalog = Catalog()
        self._counted: set[str] = set()

    @property
    def problem(self) -> str:
        """Empty once --lora-modules are loaded."""
        return "it waits for a decode worker to read --lora-modules" if self.unread_modules else ""

    def _entry(self, name: str) -> pb.CatalogEntry:
        entry = self._catalog.entries.get(name) or self._modules.get(name)
        return entry or pb.CatalogEntry(name=name)

    def served(self) -> list[pb.CatalogEntry]:
        entries = sorted((self._modules | self._catalog.entries).items())
        return [
            entry
            for name, entry in entries
            if entry.HasField("source") and name not in self._model_names
        ]

    def statuses(self) -> list[AdapterStatus]:
        return [*map(self._status, self.served())]

    def _status(self, entry: pb.CatalogEntry) -> AdapterStatus:
        source, model = entry.source, self._members.model.model
        return AdapterStatus(
            name=entry.name,
            path=source.path,
            revision=source.revision,
            digest=source.digest,
            model=model,
        )

    def serves(self, name: str) -> bool:
        return self._entry(name).HasField("source") or name in self.unread_modules

    def knows(self, name: str) -> bool:
        return self.serves(name) or name in self._catalog.entries

    async def name_of(self, tag: str) -> str:
        """A name that has, or lately had, the version with this tag."""
        await self.refresh()
        for name, entry in sorted((self._modules | self._catalog.entries).items()):
            if tag in map(adapter_tag, resumable_versions(entry)):
                return name
        raise kvrelay.NotFoundError("the adapter that this system_fingerprint names is not served")

    async def find(self, name: str, tag: str = "") -> Adapter | None:
        """The name's present version, or the one with this tag."""
        await self.refresh()
        if not (name in self._modules or name in self._catalog.entries or await self._catch_up()):
            raise kvrelay.UnavailableError(
                f"this router has yet to hear from the workers whether {name[:256]!r} is an adapter"
            )
        entry = self._entry(name)
        if name in self.unread_modules and name not in self._catalog.entries:
            raise kvrelay.UnavailableError(f"this router is still loading the adapter {name!r}")
        if not tag:
            return Adapter(name, entry.source) if entry.HasField("source") else None
        for source in resumable_versions(entry):
            if adapter_tag(source) == tag:
                return Adapter(name, source)
        raise kvrelay.NotFoundError(
            f"the system_fingerprint names a version of the adapter {name[:256]!r} that is no "
            "longer served"
        )

    def count_request(self, adapter: Adapter | None) -> None:
        if adapter:
            if len(self._counted) < _COUNTED_NAMES:
                self._counted.add(adapter.name)
            label = adapter.name if adapter.name in self._counted else "_other"
            self._counters[f"adapter_requests.{label}"] += 1

    async def load(self, name: str, path: str, *, in_place: bool) -> AdapterStatus:
        """The caller has checked the name's form, and makes one change to a name at a time."""
        if name in self._model_names:
            raise kvrelay.InvalidRequestError(f"{name!r} is the name of a model", "lora_name")
        source = self._places.source_of(path)
        await self.refresh()
        self._check_vacancy(name, in_place)
        source = await self._read(name, source)
        await self._publish(entry := successor(self._entry(name), source))
        log.info("loaded the adapter %s from %s", name, source.path)
        return self._status(entry)

    def _check_vacancy(self, name: str, in_place: bool) -> None:
        if self.serves(name):
            if not in_place:
                problem = f"the adapter {name!r} has already been loaded; set load_inplace"
                raise kvrelay.InvalidRequestError(f"{problem} to replace it", "lora_name")
        elif len(self.served()) >= MOST_ADAPTERS:
            problem = f"{MOST_ADAPTERS:,} adapters are loaded, which is the most; unload one"
            raise kvrelay.InvalidRequestError(problem, "lora_name")

    async def unload(self, name: str) -> None:
        await self._publish(successor(self._entry(name), None))
        log.info("unloaded the adapter %s", name)

    async def _read(self, name: str, source: pb.AdapterSource) -> pb.AdapterSource:
        """Has every worker read it. One that is lost meanwhile does so when it is first asked."""
        decodes = self._members.ready("decode")
        if not any(worker.runs_adapters for worker in decodes):
            if any(worker.status.adapter_cache.problem for worker in decodes):
                raise kvrelay.InvalidRequestError(why_none_runs_adapters(decodes), "lora_name")
            raise kvrelay.UnavailableError(_TOO_OLD if decodes else "no decode worker is ready")
        workers = [worker for worker in self._keepers() if worker.runs_adapters]
        # Workers that share cores take turns, or their reading would stall each other's streams.
        turns = defaultdict[str, asyncio.Lock](asyncio.Lock)

        async def read_in_turn(worker: Member) -> pb.AdapterSource:
            async with turns[worker.status.pace.machine or worker.status.id]:
                return await _read_on(worker, name, source)

        reads = map(read_in_turn, workers)
        found: dict[str, pb.AdapterSource] = {}  # by digest
        for result in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(result, pb.AdapterSource):
                found[result.digest] = result
            elif not isinstance(result, MemberLostError):
                raise result
        if len(found) > 1:
            problem = f"cannot load the adapter {name!r}: the workers see different files there"
            raise kvrelay.InvalidRequestError(problem, "lora_path")
        if not found:
            raise kvrelay.UnavailableError("the workers were lost while they read the adapter")
        return found.popitem()[1]

    async def load_modules(self) -> None:
        """Waits for a worker that can read --lora-modules. Raises StartupError if one is bad."""
        for name, source in list(self.unread_modules.items()):
            while name in self.unread_modules:
                try:
                    found = await self._read(name, source)
                    self._modules[name] = pb.CatalogEntry(name=name, source=found)
                    del self.unread_modules[name]
                except kvrelay.UnavailableError:
                    await self._members.cluster.wait_for_change(_LOOK_SECONDS)
                except kvrelay.Error as error:
                    raise StartupError(f"--lora-modules: {error}") from None

    def _keepers(self) -> list[Member]:
        """The workers that have a copy of the catalog."""
        workers = (worker for role in ENGINE_ROLES for worker in self._members.ready(role))
        return [worker for worker in workers if worker.status.HasField("adapter_cache")]

    async def refresh(self) -> None:
        """Learns of any change that another router has confirmed, since every worker has that."""
        workers = [worker for worker in self._keepers() if not worker.is_silent]
        random.shuffle(workers)
        # A worker that has only just started may know nothing yet.
        workers.sort(key=lambda worker: not worker.status.adapter_cache.catalog)
        for worker in workers[:2]:
            if await self._sync(worker, (), _ASK_SECONDS):
                return

    async def _catch_up(self) -> bool:
        """Returns whether the catalog is whole. A router that has just started has none of it."""
        known = ("", self._catalog.summary)
        others = (own for own in self._keepers() if own.status.adapter_cache.catalog not in known)
        answers = await asyncio.gather(*(self._sync(own, (), _SYNC_SECONDS) for own in others))
        if self._catalog.entries:
            return True
        has_met_all = bool(self._members.ready("decode")) and self._members.cluster.has_tried_all()
        return all(answers) and (has_met_all or not self._allows_loading)

    async def _publish(self, entry: pb.CatalogEntry) -> None:
        self._catalog.merge([entry])
        syncs = (self._sync(worker, [entry], _SYNC_SECONDS) for worker in self._keepers())
        await asyncio.gather(*syncs)

    async def _sync(
        self, worker: Member, entries: Collection[pb.CatalogEntry], seconds: float
    ) -> bool:
        """Returns whether the worker answered."""
        request = pb.SyncCatalogRequest(summary=self._catalog.summary, entries=entries)
        try:
            self._catalog.merge(
                (await worker.adapters.SyncCatalog(request, timeout=seconds)).entries
            )
        except grpc.aio.AioRpcError:
            return False
        return True

    async def follow(self) -> None:
        """Until it is cancelled, merges the catalog with that of any worker which has another."""
        while True:
            summary, entries = self._catalog.summary, list(self._catalog.entries.values())
            others = (own for own in self._keepers() if own.status.adapter_cache.catalog != summary)
            await asyncio.gather(*(self._sync(own, entries, _SYNC_SECONDS) for own in others))
            await self._members.cluster.wait_for_change(_LOOK_SECONDS)


async def _read_on(worker: Member, name: str, source: pb.AdapterSource) -> pb.AdapterSource:
    call = worker.adapters.ReadAdapter(request := pb.ReadAdapterRequest(source=source))
    try:
        with supervised(worker, call, request):
            return (await call).source
    except kvrelay.Error as error:
        error.args = (f"cannot load the adapter {name!r} from {source.path}: {error}",)
        raise
