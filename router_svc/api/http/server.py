"""Runs uvicorn as one task of the router's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from common.cluster.settings import RouterSettings
from router_svc.api.http.connections import protocol_with_timeout
from router_svc.api.http.origins import open_to_origins


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the service, which drains before it stops."""
        yield


@asynccontextmanager
async def serving_http(
    app: ASGIApp, listener: socket.socket, settings: RouterSettings, on_exit: Callable[[], None]
) -> AsyncIterator[None]:
    """Serves until the block ends. `on_exit` is called when the server stops, for any reason."""
    config = uvicorn.Config(
        open_to_origins(app, settings.allowed_origins),
        http=protocol_with_timeout(settings.client_timeout),
        limit_connection_max_age=settings.max_connection_age,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,  # longer than load balancers keep their idle connections
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    task.add_done_callback(lambda _: on_exit())
    try:
        yield
    finally:
        server.should_exit = True
        await task
