"""Counts the prompt of a request to generate, without running it."""

from functools import partial

from kvrelay.v1 import inference_pb2 as pb
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require
from router_svc.preprocess.threads import offload_if_large
from router_svc.router import Router

# Tokenizing does not take these, though they change the prompt.
_UNCOUNTED = ("corpus", "truncate_prompt_tokens")


def can_count(request: pb.GenerateRequest) -> bool:
    return not any(map(request.HasField, _UNCOUNTED))  # type: ignore[arg-type]


async def count_prompt(
    router: Router, request: pb.GenerateRequest, size: int, caller: Caller
) -> int:
    """`size` is about the request's bytes."""
    require(can_count(request), " and ".join(_UNCOUNTED), "cannot be used when counting tokens")
    wire = await offload_if_large(size, partial(_for_tokenizing, request))
    return len((await router.tokenize(wire, caller)).token_ids)


def _for_tokenizing(request: pb.GenerateRequest) -> pb.TokenizeRequest:
    names = pb.TokenizeRequest.DESCRIPTOR.fields_by_name
    fields = {field.name: value for field, value in request.ListFields() if field.name in names}
    return pb.TokenizeRequest(**fields)
