"""A body's prompts, each as a request of its own, so that its reply is what it would be alone."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial

from kvrelay import InvalidRequestError
from kvrelay.v1.inference_pb2 import GenerateRequest, GenerateResponse
from router_svc.checks import require
from router_svc.entrance import Caller
from router_svc.http.gathering import excess, too_large
from router_svc.http.requests import Body
from router_svc.interleaving import interleave
from router_svc.router import Router
from router_svc.turns import aside_if_large
from router_svc.validation import Request

Responses = AsyncGenerator[GenerateResponse, None]

MAX_CHOICES_IN_ALL = 2048
# Enough to keep a worker's batch full, and a small part of the router's queue.
_CHOICES_AT_ONCE = 64


class Prompts:
    _first: GenerateRequest

    def __init__(
        self, router: Router, body: Body, size: int, caller: Caller, request_id: str
    ) -> None:
        """`size` is the body's, in bytes."""
        self._router, self._body, self._caller, self._id = router, body, caller, request_id
        self._count, self._n, self._size = body.prompt_count, max(body.n, 1), size
        rule = f"may be a list of at most {MAX_CHOICES_IN_ALL:,}, divided by n"
        require(self._count == 1 or self._count * self._n <= MAX_CHOICES_IN_ALL, "prompt", rule)
        self._like: Request | None = None  # the first, resolved, whose options the others share

    async def check(self) -> None:
        """Before any work: every prompt of a list, and the size of a reply that is not streamed."""
        with self._naming(0):
            self._first = await self._request(0)
        if self._count == 1 and not self._excess(self._router.model.context):
            return
        tokens = 0
        for index in range(self._count):
            with self._naming(index):
                given = await self._request(index) if index else self._first
                request = await self._router.check(given, self._caller, self._like)
            self._like, tokens = self._like or request, tokens + len(request.prompt)
            await asyncio.sleep(0)  # other replies keep streaming
        if limit := self._excess(tokens):
            raise too_large(limit)

    def responses(self) -> Responses:
        """After `check`. Their `index` counts through the choices of all the prompts."""
        if self._count == 1:
            return self._router.generate(self._first, self._caller)
        parts = [partial(self._part, index) for index in range(self._count)]
        return interleave(parts, max(1, _CHOICES_AT_ONCE // self._n))

    async def _request(self, index: int) -> GenerateRequest:
        convert = partial(self._body.to_request, index, shares=self._like is not None)
        request = await aside_if_large(self._size, convert)
        request.request_id = self._id
        return request

    def _excess(self, prompt_tokens: int) -> str:
        repeated = prompt_tokens if self._body.repeats_prompt else 0
        return "" if self._body.stream else excess(self._first, self._count, repeated)

    async def _part(self, index: int) -> Responses:
        with self._naming(index):
            generating = self._router.generate(await self._request(index), self._caller, self._like)
            async with aclosing(generating) as responses:
                async for response in responses:
                    response.index += index * self._n
                    yield response

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError as error:
            if self._count > 1 and error.field.startswith("prompt"):
                error.args = (f"{error} (entry {index} of the list)",)
            raise
