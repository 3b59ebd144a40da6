"""Which of this machine's addresses a worker listens on."""

import ipaddress
import os
import socket
from pathlib import Path

import psutil

from rpcbackends._options import RpcBackendOptions

LOOPBACK = "127.0.0.1"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_wildcard(address: str) -> bool:
    return ipaddress.ip_address(address).is_unspecified


def is_literal(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def resolve_all(host: str) -> list[str]:
    """Return a host's IP addresses; IPv4 first, so that every rank picks alike."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise ValueError(f"{host!r} is not a host name: {error}") from None
    except socket.gaierror as error:
        raise OSError(f"cannot resolve the host name {host!r}: {error}") from None
    return sorted((str(entry[4][0]) for entry in found), key=lambda it: ":" in it)


def resolve(host: str) -> str:
    try:
        return resolve_all(host)[0]
    except OSError as error:
        raise ValueError(str(error)) from None


def route_to(address: str) -> str:
    """Return our own address on the way to another. Sends nothing."""
    if is_loopback(address):
        return address if ":" in address else LOOPBACK
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))
        except OSError as error:
            raise OSError(
                error.errno, f"this host has no route to {address}: {error.strerror}"
            ) from None
        return probe.getsockname()[0]


def configured_host(options: RpcBackendOptions) -> str | None:
    if options.bind_host is not None:
        return resolve(options.bind_host)
    if options.interface is not None:
        return _interface_address(options.interface.partition(",")[0].strip())
    return None


def _interface_address(interface: str) -> str:
    """Return its first IPv4 address, or else an IPv6 one that is not link-local."""
    known = psutil.net_if_addrs()
    if interface not in known:
        raise ValueError(
            f"there is no network interface {interface!r}, only {', '.join(known)}"
        )
    for family in socket.AF_INET, socket.AF_INET6:
        for entry in known[interface]:
            if entry.family == family and not entry.address.startswith("fe80:"):
                return entry.address
    raise ValueError(f"the network interface {interface!r} has no address")


def loopback_identity() -> str:
    """Return a string that two processes share if they have the same loopback."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()  # not Linux, so there are no namespaces
