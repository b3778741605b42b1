"""Five loads on OpenAI-compatible servers: python -m benchmarks.race URL,... [ROUNDS] [LOAD,...]

The servers take turns. Prompts are new random tokens each time, so a cache helps only in the load
that is about it.
"""

import asyncio
import json
import sys
import time
from collections import defaultdict
from statistics import median

import aiohttp
import numpy as np

from benchmarks.serving import random_prompt

Figures = dict[str, float]

_LONG = 2048
_SETTLE_SECONDS = 1  # after a reply, a server may still store its KV, or spin its threads
_LOADS = "one_user,sixteen_users,long_prompt,cached_prompt,mixed"


class Racer:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str) -> None:
        self._http, self._url, self._model = http, url, model

    async def _stream(self, prompt: list[int], tokens: int, times: list[float]) -> list[float]:
        """Appends when the request left, and then when each token came."""
        request = {"model": self._model, "prompt": prompt, "max_tokens": tokens, "stream": True}
        request |= {"temperature": 0, "ignore_eos": True}
        times.append(time.perf_counter())
        async with self._http.post(f"{self._url}/completions", json=request) as response:
            async for line in response.content:
                if line.startswith(b"data: {") and json.loads(line[5:])["choices"]:
                    times.append(time.perf_counter())
        return times

    async def first_token_ms(self, prompt: list[int]) -> float:
        left, first, *_ = await self._stream(prompt, 2, [])
        return 1000 * (first - left)

    async def one_user(self) -> Figures:
        left, first, *_, last = await self._stream(random_prompt(128), 128, [])
        return {"tokens a second": 127 / (last - first), "first token, ms": 1000 * (first - left)}

    async def sixteen_users(self) -> Figures:
        runs = await asyncio.gather(*(self._stream(random_prompt(256), 128, []) for _ in range(16)))
        return {"tokens a second": 128 * len(runs) / (max(map(max, runs)) - min(map(min, runs)))}

    async def long_prompt(self) -> Figures:
        return {"first token, ms": await self.first_token_ms(random_prompt(_LONG))}

    async def cached_prompt(self) -> Figures:
        shared = random_prompt(_LONG)
        waits = [await self.first_token_ms(shared + random_prompt(32)) for _ in range(2)]
        return {"first token, ms": waits[1]}

    async def mixed(self) -> Figures:
        seen: list[list[float]] = [[] for _ in range(4)]
        async with asyncio.TaskGroup() as group:
            users = [
                group.create_task(self._stream(random_prompt(32), 3000, times)) for times in seen
            ]
            await asyncio.sleep(1.5)
            began = time.perf_counter()
            waits = [await self.first_token_ms(random_prompt(_LONG)) for _ in range(3)]
            ended = time.perf_counter()
            for user in users:
                user.cancel()
        during = [[at for at in times[1:] if began < at < ended] for times in seen]
        gaps = np.concatenate([np.diff(times, prepend=began, append=ended) for times in during])
        return {
            "p99 gap, ms": 1000 * float(np.percentile(gaps, 99)),
            "streams' tokens a second": sum(map(len, during)) / (ended - began),
            "first token, ms": median(waits),
        }


async def _racer(http: aiohttp.ClientSession, url: str) -> Racer:
    url = url.rstrip("/").removesuffix("/v1") + "/v1"
    async with http.get(f"{url}/models") as response:
        racer = Racer(http, url, (await response.json())["data"][0]["id"])
    await racer.first_token_ms(random_prompt(64))
    return racer


async def main(urls: str, rounds: str = "3", loads: str = _LOADS) -> None:
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        racers = [await _racer(http, url) for url in urls.split(",")]
        for load in loads.split(","):
            runs: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in racers])
            for _ in range(int(rounds)):
                for turn, racer in enumerate(racers):
                    await asyncio.sleep(_SETTLE_SECONDS)
                    for name, figure in (await getattr(racer, load)()).items():
                        runs[name][turn].append(figure)
            for name, by_server in runs.items():
                shown = (
                    f"{median(own):,.1f} ({min(own):,.0f}-{max(own):,.0f})" for own in by_server
                )
                print(f"{load.replace('_', ' ')}: {name}: {' | '.join(shown)}", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
