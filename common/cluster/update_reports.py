"""How a router tells `kvrelay serve` of an update, so that a restarted child gets those weights.

The files that the cluster was started on may be gone by then.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from kvrelay.v1.cluster_pb2 import WeightsUpdate


class UpdateReport(NamedTuple):
    model: str  # its served name
    path: str
    revision: str
    tokenizer: str
    weights: str


def report_update(descriptor: int, model: str, update: WeightsUpdate) -> None:
    source = update.source
    report = UpdateReport(model, source.path, source.revision, source.tokenizer, source.weights)
    with suppress(OSError):  # `serve` is gone, and takes its children with it
        os.write(descriptor, json.dumps(report).encode() + b"\n")


class UpdateReports:
    """The supervisor's end of the pipe."""

    def __init__(self) -> None:
        self._descriptor, self.router_end = os.pipe()
        os.set_blocking(self._descriptor, False)
        self._unfinished = b""

    def new(self) -> Iterator[UpdateReport]:
        with suppress(BlockingIOError):
            self._unfinished += os.read(self._descriptor, 1 << 16)
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return (UpdateReport(*json.loads(line)) for line in lines)

    def close(self) -> None:
        os.close(self._descriptor)
        os.close(self.router_end)
