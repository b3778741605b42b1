"""What one large request costs a router: python -m benchmarks.large_requests [PART OF A NAME]...

The model is the default one, with its context set to 131,072. Each request goes to a new router,
whose memory is capped at the chart's 2 GiB, while /health is asked for without a pause. Linux only.

`wall` and `CPU` are until the answer, and CPU is the router's. `memory` is its peak above idle.
`stall` is the longest wait for /health. `stall CPU` is the most CPU that the router used during one
such wait, which a busy machine changes little.
"""

import json
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from http.client import HTTPConnection
from pathlib import Path

import grpc
import psutil

import kvrelay
from benchmarks.serving import KVRELAY, free_port, running, wait_for_processes
from common.model.lookup import find_model
from kvrelay.v1 import inference_pb2 as pb

_MODEL, _CONTEXT, _VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 131_072, 49_152
_CAP_BYTES = 2 << 30
# With one such character in a text, Python needs four bytes for every character.
_EMOJI = "\U0001f680"
_HOST = "127.0.0.1"
_COMPLETIONS, _CHAT, _GRPC = "/v1/completions", "/v1/chat/completions", "gRPC"


@cache
def _log_lines() -> str:
    number = random.Random(0).randrange
    lines = (
        f"2025-03-{number(1, 29):02} {number(24):02}:{number(60):02}:{number(60):02} INFO "
        f"worker-{number(64)} GET /api/items/{number(1 << 32):x} status=200 took {number(900)} ms\n"
        for _ in range(140_000)
    )
    return "".join(lines)[:10_000_000]


def _body(**fields: object) -> bytes:
    return json.dumps({"max_tokens": 1} | fields, separators=(",", ":")).encode()


def _chat(start: str = "") -> list[dict[str, str]]:
    return [{"role": "user", "content": start + _log_lines()}]


def _message(**fields: object) -> bytes:
    return pb.GenerateRequest(**fields).SerializeToString()  # type: ignore[arg-type]


def _bias() -> dict[int, float]:
    return dict.fromkeys(range(_VOCABULARY), 0.5)


# The route, what is sent, and how many copies at once.
_CASES: dict[str, tuple[str, Callable[[], bytes], int]] = {
    "10 MB of logs": (_COMPLETIONS, lambda: _body(prompt=_log_lines()), 1),
    "10 MB of logs, chat": (_CHAT, lambda: _body(messages=_chat()), 1),
    "10 MB of logs, gRPC": (_GRPC, lambda: _message(prompt=_log_lines()), 1),
    "10 MB of logs, gRPC chat": (_GRPC, lambda: _message(messages=_chat()), 1),
    "10 MB of logs, truncated": (
        _COMPLETIONS,
        lambda: _body(prompt=_log_lines(), truncate_prompt_tokens=16),
        1,
    ),
    "10 MB with an emoji, chat": (_CHAT, lambda: _body(messages=_chat(_EMOJI)), 1),
    "32 such chats at once": (_CHAT, lambda: _body(messages=_chat(_EMOJI)), 32),
    "32 such chats at once, gRPC": (_GRPC, lambda: _message(messages=_chat(_EMOJI)), 32),
    "1 MB with no break": (_COMPLETIONS, lambda: _body(prompt="xq" * 500_000), 1),
    "logit_bias, 64 prompts": (
        _COMPLETIONS,
        lambda: _body(prompt=["Hi"] * 64, logit_bias=_bias()),
        1,
    ),
    "logit_bias, 64 choices": (
        _COMPLETIONS,
        lambda: _body(prompt="Hi", n=64, logit_bias=_bias()),
        1,
    ),
    "30 MB of empty lists": (_COMPLETIONS, lambda: _body(prompt=[[]] * 10_000_000), 1),
    "30 MB of stop strings": (_COMPLETIONS, lambda: _body(prompt="Hi", stop=["a"] * 7_000_000), 1),
    "30 MB of metadata": (
        _COMPLETIONS,
        lambda: _body(prompt="Hi", metadata=dict.fromkeys(range(2_500_000), 0)),
        1,
    ),
    "30 MB of empty messages, gRPC": (_GRPC, lambda: _message(messages=[{}]) * 15_000_000, 1),
    "most token ids allowed": (_COMPLETIONS, lambda: _body(prompt=[1000] * 1_199_000), 1),
    "most keys allowed": (
        _COMPLETIONS,
        lambda: _body(prompt="Hi", logit_bias=dict.fromkeys(range(299_000), 0.5)),
        1,
    ),
}


