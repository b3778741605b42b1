"""Moves a model to new weights in two phases: every worker loads them, and then they are used."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import grpc

import kvrelay
from common.machine.errors import StartupError
from kvrelay.v1 import weights_pb2 as pb
from kvrelay.v1.cluster_pb2 import WeightsSource, WeightsUpdate, WeightsVersion
from router_svc.cluster.calls import MemberLostError, supervised
from router_svc.cluster.member import Member
from router_svc.cluster.pool import Pool
from router_svc.models.checkpoints import Checkpoints
from router_svc.models.versions import Versions
from router_svc.preprocess.served_model import ServedModel

_LOOK_SECONDS = 0.1
_COMMIT_SECONDS = 15.0  # a worker waits ten for the routers
# An update also binds workers that were started on one of this many earlier versions.
_EARLIER_VERSIONS = 16


class _Load(NamedTuple):
    version: WeightsVersion
    call: grpc.aio.Call

    @property
    def is_kept(self) -> bool:
        """False once its worker has been lost, even if another has taken the address."""
        return not self.call.done()

    def is_listed_by(self, worker: Member) -> bool:
        return self.version.source.weights in worker.versions_by_weights


@contextmanager
def _refusing(path: str) -> Iterator[None]:
    try:
        yield
    except (StartupError, OSError) as error:
        raise kvrelay.InvalidRequestError(f"cannot update to {path}: {error}", "path") from None


class Updater:
    def __init__(self, pool: Pool, versions: Versions, checkpoints: Checkpoints) -> None:
        self._pool, self._versions, self._checkpoints = pool, versions, checkpoints
        self._turn = asyncio.Lock()

    async def update(self, path: str, revision: str) -> bool:
        """Returns whether anything that decides a reply has changed."""
        versions = self._versions
        async with self._turn:
            self._workers()  # refuses before anything is read
            present, previous = versions.current.router.model, versions.update
            with _refusing(path):
                earlier = previous.source if previous else None
                source = await asyncio.to_thread(self._checkpoints.locate, path, revision, earlier)
                model = await asyncio.to_thread(self._checkpoints.read, source)
            with ExitStack() as loads:
                source = await self._load(source, model, loads)
                has_weights = versions.current.router.pool.sources().keys() == {source.weights}
                changed = model.text_digest != present.text_digest or not has_weights
                versions.adopt(update := self._successor(source, model), model)
                await self._commit(update)
        return changed

    def _workers(self) -> list[Member]:
        """Those that must load it now. One that is starting or lost does so when it is back."""
        workers = [own for own in self._pool.workers() if own.status.state == "ready"]
        for worker in workers:
            if not worker.status.HasField("weights_state"):
                problem = f"{worker.status.id} is too old for updates; upgrade it first"
                raise kvrelay.InvalidRequestError(problem, "model")
        if not any(worker.status.role == "decode" for worker in workers):
            raise kvrelay.UnavailableError(f"{self._pool.model.model!r} has no decode worker ready")
        return workers

    async def _load(
        self, source: WeightsSource, model: ServedModel, loads: ExitStack
    ) -> WeightsSource:
        """The workers keep what they have loaded until `loads` is closed."""
        workers = self._workers()
        try:
            async with asyncio.TaskGroup() as tasks:  # the first refusal cancels the other loads
                results = [tasks.create_task(_load_on(own, source, loads)) for own in workers]
        except* kvrelay.Error as refusals:
            raise refusals.exceptions[0] from None
        pairs = zip(workers, results, strict=True)
        loaded = {worker: load for worker, task in pairs if (load := task.result())}
        # Until a worker's status lists the version, no request would be sent to it.
        while any(load.is_kept and not load.is_listed_by(own) for own, load in loaded.items()):
            await self._pool.cluster.wait_for_change(_LOOK_SECONDS)
        if not any(own.status.role == "decode" and load.is_kept for own, load in loaded.items()):
            raise kvrelay.UnavailableError("the decode workers were lost while they loaded it")
        digests = {load.version.source.weights for load in loaded.values()}
        vocabularies = {load.version.text.vocabulary for load in loaded.values()} - {""}
        if len(digests) > 1 or vocabularies - {model.text.vocabulary}:
            raise kvrelay.InvalidRequestError(
                f"cannot update to {source.path}: the router and the workers see different files "
                "there; is it still being written?",
                "path",
            )
        source.weights = digests.pop()
        if self._versions.vocabularies_of(source.weights) - {model.text.vocabulary}:
            raise kvrelay.InvalidRequestError(
                f"cannot update to {source.path}: these very weights are being served with another "
                "vocabulary, and a worker has only one for them; that needs new processes",
                "path",
            )
        return source

    def _successor(self, source: WeightsSource, model: ServedModel) -> WeightsUpdate:
        """It is later than any that is known, even one that was made by a clock that is ahead."""
        latest, previous = self._versions.latest_known(), self._versions.update
        earlier = [previous.source.weights, *previous.replaces] if previous else []
        started_on = sorted({worker.started_on for worker in self._pool.workers()} - {""})
        return WeightsUpdate(
            source=source,
            changed_at=max(time.time_ns(), latest.changed_at + 1 if latest else 0),
            replaces=dict.fromkeys([*started_on, *earlier[:_EARLIER_VERSIONS]]),
            text_digest=model.text_digest,
        )

    async def _commit(self, update: WeightsUpdate) -> None:
        request, lagging = pb.CommitWeightsRequest(update=update), set[str]()

        async def commit_on(worker: Member) -> None:
            # A worker that misses this call hears of the update when it is back.
            with suppress(MemberLostError, kvrelay.DeadlineExceededError):
                call = worker.weights.CommitWeights(request, timeout=_COMMIT_SECONDS)
                with supervised(worker, call, request):
                    lagging.update((await call).lagging_routers)

        workers = (own for own in self._pool.workers() if own.status.HasField("weights_state"))
        await asyncio.gather(*(commit_on(own) for own in workers if not own.is_lost))
        if lagging:
            raise kvrelay.ServerError(
                f"the update is made, but {', '.join(sorted(lagging))} has not confirmed it; see "
                "that router's status, and repeat the update to check again"
            )


async def _load_on(worker: Member, source: WeightsSource, loads: ExitStack) -> _Load | None:
    """None if the worker is lost meanwhile."""
    call = worker.weights.LoadWeights(request := pb.LoadWeightsRequest(source=source))
    try:
        with ExitStack() as supervision:
            supervision.enter_context(supervised(worker, call, request))
            if (response := await call.read()) is grpc.aio.EOF:
                return None
            loads.enter_context(supervision.pop_all())
    except MemberLostError:
        return None
    except kvrelay.Error as error:
        error.args = (f"cannot update to {source.path}: {error}",)
        raise
    assert isinstance(response, pb.LoadWeightsResponse)
    return _Load(response.version, call)
