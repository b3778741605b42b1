"""The job that runs the embedding or the rerank model on the workers.

`Embedder` and `Reranker` are also the hooks by which corpora reach those models.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

import kvrelay
from common.model.encoders.vectors import Vectors
from common.telemetry import scope
from kvrelay.v1 import text_encoder_pb2 as pb
from kvrelay.v1.cluster_pb2 import EncoderStatus
from kvrelay.v1.text_encoder_pb2_grpc import TextEncoderStub
from router_svc.cluster.calls import supervised
from router_svc.cluster.member import Member
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.interleaving import interleave
from router_svc.dispatch.retry import Interruption, run_with_retries
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.encoder_inputs import ServedEncoder

# Batches are small, since another request may have to wait behind them. Two at a time keep a worker
# busy.
_BATCH_TOKENS, _BATCHES_PER_WORKER = 1024, 2

_Inputs = Sequence[pb.EncoderInput]


def _batches(inputs: _Inputs) -> Iterator[slice]:
    first = tokens = 0
    for end, own in enumerate(inputs, 1):
        tokens += len(own.token_ids)
        if tokens >= _BATCH_TOKENS or end == len(inputs):
            yield slice(first, end)
            first, tokens = end, 0


class EncoderPool:
    """The workers that have one encoder."""

    def __init__(self, dispatcher: Dispatcher, served: ServedEncoder) -> None:
        self.dispatcher, self.served = dispatcher, served
        self.name, self.max_tokens = served.names[0], served.spec.max_tokens
        self.tokens_sent: Counter[Member] = Counter()  # and not yet answered

    def workers(self, fingerprint: str = "") -> dict[Member, EncoderStatus]:
        """The prefill workers that have it, or if there is none, the decode workers."""
        prefills, decodes = (
            {
                worker: own
                for worker in self.dispatcher.members.ready(role)
                for own in worker.status.encoders
                if own.settings == self.served.status.settings
                and fingerprint in ("", own.system_fingerprint)
            }
            for role in ("prefill", "decode")
        )
        return prefills or decodes

    async def wait_for_workers(self, fingerprint: str = "") -> dict[Member, EncoderStatus]:
        dispatcher = self.dispatcher
        deadline = time.monotonic() + dispatcher.queue_timeout
        try:
            await dispatcher.wait_for_workers(lambda: [*self.workers(fingerprint)], deadline, "")
        except kvrelay.UnavailableError:
            raise kvrelay.UnavailableError(
                f"no worker with this router's --{self.served.status.task}-model was ready within "
                f"{dispatcher.queue_timeout:g} s"
            ) from None
        return self.workers(fingerprint)

    async def choose_version(self) -> EncoderStatus:
        """While workers differ in their weights, every router uses those that most have."""
        versions = list((await self.wait_for_workers()).values())
        counts = Counter(own.system_fingerprint for own in versions)
        return max(versions, key=lambda own: (counts[own.system_fingerprint], own.weights))

    async def run(
        self, inputs: _Inputs, trace: RequestTrace, caller: Caller, *, sigmoid: bool = False
    ) -> tuple[Vectors, EncoderStatus]:
        """Returns a row for each input, and the version that made all of them."""
        version = await self.choose_version()
        rows = np.empty((len(inputs), self.served.spec.dimensions), np.float32)
        shared = _Request(self, version.system_fingerprint, trace, caller, sigmoid)

        async def encode(batch: slice) -> AsyncGenerator[tuple[slice, bytes], None]:
            async for data in run_with_retries(_BatchJob(shared, inputs[batch])):
                yield batch, data

        at_once = _BATCHES_PER_WORKER * len(self.workers(version.system_fingerprint))
        if parts := [partial(encode, batch) for batch in _batches(inputs)]:
            async with aclosing(interleave(parts, at_once)) as results:
                async for batch, data in results:
                    rows[batch] = np.frombuffer(data, "<f4").reshape(rows[batch].shape)
        trace.end_stage("prefill_ms")
        return rows, version

    def _new_trace(self) -> RequestTrace:
        return RequestTrace(scope.current().request_id, time.monotonic(), self.dispatcher.counters)


class Embedder(EncoderPool):
    @property
    def dimensions(self) -> int:
        return self.served.spec.dimensions

    async def space(self) -> str:
        """Two vectors can be compared only if they have the same space."""
        return (await self.choose_version()).weights

    async def embed(
        self, texts: Sequence[str], kind: Literal["query", "document"], caller: Caller
    ) -> Vectors:
        read = await self.served.of_texts(texts, kind)
        rows, _ = await self.run(read.inputs, self._new_trace(), caller)
        return rows


class Reranker(EncoderPool):
    async def scores(self, query: str, texts: Sequence[str], caller: Caller) -> Vectors:
        """From 0 to 1."""
        read = await self.served.of_pairs(query, texts)
        rows, _ = await self.run(read.inputs, self._new_trace(), caller, sigmoid=True)
        return rows[:, 0]


@dataclass
class _Request:
    """What the batches of one request share."""

    pool: EncoderPool
    fingerprint: str
    trace: RequestTrace
    caller: Caller
    sigmoid: bool
    has_begun: bool = False  # from then on it is not refused for overload


class _BatchJob:
    def __init__(self, request: _Request, inputs: _Inputs) -> None:
        self.trace, self.done = request.trace, False
        self._request, self._pool = request, request.pool
        self._budget = request.pool.dispatcher.new_budget(request.trace.arrived, request.caller)
        self._tokens = sum(len(own.token_ids) for own in inputs)
        self._was_accepted = False
        self._wire = pb.RunRequest(
            system_fingerprint=request.fingerprint,
            tenant=request.caller.tenant.name,
            inputs=inputs,
            sigmoid=request.sigmoid,
        )

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Member]:
        sent, self._was_accepted = self._pool.tokens_sent, False
        worker = min(
            await self._pool.wait_for_workers(self._request.fingerprint),
            key=lambda own: (own.is_silent, sent[own], own.load().active_requests),
        )
        setattr(self.trace.proto, f"{worker.status.role}_worker", worker.status.id)
        sent[worker] += self._tokens
        try:
            yield worker
        finally:
            sent[worker] -= self._tokens
            if not sent[worker]:
                del sent[worker]

    async def run_on(self, worker: Member) -> AsyncGenerator[bytes, None]:
        call = TextEncoderStub(worker.channel).Run(self._wire, timeout=self._budget.call_timeout)
        with supervised(worker, call, self._wire):
            await self._wait_until_begun(asyncio.ensure_future(call.read()))
            self._was_accepted = self._request.has_begun = True
            self.trace.end_stage("queue_ms")
            response = await call.read()
        if not isinstance(response, pb.RunResponse):
            raise kvrelay.ServerError("a worker ended its stream before the encoder's results")
        self.done = True
        yield response.rows

    async def _wait_until_begun(self, first_message: asyncio.Future[object]) -> None:
        try:
            await asyncio.wait([first_message], timeout=self._budget.queue_seconds)
            if not (first_message.done() or self._request.has_begun):
                dispatcher = self._pool.dispatcher
                reason = f"no worker began to encode within {dispatcher.queue_timeout:g} s"
                raise dispatcher.admission.refusal("queue_timeout", reason)
            await first_message
        finally:
            first_message.cancel()

    def record(self, interruption: Interruption) -> None:
        if self._was_accepted:
            self._budget.count_death()
            self._budget.renew_deadline()
        elif not self._request.has_begun:
            self._budget.check_deadline(interruption)
        self.trace.resume()
