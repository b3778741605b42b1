"""Has passages encoded: by prefill workers, or by decode workers where there is none."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import kvrelay
from common.machine.errors import StartupError
from kvrelay.v1 import encoder_pb2 as pb
from kvrelay.v1.store_pb2 import Handoff
from router_svc.balancer import Balancer
from router_svc.corpora.calls import answer
from router_svc.journey import Journey
from router_svc.member import Member

# How deep in the model the keys that told most about a passage were.
_KEY_DEPTH = 0.3


@dataclass(frozen=True)
class Encoding:
    """What one call's passages are encoded under."""

    fingerprint: str
    key_space: str  # empty if no worker can encode
    obstacle: str  # why not


def key_layers(setting: str, layers: int) -> list[int]:
    if setting == "auto":
        return [min(round(_KEY_DEPTH * layers), layers - 1)]
    words = [word.strip() for word in setting.split(",")]
    if not all(word.isdecimal() and int(word) < layers for word in words):
        raise StartupError(
            f"--corpus-key-layers must be auto, or some of 0 to {layers - 1} with commas"
        )
    return sorted(set(map(int, words)))


def key_space(weights: str, layers: list[int]) -> str:
    """Keys can be compared only if this is equal."""
    return f"{weights} {layers}"


class Encoders:
    def __init__(self, balancer: Balancer, layers: int) -> None:
        self._balancer, self._members, settings = balancer, balancer.members, balancer.settings
        self.chunk_tokens = settings.corpus_chunk_tokens
        self._layers = key_layers(settings.corpus_key_layers, layers)

    async def choose(self) -> Encoding:
        """The weights that a new reply would get."""
        deadline = self._deadline()
        while not (decodes := self._members.decoders("", 0)):
            await self._wait(deadline, "")
        status = min(decodes, key=lambda worker: worker.candidate(0).active_requests).status
        if not self.workers(status.system_fingerprint):
            return Encoding(status.system_fingerprint, "", status.cannot_encode)
        return Encoding(status.system_fingerprint, key_space(status.weights, self._layers), "")

    def workers(self, fingerprint: str) -> list[Member]:
        prefills, decodes = (
            [own for own in self._members.ready(role, fingerprint) if not own.status.cannot_encode]
            for role in ("prefill", "decode")
        )
        return prefills or decodes

    async def encode(
        self,
        head: list[int],
        passages: Iterable[Sequence[int]],
        handoff: Handoff,
        journey: Journey,
    ) -> Sequence[pb.EncodedPassage]:
        """Goes from worker to worker until it is done."""
        request = pb.EncodeRequest(
            handoff=handoff,
            head=head,
            passages=[pb.PassageTokens(token_ids=tokens) for tokens in passages],
            key_layers=self._layers,
            chunk_tokens=self.chunk_tokens,
        )
        tokens = sum(len(passage.token_ids) for passage in request.passages)
        while True:
            deadline = self._deadline()
            while not (workers := self.workers(handoff.system_fingerprint)):
                await self._wait(deadline, handoff.system_fingerprint)
            worker = self._balancer.prefill(workers, tokens, 0, {})
            try:
                with worker.claim(requests=1, tokens=tokens):
                    call = worker.encoder.Encode(request, timeout=journey.timeout)
                    return (await answer(worker, call)).passages
            except kvrelay.UnavailableError:
                journey.worker_died()
                journey.fall_back("prefill_lost")

    def _deadline(self) -> float:
        return time.monotonic() + self._balancer.settings.queue_timeout

    async def _wait(self, deadline: float, fingerprint: str) -> None:
        try:
            await asyncio.wait_for(self._members.changed.wait(), deadline - time.monotonic())
        except TimeoutError:
            raise self._balancer.admission.no_worker(fingerprint) from None
