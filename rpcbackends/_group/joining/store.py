"""The key-value store that an `init_method` names."""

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
from rpcbackends.transports.sockets import join_address

_OPERATION_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class StoreAddress:
    rank: int
    world_size: int | None  # None in a group that workers join and leave
    path: str | None = None
    host: str | None = None  # an IP address
    port: int = 0
    is_host: bool = False  # whether this process serves the store
    # Whether other hosts may know `host`, which is loopback here, by another address.
    has_far_side: bool = False
    use_libuv: bool = True

    def __str__(self) -> str:
        return self.path or join_address(self.host or "", self.port)

    def open(self) -> dist.Store | None:
        """Return the store, or None if whoever serves it has not started yet."""
        store: dist.Store
        if self.path is not None:
            store = dist.FileStore(self.path, self.world_size or -1)
        elif self.is_host:
            store = self._serve()
        elif self._is_listening():
            store = dist.TCPStore(
                str(self.host),
                self.port,
                None,
                False,
                _OPERATION_TIMEOUT,
                use_libuv=self.use_libuv,
            )
        else:
            return None
        return dist.PrefixStore("rpcbackends", store)

    def _is_listening(self) -> bool:
        # torch's own retries sleep for long, print warnings and ignore Ctrl-C.
        try:
            with socket.create_connection((self.host, self.port), timeout=2) as probe:
                return probe.getsockname() != probe.getpeername()  # not to itself
        except OSError:
            return False

    def _bind(self) -> socket.socket:
        # Left to itself, torch would always listen on every interface.
        host = str(self.host)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if not self.has_far_side:
            try:
                return socket.create_server((host, self.port), family=family)
            except OSError as error:
                # Unless it is the address of a NAT or a service in front of us.
                if error.errno != errno.EADDRNOTAVAIL or addresses.is_loopback(host):
                    raise
        return socket.create_server(("", self.port), family=family)

    def _serve(self) -> dist.Store:
        host = str(self.host)
        try:
            bound = self._bind()
            if addresses.is_wildcard(bound.getsockname()[0]):
                host = "::1" if ":" in host else addresses.LOOPBACK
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
    address = addresses.resolve(host)
    if addresses.is_wildcard(address):
        address = "::1" if ":" in address else addresses.LOOPBACK
    is_host = rank == 0 and not launcher_serves
    far = addresses.is_loopback(address) and not addresses.always_means_loopback(host)
    # A torch that was built without TensorPipe has no libuv.
    if "use_libuv" in query:
        use_libuv = _environment.parse_flag("use_libuv", query["use_libuv"][0])
    else:
        use_libuv = _environment.flag("USE_LIBUV", default=True)
    return StoreAddress(rank, world_size, None, address, port, is_host, far, use_libuv)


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
