"""The job that encodes passages: computes their KV and the keys by which they are searched for.

`PassageEncoder` is the hook by which corpora reach the workers.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from common.cluster.settings import RouterSettings
from common.machine.errors import StartupError
from kvrelay.v1 import encoder_pb2 as pb
from kvrelay.v1.store_pb2 import Handoff
from router_svc.cluster.calls import supervised
from router_svc.cluster.member import Member
from router_svc.cluster.pool import Pool
from router_svc.dispatch.balancer import least_busy
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.retry import Interruption, run_with_retries
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.caller import Caller

# Keys from this far through the model's layers told most about a passage.
_KEY_DEPTH = 0.3


@dataclass(frozen=True)
class EncodingTarget:
    """The weights that one call's passages are encoded under."""

    fingerprint: str
    key_space: str  # empty if no worker can encode
    obstacle: str  # why no worker can


def key_layers(setting: str, layers: int) -> list[int]:
    """Reads --corpus-key-layers, for a model that has this many layers."""
    if setting == "auto":
        return [min(round(_KEY_DEPTH * layers), layers - 1)]
    words = [word.strip() for word in setting.split(",")]
    if not all(word.isdecimal() and int(word) < layers for word in words):
        raise StartupError(
            f"--corpus-key-layers must be auto, or some of 0 to {layers - 1} with commas"
        )
    return sorted(set(map(int, words)))


def key_space(weights: str, layers: list[int]) -> str:
    """Two passages' keys can be compared only if they have the same key space."""
    return f"{weights} {layers}"


class PassageEncoder:
    def __init__(self, dispatcher: Dispatcher, settings: RouterSettings, layers: int) -> None:
        self.chunk_tokens = settings.corpus_chunk_tokens
        self._dispatcher, self.members = dispatcher, dispatcher.members
        self._key_layers = key_layers(settings.corpus_key_layers, layers)

    async def choose_target(self) -> EncodingTarget:
        """The weights that a new reply would get."""
        deadline = time.monotonic() + self._dispatcher.queue_timeout
        decodes = await self._dispatcher.wait_for_workers(self.members.decode_workers, deadline, "")
        version = self.members.version_of(worker := least_busy(decodes))
        assert version
        fingerprint, weights = version.system_fingerprint, version.source.weights
        if not self.worker_count(fingerprint):
            return EncodingTarget(fingerprint, "", worker.status.cannot_encode)
        return EncodingTarget(fingerprint, key_space(weights, self._key_layers), "")

    def worker_count(self, fingerprint: str) -> int:
        return len(_eligible_workers(self.members, fingerprint))

    async def encode(
        self,
        head: list[int],
        passages: Iterable[Sequence[int]],
        handoff: Handoff,
        trace: RequestTrace,
        caller: Caller,
    ) -> Sequence[pb.EncodedPassage]:
        """Each passage is computed alone after `head`. Its KV goes to the handoff's store."""
        request = pb.EncodeRequest(
            handoff=handoff,
            head=head,
            passages=[pb.PassageTokens(token_ids=tokens) for tokens in passages],
            key_layers=self._key_layers,
            chunk_tokens=self.chunk_tokens,
        )
        job = _EncodingJob(self._dispatcher, request, trace, caller)
        (response,) = [response async for response in run_with_retries(job)]
        return response.passages


class _EncodingJob:
    """Does not pass through the queue. Each attempt may wait the whole timeout for a worker."""

    def __init__(
        self, dispatcher: Dispatcher, request: pb.EncodeRequest, trace: RequestTrace, caller: Caller
    ) -> None:
        self.trace, self.done = trace, False
        self._dispatcher, self._request = dispatcher, request
        self._budget = dispatcher.new_budget(trace.arrived, caller)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Member]:
        dispatcher, fingerprint = self._dispatcher, self._request.handoff.system_fingerprint
        find = partial(_eligible_workers, dispatcher.members, fingerprint)
        deadline = time.monotonic() + dispatcher.queue_timeout
        workers = await dispatcher.wait_for_workers(find, deadline, fingerprint)
        tokens = sum(len(passage.token_ids) for passage in self._request.passages)
        worker = dispatcher.balancer.pick_for_prompt(workers, tokens, stored=0, cached={})
        with worker.ledger.claim(requests=1), worker.ledger.queue(0, tokens):
            yield worker

    async def run_on(self, worker: Member) -> AsyncGenerator[pb.EncodeResponse, None]:
        call = worker.encoder.Encode(self._request, timeout=self._budget.call_timeout)
        with supervised(worker, call, self._request):
            response = await call
        self.done = True
        yield response

    def record(self, interruption: Interruption) -> None:
        self._budget.count_death()
        self.trace.fall_back("prefill_lost")


def _eligible_workers(members: Pool, fingerprint: str) -> list[Member]:
    """The prefill workers that can encode, or if there is none, the decode workers that can."""
    prefills, decodes = (
        [worker for worker in members.ready(role, fingerprint) if not worker.status.cannot_encode]
        for role in ("prefill", "decode")
    )
    return prefills or decodes
