"""The child processes that run kvrelay's own services, and what they are restarted on."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack

from common.cluster.addresses import bind
from common.cluster.update_reports import UpdateReport
from kvrelay_cli.flags import to_environment, variable
from kvrelay_cli.supervisor import Child

LOOPBACK = "127.0.0.1"


def reserve_port(ports: ExitStack) -> int:
    bound = bind(LOOPBACK, 0, "port")
    port: int = bound.getsockname()[1]
    # On Linux a child can listen on a port that we only bind, and nobody else is given it.
    if sys.platform == "linux":
        ports.enter_context(bound)
    else:
        bound.close()
    return port


def service_child(role: str, *settings: object) -> Child:
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("KVRELAY_")}
    # -P, or a folder called `common` in the current folder would be imported in place of ours.
    command = [sys.executable, "-P", "-m", "kvrelay_cli", role]
    return Child(role, command, inherited | to_environment(*settings))


def follow_update(children: Iterable[Child], report: UpdateReport) -> None:
    """Has the router, and the model's workers, start on the new weights when they next start."""
    source = {"model": report.path, "revision": report.revision, "tokenizer": report.tokenizer}

    def is_updated(names: str) -> bool:
        return names.split(",")[0] == report.model

    for child in children:
        environment, more = child.environment, variable("more_models")
        if is_updated(environment.get(variable("served_model_name"), "")):
            # An empty variable counts as unset.
            own = source | {"cluster_weights": report.weights}
            environment.update({variable(name): value for name, value in own.items()})
        elif more in environment:
            entries = json.loads(environment[more])
            for entry in entries:
                if is_updated(entry["served_model_name"]):
                    entry.update({name: value or None for name, value in source.items()})
            environment[more] = json.dumps(entries)
