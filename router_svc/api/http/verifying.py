"""POST /v1/verify."""

from functools import partial

from pydantic import ConfigDict
from starlette.routing import Route
from starlette.types import Scope

from common.api.bodies import JsonBody
from kvrelay.protocol.receipts import verification_to_json
from kvrelay.protocol.saved_replies import verify_requests
from router_svc.api.http.posts import JsonRoute
from router_svc.models.models import Models
from router_svc.preprocess.threads import offload_if_large


class VerifyBody(JsonBody):
    """Draws a reply's tokens again. Send the whole reply as it came, or its receipt alone."""

    model_config = ConfigDict(extra="allow")


def verify_route(models: Models) -> Route:
    async def verify(body: VerifyBody, scope: Scope) -> object:
        read = partial(verify_requests, body.model_extra)
        requests, responses = await offload_if_large(scope["body_bytes"], read), []
        for request in requests:
            request.request_id = scope["request_id"]
            responses.append(response := await models.verify(request, scope["caller"]))
            if not response.reproduced:
                break
        return verification_to_json(requests, responses)

    return Route("/v1/verify", JsonRoute(VerifyBody, verify), methods=["POST"])
