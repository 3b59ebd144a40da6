"""The ways in which a run can depart from the plain schedule.

On the plain schedule threads run in the order in which they woke, each until it
waits; every message takes `LATENCY`; and nothing fails. A seed stands for a list of
departures from it. Each says where it applies in terms that survive the removal of
the others, which is what lets a failure be shrunk.
"""

import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

LATENCY = 1e-5
HARNESS = -1  # as the sender of what ends a barrier, or a wait for a flag
RESULT = "result"  # the kind of message that ends a collective


class Process(NamedTuple):
    stage: int  # which of the runs that make up the test
    rank: int
    restarts: int


class Point:
    """No enum: these are read at every step, and an enum's members are slow to read."""

    LINE = 0  # before a line
    LOCK = 1  # before taking a lock
    WAKE = 2  # at the end of a wait, or the start of a thread
    STORE = 3  # between the read and the write of a line such as `w = w + 1`
    FILE = 4  # in the middle of a change to a file
    CHANGE = 5  # before a line of the runtime that changes an object or a container
    LOOP = 6  # in a loop of the runtime over a dict, and not over a copy of it
    SLEEP = 7  # before such a change, in a function that goes on to sleep


class Ambush(enum.Enum):
    """The kind of line that a seed lies in wait at. `hazards.py` finds them."""

    CHANGES = enum.auto()  # for a stale look at shared state
    SLEEPERS = enum.auto()  # for a lost wake-up


class Site(NamedTuple):
    """A place where a thread can be switched out."""

    file: str
    line: int
    function: str
    point: int


class Switch(NamedTuple):
    """At its `visit`th arrival at `site`, a process sets the running thread aside."""

    process: Process
    site: Site
    visit: int
    pause: float  # with none, the thread only goes to the back of the queue
    to: int | None  # the number of the thread to run instead


class Collect(NamedTuple):
    """The garbage collector runs."""

    process: Process
    site: Site
    visit: int


class Delay(NamedTuple):
    """The `number`th message of a kind between two ranks is slow."""

    stage: int
    source: int
    target: int
    kind: str
    number: int
    seconds: float


class Rules(enum.StrEnum):
    """Whose rules a process group follows."""

    GLOO = "gloo"
    NCCL = "nccl"


class Freedom(enum.Enum):
    """What a backend may do with collectives, but does not on the plain schedule."""

    EARLY_END = enum.auto()  # a call ends without the ranks whose data it does not need
    SUM_ORDER = enum.auto()  # a reduction takes the ranks in another order
    UNBUFFERED = enum.auto()  # NCCL: a send does not end before its receive has started
    ONE_QUEUE = enum.auto()  # NCCL: a rank's groups do not run side by side


class Liberty(NamedTuple):
    """The backend uses a freedom, for the calls that `key` describes."""

    stage: int
    freedom: Freedom
    key: str


class FaultKind(enum.StrEnum):
    """What a `Fault` does.

    Attributes:
        KILL: The rank dies.
        RESTART: The rank dies, and a new process takes its place after `seconds`.
        FREEZE: The rank stands still for `seconds`.
        PARTITION: For `seconds`, nothing passes between `ranks` and the rest.
        CUT: The connections between two ranks break, and lose what they carry.
    """

    KILL = "kill"
    RESTART = "restart"
    FREEZE = "freeze"
    PARTITION = "partition"
    CUT = "cut"


FATAL_FAULTS = FaultKind.KILL, FaultKind.RESTART


class Fault(NamedTuple):
    """A fault that a seed injects.

    Attributes:
        stage: The stage of the test in which it strikes.
        after: It strikes when the test's body has taken this many steps. A step is a
            message, the start or end of a collective, or a use of a store or file.
        kind: What it does.
        ranks: The ranks that it strikes.
        seconds: How long it lasts, in virtual time. This is 0 for a kill or a cut.
    """

    stage: int
    after: int
    kind: FaultKind
    ranks: tuple[int, ...]
    seconds: float


Choice = Switch | Collect | Delay | Liberty | Fault


@dataclass(frozen=True)
class Plan:
    """All that decides a run."""

    seed: int
    fault_kinds: Collection[FaultKind] = ()
    script: tuple[Choice, ...] | None = None  # if given, these and no other choices
    rules: Rules = Rules.GLOO  # of the groups that ask for gloo

    @property
    def switches_in_the_runtime(self) -> bool:
        """Whether threads can switch at the runtime's lines, which is slow."""
        return self.seed % 3 == 2 or self.ambush is not None

    @property
    def ambush(self) -> Ambush | None:
        """Which of the runtime's lines alone count, and are held for long, if any.

        The first seeds go to one of each strategy, with and without all its lines.
        """
        if self.seed < 12:
            return None
        if self.seed % 3 == 0:
            return Ambush.CHANGES
        return Ambush.SLEEPERS if self.seed % 6 == 4 else None

    @property
    def sends_at_once(self) -> bool:
        """Whether a connection takes frames without the help of its writer."""
        return self.seed % 5 != 4
