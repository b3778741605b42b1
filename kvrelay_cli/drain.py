"""`kvrelay drain`."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import kvrelay
from common.cluster.settings import Flag
from kvrelay_cli.connection import Connection


@dataclass(frozen=True)
class DrainSettings:
    worker: Annotated[str, Flag("Its id or address, as in status.", positional=True)]


def _is_running(client: kvrelay.Client, worker_id: str) -> bool:
    workers = client.status(timeout=10)["workers"]
    return any(worker["id"] == worker_id and worker["state"] != "lost" for worker in workers)


def drain(settings: DrainSettings, connection: Connection) -> None:
    """Have a process move or finish its requests and stop, and wait until it has left."""
    with connection.client() as client:
        worker_id = client.drain(settings.worker, timeout=10)
        print(f"{worker_id} is draining", flush=True)
        # We may be asking the very router that drains, which then refuses new calls.
        with suppress(*([kvrelay.UnavailableError] if worker_id.startswith("router") else [])):
            while _is_running(client, worker_id):
                time.sleep(0.2)
    print(f"{worker_id} has left the cluster")
