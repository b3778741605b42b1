"""Activations between the processes of a group, over gloo, or on GPUs over NCCL."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from common.engine.job import EngineError
from common.model.shards import Grid


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EngineError(
            "ran out of device memory in an exchange between ranks; lower --gpu-memory-utilization"
        ) from None
    except RuntimeError as error:  # as torch raises
        raise EngineError(f"lost touch with another rank: {error}") from None


class Links:
    """Every wait ends after `seconds`, or at once if the peer's process has ended."""

    def __init__(self, grid: Grid, rank: int, seconds: float, device: torch.device) -> None:
        self._device = device
        self.grid, self.rank, self.shard = grid, rank, grid.shard(rank)
        self._stage, self._timeout = grid.stage_of(rank), timedelta(seconds=seconds)
        self._sending: list[tuple[Any, Tensor]] = []
        torch.set_num_threads(1)

    def host_meeting(self, listener: socket.socket) -> None:
        """Rank 0's place for the others to swap addresses. torch's own would listen everywhere."""
        host, port = listener.getsockname()[:2]
        listener.listen()
        self._store = TCPStore(
            host,
            port,
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def join_meeting(self, host: str, port: int) -> None:
        self._store = TCPStore(host, port, timeout=self._timeout)

    def connect(self, own_host: str) -> None:
        """Every rank calls this at the same time."""
        if interface := _interface_of(own_host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        # KV is gathered in the host's memory, so GPUs need both.
        backend = "cpu:gloo,cuda:nccl" if self._device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, None, self._timeout, self.grid.size, self.rank, store=self._store
        )
        for stage in range(len(self.grid.stages) if self.grid.columns > 1 else 0):
            # KV is gathered on another thread than activations, so it needs a group of its own.
            ranks = list(self.grid.ranks(stage))
            groups = [dist.new_group(ranks, self._timeout) for _ in range(2)]
            if stage == self._stage:
                self._columns, self._pieces = groups

    def _neighbour(self, step: int) -> int:
        return self.grid.ranks(self._stage + step)[self.shard.column]

    def _settle(self) -> None:
        """NCCL only queues. What has arrived must prove that its sender has stored its KV."""
        if self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    @_exchange()
    def expect(self, rows: int, width: int) -> Callable[[], Tensor]:
        """From the stage before. They travel from now on, and the result waits for them."""
        tensor = torch.empty(rows, width, device=self._device)
        work: Any = dist.irecv(tensor, self._neighbour(-1))

        @_exchange()
        def wait() -> Tensor:
            work.wait(self._timeout)
            self._settle()
            return tensor

        return wait

    @_exchange()
    def send(self, values: Tensor) -> None:
        """To the next stage, in the background."""
        self._sending.append((dist.isend(values, self._neighbour(1)), values))

    @_exchange()
    def finish_sending(self) -> None:
        while self._sending:
            self._sending.pop()[0].wait(self._timeout)

    @_exchange()
    def gather(self, own: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Each column's values, flat, given how many each has."""
        padded = own.new_zeros(max(*sizes, 1))
        padded[: own.numel()] = own.flatten()
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, self._columns)
        self._settle()
        return [part[:size] for part, size in zip(parts, sizes, strict=True)]

    @_exchange()
    def gather_pieces(self, own: bytes) -> list[NDArray[np.uint8]]:
        """Each column's bytes for the first column, and nothing for the others."""
        tensor = torch.frombuffer(bytearray(own), dtype=torch.uint8)
        count = 0 if self.shard.column else self.grid.columns
        parts = [torch.empty_like(tensor) for _ in range(count)]
        dist.gather(tensor, parts or None, self.grid.ranks(self._stage)[0], self._pieces)
        return [part.numpy() for part in parts]


def _interface_of(host: str) -> str:
    addresses = {entry[4][0] for entry in socket.getaddrinfo(host, None)}
    for name, own in psutil.net_if_addrs().items():
        if any(entry.address in addresses for entry in own):
            return name
    return ""
