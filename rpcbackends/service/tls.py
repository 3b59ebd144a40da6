"""TLS, which adds secrecy to calls that are already signed."""

import os
from dataclasses import dataclass

import grpc

from rpcbackends._tls import read_pem

File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """The PEM files of one side.

    A server needs `certificate` and `private_key`; with `trusted` it also demands
    client certificates. A client checks the server against `trusted`, or else the
    usual public authorities, under `server_name` or else the endpoint's host.
    """

    certificate: File | None = None
    private_key: File | None = None
    trusted: File | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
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
