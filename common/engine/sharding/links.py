"""What the processes of a group send each other: a step's rows, and pieces of KV."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, permutations
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.engine.job import EngineError
from common.engine.sharding.sockets import Wait
from common.model.shards import Grid


class Transport(Protocol):
    """`send` and `receive` begin at once, and return what waits for their end."""

    def send(self, tensor: Tensor, rank: int) -> Wait: ...
    def receive(self, tensor: Tensor, rank: int) -> Wait: ...
    def all_gather(self, parts: list[Tensor], own: Tensor, ranks: Sequence[int]) -> None: ...


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EngineError(
            "ran out of device memory in an exchange between ranks; lower --gpu-memory-utilization"
        ) from None
    except (OSError, RuntimeError) as error:  # as sockets and torch raise
        raise EngineError(f"lost touch with another rank: {error}") from None


def row_routes(grid: Grid) -> Iterator[tuple[int, int]]:
    """Each sender and receiver of rows: among a stage's columns, and on to the next stage."""
    stages = [grid.ranks(stage) for stage in range(len(grid.stages))]
    for ranks in stages:
        yield from permutations(ranks, 2)
    for ranks, following in pairwise(stages):
        yield from zip(ranks, following, strict=True)


def piece_routes(grid: Grid) -> Iterator[tuple[int, int]]:
    """Each sender and receiver of pieces: from a stage's other columns to its first."""
    for stage in range(len(grid.stages)):
        first, *others = grid.ranks(stage)
        yield from ((rank, first) for rank in others)


class Links:
    """Every wait ends after `seconds`, or at once if the peer's process has ended."""

    def __init__(self, grid: Grid, rank: int, seconds: float, device: torch.device) -> None:
        self.grid, self.rank, self.shard = grid, rank, grid.shard(rank)
        self.seconds, self.device = seconds, device
        self._stage = grid.stage_of(rank)
        self._columns = grid.ranks(self._stage)
        self._sending: list[tuple[Wait, Tensor]] = []
        torch.set_num_threads(1)

    def connect(self, rows: Transport, pieces: Transport) -> None:
        """KV is gathered on another thread than rows, so it needs a transport of its own."""
        self._rows, self._pieces = rows, pieces

    def _neighbour(self, step: int) -> int:
        return self.grid.ranks(self._stage + step)[self.shard.column]

    @_exchange()
    def expect(self, rows: int, width: int) -> Callable[[], Tensor]:
        """From the stage before. They travel from now on, and the result waits for them."""
        tensor = torch.empty(rows, width, device=self.device)
        arrival = self._rows.receive(tensor, self._neighbour(-1))

        @_exchange()
        def wait() -> Tensor:
            arrival()
            return tensor

        return wait

    @_exchange()
    def send(self, values: Tensor) -> None:
        """To the next stage, in the background."""
        self._sending.append((self._rows.send(values, self._neighbour(1)), values))

    @_exchange()
    def finish_sending(self) -> None:
        while self._sending:
            self._sending.pop()[0]()

    @_exchange()
    def gather(self, own: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Each column's values, flat, given how many each has. It waits for every column."""
        padded = own.new_zeros(max(*sizes, 1))
        padded[: own.numel()] = own.flatten()
        parts = [torch.empty_like(padded) for _ in sizes]
        self._rows.all_gather(parts, padded, self._columns)
        return [part[:size] for part, size in zip(parts, sizes, strict=True)]

    @_exchange()
    def gather_pieces(self, own: bytes) -> list[NDArray[np.uint8]]:
        """Each column's bytes for the first column, and nothing for the others."""
        tensor = torch.frombuffer(bytearray(own), dtype=torch.uint8)
        first, *others = self._columns
        if self.rank != first:
            self._pieces.send(tensor, first)()
            return []
        parts = {rank: torch.empty_like(tensor) for rank in others}
        for wait in [self._pieces.receive(part, rank) for rank, part in parts.items()]:
            wait()
        return [part.numpy() for part in (tensor, *parts.values())]
