"""Real servers on the card: a reply is the same alone, batched, cached, split and after a kill."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import kvrelay
from benchmarks.gpu.sizes import Size
from benchmarks.serving import KVRELAY, free_port, running, serving, wait_for_processes
from common.kv.blocks import BLOCK_TOKENS

_TRIES = 3
_SAMPLED: dict[str, Any] = {"temperature": 0.9, "top_p": 0.95, "logprobs": 3, "ignore_eos": True}


def _workers(client: kvrelay.Client, role: str) -> list[dict[str, Any]]:
    return [worker for worker in client.status()["workers"] if worker["role"] == role]


@contextmanager
def _colocated(folder: Path, cluster: kvrelay.Client) -> Iterator[kvrelay.Client]:
    """A second router, which knows only one of the cluster's decode workers."""
    ports = ("--port", free_port(), "--grpc-port", port := free_port())
    peers = ("--peers", _workers(cluster, "decode")[0]["address"])
    with (
        running(*KVRELAY, "router", folder, *ports, *peers) as router,
        kvrelay.Client(f"127.0.0.1:{port}") as client,
    ):
        wait_for_processes(client, 2, router)
        yield client


class Comparison:
    def __init__(self, size: Size) -> None:
        lengths = (1, 17, size.question, size.long_prompt // 8 + 9, size.long_prompt // 2)
        self._prompts = [size.prompt(length) for length in lengths]
        self._options: dict[str, Any] = _SAMPLED | {"max_tokens": size.reply, "seed": 7}
        self._size, self.has_failed = size, False

    def _ask(self, client: kvrelay.Client, salt: str, *, company: int = 0) -> list[kvrelay.Reply]:
        """Sends the prompts one by one, or with `company` all at once among that many others."""
        others = [self._size.prompt(self._size.question) for _ in range(company)]
        with ThreadPoolExecutor(len(self._prompts) + company if company else 1) as pool:
            asked = (
                pool.submit(client.generate, prompt, cache_salt=salt, **self._options)
                for prompt in others + self._prompts
            )
            return [future.result() for future in list(asked)][company:]

    def _compare(self, way: str, replies: list[kvrelay.Reply], was_that_way: bool) -> None:
        pairs = zip(reversed(replies), reversed(self._expected), strict=False)
        same = sum(
            reply.reproducible and reply.logprobs == usual.logprobs for reply, usual in pairs
        )
        problem = "" if was_that_way else f", but they were not {way}: {replies[-1].trace}"
        print(f"| {way} | {same} of {len(replies)}{problem} |")
        self.has_failed |= same < len(replies) or not was_that_way

    def on_one_worker(self, client: kvrelay.Client) -> None:
        self._expected = self._ask(client, "alone")
        reseeded: dict[str, Any] = self._options | {"seed": 8}
        other = client.generate(self._prompts[-1], **reseeded)
        assert other.logprobs != self._expected[-1].logprobs, "the comparison cannot fail"
        print("| replies | with the tokens and logprobs that they have alone |\n| --- | --- |")
        batched = self._ask(client, "batched", company=self._size.users)
        self._compare("batched", batched, not any(reply.usage.cached_tokens for reply in batched))
        cached = self._ask(client, "alone")
        self._compare(
            "cached", cached, [reply.usage.cached_tokens for reply in cached] == self._reused
        )

    @property
    def _reused(self) -> list[int]:
        return [(len(prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS for prompt in self._prompts]

    def split(self, client: kvrelay.Client) -> None:
        replies = self._ask(client, "split")
        was_split = [reply.trace.pulled_tokens for reply in replies] == self._reused
        self._compare("split", replies, was_split and not any(r.trace.fallbacks for r in replies))

    def after_a_kill(self, client: kvrelay.Client) -> None:
        chunks = client.stream(self._prompts[-1], cache_salt="killed", **self._options)
        next(chunks)
        busiest = max(_workers(client, "decode"), key=lambda worker: worker["active_requests"])
        os.kill(busiest["pid"], signal.SIGKILL)
        *_, last = chunks
        assert last.reply
        self._compare("resumed after a kill", [last.reply], bool(last.reply.trace.resumes))


def _speed(client: kvrelay.Client, size: Size) -> str:
    def times(prompt: int, reply: int) -> list[float]:
        began = time.perf_counter()
        chunks = client.stream(
            size.prompt(prompt), max_tokens=reply, temperature=0, ignore_eos=True
        )
        return [time.perf_counter() - began for _ in chunks]

    def first_tokens(prompt: int) -> str:
        coldest, *later = (1000 * times(prompt, 1)[0] for _ in range(1 + _TRIES))
        return (
            f"{median(later):,.0f} ms after a prompt of {prompt:,} ({coldest:,.0f} the first time)"
        )

    short, long = first_tokens(size.question), first_tokens(size.long_prompt)
    first, *_, last = times(size.question, size.reply)
    return (
        f"Through the router and the store, one user gets {(size.reply - 1) / (last - first):,.0f} "
        f"tokens a second. The first comes {short}, and {long}."
    )


def run(folder: Path, size: Size) -> None:
    flags = ["--backend=cuda", "--decode-workers=2", "--min-prefill-tokens=1", "--redis-url=none"]
    flags += [f"--cache-dir={folder / 'cache'}", f"--max-num-seqs={2 * size.users}"]
    flags += [f"--max-num-batched-tokens={size.step_tokens}"]
    if size.device == "cpu":
        flags += ["--cuda-on-cpu", "--kv-cache-memory=1MiB", "--store-memory=64MiB"]
    comparison = Comparison(size)
    with serving(folder, *flags, processes=5, log=sys.stderr) as cluster:
        with _colocated(folder, cluster) as one_worker:
            comparison.on_one_worker(one_worker)
        speed = _speed(cluster, size)
        comparison.split(cluster)
        comparison.after_a_kill(cluster)
    print(f"\n{speed}")
    sys.exit(comparison.has_failed)
