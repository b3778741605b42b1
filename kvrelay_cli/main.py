"""The `kvrelay` command."""

import os
import sys
from typing import Annotated

import typer

# gRPC reads this when it is imported; its own log lines mean nothing to an operator.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# numpy's BLAS is never used, and would start a thread for each core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import kvrelay
from common.machine.errors import StartupError
from kvrelay_cli import services, talking
from kvrelay_cli.batch.command import batch
from kvrelay_cli.bench.command import bench
from kvrelay_cli.corpus import corpus
from kvrelay_cli.download import download
from kvrelay_cli.drain import drain
from kvrelay_cli.flags import from_settings, join_model_names
from kvrelay_cli.lifeline import tell_supervisor
from kvrelay_cli.plan import plan
from kvrelay_cli.serve import serve
from kvrelay_cli.status import status

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_NOT_FOR_SERVE = [
    *("peers", "wait_for_peers", "core_share", "cluster_weights"),
    *("rank", "group_address", "metrics_port"),
]
app.command()(from_settings(serve, without=_NOT_FOR_SERVE))
for _command in (talking.generate, talking.chat, status, drain):
    app.command()(from_settings(_command))
app.command()(from_settings(download, without=["served_model_name", "max_model_len"]))
app.command()(from_settings(batch, without=["verbose"]))
app.command()(from_settings(plan, without=["served_model_name"]))
app.command()(bench)
app.add_typer(corpus, name="corpus")
for _service in (services.router, services.prefill, services.decode, services.store):
    app.command(rich_help_panel="One service")(from_settings(_service))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(kvrelay.__version__)
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """LLM serving with separate prefill and decode. Every flag is also KVRELAY_<FLAG>."""


def _drop_service_links() -> None:
    """For a Service called kvrelay, Kubernetes sets KVRELAY_PORT=tcp://... and the like."""
    for name, value in list(os.environ.items()):
        if name.startswith("KVRELAY_") and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]


def main() -> None:
    _drop_service_links()
    try:
        app(join_model_names(sys.argv[1:]), prog_name="kvrelay")
    except (StartupError, kvrelay.Error) as error:
        was_heard = tell_supervisor(" ".join(str(error).splitlines()))
        sys.exit(1 if was_heard else f"kvrelay: {error}")
