"""Processes for a benchmark to measure, on free ports, stopped when it is done."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import kvrelay
from common.cluster.addresses import bind

KVRELAY = (sys.executable, "-m", "kvrelay_cli")


def free_port() -> int:
    with bind("127.0.0.1", 0, "port") as bound:
        return int(bound.getsockname()[1])


def random_prompt(length: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=length)


@contextmanager
def running(*command: object, log: IO[str] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    words, output = [str(word) for word in command], log or subprocess.DEVNULL
    with subprocess.Popen(words, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for_processes(
    client: kvrelay.Client, count: int, *started: subprocess.Popen[bytes]
) -> None:
    """Until the cluster has `count` ready processes. It gives up if one of `started` exits."""
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        for process in started:
            if (code := process.poll()) is not None:
                raise subprocess.CalledProcessError(code, process.args)
        with suppress(kvrelay.UnavailableError):
            if [worker["state"] for worker in client.status()["workers"]] == ["ready"] * count:
                return
        time.sleep(0.1)
    raise TimeoutError(f"{count} processes did not become ready")


@contextmanager
def serving(
    *arguments: object,
    processes: int = 4,
    port: int | None = None,
    log: IO[str] | None = None,
    command: Sequence[str] = KVRELAY,
) -> Iterator[kvrelay.Client]:
    """Runs `kvrelay serve`, and yields a client once all its `processes` are ready.

    The store has no disk tier unless `arguments` ask for one.
    """
    ports = ("--port", port or free_port(), "--grpc-port", grpc_port := free_port())
    with (
        tempfile.TemporaryDirectory() as folder,
        running(
            *command, "serve", "--store-disk=0", *arguments, *ports, "--data-dir", folder, log=log
        ) as serve,
        kvrelay.Client(f"127.0.0.1:{grpc_port}") as client,
    ):
        wait_for_processes(client, processes, serve)
        yield client


def status_of(client: kvrelay.Client, role: str) -> dict[str, Any]:
    (found,) = [worker for worker in client.status()["workers"] if worker["role"] == role]
    return dict(found)


def first_token_seconds(client: kvrelay.Client, prompt: kvrelay.Prompt) -> float:
    began = time.perf_counter()
    reply = client.generate(prompt, max_tokens=1)
    assert not reply.trace.fallbacks, reply.trace
    return time.perf_counter() - began
