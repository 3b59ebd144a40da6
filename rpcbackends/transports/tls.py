"""Loads a worker's certificates, and says what is wrong with those that do not."""

import os
import ssl

from rpcbackends._wire.pem import read_pem
from rpcbackends.errors import AuthenticationError
from rpcbackends.transports.base import Tls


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
