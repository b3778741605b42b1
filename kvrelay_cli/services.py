"""Commands that run one service in the foreground. Each imports only its own."""

import asyncio
import os
import sys
from collections.abc import Coroutine
from contextlib import closing
from typing import Any

import uvloop

from common.cluster.more_models import MoreModels
from common.cluster.settings import (
    EngineSettings,
    ModelSettings,
    RouterSettings,
    ServiceSettings,
    ShardSettings,
    StoreSettings,
    WorkerSettings,
)
from common.machine.errors import StartupError
from common.telemetry.logs import start_logging
from kvrelay_cli.lifeline import HEARTBEAT, tell_supervisor


def _heartbeat() -> None:
    tell_supervisor(HEARTBEAT)
    asyncio.get_running_loop().call_later(1, _heartbeat)


async def _with_heartbeat(service: Coroutine[Any, Any, None]) -> None:
    asyncio.get_running_loop().call_soon(_heartbeat)
    with closing(service):
        refuse_empty_secrets()
        await service


def refuse_empty_secrets() -> None:
    """typer takes an empty variable for an unset one, which would turn authentication off."""
    for name in ("KVRELAY_API_KEY", "KVRELAY_API_KEYS_FILE", "KVRELAY_CLUSTER_TOKEN"):
        if os.environ.get(name) == "":
            raise StartupError(f"{name} is empty; give it a value, or unset it")


def _run(role: str, settings: ServiceSettings, service: Coroutine[Any, Any, None]) -> None:
    start_logging(role, settings.log_format)
    uvloop.run(_with_heartbeat(service))


def router(
    model: ModelSettings, more: MoreModels, service: ServiceSettings, settings: RouterSettings
) -> None:
    """Run a router: the gRPC and OpenAI front door."""
    # transformers would import torch, which costs seconds and 230 MB, only to tokenize.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from router_svc.service import run

    _run("router", service, run(model, more, service, settings))


def _run_worker(role: str, service: ServiceSettings, settings: WorkerSettings) -> None:
    if settings.shards.local_ranks > 1:
        from kvrelay_cli.ranks import run_ranks

        refuse_empty_secrets()
        sys.exit(run_ranks(role, service, settings))
    if settings.shards.rank:
        from common.worker.group.follower import follow

        return _run(role, service, follow(role, service, settings))
    from decode_svc import service as decoding
    from prefill_svc import service as prefilling

    if role == "decode":
        return _run(role, service, decoding.run(service, settings))
    _run(role, service, prefilling.run(service, settings, decoding.serve_streams))


def prefill(
    model: ModelSettings, service: ServiceSettings, engine: EngineSettings, shards: ShardSettings
) -> None:
    """Run a prefill worker, which computes prompts' KV into a store."""
    _run_worker("prefill", service, WorkerSettings(model, engine, shards, samples=False))


def decode(
    model: ModelSettings, service: ServiceSettings, engine: EngineSettings, shards: ShardSettings
) -> None:
    """Run a decode worker, which pulls KV and samples."""
    _run_worker("decode", service, WorkerSettings(model, engine, shards, samples=True))


def store(service: ServiceSettings, settings: StoreSettings) -> None:
    """Run a store node, which keeps KV between workers."""
    from store_svc.service import run

    _run("store", service, run(service, settings))
