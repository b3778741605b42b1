"""The Weights service: keeps a worker's versions in step with updates and with its routers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import kvrelay
from common.cluster.rpc import Context, handler
from common.cluster.service import Service
from common.cluster.weight_updates import binds, rank
from common.worker.updates.served import Origin, Served
from common.worker.updates.versions import LoadedVersions
from kvrelay.v1 import weights_pb2 as pb
from kvrelay.v1.cluster_pb2 import WeightsSource, WeightsUpdate, WorkerStatus
from kvrelay.v1.weights_pb2_grpc import add_WeightsServicer_to_server

log = logging.getLogger(__name__)

_COMMIT_SECONDS = 10.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.5, 30.0


class WeightUpdates:
    """It belongs to the event loop."""

    def __init__(self, service: Service, model_name: str, started_on: str) -> None:
        self._service, self._model_name = service, model_name
        self._started_on = started_on
        self._versions: LoadedVersions | None = None  # until the engine runs
        self._update = WeightsUpdate()
        self._applied = rank(self._update)
        self._routers: dict[object, pb.FollowWeightsRequest] = {}  # by call
        self._offered: dict[str, Origin] = {}  # by digest, what open calls were answered
        self._fetches: dict[str, asyncio.Task[None]] = {}  # by digest
        self._failures: dict[str, str] = {}
        self._changed = asyncio.Event()
        service.add(add_WeightsServicer_to_server, self, pb.DESCRIPTOR, "Weights")
        service.describe_early = self._describe
        service.is_ready = lambda: service.state == "ready" and not self._problem

    @property
    def _target(self) -> WeightsSource | None:
        """What must be current, if an update binds this worker."""
        return self._update.source if binds(self._update, self._started_on) else None

    @property
    def _problem(self) -> str:
        if (target := self._target) and (failure := self._failures.get(target.weights)):
            return f"it cannot load the weights in {target.path}: {failure}"
        return ""

    async def start(self, versions: LoadedVersions) -> None:
        """Returns when the worker has the weights that it should, or has failed to load them."""
        self._versions = versions
        self._started_on = self._started_on or versions.current.digest
        self._refresh()
        await self._wait_until(lambda: not self._is_behind(versions) or bool(self._problem), None)

    def _is_behind(self, versions: LoadedVersions) -> bool:
        return bool((target := self._target) and target.weights != versions.current.digest)

    async def _wait_until(self, condition: Callable[[], bool], seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()

    def _learn(self, update: WeightsUpdate) -> None:
        if update.source.weights and rank(update) > rank(self._update):
            self._update = update
        self._refresh()

    def _named(self) -> dict[str, WeightsSource]:
        """The versions that it should have, by digest, and the most urgent first."""
        sources = [self._target or WeightsSource()]
        for router in self._routers.values():
            sources += router.update.source, *router.in_use
        named: dict[str, WeightsSource] = {}
        for source in (own for own in sources if own.weights):
            named.setdefault(source.weights, source)
        return named

    def _refresh(self) -> None:
        if versions := self._versions:
            named = self._named()
            # A router that has heard of no update still sends requests for the first weights.
            is_awaited = any(not own.update.source.weights for own in self._routers.values())
            versions.keep({*named, *([self._started_on] if is_awaited else [])})
            if (target := self._target) and (served := versions.by_digest.get(target.weights)):
                self._apply(versions, served)
            # A worker that the update does not bind belongs to another deployment.
            is_apart = self._update.source.weights and not target
            lacking = () if is_apart else [own for own in named if own not in versions.by_digest]
            for digest in self._fetches.keys() - lacking:
                self._fetches.pop(digest).cancel()
                self._failures.pop(digest, None)
            for digest in lacking:
                if digest not in self._fetches and self._service.state != "lost":
                    self._fetches[digest] = self._service.spawn(self._fetch(versions, digest))
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
        self._service.status_changed()

    def _apply(self, versions: LoadedVersions, served: Served) -> None:
        """An update may bring another tokenizer or template for weights that are here already."""
        if self._applied != rank(self._update):
            self._applied = rank(self._update)
            if origin := self._offered.get(served.digest):
                versions.set_origin(served, origin)
            else:
                self._service.spawn(self._read_origin(versions, self._update))
        versions.make_current(served)

    async def _read_origin(self, versions: LoadedVersions, update: WeightsUpdate) -> None:
        async with versions.loaded(update.source) as (served, origin):
            if update is self._update:
                versions.set_origin(served, origin)

    async def _fetch(self, versions: LoadedVersions, digest: str) -> None:
        """Tries until `_refresh` cancels it, since the version is here or is no longer needed."""
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                async with versions.loaded(self._named()[digest]):
                    self._refresh()
                    return
            except kvrelay.Error as error:
                self._failures[digest] = str(error)
            self._refresh()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    @handler
    async def LoadWeights(self, request: pb.LoadWeightsRequest, context: Context) -> None:
        if not request.source.path:
            raise kvrelay.InvalidRequestError("name the weights to load", "path")
        if self._versions is None:
            raise kvrelay.UnavailableError("this worker is starting")
        async with self._versions.loaded(request.source) as (served, origin):
            self._offered[served.digest] = origin
            try:
                self._refresh()
                await context.write(pb.LoadWeightsResponse(version=served.describe(origin)))
                await asyncio.Future()
            finally:
                if self._offered.get(served.digest) is origin:
                    del self._offered[served.digest]

    @handler
    async def CommitWeights(
        self, request: pb.CommitWeightsRequest, context: Context
    ) -> pb.CommitWeightsResponse:
        if not request.update.source.weights:
            raise kvrelay.InvalidRequestError("an update needs its weights' digest", "update")
        self._learn(request.update)

        def lagging() -> list[str]:
            routers, wanted = self._routers.values(), rank(request.update)
            return sorted({own.router for own in routers if rank(own.update) < wanted})

        await self._wait_until(lambda: not lagging(), _COMMIT_SECONDS)
        return pb.CommitWeightsResponse(lagging_routers=lagging())

    @handler
    async def FollowWeights(
        self, requests: AsyncIterator[pb.FollowWeightsRequest], context: Context
    ) -> pb.FollowWeightsResponse:
        call = object()
        try:
            async for request in requests:
                self._routers[call] = request
                self._learn(request.update)
        finally:
            self._routers.pop(call, None)
            self._refresh()
        return pb.FollowWeightsResponse()

    def _describe(self, status: WorkerStatus) -> None:
        status.model, state = self._model_name, status.weights_state
        state.SetInParent()
        state.started_on = self._started_on
        state.failures.update(self._failures)
        status.problem = status.problem or self._problem
        if self._update.source.weights:
            state.update.CopyFrom(self._update)
        if self._versions:
            state.versions.extend(own.describe() for own in self._versions.by_digest.values())
