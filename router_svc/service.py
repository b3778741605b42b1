"""A router process."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn

from common.cluster.addresses import bind, join_address
from common.cluster.credentials import Certificate
from common.cluster.service import PublicPort, Service
from common.cluster.settings import ModelSettings, RouterSettings, ServiceSettings
from router_svc.corpora.service import CorpusApi
from router_svc.grpc_api import GrpcApi, check_call
from router_svc.http.app import make_app
from router_svc.http.connections import impatient_protocol
from router_svc.router import Router
from router_svc.served_model import load_served_model
from router_svc.tenants import Tenants

log = logging.getLogger(__name__)

_DRAIN_DELAY_SECONDS = 2.0


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The service decides when to stop."""
        yield


async def run(model: ModelSettings, own: ServiceSettings, settings: RouterSettings) -> None:
    settings.check_exposure(own)
    tenants = Tenants(settings)
    certificate = Certificate.read("ssl", settings.ssl_certfile, settings.ssl_keyfile)
    public = PublicPort(
        partial(check_call, tenants),
        certificate.for_server() if certificate else None,
        _DRAIN_DELAY_SECONDS if settings.drain_delay is None else settings.drain_delay,
        settings.max_connection_age,
    )
    service = Service("router", own, public)
    with bind(own.host, settings.port, "--port", listen=True) as http_socket:
        router = Router(service, load_served_model(model, settings), settings, tenants)
        GrpcApi(router).register()
        CorpusApi(router).register()
        service.is_ready, service.own_metrics = router.is_ready, router.metrics
        config = uvicorn.Config(
            make_app(router),
            http=impatient_protocol(settings.client_timeout),
            limit_connection_max_age=settings.max_connection_age,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than load balancers keep theirs
            timeout_graceful_shutdown=1,
        )
        http = _HttpServer(config)
        async with service:
            service.spawn(router.members.follow())
            service.spawn(router.corpora.owners.follow())
            service.spawn(tenants.follow())
            http_serving = asyncio.create_task(http.serve([http_socket]))
            http_serving.add_done_callback(lambda _: service.stop_requested.set())
            log.info("HTTP on %s://%s", settings.scheme, join_address(own.host, settings.port))
            try:
                await service.serve(router)
                await router.entrance.close()
            finally:
                http.should_exit = True
                await http_serving
