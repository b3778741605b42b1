"""Tensors in the host's memory, over sockets that the ranks have already opened to each other."""

import socket
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

Wait = Callable[[], object]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (received := connection.recv_into(buffer)):
            raise ConnectionError("it closed its connection")
        buffer = buffer[received:]


class SocketTransport:
    """Both ends know each tensor's size, so only its bytes travel.

    A socket carries one direction, since TLS cannot read and write on two threads at once.
    """

    def __init__(
        self, outgoing: Mapping[int, socket.socket], incoming: Mapping[int, socket.socket]
    ) -> None:
        self._outgoing, self._incoming = outgoing, incoming
        # One thread for each socket keeps its tensors in order.
        sockets = (*outgoing.values(), *incoming.values())
        self._threads = {connection: ThreadPoolExecutor(1) for connection in sockets}

    def send(self, tensor: Tensor, rank: int) -> Wait:
        connection = self._outgoing[rank]
        return self._threads[connection].submit(connection.sendall, _bytes_of(tensor)).result

    def receive(self, tensor: Tensor, rank: int) -> Wait:
        connection = self._incoming[rank]
        return self._threads[connection].submit(_receive_into, connection, _bytes_of(tensor)).result

    def all_gather(self, parts: list[Tensor], local: Tensor, ranks: Sequence[int]) -> None:
        sending = [self.send(local, rank) for rank in ranks if rank in self._outgoing]
        for part, rank in zip(parts, ranks, strict=True):
            if rank in self._incoming:
                _receive_into(self._incoming[rank], _bytes_of(part))
            else:
                part.copy_(local)
        for wait in sending:
            wait()
