"""Tensors on GPUs, over NCCL, which lets in whoever reaches its ports."""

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
    """Where the cuda ops run on a CPU, gloo stands in for NCCL."""

    def __init__(self, grid: Grid, rank: int, seconds: float, device: torch.device) -> None:
        self._grid, self._rank, self._on_gpu = grid, rank, device.type == "cuda"
        self._timeout = timedelta(seconds=seconds)

    def host_store(self, listener: socket.socket, host: str) -> None:
        """Rank 0's place for the ranks to swap addresses. torch's own would listen everywhere."""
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

    def _settle(self) -> None:
        """NCCL only queues. What has arrived must prove that its sender has stored its KV."""
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()

    def send(self, tensor: Tensor, rank: int) -> Wait:
        work: Any = dist.isend(tensor, rank)
        return lambda: work.wait(self._timeout)

    def receive(self, tensor: Tensor, rank: int) -> Wait:
        work: Any = dist.irecv(tensor, rank)

        def wait() -> None:
            work.wait(self._timeout)
            self._settle()

        return wait

    def all_gather(self, parts: list[Tensor], own: Tensor, ranks: Sequence[int]) -> None:
        dist.all_gather(parts, own, self._columns)
        self._settle()