def _long_model(folder: Path) -> None:
    files = find_model(_MODEL, None, weights=True)
    for file in files.folder.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file)
    config = files.json("config.json") | {"max_position_embeddings": _CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))


def _send(route: str, data: bytes, port: int, grpc_port: int) -> str:
    if route == _GRPC:
        with grpc.insecure_channel(f"{_HOST}:{grpc_port}") as channel:
            generate: grpc.UnaryStreamMultiCallable[bytes, bytes]
            generate = channel.unary_stream("/kvrelay.v1.Inference/Generate")
            try:
                list(generate(data, timeout=300))
            except grpc.RpcError as error:
                return error.code().name
            return "OK"
    with closing(HTTPConnection(_HOST, port, timeout=300)) as connection:
        try:
            connection.request("POST", route, data)
            return str(connection.getresponse().status)
        except OSError as error:
            return type(error).__name__


class _Gauge:
    """A process's CPU time and memory, and its slowest answers to /health."""

    def __init__(self, pid: int, port: int) -> None:
        self._folder, self._port, self._process = Path(f"/proc/{pid}"), port, psutil.Process(pid)
        self.stall = self.stall_cpu = self.cpu = self.mib = 0.0

    def _cpu_seconds(self) -> float:
        return sum(self._process.cpu_times()[:2])

    def _peak_mib(self) -> float:
        _, _, rest = (self._folder / "status").read_text().partition("VmHWM:")
        return int(rest.split()[0]) / 1024

    def _probe(self, done: threading.Event) -> None:
        (self._folder / "clear_refs").write_text("5")  # forgets the peak so far
        idle_mib, idle_cpu = self._peak_mib(), self._cpu_seconds()
        # The figures so far stand if the router dies.
        with closing(HTTPConnection(_HOST, self._port)) as link, suppress(OSError, IndexError):
            is_last = False
            while not is_last:
                is_last = done.wait(0.01)
                began, cpu = time.perf_counter(), self._cpu_seconds()
                link.request("GET", "/health")
                link.getresponse().read()
                self.stall = max(self.stall, time.perf_counter() - began)
                self.stall_cpu = max(self.stall_cpu, self._cpu_seconds() - cpu)
                self.cpu, self.mib = self._cpu_seconds() - idle_cpu, self._peak_mib() - idle_mib

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ThreadPoolExecutor(1) as pool:
            probing = pool.submit(self._probe, done := threading.Event())
            time.sleep(0.1)
            try:
                yield
            finally:
                done.set()
            probing.result()


def _measure(name: str, model: str, peer: str) -> None:
    (route, make, copies), port, grpc_port = _CASES[name], free_port(), free_port()
    flags = ("--port", port, "--grpc-port", grpc_port, "--peers", peer, "--drain-delay=0")
    with (
        running(*KVRELAY, "router", model, *flags) as router,
        kvrelay.Client(f"{_HOST}:{grpc_port}") as client,
        ThreadPoolExecutor(copies) as pool,
    ):
        psutil.Process(router.pid).rlimit(psutil.RLIMIT_DATA, (_CAP_BYTES, _CAP_BYTES))
        send = partial(_send, route, port=port, grpc_port=grpc_port)
        data = make()
        wait_for_processes(client, 2, router)
        client.generate([{"role": "user", "content": "Hi"}], max_tokens=1)
        with (gauge := _Gauge(router.pid, port)).watching():
            began = time.perf_counter()
            answers = set(pool.map(send, [data] * copies))
            wall = time.perf_counter() - began
        answer = "/".join(sorted(answers)) if router.poll() is None else "the router died"
    print(
        f"| {name} | {answer} | {wall:.2f} s | {gauge.cpu:.2f} s | {gauge.mib:.0f} MiB "
        f"| {gauge.stall * 1000:.0f} ms | {gauge.stall_cpu * 1000:.0f} ms |",
        flush=True,
    )


def main() -> None:
    names = [name for name in _CASES if any(part in name for part in sys.argv[1:] or [""])]
    print("| request | answer | wall | CPU | memory | stall | stall CPU |\n" + "| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as model:
        _long_model(Path(model))
        port = free_port()
        with running(*KVRELAY, "decode", model, "--grpc-port", port, "--kv-cache-memory=256MiB"):
            for name in names:
                _measure(name, model, f"{_HOST}:{port}")


if __name__ == "__main__":
    main()
