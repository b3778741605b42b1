"""Real processes on loopback, and ways to look at them."""

import json
import os
import random
import secrets
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from itertools import count

import kvrelay

HOST = "127.0.0.1"
KVRELAY = (sys.executable, "-P", "-m", "kvrelay_cli")
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_CONTEXT = 131_072
TINY_BLOCK_BYTES = 6144
# A reply that lasts until its client leaves.
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}
SAMPLED = {"max_tokens": 24, "temperature": 0.9, "seed": 7, "logprobs": 3, "ignore_eos": True}
# Mooncake listens on every address, so only `make test-mooncake` runs it, in a network namespace.
_USUAL_TRANSPORTS = "shm grpc" if sys.platform == "linux" else "grpc"
TRANSPORTS = os.environ.get("TEST_TRANSPORTS", _USUAL_TRANSPORTS).split()
if "mooncake" in TRANSPORTS:
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-mooncake`"

# A port must stay free between `free_port` and the process that binds it. So the ports come from
# below the range that the system hands out, and each of pytest's N workers takes every Nth.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_FIRST_PORT = random.SystemRandom().randrange(12_000, 28_000) // _WORKERS * _WORKERS + _WORKER
_ports = count(_FIRST_PORT, _WORKERS)


def free_port():
    while True:
        with suppress(OSError), socket.create_server((HOST, port := next(_ports))):
            return port


def wait_for(condition, what, seconds=60):
    """Returns the condition's first true value. `seconds` ends a hang, and asserts no speed."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"gave up waiting for {what}"
        # Asking for a cluster's status 50 times a second takes a fifth of a core.
        time.sleep(min(max(waited / 10, 0.02), 0.2))
    return value


def tokens(length, seed=None):
    """A prompt for a tiny model; without a seed, one that no cache has seen."""
    return random.Random(seed).choices(range(256), k=length)


def new_salt():
    return secrets.token_hex(8)


def bits(reply):
    """The parts of a reply that must be the same however it was computed."""
    assert len(reply.logprobs) == len(reply.token_ids)
    return reply.token_ids, reply.logprobs, reply.text, reply.finish_reason


def at_once(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def as_flags(**settings):
    pairs = (("--" + name.replace("_", "-"), str(value)) for name, value in settings.items())
    return [word for pair in pairs for word in pair]


def run(*arguments, env=None, stdin="", command=KVRELAY, cwd=None, timeout=120):
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=stdin,
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=timeout,
    )


class Process:
    def __init__(self, command, log_path, env=None):
        self._log_path = log_path
        with log_path.open("wb") as log:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                env=os.environ | (env or {}),
                cwd=log_path.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def close(self):
        self.popen.kill()
        self.popen.wait()


class Cluster:
    """A cluster as a client sees it, through one router."""

    def __init__(self, process, port, grpc_port):
        self.process, self.port = process, port
        self.target, self.url = f"{HOST}:{grpc_port}", f"http://{HOST}:{port}"
        self.client = kvrelay.Client(self.target, timeout=120)

    def close(self):
        self.client.close()

    def connect(self):
        return HTTPConnection(HOST, self.port, timeout=120)

    def http(self, path, body=None, headers=None, method=None):
        """The response, with its body in `text`."""
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        with closing(self.connect()) as connection:
            method = method or ("GET" if body is None else "POST")
            connection.request(method, path, data, headers or {})
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def readiness(self):
        assert self.process.popen.poll() is None, self.process.log
        with suppress(OSError):
            return self.http("/ready").status

    def wait_until_ready(self, processes=0, seconds=180):
        wait_for(lambda: self.readiness() == 200, "/ready", seconds)
        wait_for(lambda: len(self.workers(state="ready")) >= processes, f"{processes} processes")
        return self

    def status(self):
        return json.loads(self.http("/kvrelay/v1/cluster").text)

    def workers(self, role=None, state=None):
        everyone = self.status()["workers"]
        return [w for w in everyone if role in (None, w["role"]) and state in (None, w["state"])]

    def worker(self, role):
        (only,) = self.workers(role)
        return only

    def counters(self, role):
        return sum((Counter(worker["counters"]) for worker in self.workers(role)), Counter())

    def fallbacks(self):
        counters = self.counters("router").items()
        return Counter({name: n for name, n in counters if name.startswith("fallbacks.")})

    def wait_until_idle(self):
        def is_idle():
            return not any(w["active_requests"] or w["pinned_blocks"] for w in self.workers())

        wait_for(is_idle, "every count to return to 0", 30)

    def assert_untroubled(self):
        self.wait_until_idle()
        assert not self.fallbacks(), self.process.log
        assert not self.counters("router")["resumes"], self.process.log
        assert "Traceback" not in self.process.log, self.process.log


class Launcher(ExitStack):
    """Starts processes, and ends them when it is closed."""

    def __init__(self, folder, cache, model, ttft_target_ms=3_600_000):
        super().__init__()
        self.folder, self.model = folder, model
        self._env = {"KVRELAY_CACHE_DIR": str(cache), "XDG_DATA_HOME": str(folder)}
        # Tests count what prefill computes. A slow machine must not make decode help with that.
        self._env["KVRELAY_TTFT_TARGET_MS"] = str(ttft_target_ms or "")
        self._numbers = count()

    def start(self, *command, env=None):
        log_path = self.folder / f"{next(self._numbers)}.log"
        return self.enter_context(closing(Process(command, log_path, self._env | (env or {}))))

    def _new_data_dir(self):
        return self.folder / f"data-{next(self._numbers)}"

    def _start_router(self, command, env, settings):
        ports = {"port": free_port(), "grpc_port": free_port()}
        process = self.start(*command, *as_flags(**ports, **settings), env=env)
        return self.enter_context(closing(Cluster(process, **ports)))

    def serve(self, model=None, *, command=KVRELAY, env=None, wait=True, **settings):
        defaults = {
            "served_model_name": "tiny",
            "data_dir": self._new_data_dir(),
            "kv_cache_memory": (memory := "128MiB" if model == REAL_MODEL else "64MiB"),
            "store_memory": memory,
            "redis_url": "none",
        }
        chosen = {name: v for name, v in (defaults | settings).items() if v is not None}
        models = model if isinstance(model, list) else [model or self.model]
        cluster = self._start_router([*command, "serve", *models], env, chosen)
        return cluster.wait_until_ready() if wait else cluster

    def router(self, model=None, *, command=KVRELAY, **settings):
        command = [*command, "router", model or self.model]
        return self._start_router(command, None, {"served_model_name": "tiny"} | settings)

    def service(self, role, model=None, *, command=KVRELAY, env=None, **settings):
        """Starts a worker or a store without waiting for it, and returns its address."""
        if role == "store":
            arguments = as_flags(store_memory="64MiB", data_dir=self._new_data_dir())
        else:
            flags = as_flags(served_model_name="tiny", kv_cache_memory="64MiB")
            arguments = [model or self.model, *flags]
        settings = {"grpc_port": free_port()} | settings
        self.start(*command, role, *arguments, *as_flags(**settings), env=env)
        return f"{HOST}:{settings['grpc_port']}"

    def redis(self, program, *flags):
        """Returns its URL."""
        port = free_port()
        process = self.start(program, *as_flags(port=port, bind=HOST, save=""), *flags)
        wait_for(lambda: "Ready to accept" in process.log, "Redis")
        return f"redis://{HOST}:{port}"
