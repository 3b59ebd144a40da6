"""What a rank tells the judge about its collectives."""

from typing import NamedTuple

from rpctest.usercode import Stack

SEND, RECEIVE, NEW_GROUP = "send", "recv", "new_group"


class Joined(NamedTuple):
    """The rank has started a default process group."""

    rank: int  # in that group, which need not be its rank in the test
    world_size: int


class Signature(NamedTuple):
    """The arguments of a call that other ranks depend on."""

    operation: str
    dtypes: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    reduction: str | None = None
    root: int | None = None
    peer: int | None = None  # of a send or a receive, which may also take any
    tag: int = 0
    # Of an all-to-all: the number of elements for, and from, each member.
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()  # if the call takes memory as it lies, out of order
    ranks: tuple[int, ...] = ()  # of a new group


class Call(NamedTuple):
    """Sent before the call starts, as a mismatch can abort the process."""

    id: int
    group: str
    backend: str  # a group may have several, each with its own order of calls
    members: tuple[int, ...]  # `root` and `peer` are positions in this
    position: int  # the caller's
    signature: Signature
    stack: Stack
    timeout: float
    handling: str | None  # the error that the caller was handling
    layer: str = ""  # of FSDP, which ranks must agree on
    bucket: str = ""  # of DDP
    is_deferred: bool = False  # it is asynchronous, and `Waited` will tell of its end


class Launched(NamedTuple):
    id: int


class Refused(NamedTuple):
    """The backend raised an error in place of starting the call."""

    id: int


class Waited(NamedTuple):
    id: int


class WaitFailed(NamedTuple):
    """The test has seen an error from one of its collectives."""


Event = Joined | Call | Launched | Refused | Waited | WaitFailed
