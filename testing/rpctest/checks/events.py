"""What a rank tells the judge. Its collectives are in `rpctest.collectives.calls`."""

import enum
from collections.abc import Hashable
from typing import NamedTuple

from rpctest.checks import Check
from rpctest.collectives import calls
from rpctest.usercode import Stack


class Finding(NamedTuple):
    """A mistake. The first line of `text` says it all in brief."""

    check: Check
    text: str  # it follows "rank 0"
    stack: Stack = ()


class Released(NamedTuple):
    """The rank is about to let others go on, through something that they share."""

    channel: Hashable


class Acquired(NamedTuple):
    """The rank may have been waiting for any earlier release of this channel."""

    channel: Hashable


class Untraceable(NamedTuple):
    """The rank talks to others in a way that is not followed, such as RPC."""


class Use(enum.Enum):
    READ = "reads"
    WRITE = "writes"  # from the start, so that a reader could see a part
    REMOVE = "removes"
    PUBLISH = "publishes"  # changes it in a way that is safe: a rename or an append
    MAKE = "makes"  # a folder
    LOOK = "looks for"
    LIST = "lists"
    LOCK = "locks"


class FileUsed(NamedTuple):
    path: str
    use: Use
    stack: Stack = ()


class Replicas(NamedTuple):
    """Names a set of tensors that each of `members` has, and should have alike."""

    declaration: str
    members: tuple[int, ...]  # ranks of the default group
    is_explicit: bool  # the user declared it, so each member must have every tensor


class Checksums(NamedTuple):
    replicas: Replicas
    number: int  # among this rank's sets that have the same `replicas`
    sums: dict[str, tuple[int, int]]  # by name: optimizer steps so far, and checksum
    stack: Stack  # of the declaration
    is_last: bool = False
    # Of a last one: whether the garbage collector chose its moment, and a count of
    # the tensors' changes, which tells if the ranks' moments were the same.
    is_untimely: bool = False
    version: int = 0
    # Of DDP's last one: what has been done to the tensors since the wrapper last ran.
    changes: Hashable = None


class ReplicasMayDiffer(NamedTuple):
    """The program has set up local SGD."""


class FaultRule(NamedTuple):
    """Told when a test sets a rule, and again with its `hits` at the end."""

    id: int
    description: str
    stack: Stack
    hits: int | None


Event = (
    calls.Event
    | Finding
    | Released
    | Acquired
    | Untraceable
    | FileUsed
    | Checksums
    | ReplicasMayDiffer
    | FaultRule
)


class Timed(NamedTuple):
    """An event as it travels. All ranks read one clock: the host's monotonic one."""

    time: float
    event: Event
