"""What a pool's driver and its workers tell each other, beside calls.

They are not calls, so they need no free thread, and are no work to wait for.
"""

from typing import NamedTuple

from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.messages import carried_as

DRIVER = "driver"
TAKEN_OUT = "it was taken out of the pool"
CLEANUP_SECONDS = 2.0  # that an ending pool gives a call which nobody wants any more


@carried_as(Kind.MEMBERSHIP)
class Serving(NamedTuple):
    """A worker's first word to the driver."""

    pid: int
    ticket: int | None  # by which the driver knows a process that it started


@carried_as(Kind.MEMBERSHIP)
class Poll(NamedTuple):
    number: int


@carried_as(Kind.MEMBERSHIP)
class Report(NamedTuple):
    """Answers a poll with the worker's open work, as `list_open_work` gives it."""

    number: int
    work: tuple[tuple[str, str], ...]


@carried_as(Kind.MEMBERSHIP)
class Leave(NamedTuple):
    """End once idle; or with `voters`, once all of those are."""

    voters: tuple[int, ...]


@carried_as(Kind.MEMBERSHIP)
class Output(NamedTuple):
    stream: str  # "stdout" or "stderr"
    data: bytes
