"""Reports the logprobs of given tokens, through the very ops that report a sampled one's."""

from common.cluster.rpc import Context, handler
from common.engine.core.events import Reservation, Scored
from common.engine.core.sampling import Sample
from common.engine.goals import Scoring
from common.worker.worker import Worker
from kvrelay import InvalidRequestError
from kvrelay.v1 import scorer_pb2 as pb
from kvrelay.v1.decode_pb2 import Loaded, Token
from kvrelay.v1.scorer_pb2_grpc import add_ScorerServicer_to_server

Response = pb.ScorerScoreResponse


def describe_sample(sample: Sample, token: Token) -> None:
    token.id, token.logprob = sample[:2]
    for rival, logprob in sample.top:
        token.top_ids.append(rival)
        token.top_logprobs.append(logprob)


class Scorer:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def register(self) -> None:
        self._worker.service.add(add_ScorerServicer_to_server, self, pb.DESCRIPTOR, "Scorer")

    @handler
    async def Score(self, request: pb.ScorerScoreRequest, context: Context) -> None:
        worker, handoff, tokens = self._worker, request.handoff, list(request.token_ids)
        if not 1 <= request.first < len(tokens) or request.top_logprobs < 0:
            raise InvalidRequestError("there is nothing to score", "first")
        worker.check_token_ids(tokens[-1:])
        scoring = Scoring(request.first - 1, tokens[-1], request.top_logprobs)

        async def on_reserved(_: Reservation) -> None:
            await context.write(Response())

        async with worker.admit(
            tokens[:-1],
            0,
            handoff,
            scoring,
            tiles=request.tiles,
            tenant=request.tenant,
            priority=request.priority,
        ) as job:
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
