"""One process of a cluster: its gRPC server, its status, and its start and end."""

import asyncio
import gc
import logging
import os
import secrets
import signal
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

import kvrelay
from common.cluster.addresses import bind, join_address, reachable_host
from common.cluster.credentials import ClusterCredentials
from common.cluster.rpc import Check, Context, handler, make_server
from common.cluster.settings import LATE_REQUEST_SECONDS, ServiceSettings
from common.kv.blocks import prefix_length
from common.machine.collector import collect_as_usual
from common.machine.errors import StartupError
from common.telemetry import logs, tracing
from common.telemetry.memory import memory_uses
from kvrelay.v1 import cluster_pb2 as pb
from kvrelay.v1.cluster_pb2_grpc import add_WorkerServicer_to_server

if TYPE_CHECKING:
    from prometheus_client.core import Metric

    from common.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.5
_GRACE_SECONDS = 2.0
_RECONNECT_SECONDS = 0.4
_POLLS_PER_HEARTBEAT = 4


class Role(Protocol):
    """What a service does, as far as the rest of the cluster needs to know."""

    def describe(self, status: pb.WorkerStatus) -> None: ...
    def cached_blocks(self) -> Collection[bytes]: ...


@dataclass(frozen=True)
class PublicPort:
    """A router's port is for applications, and is guarded by their credentials."""

    check: Check
    tls: grpc.ServerCredentials | None
    drain_delay: float  # time for a load balancer to learn that the router is not ready
    # A load balancer picks a router for each connection, so ending old ones spreads the load.
    connection_seconds: int | None


