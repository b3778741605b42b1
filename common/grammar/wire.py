"""What a matcher's process and its owner say to each other.

The process says that it has taken a socket by sending its process id. The owner sends a JSON
opening, then each token in turn. The process answers each with a byte for its state, then a mask or
a reason.
"""

import socket
import struct

MAY_GO_ON, MUST_END, FAILED = range(3)
NUMBER = struct.Struct("<I")


def send(link: socket.socket, message: bytes) -> None:
    link.sendall(NUMBER.pack(len(message)) + message)


def receive(link: socket.socket) -> bytes:
    """Raises OSError if the other end has gone."""
    return _read(link, *NUMBER.unpack(_read(link, NUMBER.size)))


def _read(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := link.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError("the other end has closed")
        data += part
    return data
