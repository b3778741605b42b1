"""What two-batch overlap gains over a slow link: python -m benchmarks.overlap [MODEL]

Needs Linux, root and iproute2. A prefill worker's two shards run on a core each, in two network
namespaces that this makes and removes. Their activations cross a slowed link, and KV a fast one.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

import kvrelay
from benchmarks.serving import (
    KVRELAY,
    first_token_seconds,
    random_prompt,
    running,
    wait_for_processes,
)
from common.cluster.settings import DEFAULT_MODEL
from common.model.lookup import find_model

_SLOW, _FAST = "192.0.2.", "198.51.100."  # the near end is 1, and the far end 2
_MEGABITS = (10_000, 200, 40, 10)
_LENGTHS = (64, 256, 1024, 2048)


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def _namespaces(near: str, far: str) -> Iterator[None]:
    with ExitStack() as stack:
        for name in (near, far):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
            _run(f"ip -n {name} link set lo up")
        for link, network in (("slow", _SLOW), ("fast", _FAST)):
            _run(f"ip -n {near} link add name {link} type veth peer name {link} netns {far}")
            for end, name in enumerate((near, far), 1):
                _run(f"ip -n {name} address add {network}{end}/24 dev {link}")
                _run(f"ip -n {name} link set dev {link} up")
        yield


@contextmanager
def _cluster(model: str, far: str, port: int, overlap: int) -> Iterator[kvrelay.Client]:
    store, prefill, decode = f"{_FAST}1:{port + 1}", f"{_SLOW}1:{port + 2}", f"127.0.0.1:{port + 3}"
    cores, memory = sorted(os.sched_getaffinity(0)), "--kv-cache-memory=256MiB"
    shard = [
        model,
        memory,
        "--threads=1",
        "--pipeline-parallel-size=2",
        f"--overlap-tokens={overlap}",
    ]

    def service(role: str, address: str) -> list[str]:
        host, number = address.split(":")
        return [*KVRELAY, role, f"--host={host}", f"--grpc-port={number}", "--insecure"]

    commands = [
        [*service("store", store), "--store-memory=256MiB", "--store-disk=0"],
        [*service("decode", decode), model, memory],
        ["taskset", "-c", str(cores[0]), *service("prefill", prefill), *shard],
        [
            *("ip", "netns", "exec", far, "taskset", "-c", str(cores[1])),
            *service("prefill", f"{_SLOW}2:{port}"),
            *(*shard, "--rank=1", f"--group-address={prefill}"),
        ],
        [
            *service("router", f"127.0.0.1:{port}"),
            *(model, f"--port={port + 4}", f"--peers={store},{prefill},{decode}"),
            *("--min-prefill-tokens=1", "--drain-delay=0"),
        ],
    ]
    with ExitStack() as stack:
        started = [stack.enter_context(running(*command)) for command in commands]
        client = stack.enter_context(kvrelay.Client(f"127.0.0.1:{port}"))
        wait_for_processes(client, 4, *started)
        yield client


def _measure(model: str, far: str) -> None:
    print("| link, Mbit/s |", " | ".join(f"{length:,} tokens" for length in _LENGTHS), "|")
    with _cluster(model, far, 9000, 0) as whole, _cluster(model, far, 9010, 2) as overlapped:
        for rate in _MEGABITS:
            _run(f"tc -n {far} qdisc replace dev slow root tbf rate {rate}mbit burst 16k limit 16m")
            cells = []
            for length in _LENGTHS:
                prompts = [random_prompt(length + 1) for _ in range(3)]
                runs = [
                    [first_token_seconds(client, p) for client in (whole, overlapped)]
                    for p in prompts
                ]
                off, on = map(median, zip(*runs, strict=True))
                cells.append(f"{off:.2f} to {on:.2f} s, {off / on:.2f}")
            print(f"| {rate:,} |", " | ".join(cells), "|", flush=True)


def main(model: str = DEFAULT_MODEL, far: str = "") -> None:
    if far:
        return _measure(model, far)
    folder = find_model(model, None, weights=True).folder  # the namespaces reach no hub
    near, far = (f"kvrelay-{os.getpid()}-{end}" for end in ("near", "far"))
    with _namespaces(near, far):
        again = [sys.executable, "-m", "benchmarks.overlap", str(folder), far]
        subprocess.run(["ip", "netns", "exec", near, *again], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
