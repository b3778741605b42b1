"""Keeps the versions of the weights alike on all of a group's ranks."""

import asyncio
from collections.abc import Awaitable, Callable

import kvrelay
from common.engine.runner.decoder import Decoder
from common.engine.runner.trial import TRIAL
from common.worker.updates.finding import Attempt
from common.worker.updates.loader import OtherRanks, VersionLoader, without_tracebacks
from common.worker.updates.reading import Read
from common.worker.updates.served import Served
from kvrelay.v1 import group_pb2 as pb
from kvrelay.v1.cluster_pb2 import WeightsSource

Ask = Callable[[int, pb.VersionChange], Awaitable[pb.VersionChanged]]


class FollowingRanks(OtherRanks):
    """Rank 0's side."""

    def __init__(self, ask: Ask, ranks: range) -> None:
        self._ask, self._ranks = ask, ranks

    async def _change(self, change: pb.VersionChange) -> list[pb.VersionChanged]:
        answers = await asyncio.gather(*(self._ask(rank, change) for rank in self._ranks))
        for rank, answer in zip(self._ranks, answers, strict=True):
            if answer.has_no_room:
                raise kvrelay.OverloadedError(f"rank {rank}: {answer.problem}")
            if answer.problem:
                raise kvrelay.InvalidRequestError(f"rank {rank}: {answer.problem}", "path")
        return answers

    async def read(self, source: WeightsSource) -> set[str]:
        return {answer.numerics for answer in await self._change(pb.VersionChange(read=source))}

    async def keep(self, name: str) -> None:
        await self._change(pb.VersionChange(keep=name))

    async def free(self, name: str) -> None:
        await self._change(pb.VersionChange(free=name))


class RankVersions:
    """Another rank's side. It belongs to the event loop."""

    def __init__(self, loader: VersionLoader, first: Served) -> None:
        self._loader, self._kept = loader, {"": first}
        self.decoders: dict[str, Decoder] = {"": first.weights.decoder}  # by their version's name
        self._attempt, self._read = Attempt(WeightsSource()), list[Read]()

    async def change(self, change: pb.VersionChange) -> pb.VersionChanged:
        answer = pb.VersionChanged(id=change.id)
        try:
            with self._loader.refusing():
                if change.HasField("read"):
                    answer.numerics = await self._read_weights(change.read)
                elif change.HasField("keep"):
                    await self._keep(change.keep)
                else:
                    await self._free(change.free)
        except kvrelay.Error as error:
            answer.problem = str(without_tracebacks(error))
            answer.has_no_room = isinstance(error, kvrelay.OverloadedError)
        return answer

    async def _read_weights(self, source: WeightsSource) -> str:
        loader, self._attempt = self._loader, Attempt(source)
        opened = await loader.open(self._attempt)
        self._read = [read := await loader.read(self._attempt, opened, self._kept.values())]
        self.decoders[TRIAL] = await loader.trial_decoder(read)
        return read.numerics

    async def _keep(self, name: str) -> None:
        del self.decoders[TRIAL]
        self._kept[name] = served = await self._loader.build(self._attempt, self._read.pop())
        self.decoders[name] = served.weights.decoder

    async def _free(self, name: str) -> None:
        self.decoders.pop(name, None)
        if name == TRIAL:
            self._read.clear()
            await self._loader.clear_up(self._attempt)
        elif served := self._kept.pop(name, None):
            await self._loader.free(served)
