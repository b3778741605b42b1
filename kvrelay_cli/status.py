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
_MODEL_COLUMNS = ("model", "weights", "fingerprint", "prefill", "decode", "active", "queued")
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


def _short(digest: str) -> str:
    return digest[:12]


def _source(files: Status) -> str:
    return "@".join(filter(None, (files["path"], _short(files["revision"]))))


def _models_table(models: list[Status]) -> Table:
    table = Table(*_MODEL_COLUMNS, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    counts = ("prefill_workers", "decode_workers", "active_requests", "queued_requests")
    for model in models:
        version = _short(model["weights"]), " ".join(model["system_fingerprints"])
        table.add_row(model["name"], *version, *(str(model[name]) for name in counts))
    return table


def _model_notes(model: Status) -> Iterator[str]:
    name = f"model {model['name']}"
    if model["updated_at"]:
        moment = time.strftime("%Y-%m-%d %X", time.localtime(model["updated_at"]))
        yield f"{name} was updated to {_source(model)} at {moment}"
    if model["former_fingerprints"]:
        yield f"{name} is still loaded as {', '.join(model['former_fingerprints'])}"
    if model["problem"]:
        yield f"{name}: {model['problem']}"


def _versions(worker: Status) -> str:
    """Its current weights, then any others that it has loaded."""
    loaded = (
        own["source"]["weights"] for own in worker.get("weights_state", {}).get("versions", ())
    )
    return " ".join(map(_short, dict.fromkeys([worker["weights"], *loaded])))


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
    for digest, why in worker.get("weights_state", {}).get("failures", {}).items():
        yield f"{name} cannot load the weights {_short(digest)}: {why}"
    if troubles := [
        f"{key} {n:,}" for key, n in counters if n and key.startswith(_TROUBLE_COUNTERS)
    ]:
        yield f"{name} since it started: {', '.join(troubles)}"


def _adapter_lines(cluster: Status) -> Iterator[str]:
    ready = [w for w in cluster["workers"] if w["state"] == "ready" and "adapter_cache" in w]
    for adapter in cluster["adapters"]:
        caches = [w["adapter_cache"] for w in ready if adapter["model"] in ("", w["model"])]
        holders = sum(adapter["digest"] in cache["digests"] for cache in caches)
        where = f"in the memory of {holders} of {len(caches)} workers"
        base = f" of {adapter['model']}" if len(cluster["models"]) > 1 else ""
        files = f"{_source(adapter)} ({adapter['digest'][:16]})"
        yield f"adapter {adapter['name']}{base}: {files}, {where}"


def _processes_table(snapshot: _Snapshot, earlier: _Snapshot | None) -> Table:
    workers = snapshot.cluster["workers"]
    more = {name: [worker[name] for worker in workers] for name in _OPTIONAL_COLUMNS}
    if len({worker["model"] for worker in workers} - {""}) > 1:
        more["model"] = ["" if w["role"] == "router" else w["model"] for w in workers]
    more["weights"] = [_versions(worker) for worker in workers]
    if earlier:
        seconds = snapshot.moment - earlier.moment
        more["per second"] = [_rates(worker, earlier, seconds) for worker in workers]
    more = {name: cells for name, cells in more.items() if any(cells)}
    table = Table(*_COLUMNS, *more, box=None, pad_edge=False)
    for worker, *cells in zip(workers, *more.values(), strict=True):
        table.add_row(*_row(worker), *cells)
    return table


def _render(snapshot: _Snapshot, earlier: _Snapshot | None = None) -> RenderableType:
    cluster = snapshot.cluster
    index = ": ".join(filter(None, (cluster["index"], cluster["index_problem"])))
    # A router of 0.1.0 lists no models.
    models: list[RenderableType] = (
        ["", _models_table(cluster["models"])] if cluster["models"] else []
    )
    return Group(
        f"index: {index}",
        _processes_table(snapshot, earlier),
        *models,
        *(note for model in cluster["models"] for note in _model_notes(model)),
        *_adapter_lines(cluster),
        *(note for worker in cluster["workers"] for note in _notes(worker)),
    )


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
    """Show a cluster's processes, models and load."""
    console = Console(markup=False, highlight=False, emoji=False)
    # Lines that wrap could not be redrawn in place.
    if not (output.watch and console.is_terminal):
        console.width = 300
    with connection.client() as client:
        if output.watch:
            with suppress(KeyboardInterrupt):
                _watch_as_json(client) if output.json else _watch(client, console)
        elif output.json:
            print(json.dumps(client.status(timeout=10), indent=2))
        else:
            console.print(_render(_Snapshot(client.status(timeout=10), time.monotonic())))
