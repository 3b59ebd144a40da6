"""What ranks and the conductor tell each other about process groups and stores."""

import enum
from typing import Any, NamedTuple

from rpctest.simulation.choices import Rules, Site


class Flow(enum.Flag):
    """Where a collective's data goes. With no flag, each member gets everyone's."""

    FROM_ROOT = enum.auto()
    TO_ROOT = enum.auto()
    SPLIT = enum.auto()  # a source has other pieces for each member, in equal numbers
    SEND = enum.auto()
    RECEIVE = enum.auto()


EVERYWHERE = Flow(0)
TRANSFER = Flow.SEND | Flow.RECEIVE
CONNECT, BARRIER, MONITORED_BARRIER = "connect", "barrier", "monitored_barrier"


class Join(NamedTuple):
    """The rank has made a group. Those with an equal `key` are its other members."""

    group: int  # the rank's own number for it
    key: tuple[object, str, int]  # its store's address, its name and its size
    position: int
    rules: Rules
    notices_loss: bool  # a call fails when a member is lost, not only at its timeout


class Call(NamedTuple):
    id: int
    group: int
    operation: str
    flow: Flow
    peer: int | None  # the root, or the other end of a transfer; a position
    tag: int
    reduction: str | None
    dtypes: tuple[str, ...]  # of its input pieces; it has no input if this is empty
    timeout: float
    site: Site


class Launch(NamedTuple):
    calls: list[Call]
    is_batch: bool


class Read(NamedTuple):
    """The conductor asks for a call's input, as it is at this moment."""

    call: int


class Input(NamedTuple):
    call: int
    pieces: list[bytes]


class End(NamedTuple):
    """The rank is to write a call's result, and let those that wait for it go on."""

    call: int
    pieces: list[bytes]
    source: int | None = None  # of a receive
    error: str | None = None
    is_timeout: bool = False


class StoreRequest(NamedTuple):
    id: int
    store: int | None  # None while it is being opened
    operation: str
    arguments: tuple[Any, ...]
    timeout: float
    site: Site


class StoreFailure(enum.Enum):
    TIMEOUT = enum.auto()
    NETWORK = enum.auto()
    REFUSED = enum.auto()


class StoreReply(NamedTuple):
    id: int
    value: Any  # or the failure's text
    failure: StoreFailure | None = None
