"""`kvrelay update`."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from common.cluster.settings import Flag
from kvrelay_cli.connection import Connection


@dataclass(frozen=True)
class UpdateSettings:
    weights: Annotated[
        str,
        Flag("The new weights: a hub id, a folder, FILE.gguf, or REPO:Q4_K_M.", positional=True),
    ]
    model: Annotated[
        str, Flag("The served model that is to get them, if there are several.", has_variable=False)
    ] = ""
    revision: Annotated[
        str, Flag("Their branch, tag or commit on the hub.", has_variable=False)
    ] = ""


def update(settings: UpdateSettings, connection: Connection) -> None:
    """Move a running cluster to new weights. Replies that have begun end on their old ones."""
    # The cluster's processes have another current folder.
    path = Path(settings.weights).expanduser()
    is_here = path.exists() or settings.weights.startswith(".")
    weights, began = str(path.absolute()) if is_here else settings.weights, time.monotonic()
    with connection.client() as client:
        result = client.update_weights(weights, model=settings.model, revision=settings.revision)
    seconds, fingerprints = time.monotonic() - began, " or ".join(result.system_fingerprints)
    outcome = f"was updated in {seconds:.1f} s" if result.changed else "already had those weights"
    print(f"{result.model} {outcome}; its system_fingerprint is {fingerprints}")
