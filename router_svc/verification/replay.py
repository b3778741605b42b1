"""Replays a receipt: its request is resolved anew, and each choice is drawn in one pass."""

import secrets
from collections.abc import Collection
from contextlib import aclosing
from itertools import takewhile

from common.api.traces import joint_trace
from kvrelay import InvalidRequestError, NotFoundError
from kvrelay.protocol.receipts import check_version, choices_of
from kvrelay.v1 import inference_pb2 as pb
from router_svc.dispatch.admission import Ticket
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.scoring import ScoringJob
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import MAX_CHOICES, require
from router_svc.preprocess.request import ResolvedRequest
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.validation import as_reply
from router_svc.verification.comparing import Comparison, first_mismatch

_NO_FIXED_ORDER = "cannot be checked: its back end has no fixed order (`reproducible` is false)"
_APPROXIMATE = "cannot be checked: it reused passages' stored KV (`approximate` is true)"


def replayed_request(wire: pb.VerifyRequest) -> pb.GenerateRequest:
    """The request that gives the receipt's reply. Refuses a receipt that cannot be checked."""
    receipt = wire.receipt
    check_version(receipt.version)
    sampling = receipt.request.sampling
    require(receipt.system_fingerprint, "receipt", "has no system_fingerprint")
    is_resolved = sampling.HasField("seed") and sampling.max_tokens > 0
    require(is_resolved and 0 < sampling.n <= MAX_CHOICES, "receipt", "has no resolved sampling")
    rule = f"may have at most {2 * MAX_CHOICES} entries"
    require(len(wire.shown) <= 2 * MAX_CHOICES, "shown", rule)
    require(receipt.reproducible, "receipt", _NO_FIXED_ORDER)
    require(not receipt.approximate, "receipt", _APPROXIMATE)
    request = pb.GenerateRequest()
    request.CopyFrom(receipt.request)
    request.model, request.system_fingerprint = wire.model, receipt.system_fingerprint
    request.priority = wire.priority
    # Under a salt of its own, the replay finds no KV and no image features that another wrote.
    request.cache_salt, request.return_receipt = secrets.token_hex(16), False
    # A resumed reply brings its own time and passages, and so does this.
    request.resume.CopyFrom(
        pb.Resume(
            choices=[pb.ReceivedChoice()] * sampling.n,
            sources=receipt.sources,
            template_time=receipt.template_time,
        )
    )
    return request


class Replay:
    def __init__(
        self,
        model: ServedModel,
        dispatcher: Dispatcher,
        request: ResolvedRequest,
        ticket: Ticket,
        caller: Caller,
    ) -> None:
        """`request` is what preprocessing made of `replayed_request`."""
        self._model, self._dispatcher, self._request = model, dispatcher, request
        self._ticket, self._caller = ticket, caller
        self._traces: list[RequestTrace] = []
        self._equal_tokens = 0

    @property
    def traces(self) -> Collection[RequestTrace]:
        """A live view of the choices' traces."""
        return self._traces

    async def verify(self, wire: pb.VerifyRequest) -> pb.VerifyResponse:
        request, receipt = self._request, wire.receipt
        if request.reuse is not None:
            raise InvalidRequestError(f"receipt {_APPROXIMATE}", "receipt")
        difference = self._check_outline(wire)
        for index, claimed in enumerate(choices_of(receipt)):
            if difference:
                break
            comparison = Comparison(self._model, request.for_choice(index), claimed)
            difference = await self._draw(index, claimed, comparison, receipt)
            difference = difference or comparison.check_length()
            for shown in (own for own in wire.shown if own.index == index):
                difference = difference or comparison.check_shown(shown)
            self._equal_tokens += comparison.tokens
        traces = [trace.proto for trace in self._traces]
        checkers = {own for trace in traces for own in (trace.prefill_worker, trace.decode_worker)}
        return pb.VerifyResponse(
            reproduced=difference is None,
            difference=difference,
            request_id=request.id,
            model=self._model.name_with(request.adapter),
            system_fingerprint=receipt.system_fingerprint,
            usage=pb.Usage(prompt_tokens=len(request.prompt), completion_tokens=self._equal_tokens),
            trace=joint_trace(traces) if traces else None,
            same_worker=not checkers.isdisjoint(receipt.workers),
        )

    def _check_outline(self, wire: pb.VerifyRequest) -> pb.Difference | None:
        """What can be compared without a worker."""
        request, receipt = self._request, wire.receipt
        if wire.system_fingerprint not in ("", receipt.system_fingerprint):
            detail = (
                f"the reply names {wire.system_fingerprint[:100]!r}, and its receipt "
                f"{receipt.system_fingerprint!r}"
            )
            return pb.Difference(kind="fingerprint", detail=detail)
        if (at := first_mismatch(receipt.prompt_token_ids, request.prompt)) is not None:
            detail = "the receipt's request does not come to its prompt_token_ids"
            return pb.Difference(kind="prompt", position=at, detail=detail)
        wanted, shown = request.sampling.n, {choice.index for choice in wire.shown}
        require(shown == set(range(len(shown))), "shown", "must number its choices from 0")
        for count in (1 + len(receipt.other_choices), len(shown) or wanted):
            if count != wanted:
                detail = f"the reply has {count} choices, and its request asked for {wanted}"
                return pb.Difference(kind="length", choice=min(count, wanted), detail=detail)
        return None

    async def _draw(
        self, index: int, claimed: pb.ReceiptChoice, comparison: Comparison, receipt: pb.Receipt
    ) -> pb.Difference | None:
        """Stops at the first difference, or where the replay ends."""
        model, request = self._model, self._request.for_choice(index)
        tokens = claimed.token_ids[: request.sampling.max_tokens]
        reply = list(takewhile(lambda token: 0 <= token < model.vocab_size, tokens))
        if len(reply) < len(tokens):
            reply.append(0)  # the last token is only drawn, so any can stand in for a wrong id
        if not reply:
            return None
        job = ScoringJob(
            self._dispatcher,
            as_reply(request, reply, model, draws=True),
            self._ticket,
            self._caller,
            suspects=receipt.workers,
        )
        self._traces.append(job.trace)
        async with aclosing(job.scores()) as batches:
            async for batch in batches:
                self._check_workers(job, receipt)
                for token in batch:
                    if (difference := comparison.add(token)) or comparison.has_ended:
                        job.trace.end_stage("prefill_ms")
                        return difference
        return None

    def _check_workers(self, job: ScoringJob, receipt: pb.Receipt) -> None:
        """A replay on other weights, or in no fixed order, would accuse a sound reply."""
        served = self._model.system_fingerprint(job.fingerprint, self._request.adapter)
        if served != receipt.system_fingerprint:
            wanted = receipt.system_fingerprint[:100]
            raise NotFoundError(f"the fingerprint {wanted!r} is not served here; this is {served}")
        require(job.reproducible, "receipt", _NO_FIXED_ORDER)
