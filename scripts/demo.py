"""Starts a cluster, streams an answer, shows its way through the cluster, and stops."""

import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from redis import Redis

HOST = "127.0.0.1"
KVRELAY = [sys.executable, "-P", "-m", "kvrelay_cli"]
# The question is long enough for the router to send it to a prefill worker.
QUESTION = (
    "The coast north of the harbour is all cliffs and reefs, and in winter the fog can lie on it "
    "for days. Most families in the village live by fishing. Their boats are small, and few of "
    "them carry radar, so after dark the crews steer by the lights on shore, as their grandparents "
    "did. The only safe way in is a narrow channel between two banks of sand, and it can be found "
    "at night only by keeping the lighthouse straight ahead.\n\n"
    "That lighthouse stands on a rock two miles off the coast. Its keeper, Marta, has lived there "
    "for eleven years. Every evening she climbs the ninety steps, cleans the great lens and "
    "lights the lamp. One winter night a storm cut the power, and a fishing boat with five people "
    "aboard was still at sea. Marta carried an old oil lantern up the stairs and turned the lens "
    "by hand until dawn. The boat followed her light and reached the harbour safely.\n\n"
    "What did Marta do when the power failed, and why did it matter?"
)


def heading(text: str) -> None:
    print(f"\n== {text}\n", flush=True)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [bound.getsockname()[1] for bound in sockets]


@contextmanager
def running(log: Path, *command: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command with its output in `log`, where it cannot interrupt the streamed answer."""
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.terminate()


def is_ready(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=1)
    try:
        connection.request("GET", "/ready")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def show_start(serve: subprocess.Popen[bytes], log: Path, port: int) -> None:
    with log.open(errors="replace") as lines:
        ready = ended = False
        while not (ready or ended):
            ready, ended = is_ready(port), serve.poll() is not None
            time.sleep(0.2)
            print(lines.read(), end="", flush=True)
    if ended:
        sys.exit(1)  # the log printed above says why `serve` ended


def show_index(port: int) -> None:
    with Redis(HOST, port, protocol=2) as redis:
        for key in sorted(name.decode() for name in redis.scan_iter()):
            kind = key.split(":")[2]
            if kind == "blocks":
                print(f"{key:<38} {redis.scard(key)} block hashes")
            elif kind == "worker":
                values = redis.hmget(key, ["state", "address"])
                state, address = (v.decode() if isinstance(v, bytes) else v for v in values)
                print(f"{key:<38} {state} at {address}")


def main() -> None:
    heading("kvrelay download")
    subprocess.run([*KVRELAY, "download"], check=True)
    port, grpc_port, redis_port = free_ports(3)
    target = ["--target", f"{HOST}:{grpc_port}"]
    redis_server = shutil.which("redis-server") or shutil.which("valkey-server")
    with tempfile.TemporaryDirectory(prefix="kvrelay-demo-") as folder, ExitStack() as processes:
        heading("Starting a router, a prefill worker, a store and a decode worker")
        flags = ["--port", str(port), "--grpc-port", str(grpc_port), "--data-dir", folder]
        if redis_server:
            options = ["--bind", HOST, "--port", str(redis_port), "--save", "", "--dir", folder]
            processes.enter_context(running(Path(folder, "redis.log"), redis_server, *options))
            flags += ["--redis-url", f"redis://{HOST}:{redis_port}"]
        log = Path(folder, "serve.log")
        show_start(processes.enter_context(running(log, *KVRELAY, "serve", *flags)), log, port)

        heading("The question")
        print(QUESTION)
        heading("kvrelay generate --chat --verbose")
        choices = ["--chat", "--verbose", "--temperature", "0", "--max-tokens", "120"]
        subprocess.run([*KVRELAY, "generate", QUESTION, *choices, *target], check=True)
        heading("kvrelay status")
        subprocess.run([*KVRELAY, "status", *target], check=True)
        if redis_server:
            heading("What Redis holds")
            show_index(redis_port)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
