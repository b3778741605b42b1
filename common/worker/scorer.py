"""Reports the logprobs of given tokens, through the very ops that report a sampled one's."""

from contextlib import ExitStack, closing

from common.cluster.rpc import Context, handler
from common.engine.core.events import Reservation, Scored
from common.engine.core.sampling import Sample
from common.engine.goals import GivenTokens, Scoring, ScoringRules
from common.grammar.matchers import Matcher
from common.sampling.policy import SamplingPolicy
from common.sampling.replay import RecordedMasks, Replay
from common.worker.rules import read_restrictions
from common.worker.worker import Worker
from kvrelay import InvalidRequestError
from kvrelay.protocol.logprobs import RULED_OUT
from kvrelay.v1 import scorer_pb2 as pb
from kvrelay.v1.decode_pb2 import Loaded, Token
from kvrelay.v1.scorer_pb2_grpc import add_ScorerServicer_to_server

Response = pb.ScorerScoreResponse


def describe_sample(sample: Sample, token: Token) -> None:
    token.id, token.logprob = sample[:2]
    top = sample.top
    if sample.processed_logprob is not None:
        token.raw_logprob, token.logprob = sample.logprob, max(sample.processed_logprob, RULED_OUT)
        top = [entry for entry in top if entry[1] > RULED_OUT]
    for rival, logprob in top:
        token.top_ids.append(rival)
        token.top_logprobs.append(logprob)


class Scorer:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def register(self) -> None:
        self._worker.service.add(add_ScorerServicer_to_server, self, pb.DESCRIPTOR, "Scorer")

    @handler
    async def Score(self, request: pb.ScorerScoreRequest, context: Context) -> None:
        tokens = list(request.token_ids)
        if not 1 <= request.first < len(tokens) or request.top_logprobs < 0:
            raise InvalidRequestError("there is nothing to score", "first")
        self._worker.check_token_ids(tokens)
        with ExitStack() as claims:
            rules: ScoringRules = (
                self._replay(request, tokens, claims)
                if request.HasField("replay")
                else GivenTokens(tokens, request.top_logprobs)
            )
            await self._score(request, tokens, rules, context)

    def _replay(
        self, request: pb.ScorerScoreRequest, tokens: list[int], claims: ExitStack
    ) -> Replay:
        worker, replay, masks = self._worker, request.replay, None
        sampling, first = replay.sampling, replay.prompt_tokens
        if not 1 <= first <= request.first:
            raise InvalidRequestError("only a reply's own tokens can be replayed", "replay")
        restrictions = read_restrictions(worker, sampling, replay.bad_words)
        if replay.HasField("grammar"):
            matchers, ends = (
                self._worker.version_for(request.handoff).matchers,
                sampling.stop_token_ids,
            )
            matcher = claims.enter_context(closing(Matcher(matchers, replay.grammar, ends, ())))
            step_tokens = worker.model.decoder.capacity.step_tokens
            masks = RecordedMasks(matcher, matchers.threads, tokens, first, ends, step_tokens)
        policy = SamplingPolicy(sampling, first, replay.choice, masks, restrictions)
        return Replay(policy, tokens, masks, draws=replay.draws)

    async def _score(
        self,
        request: pb.ScorerScoreRequest,
        tokens: list[int],
        rules: ScoringRules,
        context: Context,
    ) -> None:
        worker, handoff = self._worker, request.handoff

        async def on_reserved(_: Reservation) -> None:
            await context.write(Response())

        async with worker.admit(
            tokens[:-1],
            0,
            handoff,
            Scoring(request.first - 1, rules),
            tiles=request.tiles,
            tenant=request.tenant,
            priority=request.priority,
        ) as job:
            if preparing := rules.prepare(request.first):
                worker.engine.pause_until(job, preparing)
            reservation, pulled = await worker.load(
                job, handoff, handoff.stored_blocks, on_reserved
            )
            loaded = Loaded(
                blocks=pulled.end,
                pulled_blocks=pulled.end - reservation.cached_blocks,
                shortfall=pulled.shortfall,
            )
            await context.write(Response(loaded=loaded))
            left = len(tokens) - request.first
            while left:
                event, response = await worker.next_result(job, handoff), Response()
                assert isinstance(event, Scored)
                for sample in event.samples:
                    describe_sample(sample, response.tokens.add())
                await context.write(response)
                left -= len(event.samples)
