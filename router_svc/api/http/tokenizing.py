"""vLLM's /tokenize and /detokenize."""

from typing import Annotated, Any

from pydantic import Field
from starlette.routing import Route
from starlette.types import Scope

from common.api.bodies import JsonBody
from common.api.openai import shapes
from common.api.openai.requests import check_counts, template_variables
from kvrelay import InvalidRequestError
from kvrelay.protocol.fields import set_field
from kvrelay.v1 import inference_pb2 as pb
from router_svc.api.http.posts import JsonRoute
from router_svc.models.models import Models
from router_svc.preprocess.threads import offload_if_large


class TokenizeBody(JsonBody):
    """Gives the tokens that a completion's prompt, or a chat, would be made into."""

    model: str | None = None
    system_fingerprint: str | None = None
    prompt: str | None = None
    messages: shapes.Messages | None = None
    tools: shapes.Tools = None
    tool_choice: shapes.ToolChoice = None
    documents: shapes.Documents | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: shapes.ReasoningEffort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "TokenizeBody":
        check_counts(fields)
        return super().parse(fields)

    def to_request(self) -> pb.TokenizeRequest:
        if self.prompt is None and not self.messages:
            raise InvalidRequestError("send a prompt, or at least one of messages", "prompt")
        request = pb.TokenizeRequest()
        variables = template_variables(self.chat_template_kwargs, self.documents)
        fields = vars(self) | {"chat_template_kwargs": variables}
        for name in request.DESCRIPTOR.fields_by_name:
            set_field(request, name, fields[name])
        return request


class DetokenizeBody(JsonBody):
    """Gives the text that some tokens spell."""

    model: str | None = None
    system_fingerprint: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]

    def to_request(self) -> pb.DetokenizeRequest:
        try:
            return pb.DetokenizeRequest(
                model=self.model or "",
                system_fingerprint=self.system_fingerprint or "",
                token_ids=self.tokens,
            )
        except ValueError:
            problem = "tokens has a token id that is outside the vocabulary"
            raise InvalidRequestError(problem, "tokens") from None


def tokenizing_routes(models: Models) -> list[Route]:
    async def tokenize(body: TokenizeBody, scope: Scope) -> object:
        wire = await offload_if_large(scope["body_bytes"], body.to_request)
        async with models.open(wire, caller := scope["caller"]) as router:
            response = await router.tokenize(wire, caller)
            tokens, token_strs = list(response.token_ids), None
            if body.return_token_strs:
                spelling = pb.DetokenizeRequest(token_ids=tokens, return_token_strs=True)
                token_strs = list((await router.detokenize(spelling, caller)).token_strs)
        return {
            "count": len(tokens),
            "max_model_len": response.max_model_len,
            "tokens": tokens,
            "token_strs": token_strs,
        }

    async def detokenize(body: DetokenizeBody, scope: Scope) -> object:
        wire = await offload_if_large(scope["body_bytes"], body.to_request)
        try:
            async with models.open(wire, scope["caller"]) as router:
                return {"prompt": (await router.detokenize(wire, scope["caller"])).text}
        except InvalidRequestError as error:
            problem = str(error).replace("token_ids", "tokens", 1)
            raise InvalidRequestError(problem, "tokens") from None

    return [
        Route("/tokenize", JsonRoute(TokenizeBody, tokenize), methods=["POST"]),
        Route("/detokenize", JsonRoute(DetokenizeBody, detokenize), methods=["POST"]),
    ]
