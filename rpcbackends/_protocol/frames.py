"""Frames, which are what a link hands to a connection, and their kinds."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

PROTOCOL_VERSION = 5


class Kind(enum.IntEnum):
    """What a frame is for. The numbers are part of the wire format."""

    HELLO = 0  # the handshake of a new connection
    ACK = 1  # acknowledgements, and probes that ask for one
    CHUNK = 2  # the rest of a large message; its first frame has its own kind
    CREDIT = 3  # room for more calls or items, and news of timeouts
    MEMBERSHIP = 4  # who has joined, is ready, is leaving or is lost
    SHUTDOWN = 5  # a round of the vote that ends a graceful shutdown
    CALL = 6  # rpc_sync and rpc_async
    REMOTE = 7  # remote
    FETCH = 8  # RRef.to_here
    RESULT = 9  # the answer to any of those three
    ERROR = 10  # their failure
    RREF = 11  # reference counting
    GRADIENT = 12  # gradients of a backward pass
    BACKWARD = 13  # the progress and end of a backward pass
    CONTEXT = 14  # the release of an autograd context


class Frame(NamedTuple):
    """The unit that a connection carries: a header and any number of buffers."""

    header: bytes
    buffers: Sequence[memoryview] = ()
    # A label for wrappers on the sending side. A transport need not carry it.
    kind: Kind | None = None


class ProtocolError(ConnectionError):
    """The other end sent bytes that no worker of this version would send."""
