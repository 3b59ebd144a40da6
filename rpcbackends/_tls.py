"""Certificates: the files of a group's mutual TLS, and the reading of any PEM file."""

import ipaddress
import os
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rpcbackends.errors import AuthenticationError


@dataclass(frozen=True)
class Tls:
    """The PEM files for mutual TLS. Members are those whom `authority` certified.

    The `hybrid`, `tcp` and `grpc` backends use them. Within one host, `hybrid` makes
    the same checks, but does not encrypt. There is no revocation.

    Attributes:
        authority: The certificate of the group's authority, which may be an
            intermediate one.
        certificate: This worker's certificate.
        key: The private key of that certificate.
        server_name: A name that all workers share, which each end checks in the other's
            certificate. Without one, only the dialler checks a name: the host that it
            dialled, which is `127.0.0.1` in a group on loopback.
    """

    authority: str | os.PathLike[str]
    certificate: str | os.PathLike[str]
    key: str | os.PathLike[str]
    server_name: str | None = None

    def __post_init__(self) -> None:
        if self.server_name is not None and not self.server_name.strip():
            raise ValueError("server_name is empty: give a name, or leave it out")


def read_pem(path: str | os.PathLike[str]) -> bytes:
    content = Path(path).expanduser().read_bytes()
    if b"-----BEGIN " not in content:
        raise ValueError(f"{path} is not a PEM file")
    return content


class TlsContexts:
    """A worker's contexts for dialling and for listening, which trust alike.

    OpenSSL checks the name in a listener's certificate, but not in a dialler's. So a
    listener also calls `check_dialler`, or any job's certificate would get in.
    """

    def __init__(self, tls: Tls) -> None:
        self.server_name = tls.server_name
        self.client = _context(tls, ssl.PROTOCOL_TLS_CLIENT)
        self.server = _context(tls, ssl.PROTOCOL_TLS_SERVER)

    def check_dialler(self, names: Iterable[str]) -> None:
        """Raise unless one of a certificate's names is the group's, if it has one."""
        if (wanted := self.server_name) is None:
            return
        wildcard = f"*.{wanted.partition('.')[2]}"
        if not {_canonical(wanted), wildcard.lower()} & set(map(_canonical, names)):
            raise ssl.SSLCertVerificationError(
                f"the dialler's certificate is not for {wanted!r}"
            )


def peer_names(secured: ssl.SSLObject | ssl.SSLSocket) -> list[str]:
    """Return the names in the peer's certificate, or else its common name."""
    certificate: Any = secured.getpeercert()
    alternatives = certificate.get("subjectAltName", ())
    subject = (pair for part in certificate["subject"] for pair in part)
    return [name for kind, name in alternatives if kind in ("DNS", "IP Address")] or [
        name for kind, name in subject if kind == "commonName"
    ]


def _canonical(name: str) -> str:
    try:
        return str(ipaddress.ip_address(name))
    except ValueError:
        return name.lower()


def _context(tls: Tls, protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.verify_mode = ssl.CERT_REQUIRED
    # As in gRPC, the authority may be an intermediate one, without its root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        paths = tls.authority, tls.certificate, tls.key
        for path in paths:
            read_pem(path)  # OpenSSL would not say which file is at fault
        authority, certificate, key = map(os.path.expanduser, paths)
        context.load_verify_locations(authority)
        context.load_cert_chain(certificate, key, password="")
    except (OSError, ValueError) as error:
        raise AuthenticationError(f"cannot use {tls}: {error}") from None
    return context
