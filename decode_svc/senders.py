"""The two ways for a reply's tokens to reach its router: on a feed, or on the reply's own call."""

from typing import Protocol

from common.cluster.rpc import Context
from common.engine.client import Job
from common.engine.core.events import Event, Sampled
from common.worker.scorer import describe_sample
from decode_svc.feed import Feed
from kvrelay.v1.decode_pb2 import DecodeGenerateResponse, Token


class Sender(Protocol):
    async def wait_for_reader(self) -> None: ...

    async def send(self, event: Sampled) -> None:
        """Is given each token that reaches the call's task."""

    def close(self) -> None: ...


def _token(event: Sampled, is_first: bool) -> Token:
    describe_sample(event.sample, token := Token())
    if event.finish_reason:
        token.finish_reason = event.finish_reason
    if is_first:
        token.computed_tokens = event.computed_here
    return token


class CallSender:
    """For a router of release 0.1, which names no feed."""

    def __init__(self, context: Context) -> None:
        self._context, self._is_first = context, True

    async def wait_for_reader(self) -> None:
        pass

    async def send(self, event: Sampled) -> None:
        token, self._is_first = _token(event, self._is_first), False
        await self._context.write(DecodeGenerateResponse(token=token))

    def close(self) -> None:
        pass


class FeedSender:
    """Puts each token on the feed as the engine delivers it. Make it before the job is started.

    The call's task is woken only for a token that completes a block or the reply.
    """

    def __init__(self, feed: Feed, stream: int, job: Job) -> None:
        self._feed, self._stream, self._job = feed, stream, job
        self._whole_blocks, self._is_over = -1, False
        self._wake_task, job.on_event = job.on_event, self._on_event
        feed.open_streams += 1

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Sampled) and not self._is_over:
            self._feed.add(self._stream, _token(event, self._whole_blocks < 0).SerializeToString())
            if event.whole_blocks == self._whole_blocks and not event.finish_reason:
                return
            self._whole_blocks, self._is_over = event.whole_blocks, bool(event.finish_reason)
        self._wake_task(event)

    async def wait_for_reader(self) -> None:
        """A feed that no call names is dropped, so this call must last until Follow has come."""
        await self._feed.is_followed.wait()

    async def send(self, event: Sampled) -> None:
        """The token is already on the feed."""

    def close(self) -> None:
        self._job.on_event = self._wake_task
        self._feed.open_streams -= 1
        if not self._is_over:
            self._is_over = True
            self._feed.end(self._stream)
