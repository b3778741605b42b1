"""One stream from each worker brings the tokens of all this router's replies on it.

A feed claims nothing: pages still belong to each reply's own Generate call.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial
from itertools import count

import grpc

import kvrelay
from kvrelay.v1 import decode_pb2 as pb
from router_svc.cluster.calls import MemberLostError, supervised
from router_svc.cluster.member import Member
from router_svc.dispatch.inbox import Inbox, Silence

_LOOK_SECONDS = 0.05
_IDLE_SECONDS = 10.0
# A worker is silent when it has missed several heartbeats, and its longest step is overdue too.
_SILENT_SECONDS = 0.5


class Feed:
    """It closes when it fails, or has had no reply for a while."""

    def __init__(self, worker: Member, on_close: Callable[[], object]) -> None:
        self._worker, self._on_close = worker, on_close
        self._name = secrets.token_hex(12)  # empty once the worker is found to have no feeds
        self._inboxes: dict[int, Inbox] = {}
        self._numbers = count()
        self._quiet_seconds = self._idle_seconds = 0.0
        self._silence: Silence | None = None
        # The feed outlives the request that opens it, so it must not inherit that one's trace.
        self._reading = asyncio.create_task(self._read(), context=Context())
        self._watching = asyncio.create_task(self._watch(), context=Context())

    @contextmanager
    def join(self, request: pb.DecodeGenerateRequest) -> Iterator[Inbox]:
        """Names this feed in the request, and gives the inbox that its tokens will come to."""
        number, inbox = next(self._numbers), Inbox(self._silence)
        request.feed, request.stream = self._name, number
        if not self._name:
            inbox.end()
        self._inboxes[number], self._idle_seconds = inbox, 0.0
        try:
            yield inbox
        finally:
            del self._inboxes[number]

    async def _read(self) -> None:
        request = pb.FollowRequest(feed=self._name)
        call = self._worker.decode.Follow(request)
        with suppress(kvrelay.Error), supervised(self._worker, call, request):
            try:
                while isinstance(message := await call.read(), pb.FollowResponse):
                    self._deliver(message)
                    await asyncio.sleep(0)  # the tokens go out before the next read is set up
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.UNIMPLEMENTED:
                    raise
                return self._do_without()
        self._close()

    def _deliver(self, message: pb.FollowResponse) -> None:
        self._quiet_seconds = 0.0
        self._end_silence(has_spoken=True)
        find = self._inboxes.get
        for number, token in zip(message.streams[:], message.tokens[:], strict=True):
            if inbox := find(number):
                inbox.put(token)
        for number in message.ended:
            if inbox := find(number):
                inbox.end()

    def _do_without(self) -> None:
        """A worker of release 0.1 sends each reply's tokens on that reply's own call."""
        self._name = ""
        self._end_silence(has_spoken=True)
        for inbox in self._inboxes.values():
            inbox.end()

    async def _watch(self) -> None:
        """Counts looks rather than time, which also passes while this router is held up."""
        while self._idle_seconds < _IDLE_SECONDS:
            await asyncio.sleep(_LOOK_SECONDS)
            self._idle_seconds += 0 if self._inboxes else _LOOK_SECONDS
            self._quiet_seconds += _LOOK_SECONDS if self._name else 0
            quiet = self._quiet_seconds
            if quiet > _SILENT_SECONDS and quiet > self._worker.step_seconds:
                self._begin_silence()
        self._close()

    def _begin_silence(self) -> None:
        self._worker.is_silent = True
        if not self._silence:
            self._silence = asyncio.get_running_loop().create_future()
            for inbox in self._inboxes.values():
                inbox.note_silence(self._silence)

    def _end_silence(self, *, has_spoken: bool) -> None:
        if self._silence:
            self._silence.set_result(has_spoken)
            self._silence, self._worker.is_silent = None, not has_spoken

    def _close(self) -> None:
        self._on_close()
        self._reading.cancel()
        self._watching.cancel()
        self._end_silence(has_spoken=False)
        for inbox in self._inboxes.values():
            inbox.end(MemberLostError(self._worker))


class Feeds:
    def __init__(self) -> None:
        self._open: dict[str, Feed] = {}  # by the worker's id, which is new for each process

    def of(self, worker: Member) -> Feed:
        if (key := worker.status.id) not in self._open:
            self._open[key] = Feed(worker, partial(self._open.pop, key))
        return self._open[key]
