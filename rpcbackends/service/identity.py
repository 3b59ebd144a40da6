"""How peers know each other: key pairs and their files, endpoints, and TLS."""

import functools
import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

import grpc
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import (
    Ed25519PrivateKey,
    Ed25519PublicKey,
)

from rpcbackends._tls import read_pem

logger = logging.getLogger(__name__)


KEY_FILE_FORMAT = "rpcbackends-key"
KEY_FILE_VERSION = 1

_KEY = re.compile(r"[0-9a-f]{64}")
_ADDRESS = re.compile(r"(\[[0-9A-Za-z:.%]+\]|[\w.-]+):([0-9]{1,5})", re.ASCII)


class Identity:
    """An Ed25519 key pair, with which a server or a caller signs.

    Get one from `generate` or `load`. A key file, which `save` and `rpcbackends keygen`
    write, is not encrypted. It is a JSON object with `format` (`"rpcbackends-key"`),
    `version` (1), and the raw 32-byte `public_key` and `private_key` in hex.

    Attributes:
        public_key: The 64 hex digits by which peers know this identity.
    """

    def __init__(self, private_key: Ed25519PrivateKey) -> None:
        self._private_key = private_key
        self.public_key = private_key.public_key().public_bytes_raw().hex()

    def __repr__(self) -> str:
        return f"Identity(public_key={self.public_key!r})"

    @classmethod
    def generate(cls) -> "Identity":
        """Make a new random identity."""
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Identity":
        """Read a key file. A damaged one raises ValueError."""
        path = Path(path).expanduser()
        try:
            identity = cls(_parse_key_file(path.read_bytes()))
        except ValueError as error:
            raise ValueError(f"{path} is not a usable key file: {error}") from None
        if path.stat().st_mode & 0o077:
            logger.warning("Other users can access %s: run chmod 600 on it", path)
        return identity

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a key file with mode 0600. Raise FileExistsError if one is there."""
        fields = {
            "format": KEY_FILE_FORMAT,
            "version": KEY_FILE_VERSION,
            "public_key": self.public_key,
            "private_key": self._private_key.private_bytes_raw().hex(),
        }
        path = Path(path).expanduser()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "w", encoding="ascii") as file:
                file.write(json.dumps(fields, indent=2) + "\n")
                file.flush()
                os.fsync(descriptor)
        except BaseException:
            path.unlink()
            raise

    def sign(self, message: bytes) -> bytes:
        """Return the 64-byte signature of `message`."""
        return self._private_key.sign(message)


def _parse_key_file(content: bytes) -> Ed25519PrivateKey:
    # No message here may quote the file, which holds a secret.
    try:
        fields = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is broken at line {error.lineno}") from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    if not isinstance(fields, dict) or fields.get("format") != KEY_FILE_FORMAT:
        raise ValueError(f'its "format" is not "{KEY_FILE_FORMAT}"')
    if fields.get("version") != KEY_FILE_VERSION:
        raise ValueError(
            f'its "version" is not the number {KEY_FILE_VERSION}; '
            "a newer release of rpcbackends may read it"
        )
    secret = _checked_key(fields.get("private_key"), 'its "private_key"')
    public = _checked_key(fields.get("public_key"), 'its "public_key"')
    private_key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
    if private_key.public_key().public_bytes_raw().hex() != public:
        raise ValueError("its public and private keys do not belong together")
    return private_key


def _checked_key(text: object, what: str) -> str:
    if isinstance(text, str) and _KEY.fullmatch(key := text.strip().lower()):
        return key
    raise ValueError(f"{what} must be 64 hex digits")


def checked_public_key(text: str) -> str:
    """Return a public key in its usual spelling, or raise ValueError."""
    return _checked_key(text, f"the public key {text!r}")


_load_public_key = functools.lru_cache(1024)(Ed25519PublicKey.from_public_bytes)


def is_signed_by(public_key: bytes, message: bytes, signature: bytes) -> bool:
    try:
        _load_public_key(public_key).verify(signature, message)
    except (InvalidSignature, ValueError):
        return False
    return True


@dataclass(frozen=True)
class Endpoint:
    """Where a server listens, and the key that its replies must be signed with.

    As text it is `PUBLIC_KEY@HOST:PORT`.

    Attributes:
        address: The server's `HOST:PORT`, with an IPv6 address in brackets.
        public_key: The server's public key, as 64 hex digits.
    """

    address: str
    public_key: str

    def __post_init__(self) -> None:
        match = _ADDRESS.fullmatch(self.address)
        if not match or not 0 < int(match[2]) < 65536:
            raise ValueError(f"the address {self.address!r} is not HOST:PORT")
        object.__setattr__(self, "public_key", checked_public_key(self.public_key))

    def __str__(self) -> str:
        return f"{self.public_key}@{self.address}"

    @classmethod
    def parse(cls, text: "str | Endpoint") -> "Endpoint":
        """Read `PUBLIC_KEY@HOST:PORT`."""
        if isinstance(text, Endpoint):
            return text
        if not isinstance(text, str) or "@" not in text:
            raise ValueError(f"an endpoint is PUBLIC_KEY@HOST:PORT, not {text!r}")
        public_key, _, address = text.strip().partition("@")
        return cls(address, public_key)


File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """The PEM files with which a server or a client encrypts its calls.

    Attributes:
        certificate: This side's certificate. A server needs one, and a client does if
            the server demands it.
        private_key: The key of that certificate.
        trusted: The authority that the other side's certificate must come from. A
            server that has it demands client certificates. A client that lacks it
            trusts the usual public authorities.
        server_name: The name that a client expects in the server's certificate, by
            default the endpoint's host.
    """

    certificate: File | None = None
    private_key: File | None = None
    trusted: File | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value == "":  # as from a variable that is not set
                raise ValueError(f"the TLS setting {name} is empty")
        if (self.certificate is None) != (self.private_key is None):
            raise ValueError("give both a certificate and its private key, or neither")


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    key, certificate = _read(tls.private_key), _read(tls.certificate)
    if key is None or certificate is None:
        raise ValueError("a server's Tls needs a certificate and its private key")
    return grpc.ssl_server_credentials(
        [(key, certificate)], _read(tls.trusted), tls.trusted is not None
    )


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(
        _read(tls.trusted), _read(tls.private_key), _read(tls.certificate)
    )


def _read(path: File | None) -> bytes | None:
    return None if path is None else read_pem(path)
