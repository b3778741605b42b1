"""`make chaos`: python -m tests.chaos [--seed N] [--requests N] [--faults N] [--family NAME]

One store uses shm and the other grpc. With TEST_TRANSPORTS=NAME, both use that one.
"""

import argparse
import asyncio
import random
import shutil
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import tests.conftest  # noqa: F401  (sets up the environment before gRPC reads it)
from tests.chaos.faults import plan
from tests.chaos.run import run_chaos
from tests.cluster.harness import TRANSPORTS, Launcher
from tests.tiny_families import FAMILIES, save_long
from tests.tiny_models import save_tiny_llama


def main():
    parser = argparse.ArgumentParser(description="Replies under faults must equal their twins.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=1000, help="how many distinct ones")
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--family", choices=FAMILIES, help="of the tiny model; a Llama by default")
    arguments = parser.parse_args()
    if not (redis := shutil.which("redis-server")):
        sys.exit("redis-server is not on PATH; scripts/fetch-programs gets it")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the fleet is stopped
    folder, began = Path(tempfile.mkdtemp(prefix="kvrelay-chaos-")), time.monotonic()

    def say(text):
        print(f"{time.strftime('%H:%M:%S')} {time.monotonic() - began:4.0f} s  {text}", flush=True)

    say(f"seed {arguments.seed}; logs are in {folder}, and stay there if the run fails")
    faults = plan(arguments.faults, random.Random(arguments.seed))
    save = partial(save_long, arguments.family) if arguments.family else save_tiny_llama
    with Launcher(
        folder, folder / "packed", save(folder / "tiny"), ttft_target_ms=None
    ) as launcher:
        running = run_chaos(
            launcher, redis, arguments.requests, faults, arguments.seed, TRANSPORTS, say
        )
        most_seconds = 120 + arguments.requests + 10 * arguments.faults  # only to end a hang
        outcome = asyncio.run(asyncio.wait_for(running, most_seconds))
    say(f"done\n{outcome}")
    if outcome.problems:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
