"""Pulls what the store has, computes the rest, and samples."""

from contextlib import AsyncExitStack, closing
from weakref import WeakValueDictionary

from common.cluster.rpc import Context, handler
from common.cluster.service import Service
from common.cluster.settings import ServiceSettings, WorkerSettings
from common.corpora.worker_side import serve_corpora
from common.engine.client import Job
from common.engine.core.events import NothingAllowedError, Reservation, Sampled
from common.engine.goals import Generation
from common.grammar.matchers import Matcher, Siblings
from common.sampling.policy import SamplingPolicy
from common.worker.rules import read_restrictions
from common.worker.scorer import Scorer
from common.worker.text_encoders import TextEncoders
from common.worker.worker import Worker
from decode_svc.feed import Feed
from decode_svc.publishing import Publisher
from decode_svc.senders import CallSender, FeedSender, Sender
from kvrelay import InvalidRequestError
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1.decode_pb2_grpc import add_DecodeServicer_to_server

Response = pb.DecodeGenerateResponse


class Decode:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._feeds = WeakValueDictionary[str, Feed]()  # each lasts as long as a call that names it

    @handler
    async def Generate(self, request: pb.DecodeGenerateRequest, context: Context) -> None:
        sampling, so_far = request.sampling, request.token_ids[request.prompt_tokens :]
        if len(so_far) >= sampling.max_tokens or request.handoff.stored_blocks < 0:
            raise InvalidRequestError("there is nothing left to generate", "sampling.max_tokens")
        try:
            if not request.HasField("grammar"):
                return await self._generate(request, None, context)
            ends, key = sampling.stop_token_ids, (request.handoff.salt, request.request_id)
            siblings = Siblings(key, sampling.n) if sampling.n > 1 else None
            matchers = self._worker.version_for(request.handoff).matchers
            matcher = Matcher(matchers, request.grammar, ends, so_far, siblings)
            with closing(matcher):
                await self._generate(request, matcher, context)
        except NothingAllowedError:
            raise _nothing_allowed(request) from None

    async def _generate(
        self, request: pb.DecodeGenerateRequest, matcher: Matcher | None, context: Context
    ) -> None:
        worker, handoff = self._worker, request.handoff
        policy = SamplingPolicy(
            request.sampling,
            request.prompt_tokens,
            request.choice,
            matcher,
            read_restrictions(worker, request.sampling, request.bad_words),
        )
        new_tokens = policy.end - len(request.token_ids)

        async def on_reserved(reservation: Reservation) -> None:
            reserved = pb.Reserved(cached_blocks=reservation.cached_blocks)
            await context.write(Response(reserved=reserved))

        goal = Generation(policy)
        async with (
            worker.admit(
                request.token_ids,
                new_tokens,
                handoff,
                goal,
                tiles=request.tiles,
                tenant=request.tenant,
                priority=request.priority,
            ) as job,
            AsyncExitStack() as claims,
        ):
            sender = claims.enter_context(closing(self._sender(request, job, context)))
            if matcher:  # it compiles while the prompt is filled and pulled
                worker.engine.pause_until(job, matcher.ready)
            reservation, pulled = await worker.load(job, handoff, request.pull_blocks, on_reserved)
            pulled_blocks = pulled.end - reservation.cached_blocks
            loaded = pb.Loaded(
                blocks=pulled.end,
                pulled_blocks=pulled_blocks,
                shortfall=pulled.shortfall,
                encoded_tiles=job.encoded_tiles,
                recomputed_passages=job.recomputed_passages,
            )
            await context.write(Response(loaded=loaded))
            await sender.wait_for_reader()
            stored = pulled.end if pulled_blocks else min(handoff.stored_blocks, pulled.end)
            with closing(Publisher(worker, job, handoff, stored)) as publisher:
                while True:
                    event = await worker.next_result(job, handoff)
                    assert isinstance(event, Sampled)
                    await sender.send(event)
                    publisher.offer(event.whole_blocks)
                    if event.finish_reason:
                        return

    def _sender(self, request: pb.DecodeGenerateRequest, job: Job, context: Context) -> Sender:
        if not request.feed:
            return CallSender(context)
        return FeedSender(self._feed(request.feed), request.stream, job)

    def _feed(self, name: str) -> Feed:
        return self._feeds.get(name) or self._feeds.setdefault(name, Feed())

    @handler
    async def Follow(self, request: pb.FollowRequest, context: Context) -> None:
        worker, feed = self._worker, self._feed(request.feed)
        while worker.service.state != "lost" or feed.is_in_use:
            await context.write(await feed.next_message())


def _nothing_allowed(request: pb.DecodeGenerateRequest) -> InvalidRequestError:
    sampling = request.sampling
    given = {
        "suppress_tokens": sampling.suppress_tokens,
        "bad_words": request.bad_words,
        "allowed_token_ids": sampling.allowed_token_ids,
        "min_tokens": sampling.min_tokens,
    }
    first, *others = [field for field, value in given.items() if value] or ["min_tokens"]
    beside = f", with {' and '.join(others)}," if others else ""
    which = f"{request.grammar.field} allows" if request.HasField("grammar") else "could come"
    return InvalidRequestError(f"{first}{beside} rules out every token that {which} next", first)


def serve_streams(worker: Worker) -> None:
    worker.service.add(add_DecodeServicer_to_server, Decode(worker), pb.DESCRIPTOR, "Decode")
    worker.takes_streams = True


async def run(service: ServiceSettings, settings: WorkerSettings) -> None:
    worker = Worker(Service("decode", service), settings)
    serve_streams(worker)
    Scorer(worker).register()
    TextEncoders(worker, settings).register()
    serve_corpora(worker)
    await worker.run()
