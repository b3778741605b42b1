"""A rank other than 0. It runs rank 0's commands, and exits when its stream to rank 0 ends."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import grpc

from common.cluster.service import Service
from common.cluster.settings import ServiceSettings, WorkerSettings
from common.engine.runner.decoder import Decoder
from common.engine.runner.trial import TRIAL
from common.engine.sharding.decoder import ShardDecoder
from common.engine.sharding.microbatches import Microbatches
from common.kv.blocks import BLOCK_TOKENS
from common.machine.allocator import keep_freed_memory
from common.machine.errors import StartupError, exit_now
from common.worker.group.linking import Linker
from common.worker.group.shard_kv import Outcome, ShardKv
from common.worker.group.versions import RankVersions
from common.worker.group.wire import expert_loads, read_step
from common.worker.loading import LoadedModel, load_model
from common.worker.transfers import links_to_stores
from common.worker.updates.loader import VersionLoader
from common.worker.updates.served import Served
from kvrelay.v1 import group_pb2 as pb
from kvrelay.v1.cluster_pb2 import ExpertLoad, WorkerStatus
from kvrelay.v1.group_pb2_grpc import GroupStub

log = logging.getLogger(__name__)

_Call = grpc.aio.StreamStreamCall[pb.JoinRequest, pb.JoinResponse]


class Follower:
    def __init__(self, service: Service, settings: WorkerSettings, model: LoadedModel) -> None:
        assert isinstance(model.decoder, ShardDecoder)
        self._service, self._settings, self._model = service, settings, model
        self._decoder, self._rank = model.decoder, settings.shards.rank
        self._stores = links_to_stores(service)
        self._kv = ShardKv(model.decoder, self._stores)
        self._linker = Linker(service, model.decoder)
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # mostly steps
        loader = VersionLoader(settings, model, self._between_steps)
        self._versions = RankVersions(loader, Served.first(model, settings.model))
        self._last_version = ""
        self._outbox: asyncio.Queue[pb.JoinRequest] = asyncio.Queue()
        self._layers_done = 0

    async def run(self) -> None:
        """Joins the group and runs rank 0's commands, until rank 0 dismisses this rank."""
        call, meeting = await self._join()
        threading.Thread(target=self._compute, args=(meeting,), daemon=True).start()
        self._service.spawn(self._report())
        self._service.spawn(self._service.serve(self))
        try:
            while isinstance(command := await call.read(), pb.JoinResponse):
                self._run_command(command)
        except grpc.aio.AioRpcError:
            exit_now("the group has failed; stopping, so that the group is restarted whole")

    async def _join(self) -> tuple[_Call, pb.Meeting]:
        shards, model = self._settings.shards, self._model
        stub = GroupStub(self._service.credentials.dial(shards.group_address or ""))
        hello = pb.Hello(rank=self._rank, settings=model.shared_settings, pages=model.pages)
        hello.link_address = self._linker.address
        deadline, problem = time.monotonic() + shards.group_timeout, "no answer"
        log.info("rank %d is joining rank 0 at %s", self._rank, shards.group_address)
        while (left := deadline - time.monotonic()) > 0:
            self._outbox = asyncio.Queue()
            self._outbox.put_nowait(pb.JoinRequest(hello=hello))
            call = stub.Join(_messages_from(self._outbox))
            try:
                if isinstance(first := await asyncio.wait_for(call.read(), left), pb.JoinResponse):
                    if first.HasField("meeting"):
                        return call, first.meeting
                    problem = "rank 0 runs an older kvrelay; upgrade all ranks together"
                    break
            except TimeoutError:
                problem = "other ranks are missing"
            except grpc.aio.AioRpcError as error:
                problem = error.details() or ""
                codes = grpc.StatusCode
                if error.code() in (
                    codes.INVALID_ARGUMENT,
                    codes.UNAUTHENTICATED,
                    codes.UNIMPLEMENTED,
                ):
                    break
            await asyncio.sleep(0.2)
        raise StartupError(f"cannot join --group-address {shards.group_address}: {problem}")

    def _run_command(self, command: pb.JoinResponse) -> None:
        if command.HasField("step"):
            microbatches = read_step(command.step, self._decoder.spec.hidden_size)
            if (version := command.step.version) != TRIAL:  # which has pages of its own
                self._kv.revoke_pulls_for(microbatches)
                self._last_version = version
            self._work.put(partial(self._step, self._versions.decoders[version], microbatches))
        elif command.HasField("version_change"):
            self._service.spawn(self._change_version(command.version_change))
        elif command.HasField("pull"):
            self._service.spawn(self._answer(self._kv.pull(command.pull)))
        else:
            self._service.spawn(self._answer(self._kv.push(command.push)))

    async def _answer(self, outcome: Outcome) -> None:
        try:
            self._outbox.put_nowait(pb.JoinRequest(transferred=await outcome))
        except Exception as error:
            exit_now(f"a transfer failed: {error!r}")

    async def _change_version(self, change: pb.VersionChange) -> None:
        changed = await self._versions.change(change)
        self._outbox.put_nowait(pb.JoinRequest(version_changed=changed))

    async def _between_steps(self, work: Iterator[None]) -> None:
        done = Future[object]()
        self._work.put(lambda: done.set_result(list(work)))
        await asyncio.shield(asyncio.wrap_future(done))

    def _expert_loads(self) -> list[ExpertLoad]:
        decoder = self._versions.decoders.get(self._last_version)
        return expert_loads(decoder, self._rank) if decoder else []

    async def _report(self) -> None:
        while True:
            report = pb.Report(
                layers_done=self._layers_done,
                expert_loads=self._expert_loads(),
                stopping=self._service.stop_requested.is_set(),
            )
            self._outbox.put_nowait(pb.JoinRequest(report=report))
            await asyncio.sleep(min(1.0, self._settings.engine.watchdog_timeout / 4))

    def _compute(self, meeting: pb.Meeting) -> None:
        try:
            self._linker.join_meeting(meeting, self._settings.shards.group_address or "")
            self._linker.connect(meeting)
        except Exception as error:
            exit_now(f"{error}; stopping, so that the group is restarted whole")
        try:
            while True:
                self._work.get()()
        except Exception as error:
            exit_now(f"a step failed; stopping, so that the group is restarted whole: {error!r}")

    def _step(self, decoder: Decoder, microbatches: Microbatches) -> None:
        assert isinstance(decoder, ShardDecoder)
        is_long = sum(len(chunk.tokens) for chunk in microbatches[0]) > BLOCK_TOKENS
        for _ in decoder.run(microbatches):
            if is_long:
                decoder.ops.run()
            self._layers_done += 1

    def describe(self, status: WorkerStatus) -> None:
        # Always busy, so that at shutdown a follower drains until rank 0 dismisses it.
        status.active_requests = 1
        self._stores.describe(status)

    def cached_blocks(self) -> Collection[bytes]:
        return ()


async def _messages_from(outbox: asyncio.Queue[pb.JoinRequest]) -> AsyncIterator[pb.JoinRequest]:
    while True:
        yield await outbox.get()


async def follow(role: str, service: ServiceSettings, settings: WorkerSettings) -> None:
    keep_freed_memory()
    # A follower serves only health checks, and does not register in the index.
    async with Service(role, replace(service, redis_url=None)) as rank_service:
        rank_service.is_shard = True
        model = await asyncio.to_thread(load_model, settings, service)
        await Follower(rank_service, settings, model).run()
        exit_now()
