"""What faults and overload cost: python -m benchmarks.faults [pauses|restart|overload]

Each part starts `kvrelay serve` with the default model on free loopback ports, and stops it.
"""

import asyncio
import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import psutil

import kvrelay
from benchmarks.serving import KVRELAY, free_port, random_prompt

_CONTEXT, _REPLY_SO_FAR, _REPLY = 2000, 100, 180
_FAULTS = {
    "killed": (signal.SIGKILL, 5),
    "frozen": (signal.SIGSTOP, 3),
    "drained": (signal.SIGTERM, 3),
}

_CLIENTS = 64
_PROMPT, _OUTPUTS = 256, range(32, 97)
_USUAL_SECONDS, _USUAL_SETTLING = 60, 15
_OVERLOAD_SECONDS, _OVERLOAD_SETTLING = 120, 30


async def _workers(client: kvrelay.AsyncClient, how_many: int) -> list[dict[str, Any]]:
    """Waits until `how_many` processes are ready and idle, and returns their statuses."""
    async with asyncio.timeout(300):
        while True:
            with suppress(kvrelay.UnavailableError):
                workers: list[dict[str, Any]] = (await client.status())["workers"]
                if [(w["state"], w["active_requests"]) for w in workers] == [
                    ("ready", 0)
                ] * how_many:
                    return workers
            await asyncio.sleep(0.2)


@asynccontextmanager
async def _cluster(folder: str, decode_workers: int = 1) -> AsyncIterator[kvrelay.AsyncClient]:
    port, grpc_port = free_port(), free_port()
    serve = await asyncio.create_subprocess_exec(
        *(*KVRELAY, "serve", "--data-dir", folder),
        *(f"--port={port}", f"--grpc-port={grpc_port}", f"--decode-workers={decode_workers}"),
        stderr=subprocess.DEVNULL,
    )
    try:
        async with kvrelay.AsyncClient(f"127.0.0.1:{grpc_port}") as client:
            await _workers(client, 3 + decode_workers)
            yield client
    finally:
        serve.terminate()
        await serve.wait()


async def _stream(
    client: kvrelay.AsyncClient, processes: int, prompt: list[int], fault: int | None, after: int
) -> tuple[kvrelay.Reply, list[float]]:
    """Returns a reply from cold caches, and the gaps between its tokens.

    The signal `fault`, if any, is sent to the reply's decode worker once `after` tokens have come.
    """
    await _workers(client, processes)
    times: list[float] = []
    options: kvrelay.GenerateOptions = {
        "max_tokens": _REPLY,
        "seed": 1,
        "temperature": 1,
        "logprobs": 0,
    }
    async for chunk in client.stream(
        prompt, **options | {"ignore_eos": True, "cache_salt": secrets.token_hex(8)}
    ):
        times.append(time.perf_counter())
        reply = chunk.reply
        if len(times) == 1:
            workers = (await client.status())["workers"]
            (pid,) = [w["pid"] for w in workers if w["role"] == "decode" and w["active_requests"]]
        if len(times) == after and fault:
            os.kill(pid, fault)
    if fault == signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    assert reply
    return reply, [later - earlier for earlier, later in pairwise(times)]


async def pauses(folder: str) -> None:
    print("with a second decode worker:")
    await _pauses(folder, 2, list(_FAULTS))
    print("with only the prefill worker to spare:")
    await _pauses(folder, 1, ["frozen"])


