"""The key-value store that an `init_method` names.

On a cluster, the name of rank 0's host may resolve late, to its last incarnation, or to
addresses of which only some can be reached. So each attempt resolves it anew, and tries
every address. Nor does rank 0 learn from a name how the others will reach it, so it
then serves on every interface.

Addresses are tried IPv4 first. Rank 0 serves on one address only if it knows the
rendezvous as an IP address of its own, or as `localhost`. Even `localhost` means every
interface if it was given a secret or TLS, so that other hosts can use its real address.
A fixed group closes rank 0's store once it has started.
"""

import errno
import functools
import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import parse_qs, unquote, urlparse

import torch.distributed as dist

from rpcbackends import _environment
from rpcbackends._group.joining import addresses
from rpcbackends.errors import RpcError
from rpcbackends.transports.sockets import create_listener, join_address

if not dist.is_available():
    raise ImportError(
        "rpcbackends needs torch.distributed, and this torch was built without it "
        "(USE_DISTRIBUTED=0)"
    )

_OPERATION_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class StoreAddress:
    rank: int
    world_size: int | None  # None in a group that workers join and leave
    path: str | None = None
    host: str = ""  # a name or an IP address
    port: int = 0
    is_host: bool = False  # whether this process serves the store
    use_libuv: bool = True
    # Whether ranks on other hosts may join, though this one calls its own "localhost".
    expects_other_hosts: bool = False

    def __str__(self) -> str:
        return self.path or join_address(self.host, self.port)

    def open(self) -> tuple[dist.Store, str]:
        """Return the store, and our own address on the way to it.

        Raises `OSError` or `DistError` if it cannot be reached yet.
        """
        if self.path is not None:
            store = dist.FileStore(self.path, self.world_size or -1)
            return dist.PrefixStore("rpcbackends", store), addresses.LOOPBACK
        problems = []
        for address in addresses.resolve_all(self.host):
            if addresses.is_wildcard(address):
                address = "::1" if ":" in address else addresses.LOOPBACK
            try:
                route = addresses.route_to(address)
                found = self._serve(address) if self.is_host else self._dial(address)
                return dist.PrefixStore("rpcbackends", found), route
            except OSError as error:
                problems.append(error.strerror or str(error))
        raise OSError("; ".join(problems))

    def _dial(self, address: str) -> dist.Store:
        # A probe first: torch's own retries are slow and noisy, and ignore Ctrl-C.
        with socket.create_connection((address, self.port), timeout=2) as probe:
            if probe.getsockname() == probe.getpeername():
                raise ConnectionRefusedError("nobody listens there")
        # Only a server has a use for libuv, but a torch without it refuses clients too.
        return dist.TCPStore(
            address, self.port, None, False, _OPERATION_TIMEOUT, use_libuv=False
        )

    def _bind(self, address: str) -> socket.socket:
        # Left to itself, torch would always listen on every interface.
        is_localhost = "localhost" in self.host.lower()
        if addresses.is_literal(self.host):
            is_only_address = not addresses.is_wildcard(self.host)
        else:
            is_only_address = is_localhost and not self.expects_other_hosts
        if is_only_address:
            try:
                return create_listener(address, self.port)
            except OSError as error:
                # Unless it is the address of a NAT or a service in front of us.
                if error.errno != errno.EADDRNOTAVAIL or addresses.is_loopback(address):
                    raise
        return create_listener("::" if socket.has_dualstack_ipv6() else "", self.port)

    def _serve(self, host: str) -> dist.Store:
        try:
            bound = self._bind(host)
            if addresses.is_wildcard(bound.getsockname()[0]):
                host = addresses.route_to(host)  # `host` itself may be a NAT's
            listener = bound.detach()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise RpcError(
                    f"rank 0 cannot serve the rendezvous on {self}: {error}"
                ) from None
            listener = None  # fine if it is a process group of this very process
        serve = functools.partial(
            dist.TCPStore,
            host,
            self.port,
            is_master=True,
            timeout=_OPERATION_TIMEOUT,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener,
        )
        try:
            try:
                return serve(use_libuv=self.use_libuv)
            except NotImplementedError:  # torch 2.7's libuv server takes no socket
                return serve(use_libuv=False)
        except dist.DistError as error:
            raise RpcError(
                f"rank 0 cannot serve the rendezvous on {self}, which another "
                f"process may be using: {error}"
            ) from None


def parse(init_method: str, rank: int, world_size: int | None) -> StoreAddress:
    """Combine the URL, the arguments and, for `env://`, the environment."""
    url = urlparse(init_method.strip())
    if url.scheme not in ("env", "tcp", "file"):
        raise ValueError(
            f"init_method must start with env://, tcp:// or file://: {init_method!r}"
        )
    query = parse_qs(url.query, keep_blank_values=True)

    def setting(name: str) -> int | None:
        text = query.get(name, [None])[0]
        if text is None and url.scheme == "env":
            name = name.upper()
            text = _environment.text(name)
        return None if text is None else _integer(name, text)

    if rank == -1:
        if (found := setting("rank")) is None:
            raise ValueError(
                "init_rpc needs a rank: pass rank=, or set RANK for env://"
            )
        rank = found
    if world_size in (None, -1):
        world_size = setting("world_size")
    if world_size is not None and world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    if rank < 0 or (world_size is not None and rank >= world_size):
        raise ValueError(f"rank {rank} is out of range for world_size {world_size}")

    if url.scheme == "file":
        path = unquote(url.netloc + url.path)
        if not os.path.isdir(os.path.dirname(path) or ".") or os.path.isdir(
            path or "."
        ):
            raise ValueError(f"{init_method!r} must name a file in an existing folder")
        return StoreAddress(rank, world_size, path=path)
    if url.scheme == "tcp":
        host, port = url.hostname, url.port
        if host is None or port is None:
            raise ValueError(f"{init_method!r} must have the form tcp://HOST:PORT")
    else:
        host = _required("MASTER_ADDR").strip("[]")
        port = _integer("MASTER_PORT", _required("MASTER_PORT"))
    if not 0 < port < 2**16:
        raise ValueError(f"the rendezvous port must be from 1 to 65535, not {port}")
    launcher_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and (
        str(port) == _environment.text("MASTER_PORT")
    )
    is_host = rank == 0 and not launcher_serves
    # A torch that was built without TensorPipe has no libuv.
    if "use_libuv" in query:
        use_libuv = _environment.parse_flag("use_libuv", query["use_libuv"][0])
    else:
        use_libuv = _environment.flag("USE_LIBUV") is not False
    return StoreAddress(rank, world_size, None, host, port, is_host, use_libuv)


def _required(variable: str) -> str:
    if not (value := _environment.text(variable)):
        raise ValueError(
            f"init_method env:// needs the environment variable {variable}: set it, "
            "or pass an init_method such as tcp://127.0.0.1:29500"
        )
    return value


def _integer(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{name} must be an integer, not {text!r}") from None
