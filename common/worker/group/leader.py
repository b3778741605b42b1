"""Rank 0's side of a group: it admits the other ranks, and sends them commands."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from itertools import count
from typing import Any, TypeVar

import kvrelay
from common.cluster.rpc import Context, handler
from common.cluster.service import Service
from common.cluster.settings import ShardSettings
from common.engine.client import EngineClient
from common.engine.core.events import EngineError
from common.engine.sharding.decoder import ShardDecoder
from common.engine.sharding.microbatches import Microbatches
from common.machine.errors import StartupError
from common.worker.group.linking import Linker
from common.worker.group.versions import FollowingRanks
from common.worker.group.wire import write_step
from common.worker.loading import LoadedModel
from kvrelay.v1 import group_pb2 as pb
from kvrelay.v1.cluster_pb2 import ExpertLoad
from kvrelay.v1.group_pb2_grpc import add_GroupServicer_to_server

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Follower:
    def __init__(self, hello: pb.Hello) -> None:
        self.pages, self.link_address = hello.pages, hello.link_address
        self.commands: asyncio.Queue[pb.JoinResponse | None] = asyncio.Queue()
        self.report = pb.Report()


class Leader:
    def __init__(self, service: Service, settings: ShardSettings) -> None:
        self._service, self._settings = service, settings
        self._engine: EngineClient | None = None
        self._dismissed = False
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._model: LoadedModel | None = None
        self._followers: dict[int, _Follower] = {}
        self._size, self._complete = 0, asyncio.Event()
        self._ids = count(1)
        self._outcomes: dict[int, asyncio.Future[Any]] = {}
        service.add(add_GroupServicer_to_server, self, pb.DESCRIPTOR, "Group")

    async def assemble(self, model: LoadedModel) -> int:
        """Waits for the other ranks and links them. Returns the smallest page count of any rank."""
        decoder, seconds = model.decoder, self._settings.group_timeout
        assert isinstance(decoder, ShardDecoder)
        linker = Linker(self._service, decoder)
        self._model, self._size = model, decoder.links.grid.size
        log.info("waiting for ranks 1 to %d", self._size - 1)
        try:
            async with asyncio.timeout(seconds):
                await self._complete.wait()
        except TimeoutError:
            absent = ", ".join(map(str, sorted(set(range(1, self._size)) - self._followers.keys())))
            raise StartupError(
                f"rank {absent} did not join within {seconds:g} s (--group-timeout)"
            ) from None
        others = [self._followers[rank].link_address for rank in range(1, self._size)]
        meeting = linker.call_meeting(others)
        self.tell_all(pb.JoinResponse(meeting=meeting))
        loop = asyncio.get_running_loop()

        def announce(microbatches: Microbatches, version: str) -> None:
            loop.call_soon_threadsafe(self.tell_all, write_step(microbatches, version))

        decoder.announce, decoder.overlap_tokens = announce, self._settings.overlap_tokens
        await self.unless_broken(linker.connect, meeting)
        return min(model.pages, *(follower.pages for follower in self._followers.values()))

    async def unless_broken(self, work: Callable[..., T], *arguments: object) -> T:
        """Runs `work`, which needs every rank, on a thread. Raises if the group breaks first."""
        doing = asyncio.create_task(asyncio.to_thread(work, *arguments))
        either: list[asyncio.Future[Any]] = [doing, self.broken]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.broken.done():
            raise EngineError(f"the group {self.broken.result()}")
        try:
            return doing.result()
        except RuntimeError as error:  # as torch raises
            raise EngineError(f"the ranks cannot reach each other: {error}") from None

    def attach(self, engine: EngineClient) -> None:
        self._engine = engine
        self.broken.add_done_callback(lambda reason: engine.fail(reason.result()))

    def tell_all(self, command: pb.JoinResponse | None) -> None:
        for follower in self._followers.values():
            follower.commands.put_nowait(command)

    def dismiss(self, *, failed: bool) -> None:
        self._dismissed = not failed
        self.tell_all(None)

    def following_ranks(self) -> FollowingRanks:
        return FollowingRanks(
            lambda rank, change: self.ask(rank, "version_change", change), range(1, self._size)
        )

    def ask(
        self, rank: int, kind: str, content: pb.Transfer | pb.VersionChange
    ) -> asyncio.Future[Any]:
        """Sends a rank the command in the field `kind`, and returns the future of its outcome."""
        outcome = asyncio.get_running_loop().create_future()
        if self.broken.done():
            raise EngineError(self.broken.result())
        command = pb.JoinResponse()
        (sent := getattr(command, kind)).CopyFrom(content)
        sent.id = next(self._ids)
        self._outcomes[sent.id] = outcome
        self._followers[rank].commands.put_nowait(command)
        return outcome

    def expert_loads(self) -> list[ExpertLoad]:
        return [
            load for follower in self._followers.values() for load in follower.report.expert_loads
        ]

    def _admit(self, hello: pb.Hello) -> _Follower:
        if self._model is None or self._complete.is_set():
            raise kvrelay.UnavailableError("rank 0 is not waiting for ranks")
        if not hello.link_address:
            raise kvrelay.InvalidRequestError(
                f"rank {hello.rank} runs an older kvrelay than rank 0; upgrade all ranks together"
            )
        for flag, expected in self._model.shared_settings.items():
            if hello.settings.get(flag) != expected:
                raise kvrelay.InvalidRequestError(
                    f"rank {hello.rank} differs from rank 0 in {flag}: it has "
                    f"{hello.settings.get(flag)}, not {expected}"
                )
        if hello.rank in self._followers or not 0 < hello.rank < self._size:
            raise kvrelay.InvalidRequestError(f"the group already has a --rank {hello.rank}")
        follower = self._followers[hello.rank] = _Follower(hello)
        if len(self._followers) == self._size - 1:
            self._complete.set()
        return follower

    @handler
    async def Join(self, messages: AsyncIterator[pb.JoinRequest], context: Context) -> None:
        if (opening := await anext(messages, None)) is None:
            return
        follower = self._admit(opening.hello)
        listening = self._service.spawn(self._listen(follower, messages))
        try:
            while command := await follower.commands.get():
                await context.write(command)
        finally:
            listening.cancel()
            if not self._complete.is_set():
                del self._followers[opening.hello.rank]
            elif not self._dismissed:
                self._break(f"lost rank {opening.hello.rank}")
        if not self._dismissed:
            raise kvrelay.UnavailableError("the group has failed")

    async def _listen(self, follower: _Follower, messages: AsyncIterator[pb.JoinRequest]) -> None:
        try:
            async for message in messages:
                if (kind := message.WhichOneof("content")) in ("transferred", "version_changed"):
                    answer = getattr(message, kind)
                    if not (outcome := self._outcomes.pop(answer.id)).done():
                        outcome.set_result(answer)
                    continue
                if self._engine and message.report.layers_done != follower.report.layers_done:
                    self._engine.note_progress()
                if message.report.stopping:
                    self._service.stop_requested.set()
                follower.report = message.report
        finally:
            follower.commands.put_nowait(None)

    def _break(self, reason: str) -> None:
        if not self.broken.done():
            self.broken.set_result(reason)
        for outcome in self._outcomes.values():
            if not outcome.done():
                outcome.set_exception(EngineError(reason))
