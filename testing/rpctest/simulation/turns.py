"""What the conductor and the ranks tell each other. Only one of them runs at a time."""

import pickle
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from rpctest.simulation.choices import Collect, Plan, Process, Site, Switch

START = 1000.0  # of the virtual `time.monotonic`

ConnectionId = tuple[Process, int]  # who dialled, and a serial number


def send(channel: Connection, message: object) -> None:
    # `Connection.send` takes longer to set its pickler up than a turn takes to pickle.
    channel.send_bytes(pickle.dumps(message))


def receive(channel: Connection) -> Any:
    return pickle.loads(channel.recv_bytes())


class Thread(NamedTuple):
    number: int
    name: str


class Begin(NamedTuple):
    """The conductor's first message. A `Turn` follows."""

    process: Process
    plan: Plan
    core: int | None


class Turn(NamedTuple):
    now: float
    inbox: list[object]
    horizon: float  # nothing happens elsewhere before this


class Note(NamedTuple):
    """Something that the test's own code did, for the story of the run."""

    verb: str
    site: Site


class Made(NamedTuple):
    """A choice that took effect."""

    thread: str
    choice: Switch | Collect


class Rest(NamedTuple):
    """The end of a turn."""

    now: float
    outbox: list[tuple[float, Thread | None, object]]  # when, from whom, and what
    alarm: float  # when it wants its next turn, if nothing arrives
    exit_code: int | None


# The network. Both sides send and receive all but `Listen` and `Dial`.


class Listen(NamedTuple):
    address: str
    is_open: bool


class Dial(NamedTuple):
    connection: ConnectionId
    address: str


class Accepted(NamedTuple):
    connection: ConnectionId


class Incoming(NamedTuple):
    connection: ConnectionId
    address: str


class Packet(NamedTuple):
    connection: ConnectionId
    frames: list[tuple[bytes, list[bytearray]]]
    kinds: tuple[str, ...]
    site: Site  # in the test's code, if its own thread sends it


class Hangup(NamedTuple):
    connection: ConnectionId
    is_refusal: bool = False


class FileStep(NamedTuple):
    """The rank is in the middle of changing a file."""

    verb: str
    name: str
    site: Site


class FileChange(NamedTuple):
    """The rank changes this path, at any point of the test. It is no step."""

    path: str
    is_temporary: bool  # `tempfile` has made it, under a name that is this seed's


class Footprint(NamedTuple):
    """The most memory that a rank has used, in bytes."""

    inherited: int
    added: int


class Signal(NamedTuple):
    pid: int
    number: int


class Uncontrolled(NamedTuple):
    """The test did something that no seed can own."""

    what: str
    stack: str


class LockCycle(NamedTuple):
    """Threads of this rank wait for each other's locks."""
