"""What a matcher's process and its owner say to each other.

Every message is its length, then its bytes. The process first sends its process id. The owner sends
an opening in JSON, and then one token at a time. The process answers each with one byte of state,
followed by a bit for each allowed token or, after FAILED, by the reason.
"""

import socket
import struct

MAY_GO_ON, MUST_END, FAILED = range(3)
NUMBER = struct.Struct("<I")


def send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(NUMBER.pack(len(message)) + message)


def receive(connection: socket.socket) -> bytes:
    """Raises OSError if the other end has gone."""
    return _read(connection, *NUMBER.unpack(_read(connection, NUMBER.size)))


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError("the other end has closed")
        data += part
    return data
