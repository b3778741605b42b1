"""The routes of the embedding and the rerank model."""

from starlette.routing import Route
from starlette.types import Scope

from common.api.embeddings import EmbeddingsBody, RerankBody
from router_svc.api.http.posts import JsonRoute
from router_svc.encoders import Encoders
from router_svc.preprocess.threads import offload_if_large

# vLLM serves all three, since clients join their base URL to different ones.
_RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")


def embedding_routes(encoders: Encoders) -> list[Route]:
    async def embed(body: EmbeddingsBody, scope: Scope) -> object:
        request = await offload_if_large(scope["body_bytes"], body.to_request)
        request.request_id = scope["request_id"]
        response = await encoders.embed(request, scope["caller"])
        return await offload_if_large(response.ByteSize(), lambda: body.reply(response))

    async def rerank(body: RerankBody, scope: Scope) -> object:
        request = await offload_if_large(scope["body_bytes"], body.to_request)
        request.request_id = scope["request_id"]
        return body.reply(await encoders.rerank(request, scope["caller"]))

    return [
        Route("/v1/embeddings", JsonRoute(EmbeddingsBody, embed), methods=["POST"]),
        *(Route(path, JsonRoute(RerankBody, rerank), methods=["POST"]) for path in _RERANK_PATHS),
    ]
