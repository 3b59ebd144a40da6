"""What a backend implements: a way to open connections that carry frames.

The handshake, ordering, resending, chunking and flow control are the runtime's.
"""

import abc
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from rpcbackends._protocol.frames import Frame
from rpcbackends._tls import Tls


class Feature(enum.Enum):
    """What a backend can do beyond carrying frames."""

    # `receive` raises promptly when the process at the other end dies.
    FAILURE_DETECTION = "failure_detection"
    # Connections can be opened at any time, so workers can join a running group.
    DYNAMIC_MEMBERSHIP = "dynamic_membership"
    # `Endpoint.tls` is honoured.
    TLS = "tls"


class Connection(abc.ABC):
    """A two-way channel to one peer.

    At most one thread sends and one receives at a time; any thread may close.
    Frames may be lost, repeated or reordered, but never altered.
    """

    label = ""  # what metrics call this kind of connection
    # Whether a break may be the network's fault, so that dialling again can help.
    resumable = False
    # Whether it breaks by itself after `Endpoint.silence_timeout` without an answer.
    detects_silence = False
    # Whether it loses frames only by breaking, so that probes for lost ones can wait.
    is_reliable = False

    @abc.abstractmethod
    def send(self, frames: Sequence[Frame]) -> None:
        """Send the frames. May block. Raises `OSError` if the connection is broken."""

    @abc.abstractmethod
    def receive(self) -> Sequence[Frame]:
        """Wait for one or more frames, whose buffers the caller then owns.

        Raises `OSError` once the connection is broken or closed at either end.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """End the connection and release a blocked `send` or `receive`. Idempotent."""

    def try_send(self, frame: Frame) -> bool:
        """Send a frame if that will not block, and say whether it went.

        Optional. It saves a hand-off to the sending thread.
        """
        return False

    def descriptor(self) -> int | None:
        """Return a descriptor that turns readable when there is more to `receive`.

        Optional, with `has_unread`. Such connections can share their threads. It must
        stay open as long as this object exists, and turn readable at `close`.
        """
        return None

    def has_unread(self) -> bool:
        """Say whether it holds bytes that it has already taken from the descriptor."""
        return False

    def allocate_shared(self, size: int) -> memoryview | None:
        """Return memory that this connection can send without copying, if it has any.

        Optional, with `is_shared`. Such buffers are sent whole, whatever their size.
        """
        return None

    def common_allocator(self) -> Callable[[int], memoryview | None] | None:
        """Return an `allocate_shared` for one message that goes to many peers.

        Optional. Any connection may be given its buffers, and no receiver's writes to
        them may reach another.
        """
        return None

    def is_shared(self, buffer: memoryview) -> bool:
        """Say whether the buffer is one that it can send without copying."""
        return False


@dataclass(frozen=True)
class Endpoint:
    """Where a transport listens, and how it connects."""

    bind_host: str  # an IP address of this machine
    advertised_host: str  # what peers dial; usually the same
    ports: Sequence[int] = (0,)  # take the first that is free; 0 means any
    tls: Tls | None = None
    silence_timeout: float | None = None  # seconds; None leaves it to the transport
    between_hosts: str = "tcp"  # the backend that `hybrid` uses for far peers
    is_ring: bool = False  # a large group, in which a thread for each peer is too many


class Transport(abc.ABC):
    """One worker's end of a backend. It is made anew for each `init_rpc`."""

    features: ClassVar[frozenset[Feature]] = frozenset()

    @abc.abstractmethod
    def listen(self, endpoint: Endpoint, accept: Callable[[Connection], None]) -> str:
        """Start listening, and return the address that peers pass to `connect`.

        Each incoming connection goes to `accept`, which returns at once.
        """

    @abc.abstractmethod
    def connect(self, address: str, timeout: float) -> Connection:
        """Open a connection to a listening peer, or raise `OSError`.

        `ConnectionRefusedError` means that nobody listens there any more.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Stop listening and end the transport's threads. Connections close first."""

    def disown(self) -> None:
        """Drop the sockets that a forked child inherited, without disturbing them.

        Optional. While a child holds them, peers cannot see the parent die.
        """
        return
