"""`kvrelay status`."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table

import kvrelay
from common.cluster.settings import Flag
from common.machine.sizes import format_size
from kvrelay_cli.connection import Connection

Status = dict[str, Any]

_WATCH_SECONDS = 1.0
_COLUMNS = ("id", "address", "pid", "state", "ops", "active", "queued", "blocks", "KV memory")
_OPTIONAL_COLUMNS = ("quantization", "kv_transport")
_TROUBLE_COUNTERS = ("refusals.", "fallbacks.", "resumes", "preemptions", "disk_errors.")


@dataclass(frozen=True)
class Output:
    json: Annotated[bool, Flag("Print what /kvrelay/v1/cluster returns.")] = False
    watch: Annotated[bool, Flag("Show it anew every second, with rates, until Ctrl-C.")] = False


@dataclass(frozen=True)
class _Snapshot:
    cluster: Status
    moment: float


def _row(worker: Status) -> list[str]:
    used, total = worker["kv_bytes_used"], worker["kv_bytes_total"]
    return [
        *(worker["id"], worker["address"], str(worker["pid"]), worker["state"]),
        f"{worker['backend']} {worker['isa']}",
        *(str(worker[name]) for name in ("active_requests", "queued_tokens", "cached_blocks")),
        f"{used / total:.0%} of {format_size(total)}" if total else "",
    ]


def _rates(worker: Status, earlier: _Snapshot, seconds: float) -> str:
    before = next((w for w in earlier.cluster["workers"] if w["id"] == worker["id"]), None)
    if before is None:
        return ""

    def rate(name: str) -> float:
        gained: int = worker["counters"].get(name, 0) - before["counters"].get(name, 0)
        return max(0, gained) / seconds

    if worker["role"] == "store":
        return f"{format_size(rate('pushed_bytes'))} in, {format_size(rate('pulled_bytes'))} out"
    verb = "generated" if worker["role"] == "router" else "computed"
    return f"{rate(f'{verb}_tokens'):,.0f} tokens {verb}"


def _notes(worker: Status) -> Iterator[str]:
    name, counters = worker["id"] or worker["address"], sorted(worker["counters"].items())
    if worker["problem"]:
        yield f"{name}: {worker['problem']}"
    if worker["kv_transport_problem"]:
        yield f"{name} moves KV by {worker['kv_transport']}: {worker['kv_transport_problem']}"
    if troubles := [
        f"{key} {n:,}" for key, n in counters if n and key.startswith(_TROUBLE_COUNTERS)
    ]:
        yield f"{name} since it started: {', '.join(troubles)}"


def _adapter_lines(cluster: Status) -> Iterator[str]:
    ready = (worker for worker in cluster["workers"] if worker["state"] == "ready")
    caches = [worker["adapter_cache"] for worker in ready if "adapter_cache" in worker]
    for adapter in cluster["adapters"]:
        path = "@".join(filter(None, (adapter["path"], adapter["revision"][:12])))
        holders = sum(adapter["digest"] in cache["digests"] for cache in caches)
        where = f"in the memory of {holders} of {len(caches)} workers"
        yield f"adapter {adapter['name']}: {path} ({adapter['digest'][:16]}), {where}"


def _render(snapshot: _Snapshot, earlier: _Snapshot | None = None) -> RenderableType:
    workers = snapshot.cluster["workers"]
    optional = [name for name in _OPTIONAL_COLUMNS if any(worker[name] for worker in workers)]
    table = Table(
        *_COLUMNS, *optional, *(["per second"] if earlier else []), box=None, pad_edge=False
    )
    for worker in workers:
        rates = [_rates(worker, earlier, snapshot.moment - earlier.moment)] if earlier else []
        table.add_row(*_row(worker), *(worker[name] for name in optional), *rates)
    notes = (note for worker in workers for note in _notes(worker))
    index = ": ".join(filter(None, (snapshot.cluster["index"], snapshot.cluster["index_problem"])))
    return Group(f"index: {index}", table, *_adapter_lines(snapshot.cluster), *notes)


def _snapshots(client: kvrelay.Client) -> Iterator[_Snapshot | kvrelay.Error]:
    """A status every second. Only the first must succeed, so a watch outlasts a restart."""
    yield _Snapshot(client.status(timeout=10), time.monotonic())
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            yield _Snapshot(client.status(timeout=3), time.monotonic())
        except (kvrelay.UnavailableError, kvrelay.DeadlineExceededError) as error:
            yield error


def _screens(client: kvrelay.Client) -> Iterator[RenderableType]:
    earlier = None
    for snapshot in _snapshots(client):
        if isinstance(snapshot, _Snapshot):
            yield _render(snapshot, earlier)
            earlier = snapshot
        else:
            yield f"{time.strftime('%X')} no answer: {snapshot}"


def _watch(client: kvrelay.Client, console: Console) -> None:
    if not console.is_terminal:
        for screen in _screens(client):
            console.print(screen, "")
    with Live(console=console, auto_refresh=False) as live:
        for screen in _screens(client):
            live.update(screen, refresh=True)


def _watch_as_json(client: kvrelay.Client) -> None:
    for snapshot in _snapshots(client):
        line = snapshot.cluster if isinstance(snapshot, _Snapshot) else {"error": str(snapshot)}
        print(json.dumps(line), flush=True)


def status(output: Output, connection: Connection) -> None:
    """Show a cluster's processes and their load."""
    console = Console(markup=False, highlight=False, emoji=False)
    # Lines that wrap could not be redrawn in place.
    if not (output.watch and console.is_terminal):
        console.width = 200
    with connection.client() as client:
        if output.watch:
            with suppress(KeyboardInterrupt):
                _watch_as_json(client) if output.json else _watch(client, console)
        elif output.json:
            print(json.dumps(client.status(timeout=10), indent=2))
        else:
            console.print(_render(_Snapshot(client.status(timeout=10), time.monotonic())))
