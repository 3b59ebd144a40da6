"""Frames, which are what a link hands to a connection, and their kinds."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

PROTOCOL_VERSION = 5


class Kind(enum.IntEnum):
    """What a frame is for. The numbers are part of the wire format.

    Attributes:
        HELLO: The handshake of a new connection.
        ACK: Acknowledgements, and probes that ask for one.
        CHUNK: The rest of a large message, whose first frame has its own kind.
        CREDIT: Room for more calls or items, and news of timeouts.
        MEMBERSHIP: News of who has joined, is ready, is leaving or is lost.
        SHUTDOWN: A round of the vote that ends a graceful shutdown.
        CALL: A call by `rpc_sync` or `rpc_async`.
        REMOTE: A call by `remote`.
        FETCH: A request by `RRef.to_here`.
        RESULT: The answer to a `CALL`, `REMOTE` or `FETCH`.
        ERROR: The failure of one of those three.
        RREF: Reference counting.
        GRADIENT: The gradients of a backward pass.
        BACKWARD: The progress and end of a backward pass.
        CONTEXT: The release of an autograd context.
    """

    HELLO = 0
    ACK = 1
    CHUNK = 2
    CREDIT = 3
    MEMBERSHIP = 4
    SHUTDOWN = 5
    CALL = 6
    REMOTE = 7
    FETCH = 8
    RESULT = 9
    ERROR = 10
    RREF = 11
    GRADIENT = 12
    BACKWARD = 13
    CONTEXT = 14


class Frame(NamedTuple):
    """The unit that a connection carries.

    Attributes:
        header: Bytes that only the runtime reads.
        buffers: Any number of buffers, such as the data of tensors.
        kind: A label for wrappers on the sending side. A transport need not carry it.
    """

    header: bytes
    buffers: Sequence[memoryview] = ()
    kind: Kind | None = None


class ProtocolError(ConnectionError):
    """The other end sent bytes that no worker of this version would send."""