async def _pauses(folder: str, decode_workers: int, faults: list[str]) -> None:
    async with _cluster(folder, decode_workers) as client:
        prompt = random_prompt(_CONTEXT - _REPLY_SO_FAR)
        stream = partial(_stream, client, 3 + decode_workers, prompt)
        twin, gaps = await stream(None, 0)
        assert (twin.trace.fallbacks, twin.trace.resumes) == (0, 0)
        print(f"no fault: {median(gaps) * 1000:.0f} ms between tokens, at most {max(gaps):.2f} s")
        for name in faults:
            (fault, runs), longest = _FAULTS[name], []
            for run in range(runs):
                # Decode publishes every 64 tokens, so this varies how many are computed again.
                reply, gaps = await stream(fault, _REPLY_SO_FAR + run * 64 // runs)
                assert (reply.token_ids, reply.logprobs) == (twin.token_ids, twin.logprobs)
                assert (reply.trace.resumes, reply.trace.fallbacks) == (1, 0), reply.trace
                longest.append(max(gaps))
            each = ", ".join(f"{gap:.2f}" for gap in longest)
            print(f"decode {name}: pause of {median(longest):.2f} s ({each}); same reply")


async def restart(folder: str) -> None:
    prompts = [random_prompt(_CONTEXT) for _ in range(8)]
    for name, cached in (("cold", 0), ("from disk, after a restart", _CONTEXT - 16)):
        async with _cluster(folder) as client:
            seconds = []
            for prompt in prompts:
                began = time.perf_counter()
                reply = await client.generate(prompt, max_tokens=1)
                seconds.append(time.perf_counter() - began)
                assert (reply.usage.cached_tokens, reply.trace.fallbacks) == (cached, 0)
            began = time.perf_counter()
        print(
            f"first token of {_CONTEXT:,} {name}: {median(seconds):.2f} s; "
            f"stopped in {time.perf_counter() - began:.1f} s"
        )


class _Traffic:
    def __init__(self, client: kvrelay.AsyncClient) -> None:
        self._client, self._began = client, time.perf_counter()
        self.finished: list[float] = []
        self.refusal_seconds: list[float] = []

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    async def send(self) -> None:
        sent = self.elapsed
        try:
            reply = await self._client.generate(
                random_prompt(_PROMPT), max_tokens=random.choice(_OUTPUTS), ignore_eos=True
            )
        except kvrelay.OverloadedError:
            self.refusal_seconds.append(self.elapsed - sent)
        else:
            assert (reply.trace.fallbacks, reply.trace.resumes) == (0, 0), reply.trace
            self.finished.append(self.elapsed)

    async def keep_sending(self) -> None:
        while True:
            await self.send()

    async def send_at(self, rate: float) -> None:
        """Sends Poisson arrivals, `rate` a second, without waiting for earlier replies."""
        due = 0.0
        async with asyncio.TaskGroup() as group:
            while True:
                due += random.expovariate(rate)
                await asyncio.sleep(due - self.elapsed)
                group.create_task(self.send())

    def rate(self, start: float, end: float) -> float:
        return sum(start <= moment < end for moment in self.finished) / (end - start)


async def _watch_memory(workers: list[dict[str, Any]], seconds: int) -> None:
    for second in range(0, seconds + 1, 20):
        await asyncio.sleep(20 if second else 0)
        resident = Counter({w["role"]: psutil.Process(w["pid"]).memory_info().rss for w in workers})
        each = ", ".join(f"{role} {size / 1e6:,.0f}" for role, size in resident.items())
        print(f"  {second:3} s: {resident.total() / 1e6:,.0f} MB resident ({each})")


async def overload(folder: str) -> None:
    async with _cluster(folder) as client:
        workers = await _workers(client, 4)
        traffic = _Traffic(client)
        async with asyncio.TaskGroup() as group:
            senders = [group.create_task(traffic.keep_sending()) for _ in range(_CLIENTS)]
            await _watch_memory(workers, _USUAL_SECONDS)
            for sender in senders:
                sender.cancel()
        assert not traffic.refusal_seconds
        usual = traffic.rate(_USUAL_SETTLING, _USUAL_SECONDS)
        print(f"{_CLIENTS} clients, each waiting for its reply: {usual:.2f} requests/s")

        await _workers(client, 4)
        traffic = _Traffic(client)
        async with asyncio.TaskGroup() as group:
            sender = group.create_task(traffic.send_at(10 * usual))
            await _watch_memory(workers, _OVERLOAD_SECONDS)
            sender.cancel()
        rate, waits = traffic.rate(_OVERLOAD_SETTLING, _OVERLOAD_SECONDS), traffic.refusal_seconds
        print(
            f"{10 * usual:.0f} requests/s offered: {rate:.2f}/s finished, {rate / usual:.0%} of "
            f"the usual rate; {len(waits):,} refused, typically in {median(waits) * 1000:.0f} ms"
        )


if __name__ == "__main__":
    for part in (pauses, restart, overload):
        if sys.argv[1:] in ([], [part.__name__]):
            random.seed(1)
            with tempfile.TemporaryDirectory() as data_folder:
                asyncio.run(part(data_folder))
