"""The start of every connection: who is calling whom, and proof of the secret.

    dialler                                 listener
    hello: version, identities, nonce  ->
                                       <-   challenge: nonce
    proof                              ->
                                       <-   verdict: its own proof, or a refusal

Each proof is an HMAC of both nonces and the hello, so it is useless anywhere else.
Nothing here is unpickled.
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

Purpose = Literal["join", "resume", "check", "status"]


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
    purpose: Purpose
    member: Member
    address: str
    target: int | None  # the incarnation that the dialler expects to reach
    seniority: int = 0  # the dialler's; see the roster


class FrameCarrier(Protocol):
    """The part of `transports.Connection` that a handshake uses."""

    def send(self, frames: Sequence[Frame]) -> None: ...

    def receive(self) -> Sequence[Frame]: ...


C = TypeVar("C", bound=FrameCarrier)


class Conversation(Generic[C]):
    """Carries a handshake over a connection that has no link yet."""

    def __init__(self, connection: C) -> None:
        self.connection = connection
        self.unread: list[Frame] = []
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
        """Closing first could lose our last words, so let the other side do it."""
        with contextlib.suppress(OSError):
            if self._has_spoken:
                self.connection.receive()


def parse(header: bytes, *, proven: bool) -> dict[str, Any]:
    """Return a message, or raise its refusal. A stranger's must be short and flat."""
    fields = None
    with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
        if proven:
            fields = msgpack.unpackb(header)
        elif len(header) <= _MOST_MESSAGE_BYTES:
            fields = msgpack.unpackb(header, max_array_len=0)
    if not isinstance(fields, dict):
        raise ProtocolError("what it sent is not a handshake")
    for name, error in _REFUSALS.items():
        if name in fields:  # it will be logged, and a stranger may have written it
            raise error(repr(_field(fields, name, str))[1:-1][:200])
    return fields


def _field(fields: dict[str, Any], name: str, kind: Any) -> Any:
    if not isinstance(value := fields.get(name), kind):
        raise ProtocolError(f"its handshake has no valid {name}")
    return value


def _proof(secret: bytes, role: bytes, transcript: Sequence[bytes]) -> bytes:
    return hmac.digest(secret, msgpack.packb([role, *transcript]), "sha256")


def introduce(conversation: Conversation[C], hello: Hello, secret: bytes) -> None:
    """The dialler's side. A listener that is not the one wanted refuses."""
    said = conversation.say(
        version=PROTOCOL_VERSION,
        nonce=secrets.token_bytes(_NONCE_BYTES),
        purpose=hello.purpose,
        address=hello.address,
        target=hello.target,
        seniority=hello.seniority,
        **hello.member.as_json(),
    )
    transcript = said, conversation.hear()[1]
    conversation.say(proof=_proof(secret, b"dialler", transcript))
    proof = _field(conversation.hear()[0], "proof", bytes)
    if not hmac.compare_digest(proof, _proof(secret, b"listener", transcript)):
        raise AuthenticationError("the worker that answered does not know the secret")


def interview(
    conversation: Conversation[C], me: Member, secret: bytes
) -> tuple[Hello, bytes]:
    """The listener's side, up to the verdict. Returns the proof to send with a yes."""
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
    return hello, _proof(secret, b"listener", transcript)
