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
    """What a backend can do beyond carrying frames.

    The conformance suite reports a case that needs a missing feature as unsupported.

    Attributes:
        FAILURE_DETECTION: `receive` raises promptly when the process at the other end
            dies.
        DYNAMIC_MEMBERSHIP: Connections can be opened at any time. So workers can join
            a running group, and a large group opens each connection on first use.
        TLS: `Endpoint.tls` is honoured.
    """

    FAILURE_DETECTION = "failure_detection"
    DYNAMIC_MEMBERSHIP = "dynamic_membership"
    TLS = "tls"


class Connection(abc.ABC):
    """A two-way channel to one peer. Implement `send`, `receive` and `close`.

    At most one thread sends and one receives at a time, and any thread may close.
    Frames may be lost, repeated or reordered, but never altered.

    Attributes:
        label: What metrics call this kind of connection.
        resumable: Whether a break may be the network's fault, so that dialling again
            can help.
        detects_silence: Whether the connection breaks by itself once the peer has not
            answered for `Endpoint.silence_timeout`.
        is_reliable: Whether the connection loses frames only by breaking, so that the
            runtime can probe less eagerly for lost ones.
    """

    label = ""
    resumable = False
    detects_silence = False
    is_reliable = False

    @abc.abstractmethod
    def send(self, frames: Sequence[Frame]) -> None:
        """Send each frame's `header` and `buffers`. This may block.

        Raises:
            OSError: The connection is broken.
        """

    @abc.abstractmethod
    def receive(self) -> Sequence[Frame]:
        """Wait for one or more frames, with writable buffers that the caller keeps.

        Raises:
            OSError: The connection is broken, or closed at either end.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """End the connection, and release a blocked `send` or `receive`.

        It may be called more than once.
        """

    def try_send(self, frame: Frame) -> bool:
        """Send a frame if that will not block, and say whether it went.

        Optional. It saves a hand-off to the sending thread.
        """
        return False

    def descriptor(self) -> int | None:
        """Return a descriptor that turns readable when there is more to `receive`.

        Optional, with `has_unread`. Connections that have one can share their threads.
        The descriptor must stay open as long as this object exists, and turn readable
        at `close`.
        """
        return None

    def has_unread(self) -> bool:
        """Say whether bytes that were taken from `descriptor` still await `receive`."""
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
        """Say whether this connection can send `buffer` without copying it."""
        return False


@dataclass(frozen=True)
class Endpoint:
    """Where a transport listens, and how it connects.

    Attributes:
        bind_host: The IP address of this machine on which to listen.
        advertised_host: The host that peers dial, which is usually the same.
        ports: Listen on the first of these that is free. 0 means any port.
        tls: The certificates for mutual TLS, or None.
        silence_timeout: The seconds after which a silent peer counts as lost. None
            leaves that to the transport.
        between_hosts: The backend that `hybrid` uses for peers on other hosts.
        is_ring: Whether the group is too large for a thread for each peer.
    """

    bind_host: str
    advertised_host: str
    ports: Sequence[int] = (0,)
    tls: Tls | None = None
    silence_timeout: float | None = None
    between_hosts: str = "tcp"
    is_ring: bool = False


class Transport(abc.ABC):
    """One worker's end of a backend. It is made anew for each `init_rpc`.

    Implement `listen`, `connect` and `close`.

    Attributes:
        features: What the backend can do beyond carrying frames.
    """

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
