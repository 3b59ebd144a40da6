"""Certificates: the files of a group's mutual TLS, and the reading of any PEM file."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from rpcbackends.errors import AuthenticationError


@dataclass(frozen=True)
class Tls:
    """The PEM files for mutual TLS. Members are those whom `authority` certified."""

    authority: str | os.PathLike[str]
    certificate: str | os.PathLike[str]
    key: str | os.PathLike[str]
    # The name that peers' certificates must carry; by default the host dialled.
    server_name: str | None = None


def read_pem(path: str | os.PathLike[str]) -> bytes:
    content = Path(path).expanduser().read_bytes()
    if b"-----BEGIN " not in content:
        raise ValueError(f"{path} is not a PEM file")
    return content


def tls_context(tls: Tls, *, server_side: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(
        ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT
    )
    context.check_hostname = False  # only a dialler over TCP has a name to expect
    context.verify_mode = ssl.CERT_REQUIRED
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
