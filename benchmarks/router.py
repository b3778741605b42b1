"""What a token costs the router and a decode worker: python -m benchmarks.router [PYTHON ...]

Streams run on a tiny model, so that little but kvrelay's own Python is measured. Each PYTHON is the
interpreter of another installation, which takes turns with this one.

The worker sleeps in each step, as if it waited for a GPU. That lets the router keep up, so that it
gets one token for each stream at a time. With --step-ms 0, tokens pile up and cost less each.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import grpc
import orjson
import psutil

import kvrelay
from benchmarks.serving import free_port, running, wait_for_processes
from kvrelay.v1 import inference_pb2 as pb

_HOST = "127.0.0.1"
_SAVE_MODEL = """
import sys
from tests.tiny_models import save_tiny_llama
save_tiny_llama(sys.argv[1])
"""
_PACED_KVRELAY = """
import runpy, sys, time
from common.worker.loading import Decoder  # every release has it here
seconds, sample = float(sys.argv.pop(1)) / 1000, Decoder.sample
Decoder.sample = lambda *arguments: (time.sleep(seconds), sample(*arguments))[1]
runpy.run_module("kvrelay_cli", run_name="__main__")
"""
_PROMPT = "Tell me a story."
_SHORT_REQUEST_ROUNDS = 20


@dataclass(frozen=True)
class _Cluster:
    port: int
    grpc_port: int
    router: psutil.Process
    worker: psutil.Process

    def cpu_seconds(self) -> tuple[float, float, float]:
        """Of the router, of the worker, and of the worker's event loop alone."""
        (loop,) = [thread for thread in self.worker.threads() if thread.id == self.worker.pid]
        router, worker = (sum(own.cpu_times()[:2]) for own in (self.router, self.worker))
        return router, worker, loop.user_time + loop.system_time


@contextmanager
def _cluster(python: str, model: str, streams: int, step_ms: float) -> Iterator[_Cluster]:
    port, grpc_port, worker_port = free_port(), free_port(), free_port()
    with (
        running(
            *(python, "-P", "-c", _PACED_KVRELAY, step_ms, "decode", model, "--threads=1"),
            *(
                f"--grpc-port={worker_port}",
                f"--max-num-seqs={streams}",
                "--kv-cache-memory=256MiB",
            ),
            f"--cache-dir={model}/cache",
        ) as worker,
        running(
            *(python, "-P", "-m", "kvrelay_cli", "router", model, f"--peers={_HOST}:{worker_port}"),
            *(f"--port={port}", f"--grpc-port={grpc_port}", f"--max-queued-requests={streams}"),
            "--queue-timeout=600",
        ) as router,
        kvrelay.Client(f"{_HOST}:{grpc_port}") as client,
    ):
        wait_for_processes(client, 2, worker, router)
        yield _Cluster(port, grpc_port, psutil.Process(router.pid), psutil.Process(worker.pid))


async def _over_http(route: str, prompt: dict[str, object], cluster: _Cluster, tokens: int) -> None:
    """Reads the bytes without parsing them, so that the client leaves the cores to the others."""
    options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 1, "stream": True}
    body = orjson.dumps(prompt | options)
    reader, writer = await asyncio.open_connection(_HOST, cluster.port)
    head = f"POST {route} HTTP/1.1\r\nhost: {_HOST}\r\nconnection: close\r\n"
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
    reply = await reader.read()
    writer.close()
    assert reply.count(b'"finish_reason":') == tokens, reply[-500:]


async def _over_grpc(cluster: _Cluster, tokens: int) -> None:
    sampling = pb.Sampling(max_tokens=tokens, ignore_eos=True, temperature=1)
    request = pb.GenerateRequest(prompt=_PROMPT, sampling=sampling).SerializeToString()
    async with grpc.aio.insecure_channel(f"{_HOST}:{cluster.grpc_port}") as channel:
        generate: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        generate = channel.unary_stream("/kvrelay.v1.Inference/Generate")
        assert len([message async for message in generate(request)]) == 1 + tokens


_Client = Callable[[_Cluster, int], Awaitable[None]]
_CLIENTS: dict[str, _Client] = {
    "completions": partial(_over_http, "/v1/completions", {"prompt": _PROMPT}),
    "chat": partial(
        _over_http, "/v1/chat/completions", {"messages": [{"role": "user", "content": _PROMPT}]}
    ),
    "grpc": _over_grpc,
}


async def _measure(
    cluster: _Cluster, client: _Client, streams: int, tokens: int, rounds: int = 1
) -> list[float]:
    """Microseconds for each token: those of `cpu_seconds`, and then on the clock."""
    before = (*cluster.cpu_seconds(), time.perf_counter())
    for _ in range(rounds):
        await asyncio.gather(*(client(cluster, tokens) for _ in range(streams)))
    after = (*cluster.cpu_seconds(), time.perf_counter())
    count = rounds * streams * tokens
    return [(end - start) / count * 1e6 for start, end in zip(before, after, strict=True)]


def _report(name: str, python: str, runs: list[list[float]]) -> None:
    router, worker, loop, clock = (median(column) for column in zip(*runs, strict=True))
    each = ", ".join(f"{run[0]:.0f}" for run in runs)
    print(
        f"{name:12} router {1e6 / router:6,.0f} a CPU second ({each} us each); worker {worker:.0f} "
        f"us, {loop:.0f} of them in its event loop; {1e6 / clock:,.0f} a second; {python}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", metavar="PYTHON")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=200, help="in each reply")
    parser.add_argument("--step-ms", type=float, default=50, help="the worker's sleep in each step")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--clients", nargs="+", choices=_CLIENTS, default=list(_CLIENTS))
    options = parser.parse_args()
    runs = defaultdict[tuple[str, str], list[list[float]]](list)
    with tempfile.TemporaryDirectory() as model:
        with running(sys.executable, "-c", _SAVE_MODEL, model) as saving:
            saving.wait()
        assert Path(model, "config.json").exists(), "run this from the repository's root"
        for python in [sys.executable, *options.pythons] * options.runs:
            with _cluster(python, model, options.streams, options.step_ms) as cluster:
                for name in options.clients:
                    measure = partial(_measure, cluster, _CLIENTS[name])
                    asyncio.run(measure(8, 2))  # warms up
                    runs[name, python].append(asyncio.run(measure(options.streams, options.tokens)))
                # A reply of one token shows what a request itself costs.
                short = _measure(cluster, _CLIENTS["chat"], 8, 1, _SHORT_REQUEST_ROUNDS)
                runs["requests", python].append(asyncio.run(short))
    for (name, python), own in sorted(runs.items()):
        _report(name, python, own)


if __name__ == "__main__":
    main()
