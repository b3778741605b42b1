"""What `kvrelay update` costs: python -m benchmarks.updates [MODEL] [FLAG OF `serve` ...]

MODEL must be one model.safetensors. Each update is to a copy that no process has seen. One worker's
load time is from its launch to `ready`, on such a copy too, and is measured between the updates.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, pairwise
from pathlib import Path

import grpc
import psutil

import kvrelay
from benchmarks.serving import KVRELAY, free_port, running, serving
from common.machine.sizes import format_size
from common.model.lookup import find_model
from kvrelay.v1.cluster_pb2 import WatchRequest
from kvrelay.v1.cluster_pb2_grpc import WorkerStub

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_KV_MEMORY = "--kv-cache-memory=512MiB"
# Less than a block, or the store's memory would count as a worker's as it filled.
_PROMPT = list(range(8))
_QUIET_SECONDS = 4.0  # of a stream, before each update
_RETIRED_SECONDS = 12.0  # by when the last old version has gone

Span = tuple[float, float]


class _Checkpoints:
    """Makes checkpoints as a trainer would: each in a new folder, with the one before deleted."""

    def __init__(self, model: Path, root: Path) -> None:
        self._model, self._root, self._numbers = model, root, count(1)

    def next(self) -> Path:
        number = next(self._numbers)
        shutil.rmtree(self._root / f"step-{number - 1}", ignore_errors=True)
        folder = Path(shutil.copytree(self._model, self._root / f"step-{number}"))
        with (folder / "model.safetensors").open("r+b") as file:
            for place in range(16):  # the lowest bits of the last weights spell its number
                file.seek(-4 * (place + 1), os.SEEK_END)
                lowest = file.read(1)[0]
                file.seek(-1, os.SEEK_CUR)
                file.write(bytes([lowest ^ number >> place & 1]))
            os.fsync(file.fileno())
        return folder


def _load_seconds(folder: Path) -> float:
    port, began = free_port(), time.perf_counter()
    options = [("grpc.initial_reconnect_backoff_ms", 20), ("grpc.max_reconnect_backoff_ms", 20)]
    with (
        tempfile.TemporaryDirectory() as cache,
        running(*KVRELAY, "decode", folder, _KV_MEMORY, "--grpc-port", port, "--cache-dir", cache),
        grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel,
    ):
        for watched in WorkerStub(channel).Watch(WatchRequest(), wait_for_ready=True, timeout=600):
            if watched.status.state == "ready":
                return time.perf_counter() - began
    raise RuntimeError("the worker did not start")


def _update(client: kvrelay.Client, folder: Path) -> Span:
    before, began = client.generate(_PROMPT, max_tokens=1), time.perf_counter()
    client.update_weights(folder)
    ended, after = time.perf_counter(), client.generate(_PROMPT, max_tokens=1)
    assert after.system_fingerprint != before.system_fingerprint
    assert not after.trace.fallbacks, after.trace
    return began, ended


def _token_times(client: kvrelay.Client, stop: threading.Event) -> list[float]:
    times = []
    with closing(client.stream(_PROMPT, max_tokens=2000, ignore_eos=True)) as chunks:
        for _ in chunks:
            times.append(time.perf_counter())
            if stop.is_set():
                return times
    raise RuntimeError("the stream ended before the update")


def _update_beside_a_stream(client: kvrelay.Client, folder: Path) -> tuple[Span, list[float]]:
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(_token_times, client, stop)
        try:
            time.sleep(_QUIET_SECONDS)
            before, began = client.status()["models"][0]["weights"], time.perf_counter()
            client.update_weights(folder)
            ended = time.perf_counter()
            assert client.status()["models"][0]["weights"] != before
        finally:
            stop.set()
    return (began, ended), streaming.result()


def _measure_times(client: kvrelay.Client, checkpoints: _Checkpoints, rounds: int) -> None:
    loads, idle, busy, usual, during = ([] for _ in range(5))  # type: ignore[var-annotated]
    for _ in range(rounds):
        loads.append(_load_seconds(checkpoints.next()))
        began, ended = _update(client, checkpoints.next())
        idle.append(ended - began)
        (began, ended), times = _update_beside_a_stream(client, checkpoints.next())
        busy.append(ended - began)
        for start, end in pairwise(times):
            (during if end > began else usual).append(1000 * (end - start))
    load = statistics.median(loads)
    print(f"| one worker's load time | {load:.2f} s |")
    for when, seconds in (("on an idle cluster", idle), ("beside a stream", busy)):
        median = statistics.median(seconds)
        print(
            f"| an update {when} | {median:.2f} s, {median / load:.2f} times that; at most "
            f"{max(seconds):.2f} s |"
        )
    p99 = statistics.quantiles(usual, n=100, method="inclusive")[-1]
    print(
        f"| the stream's longest gap meanwhile | {max(during):.1f} ms, {max(during) / p99:.1f} "
        f"times its usual p99 of {p99:.1f} ms; the median gap goes from "
        f"{statistics.median(usual):.1f} to {statistics.median(during):.1f} ms |"
    )


def _usage(client: kvrelay.Client, cache: Path) -> str:
    time.sleep(_RETIRED_SECONDS)
    processes = {own["role"]: psutil.Process(own["pid"]) for own in client.status()["workers"]}
    memory = ", ".join(
        f"{role} {own.memory_info().rss >> 20:,} MiB" for role, own in processes.items()
    )
    descriptors = sum(own.num_fds() for own in processes.values())
    threads = sum(own.num_threads() for own in processes.values())
    sizes = [path.stat().st_size for path in cache.rglob("*") if path.is_file()]
    return (
        f"{memory}; {descriptors} descriptors, {threads} threads; {len(sizes)} files of "
        f"{format_size(sum(sizes))} in the cache"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=_MODEL)
    parser.add_argument("--rounds", type=int, default=5, help="of timings")
    parser.add_argument("--updates", type=int, default=50, help="for memory and disk")
    asked, flags = parser.parse_known_args()
    model = find_model(asked.model, None, weights=True).folder
    with tempfile.TemporaryDirectory() as root:
        checkpoints, cache = _Checkpoints(model, Path(root)), Path(root, "cache")
        options = (_KV_MEMORY, "--store-memory=256MiB", "--cache-dir", cache, *flags)
        with serving(asked.model, *options, "--allowed-model-paths", root) as client:
            print("| measure | result |")
            if asked.rounds:
                _measure_times(client, checkpoints, asked.rounds)
            for done in range(1, asked.updates + 1):
                _update(client, checkpoints.next())
                if done in (2, asked.updates):
                    print(f"| after {done} updates | {_usage(client, cache)} |")


if __name__ == "__main__":
    main()
