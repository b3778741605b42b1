"""Two of each service and a Redis, each of which can be restarted where it was."""

import asyncio
from collections import Counter
from contextlib import suppress

import grpc
import redis.asyncio

from common.cluster.index import Connection
from common.cluster.rpc import open_channel
from common.cluster.settings import DEFAULT_REDIS_PREFIX
from kvrelay.v1.cluster_pb2 import DescribeRequest, StatusRequest
from kvrelay.v1.cluster_pb2_grpc import ClusterStub, WorkerStub
from tests.cluster.harness import HOST, KVRELAY, as_flags, free_port

ROLES = ("router", "prefill", "decode", "store", "redis")


async def until(condition, what, seconds=60):
    """Returns the first true value of an async `condition`. `seconds` only ends a hang."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not (value := await condition()):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            return value
    raise AssertionError(f"gave up waiting for {what}")


class Node:
    """One address, and the latest of the processes that have listened on it."""

    def __init__(self, launcher, role, port, command):
        self.role, self.address, self._launcher = role, f"{HOST}:{port}", launcher
        self._command = command
        self.channel = None if role == "redis" else open_channel(self.address, None, "")
        self.counters = {}  # by process id: the last counters seen of each of those processes
        self.folder = None
        self.start()

    def __str__(self):
        return f"{self.role} {self.address}"

    def start(self):
        self.process = self._launcher.start(*self._command)

    def check_alive(self):
        assert self.process.popen.poll() is None, f"{self} ended by itself:\n{self.process.log}"

    async def status(self):
        """The process's status, or None if it does not answer."""
        with suppress(grpc.aio.AioRpcError):
            status = await self._describe()
            self.counters[status.id] = Counter({k: int(n) for k, n in status.counters.items()})
            return status

    async def _describe(self):
        if self.role != "router":
            return (await WorkerStub(self.channel).Describe(DescribeRequest(), timeout=2)).status
        view = await ClusterStub(self.channel).Status(StatusRequest(), timeout=3)
        return next(status for status in view.workers if status.address == self.address)

    async def wait_until_ready(self):
        async def is_ready():
            self.check_alive()
            if self.role == "redis":
                return "Ready to accept" in self.process.log
            return (status := await self.status()) and status.state == "ready"

        await until(is_ready, f"{self} to be ready", 120)

    async def wait_for_exit(self):
        async def has_exited():
            return self.process.popen.poll() is not None

        await until(has_exited, f"{self} to exit")
        return self.process.popen.returncode


class Fleet:
    def __init__(self, launcher, redis_program, transports, router_flags):
        """`transports` has each store's. Workers ask for the first, and fall back to grpc."""
        self.transports, self._router_flags = transports, router_flags
        self._launcher, port = launcher, free_port()
        self._redis_url = f"redis://{HOST}:{port}"
        command = [redis_program, *as_flags(port=port, bind=HOST, save="")]
        self.nodes = [Node(launcher, "redis", port, command)]
        self.nodes += [self._service(role, nth) for role in ROLES[:-1] for nth in range(2)]
        self.services = self.nodes[1:]

    def _service(self, role, nth):
        """Memory is small, so that blocks keep moving between workers, stores and disks."""
        launcher, port = self._launcher, free_port()
        folder = launcher.folder / f"store-{port}"
        if role == "store":
            arguments = as_flags(store_memory="12MiB", store_disk="64MiB", data_dir=folder)
        elif role == "router":
            arguments = [launcher.model, *as_flags(port=free_port(), **self._router_flags)]
        else:
            arguments = [launcher.model, *as_flags(kv_cache_memory="10MiB", threads=1)]
        transport = self.transports[nth % len(self.transports) if role == "store" else 0]
        shared = as_flags(grpc_port=port, redis_url=self._redis_url, kv_transport=transport)
        node = Node(launcher, role, port, [*KVRELAY, role, *arguments, *shared])
        node.folder = folder
        return node

    def of(self, role):
        return [node for node in self.nodes if node.role == role]

    async def wait_until_whole(self):
        async def all_see_all():
            for router in self.of("router"):
                view = await ClusterStub(router.channel).Status(
                    StatusRequest(), wait_for_ready=True
                )
                ready = sum(w.state == "ready" and w.role != "router" for w in view.workers)
                if (view.index, ready) != ("redis", len(self.services) - 2):
                    return False
                if any("--lora-modules" in w.problem for w in view.workers):
                    return False
            return True

        for node in self.nodes:
            await node.wait_until_ready()
        await until(all_see_all, "both routers to see Redis, the workers and the stores")

    async def wait_until_idle(self):
        async def is_idle(node):
            status = await node.status()
            counts = "active_requests", "queued_requests", "queued_tokens", "pinned_blocks"
            return status and not any(getattr(status, name) for name in counts)

        for node in self.services:
            await until(lambda node=node: is_idle(node), f"the counts of {node} to be 0", 30)
        async with redis.asyncio.Redis.from_url(self._redis_url, protocol=2) as client:
            index = Connection(client, DEFAULT_REDIS_PREFIX)
            keys = [index.key("requests", (await node.status()).id) for node in self.of("store")]

            async def lists_no_hold():
                return not await client.exists(*keys)

            await until(lists_no_hold, "Redis to list no hold", 30)

    async def counters(self):
        """The sum of every router's and store's counters, those that have died included."""
        nodes = self.of("router") + self.of("store")
        await asyncio.gather(*(node.status() for node in nodes))
        return sum((each for node in nodes for each in node.counters.values()), Counter())

    def logs_with_errors(self):
        logs = {
            path: path.read_text(errors="replace") for path in self._launcher.folder.glob("*.log")
        }
        return [path for path, text in logs.items() if "Traceback" in text or " ERROR " in text]

    async def aclose(self):
        for node in self.services:
            await node.channel.close()
