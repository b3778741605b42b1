"""Cost, and growth at ten times the usual size: python -m benchmarks.scale

Starts a default `kvrelay serve` on free loopback ports, and stops it at the end.
"""

import asyncio
import os
import random
import tempfile
import time
from contextlib import suppress
from statistics import median
from typing import Any

import psutil

import kvrelay
from benchmarks.serving import KVRELAY, free_port, random_prompt, running
from common.cluster import index
from common.cluster.load import WorkerLoad
from common.cluster.placement import Prompt, choose_decode, choose_prefill

_BLOCKS_OF_A_PROMPT = 128


async def _wait_until_ready(client: kvrelay.AsyncClient) -> None:
    async with asyncio.timeout(300):
        while True:
            with suppress(kvrelay.UnavailableError):
                states = [worker["state"] for worker in (await client.status())["workers"]]
                if states == ["ready"] * 4:
                    return
            await asyncio.sleep(0.1)


async def _memory(client: kvrelay.AsyncClient, family: list[psutil.Process]) -> str:
    workers: list[dict[str, Any]] = (await client.status())["workers"]
    kv = sum(worker["kv_bytes_total"] for worker in workers)
    resident = sum(process.memory_full_info().pss for process in family)
    return f"{(resident - kv) / 1e6:.0f} MB (PSS) beyond {kv / 1e6:.0f} MB of KV budgets"


async def _idle_share(family: list[psutil.Process], seconds: float = 15) -> float:
    before = sum(sum(process.cpu_times()[:2]) for process in family)
    await asyncio.sleep(seconds)
    return (sum(sum(process.cpu_times()[:2]) for process in family) - before) / seconds


async def _cluster(folder: str) -> None:
    port, began = free_port(), time.perf_counter()
    flags = ("--port", free_port(), "--grpc-port", port, "--data-dir", folder)
    with running(*KVRELAY, "serve", *flags) as process:
        async with kvrelay.AsyncClient(f"127.0.0.1:{port}") as client:
            await _wait_until_ready(client)
            print(f"ready in {time.perf_counter() - began:.1f} s")
            serve = psutil.Process(process.pid)
            family = [serve, *serve.children(recursive=True)]
            await asyncio.sleep(2)
            print(f"idle: {await _idle_share(family):.1%} of a core")
            print(f"idle: {await _memory(client, family)}")
            for streams, prompt, tokens in ((16, 80, 64), (160, 80, 64), (1, 800, 1), (1, 8000, 1)):
                began = time.perf_counter()
                replies = await asyncio.gather(
                    *(
                        client.generate(random_prompt(prompt), max_tokens=tokens, ignore_eos=True)
                        for _ in range(streams)
                    )
                )
                seconds = time.perf_counter() - began
                fallbacks = sum(reply.trace.fallbacks for reply in replies)
                print(
                    f"{streams} x {prompt} in, {tokens} out: {seconds:.2f} s, {fallbacks} "
                    f"fallbacks, {await _memory(client, family)}"
                )


async def _index(folder: str, workers: int, blocks: int) -> None:
    port = free_port()
    with running(
        "redis-server", "--port", port, "--bind", "127.0.0.1", "--dir", folder, "--save", ""
    ):
        await asyncio.sleep(0.5)
        server = index.Index(f"redis://127.0.0.1:{port}")
        redis = (connection := await server.connect()).redis
        ids = [f"worker-{number}" for number in range(workers)]
        # The worst case: every worker has part of this prompt.
        prompt = [os.urandom(16) for _ in range(_BLOCKS_OF_A_PROMPT)]
        for worker_id in ids:
            others = [os.urandom(16) for _ in range(blocks // workers)]
            await redis.sadd(connection.key("blocks", worker_id), *prompt[:100], *others)
        reader, lookups, choices = index.IndexReader(server), [], []
        for _ in range(100):
            began = time.perf_counter()
            lengths = await reader.prefix_lengths(ids, prompt)
            found = time.perf_counter()
            seen = [WorkerLoad(16 * length, random.randrange(9)) for length in lengths]
            choose_prefill(seen, Prompt(2048))
            choose_decode(seen, Prompt(2048, 2047))
            lookups.append(found - began)
            choices.append(time.perf_counter() - found)
        used = (await redis.info("memory"))["used_memory"]
        await server.disconnect()
    print(
        f"{workers} workers, {blocks:,} blocks: look-up {median(lookups) * 1000:.2f} ms, choice "
        f"{median(choices) * 1000:.2f} ms, Redis {used / 1e6:.0f} MB"
    )


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        await _cluster(folder)
        for workers, blocks in ((20, 100_000), (20, 1_000_000), (200, 1_000_000)):
            await _index(folder, workers, blocks)


if __name__ == "__main__":
    asyncio.run(main())
