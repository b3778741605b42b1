"""`kvrelay serve`: a whole cluster on one machine."""

import logging
import signal
import ssl
import threading
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from common.cluster.addresses import bind, join_address, local_host
from common.cluster.more_models import MoreModels
from common.cluster.settings import (
    EngineSettings,
    ModelSettings,
    RouterSettings,
    ServiceSettings,
    ShardSettings,
    StoreSettings,
)
from common.cluster.update_reports import UpdateReports
from common.machine.errors import StartupError
from common.machine.folders import UnwritableFolderError, data_folder, lock_data_folder
from common.telemetry.logs import start_logging
from kvrelay_cli.children import follow_update
from kvrelay_cli.cluster_plan import ClusterSettings, Topology, plan_children, with_more_models
from kvrelay_cli.services import refuse_empty_secrets
from kvrelay_cli.supervisor import POLL_SECONDS, Supervisor, describe_exit

log = logging.getLogger(__name__)

_REPORT_SECONDS = 10


def serve(
    model: ModelSettings,
    more: MoreModels,
    topology: Topology,
    service: ServiceSettings,
    router: RouterSettings,
    engine: EngineSettings,
    shards: ShardSettings,
    store: StoreSettings,
) -> None:
    """Run a router, workers, stores and Redis on this machine."""
    start_logging("serve", service.log_format)
    began = time.monotonic()
    refuse_empty_secrets()
    router.check_exposure(service)
    if router.port == service.grpc_port:
        raise StartupError(f"--port and --grpc-port are both {router.port}; they must differ")
    for port, flag in ((router.port, "--port"), (service.grpc_port, "--grpc-port")):
        bind(service.host, port, flag).close()
    settings = ClusterSettings(model, topology, service, router, engine, shards, store)
    models, folder = with_more_models(settings, more), data_folder(store.data_dir)
    with ExitStack() as resources:
        # `serve` writes nothing there itself. If the folder is unwritable, each store reports it.
        with suppress(UnwritableFolderError):
            resources.enter_context(lock_data_folder(folder))
        updates = resources.enter_context(closing(UpdateReports()))
        children = plan_children(models, folder, resources, updates.router_end)
        stop = _stop_on_signals()
        with Supervisor(children) as supervisor:
            for child in children:
                supervisor.start(child)
            host = local_host(service.host)
            if _wait_until_ready(supervisor, host, router, stop):
                names = ", ".join(own.model.name for own in models)
                log.info(
                    "ready in %.1f s: %s on %s://%s/v1 and gRPC %s",
                    *(time.monotonic() - began, names, router.scheme),
                    *(join_address(host, router.port), join_address(host, service.grpc_port)),
                )
            while not stop.wait(POLL_SECONDS):
                supervisor.kill_frozen(engine.watchdog_timeout)
                for report in updates.new():
                    follow_update(children, report)
                supervisor.restart_dead()
            # Drain even if stopped while starting: the router takes requests before all are ready.
            log.info("stopping once replies are done; signal again to stop now")
            supervisor.stop(["router"], (router.drain_delay or 0) + service.drain_seconds + 5)
            supervisor.stop(["prefill", "decode", "store"], service.drain_seconds + 5)


def _stop_on_signals() -> threading.Event:
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, on_signal)
    return stop


def _wait_until_ready(
    supervisor: Supervisor, host: str, router: RouterSettings, stop: threading.Event
) -> bool:
    log.info("starting %s", ", ".join(child.role for child in supervisor.children))
    reported = time.monotonic()
    while not _is_ready(host, router):
        for child in supervisor.dead():
            assert child.process
            ending = f"{child.role} {describe_exit(child.process)} while starting"
            raise StartupError(child.error() or ending)
        if time.monotonic() - reported > _REPORT_SECONDS:
            log.info("still loading the model")
            reported = time.monotonic()
        if stop.wait(0.1):
            return False
    return True


def _is_ready(host: str, router: RouterSettings) -> bool:
    connection = HTTPConnection(host, router.port, timeout=1)
    if router.ssl_certfile:
        # No need to verify our own child, whose certificate is for the name that clients use.
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(host, router.port, timeout=1, context=unverified)
    try:
        connection.request("GET", "/ready")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
