"""The messages of the runtime itself, and the way that any message is declared.

A message is a NamedTuple of plain data, marked with the kind of frame that carries it.
Its annotations are checked on arrival. A new field goes last, with a default.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgpack
import msgspec

from rpcbackends._protocol.frames import Kind, ProtocolError
from rpcbackends._protocol.members import Member

M = TypeVar("M", bound=type)

Id = tuple[int, int]  # the incarnation that made it, and a serial number
ExtensionHeaders = dict[str, Any]  # by the key of the extension that wrote each
# The RRefs of a message's value: the owner, the value, and the copy's hold if any.
Copies = tuple[tuple[Member, Id, Id | None], ...]

kind_of: dict[type, Kind] = {}

# msgspec is the faster, but only msgpack takes a subclass of `str` or of a number.
encode = msgspec.msgpack.Encoder(
    enc_hook=lambda value: msgspec.Raw(msgpack.packb(value))
).encode


def prepared(checked_type: M) -> M:
    """Have msgspec study a type now. Its 0.19 crashes if two threads do so at once."""
    msgspec.msgpack.Decoder(checked_type)
    return checked_type


def boxed(expected: Any) -> Any:
    """Return a type that holds one `value`. msgspec studies a bare one at each use."""
    return prepared(msgspec.defstruct("Box", [("value", expected)], array_like=True))


def carried_as(kind: Kind) -> Callable[[M], M]:
    def declare(message_type: M) -> M:
        kind_of[message_type] = kind
        return prepared(message_type)

    return declare


def checked(data: Any, expected: Any) -> Any:
    """Return what a peer sent as the `expected` type."""
    try:
        return msgspec.convert(data, expected)
    except msgspec.ValidationError as error:
        raise malformed(error) from None


def malformed(error: msgspec.ValidationError) -> ProtocolError:
    return ProtocolError(f"a message is malformed: {error}")


# Calls


class Layout(enum.IntEnum):
    """What the value of a request holds."""

    ARGS = 0
    ARGS_AND_KWARGS = 1
    WITH_FUNCTION = 2  # the function itself, which cannot be imported, then both
    RREF_METHOD = 3  # an RRef, the name of its method, the kwargs, then the args


class ActorSpec(NamedTuple):
    concurrency: int
    coroutines: tuple[str, ...]  # the names of the methods that are `async def`


class CallOptions(NamedTuple):
    """How a request differs from a plain call."""

    expires: bool = False  # it is dropped if its timeout passes before it starts
    streams: bool = False
    actor: Id | None = None  # the actor whose method it calls
    actor_sequence: int = 0  # its place among its caller's calls to that actor
    actor_spec: ActorSpec | None = None  # it makes an actor
    closes: bool = False  # it ends the actor
    restarts_timeout: bool = False  # see `RestartTimeouts`


PLAIN_CALL = CallOptions()


class Request(NamedTuple):
    call_id: int
    function: str
    layout: Layout
    value_id: Id | None  # of the RRef that it fills or reads
    headers: ExtensionHeaders | None
    timeout: float | None  # how long its caller will wait
    options: CallOptions | None = None


@carried_as(Kind.CALL)
class Call(Request):
    """Run a function, and send back its result."""

    __slots__ = ()


@carried_as(Kind.REMOTE)
class Create(Request):
    """Run a function, and keep its result as the value of an RRef."""

    __slots__ = ()


@carried_as(Kind.FETCH)
class Fetch(Request):
    """Send back the value of an RRef."""

    __slots__ = ()


@carried_as(Kind.RESULT)
class Result(NamedTuple):
    call_id: int
    headers: ExtensionHeaders | None
    items: int = 0  # how many its stream sent before it


@carried_as(Kind.ERROR)
class Failure(NamedTuple):
    call_id: int
    error: Any  # as `pack_error` describes it
    items: int = 0


# Cancelling, and timeouts


@carried_as(Kind.CALL)
class Cancel(NamedTuple):
    call_id: int
    is_fenced: bool  # it may overtake its large request, so a `CancelFence` is sent


@carried_as(Kind.CREDIT)
class TimedOut(Cancel):
    """The caller has stopped waiting. The callee replies with a `TimeoutReport`."""

    __slots__ = ()


@carried_as(Kind.CALL)
class CancelFence(NamedTuple):
    """Follows a large request in its lane, so the callee can forget the cancel."""

    call_id: int


class Progress(enum.IntEnum):
    """How far a call had come when it timed out."""

    IN_TRANSIT = 0  # its request had not arrived, or its answer had left
    QUEUED = 1  # and it will still run
    DROPPED = 2
    STARTED = 3


@carried_as(Kind.CREDIT)
class TimeoutReport(NamedTuple):
    call_id: int
    progress: Progress


@carried_as(Kind.CREDIT)
class RestartTimeouts(NamedTuple):
    """An actor has started a call, so those in its queue get their timeouts anew."""

    call_ids: tuple[int, ...]


# An actor sends `RestartTimeouts` at most once in this share of a timeout, and callers
# lengthen their timeouts to make up for that.
RESTART_INTERVAL_SHARE = 0.05

# Streams

# How far a generator may run ahead of its reader.
WINDOW_ITEMS = 128
WINDOW_BYTES = 16 << 20
# How long a stream counts as being read, after the last sign of its consumer.
STREAM_LEASE_SECONDS = 10.0


@carried_as(Kind.RESULT)
class Item(NamedTuple):
    call_id: int
    index: int  # type: ignore[assignment]
    headers: ExtensionHeaders | None


@carried_as(Kind.CREDIT)
class StreamAck(NamedTuple):
    """What the reader of a stream has read so far. It also renews the lease."""

    call_id: int
    items: int
    size: int
    is_waiting: bool  # for an item; the lease then lasts until the next ack


# Housekeeping


@carried_as(Kind.RREF)
class ActorGone(NamedTuple):
    """No handle to the actor is left, so its callers can forget their sequences."""

    actor: Id


@carried_as(Kind.CREDIT)
class Credit(NamedTuple):
    """Repays credits, so that the receiver may queue more calls."""

    amount: int


@carried_as(Kind.RREF)
class Bookkeeping(NamedTuple):
    entries: tuple[Any, ...]  # for the ledger, which checks each


# Starting and leaving. The roster declares its own.


@carried_as(Kind.MEMBERSHIP)
class Ready(NamedTuple):
    """The sender has connected to every other rank; in a ring, all are connected."""


@carried_as(Kind.MEMBERSHIP)
class Goodbye(NamedTuple):
    why: str
    is_group_ending: bool
    startup_failure: str | None  # the first error that kept a worker from starting
    has_finished: bool = False  # it leaves gracefully


@carried_as(Kind.SHUTDOWN)
class Ballot(NamedTuple):
    round: int
    was_active: bool
