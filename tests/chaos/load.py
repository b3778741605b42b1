"""Sampled requests, their undisturbed twins, and clients that compare the two."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

import kvrelay
from tests.chaos.adapters import FIXED, LIVE
from tests.cluster.harness import bits

CLIENTS = 10


@dataclass
class Request:
    prompt: list[int]
    options: dict
    twins: dict = field(default_factory=dict)  # by system_fingerprint


def make_requests(total, seed):
    """Most prompts begin with part of one of a few long texts. The others share nothing."""
    rng = random.Random(seed)

    def text(length):
        return rng.choices(range(256), k=length)

    shared = [text(rng.choice([100, 400, 900, 1800])) for _ in range(min(40, total // 4))]
    requests = []
    for _ in range(total):
        prefix = rng.choice(shared) if rng.random() < 0.7 else []
        prefix = prefix[: rng.choice([len(prefix), rng.randint(0, len(prefix))])]
        tail = rng.choice([1, 15, 16, 17, rng.randint(30, 300), rng.randint(300, 1000)])
        options = {
            "max_tokens": rng.choice([1, rng.randint(2, 60), *rng.sample(range(60, 300), 3)]),
            "temperature": rng.choice([0.7, 1.0, 1.3]),
            "top_p": rng.choice([None, 0.9]),
            "top_k": rng.choice([None, 40]),
            "seed": rng.getrandbits(32),
            "logprobs": rng.choice([0, 2]),
            "ignore_eos": rng.random() < 0.8,
            "model": rng.choice([*FIXED, LIVE, LIVE, *[None] * 6]),
        }
        requests.append(Request(prefix + text(tail), options))
    return requests


class Load:
    """Goes round the requests until it is stopped."""

    def __init__(self, client, requests, adapters, updates):
        self._client, self._requests, self.adapters = client, requests, adapters
        self.updates = updates
        self._started, self._stopping = 0, False
        self.tally, self.failures = Counter(), []
        self.deadly_faults = set()  # faults under way that a router may count as a worker's death
        self.exposure = {}  # for each open request, the deadly faults since its last token

    async def make_twins(self):
        """A request gets one for each version of the weights, and of the live adapter."""
        live = [request for request in self._requests if request.options["model"] == LIVE]
        for version in range(self.updates.versions):
            if version:
                await self.updates.move_on(self._client)
            for requests in (self._requests, live):
                await self.adapters.load_next(self._client)
                await self._make_twins(requests)
        assert all(len(request.twins) == 2 * self.updates.versions for request in live)

    async def _make_twins(self, requests):
        numbers = count()

        async def client():
            while (number := next(numbers)) < len(requests):
                request = requests[number]
                reply = await self._client.generate(
                    request.prompt, cache_salt=f"twin {number}", **request.options
                )
                assert (reply.trace.fallbacks, reply.trace.resumes) == (0, 0), reply.trace
                request.twins[reply.system_fingerprint] = bits(reply)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    def _numbered(self, number):
        """A request and its salt. Half start cold in each round; half find old blocks on disk."""
        turn, position = divmod(number, len(self._requests))
        return self._requests[position], f"round {turn * (position % 2)}"

    def upcoming(self, how_many):
        return [self._numbered(self._started + ahead) for ahead in range(how_many)]

    async def run(self):
        async def client():
            while not self._stopping or self._started < len(self._requests):
                self._started += 1
                await self._compare(self._started - 1)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    def stop(self):
        """Ends `run`, but not before every request has been sent once."""
        self._stopping = True

    async def _compare(self, number):
        (request, salt), name = self._numbered(number), f"chaos-{number}"
        self.exposure[number] = set(self.deadly_faults)
        streamed, model, began = [], request.options["model"], time.monotonic()
        updates_before = self.updates.finished
        try:
            async for chunk in self._client.stream(
                request.prompt, cache_salt=salt, request_id=name, **request.options
            ):
                self.exposure[number] = set(self.deadly_faults)
                streamed += chunk.token_ids
        except kvrelay.Error as error:
            is_refusal = isinstance(error, kvrelay.NotFoundError) and not streamed
            if is_refusal and self.adapters.may_be_absent(model, began):
                self.tally["found_unloaded"] += 1
            else:
                self.failures.append(f"{name} failed after {len(streamed)} tokens: {error!r}")
            return
        finally:
            del self.exposure[number]
        reply, trace = chunk.reply, chunk.reply.trace
        twin = request.twins.get(reply.system_fingerprint)
        if bits(reply) != twin or streamed != reply.token_ids:
            self.failures.append(f"{name} differs from its twin: {trace}")
        if not self.updates.allows(reply.system_fingerprint, updates_before):
            self.failures.append(f"{name} got weights that an update had already replaced")
        self.tally.update(
            outlived_weights=not reply.system_fingerprint.startswith(self.updates.fingerprint),
            replies=1,
            adapted=bool(model),
            tokens=len(streamed),
            disturbed=bool(trace.resumes or trace.fallbacks),
            resumed=bool(trace.resumes),
            fell_back=bool(trace.fallbacks),
            changed_router=reply.usage.cached_tokens is None,
        )
