"""A request's way through the router: api, preprocess, dispatch and output, once each."""

from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager, aclosing
from functools import partial

from kvrelay import Error
from kvrelay.v1 import inference_pb2 as pb
from router_svc.dispatch.admission import Ticket
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.limits import resolve_limits
from router_svc.dispatch.scoring import ScoringJob
from router_svc.dispatch.streams import TokenStreams
from router_svc.observe.records import Record, Recorder
from router_svc.output.choice import Outlet
from router_svc.output.logprobs import score_response
from router_svc.output.reply import Reply
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.detokenizing import detokenize
from router_svc.preprocess.preprocessor import Preprocessor
from router_svc.preprocess.request import ResolvedRequest
from router_svc.preprocess.served_model import ServedModel
from router_svc.preprocess.validation import resolve_request_id
from router_svc.verification.replay import Replay

Queued = pb.GenerateRequest | pb.ScoreRequest | pb.VerifyRequest


class Router:
    """What every dialect of the api stage calls, once it has turned its own format into `wire`.

    It serves one version of one model. `Models.open` gives a request the right one.

    A request has a ticket in the queue from the start, so that the queue's limits also bound how
    many are being preprocessed.
    """

    def __init__(
        self,
        model: ServedModel,
        preprocessor: Preprocessor,
        dispatcher: Dispatcher,
        recorder: Recorder,
    ) -> None:
        self.model, self.pool, self._recorder = model, dispatcher.members, recorder
        self._preprocessor, self.dispatcher = preprocessor, dispatcher
        self._admission = dispatcher.admission

    async def generate(
        self,
        wire: pb.GenerateRequest,
        caller: Caller,
        options_from: ResolvedRequest | None = None,
        outlet: Outlet | None = None,
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """For a prompt of a list, `options_from` is what `check` made of the list's first.

        While the caller is waiting for a message, messages may go to its `outlet` instead.
        """
        # 1. api has read `wire`, and writes each message that is yielded in its own format.
        resumes = any(choice.token_ids for choice in wire.resume.choices)
        with (
            self._record("generate", wire, caller) as record,
            self._ticket(wire, caller, resumes=resumes) as ticket,
        ):
            # 2. preprocess: template, tokens, sampling and grammar.
            on_growth = partial(self._admission.grow, ticket)
            request = await self._preprocessor.for_generation(wire, caller, on_growth, options_from)

            # 3. dispatch: queue, placement and failover, behind a token stream for each choice.
            streams = TokenStreams(self.dispatcher, self.model, request, ticket, caller)
            record.follow(len(request.prompt), streams.traces)

            # 4. output: text, stop strings, tool calls and logprobs.
            reply = Reply(self.model, request, streams, outlet)
            async with aclosing(reply.messages()) as messages:
                async for message in messages:
                    if message.finish_reason and reply.finish_choice(message):
                        record.succeed(message.usage, message.trace)
                    yield message

    async def score(self, wire: pb.ScoreRequest, caller: Caller) -> pb.ScoreResponse:
        with (
            self._record("score", wire, caller) as record,
            self._ticket(wire, caller) as ticket,
        ):
            on_growth = partial(self._admission.grow, ticket)
            request = await self._preprocessor.for_scoring(wire, caller, on_growth)

            job = ScoringJob(self.dispatcher, request, ticket, caller)
            record.follow(len(request.tokens), [job.trace])

            response = await score_response(self.model, job)
            record.succeed(response.usage, response.trace)
            return response

    async def verify(
        self, wire: pb.VerifyRequest, replayed: pb.GenerateRequest, caller: Caller
    ) -> pb.VerifyResponse:
        """`replayed` is the request that gives the receipt's reply."""
        with (
            self._record("verify", wire, caller) as record,
            self._ticket(wire, caller) as ticket,
        ):
            on_growth, replayed.request_id = partial(self._admission.grow, ticket), wire.request_id
            request = await self._preprocessor.for_generation(replayed, caller, on_growth, None)

            replay = Replay(self.model, self.dispatcher, request, ticket, caller)
            record.follow(len(request.prompt), replay.traces)

            response = await replay.verify(wire)
            record.succeed(response.usage, response.trace)
            return response

    async def tokenize(self, wire: pb.TokenizeRequest, caller: Caller) -> pb.TokenizeResponse:
        with self._admission.ticket(caller.tenant.name, wire.ByteSize()):
            token_ids = await self._preprocessor.tokenize(wire)
        return pb.TokenizeResponse(token_ids=token_ids, max_model_len=self.model.context)

    async def detokenize(self, wire: pb.DetokenizeRequest, caller: Caller) -> pb.DetokenizeResponse:
        with self._admission.ticket(caller.tenant.name, wire.ByteSize()):
            await self._preprocessor.choose_adapter(wire.model, wire.system_fingerprint)
            return await detokenize(wire, self.model)

    async def check(
        self, wire: pb.GenerateRequest, caller: Caller, options_from: ResolvedRequest | None = None
    ) -> ResolvedRequest:
        """Refuses what `generate` would, without any worker's work."""
        try:
            with self._ticket(wire, caller) as ticket:
                on_growth = partial(self._admission.grow, ticket)
                request = await self._preprocessor.validate(wire, caller, on_growth, options_from)
            if not request.is_echo_only and (workers := self.pool.decode_workers()):
                resolve_limits(request, self.pool, workers)
        except Error:
            # Only a refusal is recorded here. A request that passes gets its record in `generate`.
            with self._record("generate", wire, caller):
                raise
        return request

    def _ticket(
        self, wire: Queued, caller: Caller, *, resumes: bool = False
    ) -> AbstractContextManager[Ticket]:
        tenant, size = caller.tenant.name, wire.ByteSize()
        return self._admission.ticket(tenant, size, priority=wire.priority, resumes=resumes)

    def _record(self, kind: str, wire: Queued, caller: Caller) -> AbstractContextManager[Record]:
        wire.request_id = resolve_request_id(wire.request_id)
        return self._recorder.record(kind, wire.request_id, caller.tenant.name, self.model.name)
