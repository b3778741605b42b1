"""What gRPC and HTTP share: from a request to the messages of its reply."""

from collections.abc import AsyncGenerator, Collection
from contextlib import AbstractContextManager, aclosing
from dataclasses import replace
from statistics import fmean

from prometheus_client.core import GaugeMetricFamily, Metric

from common.cluster.service import Service
from common.cluster.settings import RouterSettings
from kvrelay import Error
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.cluster_pb2 import WorkerStatus
from router_svc import latencies
from router_svc.admission import Ticket
from router_svc.balancer import Balancer
from router_svc.choice import describe_logprobs
from router_svc.corpora.asking import Asking
from router_svc.corpora.corpora import Corpora
from router_svc.entrance import Caller, Entrance
from router_svc.grammar_trials import GrammarTrials
from router_svc.journey import Journey
from router_svc.members import Members
from router_svc.records import Record, Recorder
from router_svc.reply import Fleet, Reply
from router_svc.scoring import Scoring
from router_svc.served_model import ServedModel
from router_svc.tenants import Tenants
from router_svc.terms import choose_terms
from router_svc.validation import Request, read_prompt, request_id, resolve, resolve_passage


class Router:
    def __init__(
        self, service: Service, model: ServedModel, settings: RouterSettings, tenants: Tenants
    ) -> None:
        self.service, self.model, self.settings, self.tenants = service, model, settings, tenants
        addresses = [address.strip() for address in settings.peers.split(",") if address.strip()]
        self.members = Members(service, model.status, addresses)
        self._balancer = Balancer(self.members, settings, service.counters)
        self.entrance = Entrance(service, tenants, self._balancer.admission)
        self._fleet = Fleet(model, self._balancer, service.counters)
        self.corpora = Corpora(model, self._balancer, service.counters)
        self._trials = GrammarTrials(model)
        self.recorder = Recorder(service.counters)
        self._awaits_all = settings.wait_for_peers

    def is_ready(self) -> bool:
        self._awaits_all = self._awaits_all and not self.members.all_given_are_ready()
        has_decode = bool(self.members.ready("decode"))
        return self.service.state == "ready" and has_decode and not self._awaits_all

    def _record(
        self, kind: str, given: pb.GenerateRequest | pb.ScoreRequest, caller: Caller
    ) -> AbstractContextManager[Record]:
        given.request_id = request_id(given.request_id)
        return self.recorder.record(kind, given.request_id, caller.tenant.name)

    async def generate(
        self, given: pb.GenerateRequest, caller: Caller, like: Request | None = None
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """`like` is what `check` made of another prompt of its list, whose options it shares."""
        tenant, resumes = caller.tenant.name, any(each.token_ids for each in given.resume.choices)
        with (
            self._record("generate", given, caller) as record,
            self._balancer.admission.ticket(tenant, given.ByteSize(), resumes=resumes) as ticket,
        ):
            request = await self._resolve(given, ticket, like)
            if given.HasField("corpus"):
                request = await Asking(self.corpora, given, caller).ground(request)
            reply = Reply(self._fleet, given, request, caller)
            record.follow(len(request.prompt), reply.journeys)
            async with aclosing(reply.responses(ticket)) as responses:
                async for response in responses:
                    if response.finish_reason:
                        reply.finished(response)
                        if response.HasField("usage"):
                            record.succeed(response.usage, response.trace)
                    yield response

    async def _resolve(
        self, given: pb.GenerateRequest, ticket: Ticket, like: Request | None
    ) -> Request:
        request = await resolve(given, self.model, like)
        self._balancer.admission.grow(ticket, sum(len(t.pixels) for t in request.tiles))
        if like or not request.grammar:
            return request
        form = given.structured_outputs if given.HasField("structured_outputs") else None
        grammar = await self._trials.enforceable(
            request.grammar, form, request.dialect, ticket.tenant
        )
        return replace(request, grammar=grammar)

    async def check(
        self, given: pb.GenerateRequest, caller: Caller, like: Request | None = None
    ) -> Request:
        """Refuses what `generate` would, without a worker's work."""
        try:
            with self._balancer.admission.ticket(caller.tenant.name, given.ByteSize()) as ticket:
                request = await self._resolve(given, ticket, like)
            only_echo = request.sampling.HasField("max_tokens") and not request.sampling.max_tokens
            if not only_echo and (workers := self.members.decoders("", 0)):
                choose_terms(request, workers, self.model.context)
        except Error:
            with self._record("generate", given, caller):  # one that passes is recorded later
                raise
        return request

    async def score(self, given: pb.ScoreRequest, caller: Caller) -> pb.ScoreResponse:
        with self._record("score", given, caller) as record:
            response = await self._score(given, caller, record)
            record.succeed(response.usage, response.trace)
        return response

    async def _score(
        self, given: pb.ScoreRequest, caller: Caller, record: Record
    ) -> pb.ScoreResponse:
        model, response = self.model, pb.ScoreResponse()
        with self._balancer.admission.ticket(caller.tenant.name, given.ByteSize()) as ticket:
            passage = await resolve_passage(given, model)
            self._balancer.admission.grow(ticket, sum(len(t.pixels) for t in passage.tiles))
            passage = replace(passage, salt=caller.tenant.salted(passage.salt))
            journey = Journey(passage.id, ticket.arrived, self.service.counters, caller.deadline)
            record.follow(len(passage.tokens), [journey])
            scoring, add = Scoring(self._balancer, journey, passage), response.logprobs.add
            await scoring.run(
                ticket, lambda token: describe_logprobs(token, model.vocabulary, add())
            )
        response.loss = -fmean(entry.chosen.logprob for entry in response.logprobs)
        response.request_id, response.model = passage.id, model.name
        response.system_fingerprint = f"{scoring.fingerprint}-{model.text_digest}"
        response.reproducible = scoring.reproducible
        response.usage.prompt_tokens = len(passage.tokens)
        response.usage.cached_tokens = scoring.cached_tokens or 0
        response.trace.CopyFrom(journey.trace)
        self.service.counters["scores"] += 1
        return response

    async def tokenize(self, given: pb.TokenizeRequest, caller: Caller) -> pb.TokenizeResponse:
        # It needs no worker, but counts against the queue's limits while it waits for a thread.
        with self._balancer.admission.ticket(caller.tenant.name, given.ByteSize()):
            token_ids, *_ = await read_prompt(given, self.model)
        return pb.TokenizeResponse(token_ids=token_ids, max_model_len=self.model.context)

    def describe(self, status: WorkerStatus) -> None:
        status.MergeFrom(self.model.status)
        admission, status.active_requests = self._balancer.admission, len(self.entrance.calls)
        status.problem = "; ".join(filter(None, (self.tenants.problem, self.members.lag())))
        status.queued_requests, status.queued_tokens = admission.queued, admission.queued_tokens

    def metrics(self) -> list[Metric]:
        """Those that do not follow from its status."""
        meaning, is_degraded = "1 while Redis is unusable.", self.members.index == "degraded"
        degraded = GaugeMetricFamily("kvrelay_index_degraded", meaning, is_degraded)
        return [*latencies.collect(), degraded]

    def cached_blocks(self) -> Collection[bytes]:
        return ()
