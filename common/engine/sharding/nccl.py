"""Carries GPU tensors over NCCL, which does not authenticate those who connect to its ports."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from common.engine.sharding.sockets import Wait
from common.model.shards import Grid


class NcclTransport:
    """A transport over torch.distributed. When the cuda ops run on a CPU, gloo replaces NCCL."""

    def __init__(self, grid: Grid, rank: int, seconds: float, device: torch.device) -> None:
        self._grid, self._rank, self._on_gpu = grid, rank, device.type == "cuda"
        self._timeout = timedelta(seconds=seconds)

    def host_store(self, listener: socket.socket, host: str) -> None:
        """Starts, on rank 0, the TCPStore through which the ranks exchange addresses.

        The store takes over `listener`, because a socket that torch opened would listen on every
        interface.
        """
        self._store = TCPStore(
            host,
            listener.getsockname()[1],
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def join_store(self, host: str, port: int) -> None:
        self._store = TCPStore(host, port, timeout=self._timeout)

    def connect(self, interface: str) -> None:
        """Every rank calls this at the same time. With no `interface`, NCCL chooses one."""
        if interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        grid, backend = self._grid, "nccl" if self._on_gpu else "gloo"
        dist.init_process_group(
            backend, None, self._timeout, grid.size, self._rank, store=self._store
        )
        for stage in range(len(grid.stages) if grid.columns > 1 else 0):
            group = dist.new_group(list(grid.ranks(stage)), self._timeout)
            if stage == grid.stage_of(self._rank):
                self._columns = group

    def _synchronize(self) -> None:
        """Waits until received tensors have really arrived, since NCCL only queues a transfer.

        The engine takes the arrival of a rank's rows as proof that the rank has stored its KV.
        """
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()

    def send(self, tensor: Tensor, rank: int) -> Wait:
        work: Any = dist.isend(tensor, rank)
        return lambda: work.wait(self._timeout)

    def receive(self, tensor: Tensor, rank: int) -> Wait:
        work: Any = dist.irecv(tensor, rank)

        def wait() -> None:
            work.wait(self._timeout)
            self._synchronize()

        return wait

    def all_gather(self, parts: list[Tensor], local: Tensor, ranks: Sequence[int]) -> None:
        dist.all_gather(parts, local, self._columns)
        self._synchronize()
