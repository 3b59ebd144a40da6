"""Passes open files over a channel.

multiprocessing's own functions wait for an acknowledgement on macOS and from Python
3.14 on, and would take the next message on the channel for it.
"""

import os
import socket
from collections.abc import Sequence
from multiprocessing.connection import Connection


def send_descriptors(channel: Connection, descriptors: Sequence[int]) -> None:
    with _socket_of(channel) as connection:
        socket.send_fds(connection, [b"\0"], descriptors)


def receive_descriptors(channel: Connection, count: int) -> list[int]:
    with _socket_of(channel) as connection:
        data, descriptors, _, _ = socket.recv_fds(connection, 1, count)
    if not data:
        raise EOFError
    return descriptors


def _socket_of(channel: Connection) -> socket.socket:
    connection = socket.socket(fileno=os.dup(channel.fileno()))
    connection.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    return connection
