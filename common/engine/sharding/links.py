"""What the processes of a group send each other: a step's rows, and pieces of KV."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, permutations
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.core.events import EngineError
from common.engine.sharding.sockets import Wait
from common.model.shards import Grid


class Transport(Protocol):
    """Carries tensors between ranks.

    `send` and `receive` start the transfer, and return a function that waits for it to finish.
    """

    def send(self, tensor: Tensor, rank: int) -> Wait: ...
    def receive(self, tensor: Tensor, rank: int) -> Wait: ...
    def all_gather(self, parts: list[Tensor], local: Tensor, ranks: Sequence[int]) -> None: ...


@contextmanager
def _exchange() -> Iterator[None]:
    """Turns a failed exchange with another rank into an EngineError."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise EngineError(
            "ran out of device memory in an exchange between ranks; lower --gpu-memory-utilization"
        ) from None
    except (OSError, RuntimeError) as error:  # as sockets and torch raise
        raise EngineError(f"lost touch with another rank: {error}") from None


def row_routes(grid: Grid) -> Iterator[tuple[int, int]]:
    """The (sender, receiver) ranks for rows: among a stage's columns, and on to the next stage."""
    stages = [grid.ranks(stage) for stage in range(len(grid.stages))]
    for ranks in stages:
        yield from permutations(ranks, 2)
    for ranks, following in pairwise(stages):
        yield from zip(ranks, following, strict=True)


def piece_routes(grid: Grid) -> Iterator[tuple[int, int]]:
    """The (sender, receiver) ranks for pieces: from a stage's other columns to its first."""
    for stage in range(len(grid.stages)):
        first, *others = grid.ranks(stage)
        yield from ((rank, first) for rank in others)


class Links:
    """One rank's connections to the other ranks of its group.

    Every wait fails after `seconds`, or at once if the peer's process has ended.
    """

    def __init__(self, grid: Grid, rank: int, seconds: float, device: torch.device) -> None:
        self.grid, self.rank, self.shard = grid, rank, grid.shard(rank)
        self.seconds, self.device = seconds, device
        self._stage = grid.stage_of(rank)
        self._columns = grid.ranks(self._stage)
        self._sending: list[tuple[Wait, Tensor]] = []
        torch.set_num_threads(1)

    def connect(self, rows: Transport, pieces: Transport) -> None:
        """Sets the transports. Pieces need their own, since another thread gathers them."""
        self._rows, self._pieces = rows, pieces

    def _neighbour(self, step: int) -> int:
        return self.grid.ranks(self._stage + step)[self.shard.column]

    @_exchange()
    def expect(self, rows: int, width: int) -> Callable[[], Tensor]:
        """Starts to receive rows from the previous stage. Call the result to wait for them."""
        tensor = torch.empty(rows, width, device=self.device)
        arrival = self._rows.receive(tensor, self._neighbour(-1))

        @_exchange()
        def wait() -> Tensor:
            arrival()
            return tensor

        return wait

    @_exchange()
    def send(self, values: Tensor) -> None:
        """Sends rows to the next stage, in the background."""
        self._sending.append((self._rows.send(values, self._neighbour(1)), values))

    @_exchange()
    def finish_sending(self) -> None:
        while self._sending:
            self._sending.pop()[0]()

    @_exchange()
    def gather(self, local: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """An all-gather within the stage. `sizes` says how many values each column has."""
        padded = local.new_zeros(max(*sizes, 1))
        padded[: local.numel()] = local.flatten()
        parts = [torch.empty_like(padded) for _ in sizes]
        self._rows.all_gather(parts, padded, self._columns)
        return [part[:size] for part, size in zip(parts, sizes, strict=True)]

    @_exchange()
    def gather_pieces(self, local: bytes) -> list[NDArray[np.uint8]]:
        """Gathers every column's bytes on the stage's first column. Other columns get []."""
        tensor = torch.frombuffer(bytearray(local), dtype=torch.uint8)
        first, *others = self._columns
        if self.rank != first:
            self._pieces.send(tensor, first)()
            return []
        parts = {rank: torch.empty_like(tensor) for rank in others}
        for wait in [self._pieces.receive(part, rank) for rank, part in parts.items()]:
            wait()
        return [part.numpy() for part in (tensor, *parts.values())]
