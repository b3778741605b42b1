"""The way of a request to embed or to rerank, which every dialect of the api stage calls."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import numpy as np

from common.cluster.settings import RouterSettings
from common.model.encoders.vectors import Vectors, unit_length
from kvrelay import NotFoundError
from kvrelay.v1 import embedding_pb2 as pb
from kvrelay.v1.inference_pb2 import Usage
from router_svc.dispatch.dispatcher import Dispatcher
from router_svc.dispatch.embedding import Embedder, EncoderPool, Reranker
from router_svc.observe.records import Recorder
from router_svc.observe.request_trace import RequestTrace
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import refuse_unknown_fields, require
from router_svc.preprocess.encoder_inputs import EncoderInputs, ServedEncoder
from router_svc.preprocess.tenant_limits import TenantBudget
from router_svc.preprocess.threads import offload_if_large
from router_svc.preprocess.validation import resolve_request_id

MAX_INPUTS = 2048
_MAX_TENANT_TOKENS = 4_000_000
_MAX_REQUEST_TOKENS = 1 << 20

PoolT = TypeVar("PoolT", bound=EncoderPool)


def _served(pool: PoolT | None, task: str) -> PoolT:
    if pool is None:
        raise NotFoundError(f"no {task} model is served here; start kvrelay with --{task}-model")
    return pool


def _check_count(count: int, field: str) -> None:
    require(1 <= count <= MAX_INPUTS, field, f"must have 1 to {MAX_INPUTS:,} entries")


def _limit(wire: pb.EmbedRequest | pb.RerankRequest) -> int:
    return wire.truncate_prompt_tokens if wire.HasField("truncate_prompt_tokens") else -1


class Encoders:
    def __init__(
        self,
        served: Sequence[ServedEncoder],
        settings: RouterSettings,
        dispatcher: Dispatcher,
        recorder: Recorder,
    ) -> None:
        by_task = {own.status.task: own for own in served}
        embedding, rerank = by_task.get("embedding"), by_task.get("rerank")
        self.embedder = Embedder(dispatcher, embedding) if embedding else None
        self.reranker = Reranker(dispatcher, rerank) if rerank else None
        self._dispatcher, self._recorder = dispatcher, recorder
        refusal = "the server is overloaded: over {:,} {} are being encoded; try again later"
        most = settings.max_queued_requests
        self._requests = TenantBudget(most, refusal.format(most, "requests"))
        self._tokens = TenantBudget(
            _MAX_TENANT_TOKENS, refusal.format(_MAX_TENANT_TOKENS, "tokens")
        )

    async def embed(self, wire: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        pool = _served(self.embedder, "embedding")
        served, whole = pool.served, pool.dimensions
        dimensions = wire.dimensions if wire.HasField("dimensions") else whole

        async def read() -> EncoderInputs:
            is_mixed = wire.input and wire.input_token_ids
            require(not is_mixed, "input", "must be texts or token ids, not both")
            _check_count(len(wire.input) or len(wire.input_token_ids), "input")
            require(1 <= dimensions <= whole, "dimensions", f"must be from 1 to {whole:,}")
            if wire.input:
                return await served.of_texts(wire.input, wire.input_type, _limit(wire))
            require(not wire.input_type, "input_type", "needs text, not token ids")
            lists = [own.token_ids for own in wire.input_token_ids]
            reading = partial(served.of_tokens, lists, _limit(wire))
            return await offload_if_large(wire.ByteSize(), reading)

        vectors, report = await self._run(pool, wire, "input", read, caller)
        if dimensions < whole:
            vectors = vectors[:, :dimensions]
            vectors = unit_length(vectors) if served.spec.normalize else vectors
        return pb.EmbedResponse(embeddings=map(np.ndarray.tobytes, vectors), report=report)

    async def rerank(self, wire: pb.RerankRequest, caller: Caller) -> pb.RerankResponse:
        pool = _served(self.reranker, "rerank")
        sigmoid = wire.sigmoid if wire.HasField("sigmoid") else pool.served.text.sigmoid

        async def read() -> EncoderInputs:
            _check_count(len(wire.documents), "documents")
            require(wire.top_n >= 0, "top_n", "must not be negative")
            each = wire.max_tokens_per_doc if wire.HasField("max_tokens_per_doc") else None
            require(each is None or each > 0, "max_tokens_per_doc", "must be at least 1")
            return await pool.served.of_pairs(wire.query, wire.documents, _limit(wire), each)

        rows, report = await self._run(pool, wire, "documents", read, caller, sigmoid=sigmoid)
        best = np.argsort(-rows[:, 0], kind="stable")[: wire.top_n or None].tolist()
        results = (pb.RerankResult(index=at, relevance_score=rows[at, 0]) for at in best)
        return pb.RerankResponse(results=results, report=report)

    async def _run(
        self,
        pool: EncoderPool,
        wire: pb.EmbedRequest | pb.RerankRequest,
        field: str,
        read: Callable[[], Awaitable[EncoderInputs]],
        caller: Caller,
        *,
        sigmoid: bool = False,
    ) -> tuple[Vectors, pb.EncodingReport]:
        """A request is in the router's queue while it is tokenized, and then in the workers'."""
        wire.request_id, tenant = resolve_request_id(wire.request_id), caller.tenant.name
        with ExitStack() as claims:
            kind = pool.served.status.task
            record = claims.enter_context(self._recorder.record(kind, wire.request_id, tenant))
            refuse_unknown_fields(wire, nested=False)
            pool.served.check_name(wire.model)
            record.model = pool.name
            claims.enter_context(self._requests.holding(tenant, 1))
            with self._dispatcher.admission.ticket(tenant, wire.ByteSize()):
                inputs = await read()
            if wire.HasField("truncate") and not wire.truncate:
                inputs.refuse_truncated(field)
            rule = f"may have at most {_MAX_REQUEST_TOKENS:,} tokens in all; send fewer at a time"
            require((tokens := inputs.tokens) <= _MAX_REQUEST_TOKENS, field, rule)
            claims.enter_context(self._tokens.holding(tenant, tokens))

            trace = RequestTrace(wire.request_id, record.arrived, self._dispatcher.counters)
            record.follow(tokens, [trace])
            rows, version = await pool.run(inputs.inputs, trace, caller, sigmoid=sigmoid)
            record.succeed(Usage(prompt_tokens=tokens), trace.proto)
        return rows, pb.EncodingReport(
            request_id=wire.request_id,
            model=pool.name,
            system_fingerprint=version.system_fingerprint,
            reproducible=version.reproducible,
            prompt_tokens=tokens,
            truncated=inputs.truncated,
            resumes=trace.proto.resumes,
        )
