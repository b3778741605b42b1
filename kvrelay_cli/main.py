"""The `kvrelay` command."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated, NamedTuple

import typer

# gRPC reads this when it is imported; its own log lines mean nothing to an operator.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# numpy's BLAS is never used, and would start a thread for each core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import kvrelay
from common.machine.collector import collect_as_usual, collect_rarely
from common.machine.errors import StartupError
from kvrelay_cli.flags import from_settings, join_lists
from kvrelay_cli.lifeline import tell_supervisor


class _Command(NamedTuple):
    module: str  # in kvrelay_cli; it defines a function, or a group, of the command's name
    without: tuple[str, ...] = ()  # fields of its settings that get no flag
    takes_settings: bool = True  # otherwise the function declares its flags itself


_NOT_FOR_SERVE = (
    *(
        "peers",
        "wait_for_peers",
        "updates_fd",
        "stand_in_tokenizers",
        "core_share",
        "cluster_weights",
    ),
    *("rank", "local_ranks", "group_address", "metrics_port"),
)
_SERVICES = ("router", "prefill", "decode", "store")
_COMMANDS = {
    "serve": _Command("serve", _NOT_FOR_SERVE),
    "generate": _Command("talking"),
    "chat": _Command("talking"),
    "status": _Command("status"),
    "drain": _Command("drain"),
    "verify": _Command("verify.command"),
    "update": _Command("update"),
    "download": _Command("download", ("served_model_name", "max_model_len")),
    "batch": _Command("batch.command"),
    "plan": _Command("plan", ("served_model_name",)),
    "bench": _Command("bench.command", takes_settings=False),
    "simulate": _Command("simulate.command", ("served_model_name",)),
    "corpus": _Command("corpus"),
    **dict.fromkeys(_SERVICES, _Command("services")),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(kvrelay.__version__)
        raise typer.Exit


def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """LLM serving with separate prefill and decode. Every flag is also KVRELAY_<FLAG>."""


def make_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    """Imports only the named commands, since all of them would slow every process's start."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_about)
    for name in names:
        module, without, takes_settings = _COMMANDS[name]
        command = getattr(import_module(f"kvrelay_cli.{module}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            add = app.command(rich_help_panel="One service") if name in _SERVICES else app.command()
            add(from_settings(command, without=without) if takes_settings else command)
    return app


def _drop_service_links() -> None:
    """For a Service called kvrelay, Kubernetes sets KVRELAY_PORT=tcp://... and the like."""
    for name, value in list(os.environ.items()):
        if name.startswith("KVRELAY_") and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]


def main() -> None:
    _drop_service_links()
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    collect_rarely()
    app = make_app([name] if name in _COMMANDS else _COMMANDS)
    if name not in _SERVICES:  # a service has more to import, and does this once it is ready
        collect_as_usual()
    try:
        app(join_lists(sys.argv[1:]), prog_name="kvrelay")
    except (StartupError, kvrelay.Error) as error:
        was_heard = tell_supervisor(" ".join(str(error).splitlines()))
        sys.exit(1 if was_heard else f"kvrelay: {error}")
