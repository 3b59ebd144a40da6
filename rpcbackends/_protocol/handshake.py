"""The start of every connection: who is calling whom, and proof of the secret.

Anyone can reach a listening port, and a member's messages are unpickled. So each side
first proves that it knows the group's secret, without sending it:

    dialler                                 listener
    hello: version, identities, nonce  ->
                                       <-   challenge: nonce
    proof                              ->
                                       <-   verdict: its own proof, or a refusal

Each proof is an HMAC of the sender's role, both nonces and the hello, so it can be
neither replayed nor reflected. The hello names the address that was dialled, so a
stranger who plants an address in the store cannot relay it either. Until then, only
short, flat msgpack maps are parsed. Nothing here is unpickled.

`introduce` and `interview` are the two sides. They block on the connection that they
are given, on the caller's thread; the `Connector` times them out by closing it.
"""

import contextlib
import hmac
import secrets
from collections.abc import Sequence
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import msgpack

from rpcbackends._protocol.frames import PROTOCOL_VERSION, Frame, Kind, ProtocolError
from rpcbackends._protocol.members import Member
from rpcbackends.errors import AuthenticationError

# join: a first connection. resume: a replacement for a broken one. check: does the
# listener still count the dialler as a member? status: describe yourself.
# stacks: the same, with what each thread is doing.
Purpose = Literal["join", "resume", "check", "status", "stacks"]


class CrossedError(ConnectionError):
    """Two workers dialled each other at once, and the other's connection counts."""


_NONCE_BYTES = 32
_MOST_MESSAGE_BYTES = 4096
_REFUSALS: dict[str, type[Exception]] = {
    "unauthenticated": AuthenticationError,
    "incompatible": ProtocolError,
    "refused": ConnectionRefusedError,
    "crossed": CrossedError,
}


class Hello(NamedTuple):
    """What the dialler says of itself."""

    purpose: Purpose
    member: Member
    address: str  # where the dialler listens
    target: int | None  # the incarnation that the dialler expects to reach
    seniority: int = 0  # the dialler's; see the roster
    dialled: str | None = None  # None from a tool, which may use any of its names


class FrameCarrier(Protocol):
    """The part of `transports.Connection` that a handshake uses."""

    def send(self, frames: Sequence[Frame]) -> None: ...

    def receive(self) -> Sequence[Frame]: ...


C = TypeVar("C", bound=FrameCarrier)


class Conversation(Generic[C]):
    """Carries a handshake's messages over a connection that has no link yet.

    `say` and `hear` also return each message's bytes, which the proofs cover.
    """

    def __init__(self, connection: C) -> None:
        self.connection = connection
        self.unread: list[Frame] = []  # after the handshake, the first of the link
        self._has_spoken = False

    def say(self, **fields: Any) -> bytes:
        header = msgpack.packb(fields)
        self._has_spoken = True
        self.connection.send([Frame(header, (), Kind.HELLO)])
        return header

    def hear(self, *, proven: bool = False) -> tuple[dict[str, Any], bytes]:
        while not self.unread:
            self.unread = list(self.connection.receive())
        header = self.unread.pop(0).header
        return parse(header, proven=proven), header

    def wait_for_hang_up(self) -> None:
        """Let the other side close first, or it might lose our last message."""
        with contextlib.suppress(OSError):
            if self._has_spoken:
                self.connection.receive()


def parse(header: bytes, *, proven: bool) -> dict[str, Any]:
    """Return a message's fields, or raise the error that a refusal stands for."""
    fields = None
    with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
        if proven:
            fields = msgpack.unpackb(header)
        elif len(header) <= _MOST_MESSAGE_BYTES:
            fields = msgpack.unpackb(header, max_array_len=0)
    if not isinstance(fields, dict):
        raise ProtocolError("what it sent is not a handshake")
    for name, error in _REFUSALS.items():
        if name in fields:  # escaped and cut short: a stranger wrote it for our log
            raise error(repr(_field(fields, name, str))[1:-1][:200])
    return fields


def _field(fields: dict[str, Any], name: str, kind: Any) -> Any:
    if not isinstance(value := fields.get(name), kind):
        raise ProtocolError(f"its handshake has no valid {name}")
    return value


def _proof(secret: bytes, role: bytes, transcript: Sequence[bytes]) -> bytes:
    return hmac.digest(secret, msgpack.packb([role, *transcript]), "sha256")


def introduce(conversation: Conversation[C], hello: Hello, secret: bytes) -> None:
    """Be the dialler. Return once the listener has accepted, and proved itself."""
    said = conversation.say(
        version=PROTOCOL_VERSION,
        nonce=secrets.token_bytes(_NONCE_BYTES),
        purpose=hello.purpose,
        address=hello.address,
        target=hello.target,
        seniority=hello.seniority,
        dialled=hello.dialled,
        **hello.member.as_json(),
    )
    transcript = said, conversation.hear()[1]
    conversation.say(proof=_proof(secret, b"dialler", transcript))
    proof = _field(conversation.hear()[0], "proof", bytes)
    if not hmac.compare_digest(proof, _proof(secret, b"listener", transcript)):
        raise AuthenticationError("the worker that answered does not know the secret")


def interview(
    conversation: Conversation[C], me: Member, address: str, secret: bytes
) -> tuple[Hello, bytes]:
    """Be the listener, up to the verdict, which is the caller's to send.

    Return the dialler's proven hello, and the proof to send if it is accepted.
    """
    fields, heard = conversation.hear()
    if (version := _field(fields, "version", int)) != PROTOCOL_VERSION:
        problem = f"protocol versions differ: {version} and {PROTOCOL_VERSION}"
        conversation.say(incompatible=problem)
        raise ProtocolError(problem)
    member = Member(
        _field(fields, "name", str),
        _field(fields, "rank", int),
        _field(fields, "id", int),
    )
    hello = Hello(
        _field(fields, "purpose", str),
        member,
        _field(fields, "address", str),
        _field(fields, "target", int | None),
        _field(fields, "seniority", int),
    )
    if hello.target not in (None, me.incarnation):
        conversation.say(refused="another worker has that address now")
        raise ConnectionRefusedError("it wanted an earlier worker at this address")
    transcript = heard, conversation.say(nonce=secrets.token_bytes(_NONCE_BYTES))
    proof = _field(conversation.hear()[0], "proof", bytes)
    if not hmac.compare_digest(proof, _proof(secret, b"dialler", transcript)):
        conversation.say(unauthenticated="the two workers do not have the same secret")
        raise AuthenticationError("it does not have the same secret")
    if fields.get("dialled") not in (None, address):
        problem = f"{me.name} listens at {address}, so something relayed the connection"
        conversation.say(unauthenticated=problem)
        raise AuthenticationError(problem)
    return hello, _proof(secret, b"listener", transcript)
