"""Runs each prompt of a body as a request of its own, so that its reply is what it is alone."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial

from common.api.openai.gathering import exceeded_limit, reply_too_large
from common.api.openai.requests import Body
from kvrelay import InvalidRequestError
from kvrelay.v1.inference_pb2 import GenerateRequest, GenerateResponse
from router_svc.dispatch.interleaving import interleave
from router_svc.output.choice import Outlet
from router_svc.preprocess.caller import Caller
from router_svc.preprocess.checks import require
from router_svc.preprocess.request import ResolvedRequest
from router_svc.preprocess.threads import offload_if_large
from router_svc.router import Router

Responses = AsyncGenerator[GenerateResponse, None]

MAX_CHOICES_IN_ALL = 2048
# This many choices keep a worker's batch full, and are a small part of the router's queue.
_CHOICES_AT_ONCE = 64


class PromptList:
    _first: GenerateRequest

    def __init__(
        self, router: Router, body: Body, size: int, caller: Caller, request_id: str
    ) -> None:
        """`size` is the body's, in bytes."""
        self._router, self._body, self._caller, self._id = router, body, caller, request_id
        self._count, self._n, self._size = body.prompt_count, max(body.n, 1), size
        rule = f"may be a list of at most {MAX_CHOICES_IN_ALL:,}, divided by n"
        require(self._count == 1 or self._count * self._n <= MAX_CHOICES_IN_ALL, "prompt", rule)
        # The first prompt, once resolved. The others share its sampling and grammar.
        self._shared: ResolvedRequest | None = None

    async def check(self) -> None:
        """Before any work, refuses a list with a bad prompt, or a whole reply that is too large."""
        with self._naming_entry(0):
            self._first = await self._request(0)
        if self._count == 1 and not self._exceeded_limit(self._router.model.context):
            return
        tokens = 0
        for index in range(self._count):
            with self._naming_entry(index):
                wire = await self._request(index) if index else self._first
                request = await self._router.check(wire, self._caller, self._shared)
            self._shared, tokens = self._shared or request, tokens + len(request.prompt)
            await asyncio.sleep(0)  # other replies keep streaming
        if limit := self._exceeded_limit(tokens):
            raise reply_too_large(limit)

    def responses(self, outlet: Outlet | None) -> Responses:
        """Call `check` first. A message's `index` counts through the choices of all the prompts."""
        if self._count == 1:
            return self._router.generate(self._first, self._caller, outlet=outlet)
        parts = [partial(self._part, index) for index in range(self._count)]
        return interleave(parts, max(1, _CHOICES_AT_ONCE // self._n))

    async def _request(self, index: int) -> GenerateRequest:
        convert = partial(self._body.to_request, index, omit_long_options=self._shared is not None)
        request = await offload_if_large(self._size, convert)
        request.request_id = self._id
        return request

    def _exceeded_limit(self, prompt_tokens: int) -> str:
        repeated = prompt_tokens if self._body.repeats_prompt else 0
        return "" if self._body.stream else exceeded_limit(self._first, self._count, repeated)

    async def _part(self, index: int) -> Responses:
        with self._naming_entry(index):
            generating = self._router.generate(
                await self._request(index), self._caller, self._shared
            )
            async with aclosing(generating) as responses:
                async for response in responses:
                    response.index += index * self._n
                    yield response

    @contextmanager
    def _naming_entry(self, index: int) -> Iterator[None]:
        """Adds to the refusal of a prompt which entry of the list it is."""
        try:
            yield
        except InvalidRequestError as error:
            if self._count > 1 and error.field.startswith("prompt"):
                error.args = (f"{error} (entry {index} of the list)",)
            raise
