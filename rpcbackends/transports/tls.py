"""Loads a worker's certificates, and says what is wrong with those that do not."""

import ssl

from rpcbackends.errors import AuthenticationError
from rpcbackends.transports.base import Tls


def tls_context(tls: Tls, *, server_side: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(
        ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT
    )
    context.check_hostname = False  # the peer is on this host
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_verify_locations(tls.authority)
        context.load_cert_chain(tls.certificate, tls.key, password="")
    except OSError as error:
        raise AuthenticationError(f"cannot use {tls}: {error}") from None
    return context