class Service:
    """Listens from `async with` on, as "starting"; `serve` makes it ready."""

    def __init__(
        self, role_name: str, settings: ServiceSettings, public: PublicPort | None = None
    ) -> None:
        self.credentials = ClusterCredentials(settings, role_name)
        if not public and not self.credentials.are_set:
            settings.require_loopback("--cluster-token or --cluster-certfile")
        self._tls = public.tls if public else self.credentials.server_tls
        self._drain_delay = public.drain_delay if public else LATE_REQUEST_SECONDS
        self.accepts_requests = True
        self._signalled = False
        self.settings = settings
        self.id = f"{role_name}-{secrets.token_hex(4)}"
        self.state = "starting"
        self.counters: Counter[str] = Counter()
        self.stop_requested = asyncio.Event()
        self.advertised_host = settings.advertise_host or reachable_host(settings.host)
        self._identity = pb.WorkerStatus(
            id=self.id,
            role=role_name,
            address=join_address(self.advertised_host, settings.grpc_port),
            pid=os.getpid(),
            version=kvrelay.__version__,
        )
        self._role: Role | None = None
        self._state_changed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._server = make_server(
            (public or self.credentials).check,
            public=bool(public),
            connection_seconds=public.connection_seconds if public else None,
        )
        self.is_ready: Callable[[], bool] = lambda: self.state == "ready"
        # Adds to its status from the start, before it has a role.
        self.describe_early: Callable[[pb.WorkerStatus], None] = lambda _: None
        self.is_shard = False  # a rank above 0, whose load is counted by rank 0
        self.extra_metrics: Callable[[], Iterable[Metric]] = tuple
        self._telemetry = AsyncExitStack()
        self._health = health.aio.HealthServicer()
        self._names: list[str] = []
        self.index = None
        self._announcer = None
        if settings.redis_url and settings.redis_url != "none":
            # Imported here, since redis-py is slow to import.
            from common.cluster import announcer, index

            self.index = index.Index(settings.redis_url, settings.redis_prefix)
            self._announcer = announcer.Announcer(self.index, self.describe, self._cached_blocks)
        if not public:
            self.add(add_WorkerServicer_to_server, self, pb.DESCRIPTOR, "Worker")

    def add(
        self, register: Callable[[Any, Any], None], servicer: object, file: Any, name: str
    ) -> None:
        """Serves the service `name` of a proto `file`, and lists it for health and reflection."""
        descriptor: FileDescriptor = file
        register(servicer, self._server)
        self._names.append(descriptor.services_by_name[name].full_name)

    async def __aenter__(self) -> Self:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        # gRPC would not say why it cannot listen, so try the port first.
        host, port = self.settings.host, self.settings.grpc_port
        bind(host, port, "--grpc-port").close()
        try:
            if self._tls:
                self._server.add_secure_port(join_address(host, port), self._tls)
            else:
                self._server.add_insecure_port(join_address(host, port))
        except RuntimeError:
            raise StartupError(f"port {port} was just taken; choose another --grpc-port") from None
        await self._start_telemetry()
        await self.set_state("starting")
        await self._server.start()
        if self._announcer:
            self.spawn(self._announcer.run())
        return self

    async def _start_telemetry(self) -> None:
        settings, enter = self.settings, self._telemetry.enter_async_context
        await enter(tracing.exporting(settings.otlp_traces_endpoint, self._identity.role, self.id))
        if settings.metrics_port:
            # Imported here: its HTTP server takes a fifth of a second to import.
            from common.telemetry.monitor import monitoring

            listener = bind(settings.host, settings.metrics_port, "--metrics-port", listen=True)
            await enter(
                monitoring(listener, self.measure, lambda: self.state != "lost", self.is_ready)
            )

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, StartupError):
            self._identity.problem = str(error)
            await asyncio.sleep(_RECONNECT_SECONDS)  # so that routers hear why it could not start
        await self.set_state("lost")
        # With no grace, the ends of replies that are still on their way would be cut off.
        await self._server.stop(_GRACE_SECONDS)
        # On Python 3.11, redis-py loses a cancellation that comes just as a write ends.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=_GRACE_SECONDS)
        if self.index:
            await self.index.disconnect()
        await self._telemetry.aclose()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` in the background, until the service ends at the latest."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def serve(self, role: Role) -> None:
        """Serves until asked to stop, then drains. Returns when its requests are done."""
        self._role = role
        self.note_blocks(dict.fromkeys(role.cached_blocks(), True))  # any that it started with
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        gc.collect()  # what loading the model left behind would otherwise be kept for good
        collect_as_usual()
        await self.set_state("ready")
        log.info("%s is ready on %s", self.id, self._identity.address)
        await self.stop_requested.wait()
        await self.set_state("draining")
        log.info("%s is draining", self.id)
        # Requests sent before the change of state was heard are still accepted.
        await asyncio.sleep(self._drain_delay)
        self.accepts_requests = False
        seconds: float | None = self.settings.drain_seconds
        if self._identity.role == "router":
            # Tells clients to connect anew, which behind one address takes them to another router.
            self.spawn(self._server.stop(self.settings.drain_seconds + _GRACE_SECONDS))
        elif self._identity.role == "decode":
            # No limit by default: perhaps no other worker has the weights to finish its replies.
            seconds = self.settings.drain_timeout
        try:
            async with asyncio.timeout(seconds):
                while self._is_busy():  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        except TimeoutError:
            log.warning("stopping with %d requests unfinished", self.describe().active_requests)

    def _is_busy(self) -> bool:
        status = self.describe()
        # Blocks stay pinned while they are on their way to a store.
        return bool(status.active_requests or status.pinned_blocks)

    def _on_signal(self, number: int) -> None:
        # Only Ctrl-C forces an exit. A second SIGTERM is normal: systemd sends one to every
        # process, and then `kvrelay serve` sends another.
        if self._signalled and number == signal.SIGINT:
            os._exit(1)
        self._signalled = True
        self.stop_requested.set()

    async def set_state(self, state: str) -> None:
        self.state = state
        self.status_changed()
        codes = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, codes.SERVING if state == "ready" else codes.NOT_SERVING)

    def status_changed(self) -> None:
        """Tells those who watch it now, and not at their next poll."""
        changed, self._state_changed = self._state_changed, asyncio.Event()
        changed.set()
        self.note_blocks({})

    @property
    def index_problem(self) -> str:
        return self._announcer.problem if self._announcer else ""

    def describe(self) -> pb.WorkerStatus:
        status = pb.WorkerStatus(state=self.state, counters=self.counters)
        status.MergeFrom(self._identity)
        if dropped := logs.dropped_lines():
            status.counters["dropped_log_lines"] = dropped
        status.index_problem = self.index_problem
        self.describe_early(status)
        if self._role:
            self._role.describe(status)
        return status

    def measure(self) -> "Metrics":
        from common.telemetry.metrics import Metrics

        metrics, status = Metrics(), self.describe()
        if self.is_shard:
            status.role, status.active_requests = "shard", 0
        metrics.add(status, memory_uses(), self.extra_metrics())
        return metrics

    def note_blocks(self, changes: dict[bytes, bool]) -> None:
        if self._announcer:
            self._announcer.note_blocks(changes)

    def note_request(self, request_key: str, layers: int | None) -> None:
        if self._announcer:
            self._announcer.note_request(request_key, layers)

    def _cached_blocks(self) -> Collection[bytes]:
        return self._role.cached_blocks() if self._role else ()

    @handler
    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        memory = memory_uses() if request.with_memory else ()
        return pb.DescribeResponse(status=self.describe(), memory=memory)

    @handler
    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        sent, quiet_polls = None, 0
        while True:
            changed = self._state_changed
            quiet_polls += 1
            if (status := self.describe()) != sent or quiet_polls >= _POLLS_PER_HEARTBEAT:
                await context.write(pb.WatchResponse(status=status))
                sent, quiet_polls = status, 0
            if status.state == "lost":
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_SECONDS):
                    await changed.wait()

    @handler
    async def Match(self, request: pb.MatchRequest, context: Context) -> pb.MatchResponse:
        cached = self._cached_blocks()
        return pb.MatchResponse(blocks=prefix_length(request.block_hashes, cached.__contains__))

    @handler
    async def Stop(self, request: pb.StopRequest, context: Context) -> pb.StopResponse:
        if request.worker_id != self.id:
            raise kvrelay.NotFoundError(f"{request.worker_id} has already stopped")
        self.stop_requested.set()
        return pb.StopResponse()
