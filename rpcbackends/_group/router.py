"""Carries typed messages between the parts of this worker and those of its peers.

A body is `(name of the message's type, its fields, its value's content, its RRefs)`.
A large content travels as the last buffer, so that a receiver with no memory for it can
still tell which call to fail.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import msgpack
import msgspec

from rpcbackends._group.directory import Directory
from rpcbackends._group.peer import Myself, Peer
from rpcbackends._protocol.chunks import MOST_BUFFERS, writable
from rpcbackends._protocol.frames import Kind, ProtocolError
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import (
    Copies,
    Credit,
    boxed,
    encode,
    kind_of,
    malformed,
)
from rpcbackends._scheduling.signals import shielded
from rpcbackends._wire.buffers import Missing, pool
from rpcbackends._wire.names import Reference
from rpcbackends._wire.values import Encoded, Payload
from rpcbackends.errors import SerializationError, WorkerLostError

M = TypeVar("M")

_MOST_SMALL_RREFS = 256
_MOST_BODY_BYTES = 1 << 20
_NO_VALUE = Encoded(None, pool.allocate)
_COPIES = boxed(Copies)
# Messages that a graceful shutdown need not outlast.
_HOUSEKEEPING = frozenset({Kind.CREDIT, Kind.MEMBERSHIP, Kind.SHUTDOWN, Kind.RREF})


class ReferenceCounter(Protocol):
    """Counts the copies of RRefs that messages carry."""

    def export(self, rrefs: Sequence[Reference], to: Member, ordered: bool) -> Copies:
        """Describe copies for a message. `ordered`: no release can overtake it."""

    def adopt(self, copies: Copies) -> list[Reference]:
        """Make the RRefs of a message as it arrives, whether or not it is ever read."""


class HandlerError(Exception):
    """This worker failed on a well-formed message, so its sender is not to blame."""


class _MissingPayload(Payload):
    """A value that this worker had no room to receive."""

    __slots__ = ("problem",)
    problem: str

    def tensors(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SerializationError(self.problem)

    load = load_result = scalar = tensors


def _unpack_content(data: memoryview) -> Any:
    try:
        return msgpack.unpackb(data, use_list=False, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a value is malformed: {error!r:.200}") from error


class Router:
    """Turns messages into bodies for a peer's link, and bodies into handler calls.

    Any thread may send, and none blocks. Reader threads deliver, and so does a thread
    that sends to this worker itself. Each message type has one handler.
    """

    def __init__(self, directory: Directory, references: ReferenceCounter) -> None:
        self.activity = 0  # changes with every message that is work
        self.myself = Myself(directory.me, self.deliver)
        directory.add(self.myself)
        self._directory = directory
        self._references = references
        self._routes: dict[tuple[Kind, str], tuple[Any, Callable[..., None]]] = {}
        # Until this worker has joined, all but the news of members waits here.
        self._held: list[tuple[Any, ...]] | None = []
        self._holding = threading.RLock()
        self._is_opening = False
        self.route(Credit, self._on_credit)

    def route(
        self, type: type[M], handler: Callable[[Member, M, Payload], None]
    ) -> None:
        """Readers call `handler`, so it must neither block nor run user code."""
        self._routes[kind_of[type], type.__name__] = boxed(type), handler

    @shielded
    def open(self) -> None:
        with self._holding:
            self._is_opening = True
            for peer, *message in self._held or ():
                if peer.why_lost is None:
                    self._deliver_held(peer, *message)
            self._held = None

    def finish_delivering(self) -> None:
        """Wait for `open`, which may have a message of a peer that is now lost."""
        with self._holding:
            return

    @shielded
    def post(self, worker: int, message: Any, value: Any = None) -> None:
        """Send a one-way message, exactly once, without blocking."""
        peer = self._directory.peer(worker)
        self.send(
            peer, message, None if value is None else Encoded(value, peer.allocate)
        )

    @shielded
    def tell(self, worker: int, message: Any) -> None:
        """Send a small message, which nothing overtakes, unless the peer is lost."""
        kind = type(message)
        body = encode((kind.__name__, message, _NO_VALUE.content, None))
        with contextlib.suppress(WorkerLostError):
            self._directory.peer(worker).send(kind_of[kind], body, (), True)

    def send(self, peer: Peer, message: Any, encoded: Encoded | None) -> int:
        """Queue a message, and return its size."""
        if encoded is None:
            encoded = _NO_VALUE
        body, small = self.pack(peer, message, encoded)
        peer.send(kind_of[type(message)], body, buffers := encoded.buffers, small)
        return len(body) + sum(map(len, buffers)) if buffers else len(body)

    def pack(
        self,
        peer: Peer,
        message: Any,
        encoded: Encoded = _NO_VALUE,
        keep_alive: Reference | None = None,
    ) -> tuple[bytes, bool]:
        """Return a message's body, and whether it is small. It must then be sent.

        `keep_alive` is an RRef of the peer's that must last until the message arrives.
        It goes along only if its release could overtake the message.
        """
        self.activity += 1
        name = type(message).__name__
        body = encode((name, message, encoded.content, None))
        if len(body) > _MOST_BODY_BYTES and encoded.content:
            encoded.buffers = [*encoded.buffers, memoryview(encode(encoded.content))]
            encoded.content = ()
            body = encode((name, message, (), None))
        if len(encoded.buffers) > MOST_BUFFERS:
            raise SerializationError(f"a value has over {MOST_BUFFERS} large tensors")
        small = peer.is_small(body, encoded.buffers)
        if keep_alive is not None and (encoded.references or not small):
            encoded.references.append(keep_alive)
        if encoded.references:
            small = small and len(encoded.references) <= _MOST_SMALL_RREFS
            copies = self._references.export(encoded.references, peer.member, small)
            body = encode((name, message, encoded.content, copies))
        return body, small

    def deliver(
        self,
        peer: Peer,
        kind: Kind,
        body: bytes | memoryview,
        buffers: Sequence[memoryview],
    ) -> None:
        if self._held is not None and self._hold(peer, kind, body, buffers):
            return
        size = len(body) + sum(map(len, buffers)) if buffers else len(body)
        peer.bytes_received += size
        if kind not in _HOUSEKEEPING:
            self.activity += 1
        try:
            name, fields, content, copies = msgpack.unpackb(
                body, use_list=False, strict_map_key=False
            )
            box, handler = self._routes[kind, name]
            message = msgspec.convert((fields,), box).value
            copies = copies and msgspec.convert((copies,), _COPIES).value
        except msgspec.ValidationError as error:
            raise malformed(error) from None
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
            raise ProtocolError(
                f"a {kind.name} message is malformed: {error!r:.200}"
            ) from error
        try:
            rrefs = self._references.adopt(copies) if copies else ()
            if buffers:
                payload = self._with_buffers(peer, content, buffers, rrefs, size)
            else:
                payload = Payload(content, (), rrefs, size, peer is self.myself, peer)
            handler(peer.member, message, payload)
        except ProtocolError:
            raise
        except Exception as error:
            raise HandlerError(f"a {name} message could not be handled") from error

    def _on_credit(self, sender: Member, credit: Credit, _: Payload) -> None:
        self._directory.by_id[sender.incarnation].credits.on_repaid(credit.amount)

    def _hold(self, peer: Peer, kind: Kind, *message: Any) -> bool:
        if kind is Kind.MEMBERSHIP:
            return False
        with self._holding:
            if self._held is None or self._is_opening:
                return False
            self._held.append((peer, kind, *message))
            return True

    def _deliver_held(self, peer: Peer, *message: Any) -> None:
        try:
            self.deliver(peer, *message)
        except ProtocolError as error:
            peer.reject(error)

    def _with_buffers(
        self, peer: Peer, content: Any, buffers: Sequence[Any], rrefs: Any, size: int
    ) -> Payload:
        why = next((b.why for b in buffers if type(b) is Missing), None)
        try:
            if why is None:
                if not content:
                    content, buffers = _unpack_content(buffers[-1]), buffers[:-1]
                buffers = [writable(buffer) for buffer in buffers]
                return Payload(content, buffers, rrefs, size, peer is self.myself, peer)
        except ProtocolError:
            raise
        except (OSError, MemoryError) as error:
            why = f"it has no memory: {error}"
        payload = _MissingPayload(content, (), (), size, False)
        me = self._directory.me.name
        payload.problem = f"{me} cannot receive a message of {size} bytes, since {why}"
        return payload
