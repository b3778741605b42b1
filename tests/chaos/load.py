"""Sampled requests, their undisturbed twins, and clients that compare the two."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass
from itertools import count

import kvrelay
from tests.cluster.harness import bits

CLIENTS = 10


@dataclass
class Request:
    prompt: list[int]
    options: dict
    twin: tuple | None = None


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
        }
        requests.append(Request(prefix + text(tail), options))
    return requests


class Load:
    """Goes round the requests until it is stopped."""

    def __init__(self, client, requests):
        self._client, self._requests = client, requests
        self._started, self._stopping = 0, False
        self.tally, self.failures = Counter(), []
        self.deadly_faults = set()  # faults under way that a router may count as a worker's death
        self.exposure = {}  # for each open request, the deadly faults since its last token

    async def make_twins(self):
        numbers = count()

        async def client():
            while (number := next(numbers)) < len(self._requests):
                request = self._requests[number]
                reply = await self._client.generate(
                    request.prompt, cache_salt=f"twin {number}", **request.options
                )
                assert (reply.trace.fallbacks, reply.trace.resumes) == (0, 0), reply.trace
                request.twin = bits(reply)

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
        streamed = []
        try:
            async for chunk in self._client.stream(
                request.prompt, cache_salt=salt, request_id=name, **request.options
            ):
                self.exposure[number] = set(self.deadly_faults)
                streamed += chunk.token_ids
        except kvrelay.Error as error:
            self.failures.append(f"{name} failed after {len(streamed)} tokens: {error!r}")
            return
        finally:
            del self.exposure[number]
        reply, trace = chunk.reply, chunk.reply.trace
        if bits(reply) != request.twin or streamed != reply.token_ids:
            self.failures.append(f"{name} differs from its twin: {trace}")
        self.tally.update(
            replies=1,
            tokens=len(streamed),
            disturbed=bool(trace.resumes or trace.fallbacks),
            resumed=bool(trace.resumes),
            fell_back=bool(trace.fallbacks),
            changed_router=reply.usage.cached_tokens is None,
        )
