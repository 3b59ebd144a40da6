"""The settings of one worker."""

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rpcbackends import _environment
from rpcbackends._arguments import check_choice, check_count, check_seconds
from rpcbackends.transports import Connection, Tls

LONGEST_SILENCE = 2_000_000  # transports count it in 32 bits of milliseconds

_PROTECTIONS = (
    *("SECRET", "SECRET_FILE", "USE_LOCAL_SECRET", "IF_UNPROTECTED"),
    *("TLS_AUTHORITY", "TLS_CERTIFICATE", "TLS_KEY", "TLS_SERVER_NAME"),
    *("BIND_HOST", "INTERFACE"),
)
_PROTECTION_WORDS = re.compile("SECRET|TLS|SSL|CERT|ALLOW|PROTECT|AUTH|PASSWORD|TOKEN")
_PREFIX = re.compile("RPC_?BACKENDS?_", re.IGNORECASE)


def looks_like_protection(name: str) -> bool:
    """Say whether whoever set this name probably meant it to protect the group."""
    name = name.upper()
    return bool(
        _PROTECTION_WORDS.search(name)
        or difflib.get_close_matches(name, (*_PROTECTIONS, "ALLOWLIST"), cutoff=0.8)
    )


def _refuse_unread_protections() -> None:
    # Not every unknown name: Kubernetes sets some for a service called rpcbackends.
    known = [f"RPCBACKENDS_{name}" for name in _PROTECTIONS]
    for variable in os.environ.keys() - known:
        prefix = _PREFIX.match(variable)
        if prefix and looks_like_protection(variable[prefix.end() :]):
            raise ValueError(
                f"nothing reads the variable {variable!r}, so it protects nothing. Use "
                f"one of {', '.join(known)}. An allowlist is set only in code"
            )


def _from_environment(*names: str, default: Any = None) -> Any:
    def read() -> Any:
        return next(filter(None, map(_environment.text, names)), default)

    return field(default_factory=read)


def _tls_from_environment() -> Tls | None:
    names = [f"RPCBACKENDS_TLS_{part}" for part in ("AUTHORITY", "CERTIFICATE", "KEY")]
    paths: list[Any] = [_environment.protection(name) for name in names]
    missing = [name for name, path in zip(names, paths, strict=True) if path is None]
    server_name = _environment.protection("RPCBACKENDS_TLS_SERVER_NAME")
    if missing == names and server_name is None:
        return None
    if missing:
        raise ValueError(f"mutual TLS also needs {' and '.join(missing)}")
    return Tls(paths[0], paths[1], paths[2], server_name)


def _secret_from_environment() -> str | None:
    # As it stands: quotes may be part of it, and other hosts must read it alike.
    name = "RPCBACKENDS_SECRET"
    return _environment.protection(name) and os.environ[name]


def _ports_from_environment() -> Sequence[int] | None:
    text = _environment.text("RPCBACKENDS_PORTS")
    if not text:
        return None
    first, _, last = text.partition("-")
    try:
        return range(int(first), int(last or first) + 1)
    except ValueError:
        raise ValueError(
            f"RPCBACKENDS_PORTS is {text!r}; give a port or a range such as 7000-7099"
        ) from None


def _seconds_from_environment(name: str, default: float | None) -> Any:
    def read() -> float | None:
        text = _environment.text(name)
        try:
            return float(text) if text else default
        except ValueError:
            raise ValueError(f"{name} is {text!r}; give a number of seconds") from None

    return field(default_factory=read)


def _word_from_environment(name: str, default: str) -> Any:
    return field(default_factory=lambda: (_environment.text(name) or default).lower())


@dataclass(slots=True)  # so that setting a misspelt option raises
class RpcBackendOptions:
    """The settings of one worker, for `init_rpc`, `session`, `spawn` or `connect`.

    Times are in seconds, and any timeout or grace may be `math.inf`, or `inf` in a
    variable. Where an option names an environment variable, that variable gives its
    default. The other options are set only in code. No variable picks the backend.

    Spaces, a trailing CR and quotes around a variable's value are ignored, except that
    quotes are part of a secret. A flag takes `1`, `true`, `yes`, `on`, `t` or `y`, or
    their opposites. Any other word is refused, and so is an empty secret, TLS path or
    `WORLD_SIZE`. `init_rpc` also refuses an unknown `RPCBACKENDS_` variable that looks
    like a protection, since it would protect nothing.

    A misspelt keyword raises `TypeError`. Setting a misspelt attribute raises
    `AttributeError`, unless the options are of your own subclass.

    Attributes:
        rpc_timeout: The default timeout of a call. 0 means no limit.
        init_method: Where the workers meet: `env://` for `MASTER_ADDR` and
            `MASTER_PORT`, or `tcp://HOST:PORT`, or `file://PATH`. `USE_LIBUV=0` picks
            torch's older store for the first two.
        num_worker_threads: How many functions this worker runs at once. A function that
            is waiting for a call does not count.
        max_worker_threads: How far that bound rises while no queued call can start.
        init_timeout: How long `init_rpc` waits for the other workers. Its error names
            the missing ranks.
        device_maps: For each worker's name, a dict from our devices to that worker's.
            Results are mapped in reverse. A tensor that is not mapped keeps its
            device's name.
        bind_host: The address to listen on, which may be `0.0.0.0` or `::`. The default
            is the address by which this host reaches the rendezvous. Variable:
            `RPCBACKENDS_BIND_HOST`.
        advertised_host: The address or name that peers dial, as is needed behind a NAT
            that keeps port numbers. The default is the address that was bound.
            Variable: `RPCBACKENDS_ADVERTISED_HOST`.
        interface: The network interface to listen on, if there is no `bind_host`.
            Variable: `RPCBACKENDS_INTERFACE`, or else `TP_SOCKET_IFNAME` or
            `GLOO_SOCKET_IFNAME`.
        ports: A range or list of ports, of which the worker takes the first that is
            free. The default is any port. Variable: `RPCBACKENDS_PORTS`, such as
            `7000-7099`.
        silence_timeout: How long a connection may be silent before it counts as broken.
            The default is 20 for TCP and gRPC connections, and no limit for others.
            Variable: `RPCBACKENDS_SILENCE_TIMEOUT`.
        reconnect_grace: How long a broken TCP or gRPC connection may take to be
            restored before its peer is lost. The default is 30. Variable:
            `RPCBACKENDS_RECONNECT_GRACE`.
        secret: The group's shared secret, of 16 characters or more. White space around
            it and a UTF-8 byte-order mark are ignored. It wins over `secret_file`.
            Variable: `RPCBACKENDS_SECRET`.
        secret_file: A file that holds the secret. One that is saved as UTF-16 is
            refused. Variable: `RPCBACKENDS_SECRET_FILE`.
        use_local_secret: Whether a worker that is given no secret uses its user's own,
            which the first worker makes in `~/.config/rpcbackends/secret` or under
            `XDG_CONFIG_HOME`. By default it does, unless there is `tls` or
            `if_unprotected` opts out. Variable: `RPCBACKENDS_USE_LOCAL_SECRET`.
        tls: The files for mutual TLS, of which all three are needed. Variables:
            `RPCBACKENDS_TLS_AUTHORITY`, `RPCBACKENDS_TLS_CERTIFICATE`,
            `RPCBACKENDS_TLS_KEY` and, optionally, `RPCBACKENDS_TLS_SERVER_NAME`.
        if_unprotected: The default, `"refuse"`, never runs without a secret or TLS.
            With `"allow"`, a worker that is given neither uses neither, so anyone who
            reaches it can run code on it. `"warn"` does the same, and says so once.
            Variable: `RPCBACKENDS_IF_UNPROTECTED`.
        allowlist: The only functions, classes and modules that peers may use, as
            objects or as names like `"package.module:function"`. A class includes its
            methods, and a module what it defines. The list also limits the classes that
            a peer's values may name, beyond plain data, tensors, arrays and built-in
            errors, and it refuses lambdas and closures. `DistributedOptimizer` needs
            `"rpcbackends.optim"` and the optimizer's class. Fetching an RRef, backward
            passes and traces are always allowed. It guards against mistakes, and is not
            a sandbox.
        metrics: Whether to count calls, with their bytes and latencies, for
            `rpc.metrics().calls`.
        wrap_connection: A function that takes each connection and its peer's name, and
            returns the connection to use, as for injecting faults.
        between_hosts: What the `hybrid` backend uses for peers on other hosts: `"tcp"`,
            the default, or `"grpc"`. All workers must agree. Variable:
            `RPCBACKENDS_BETWEEN_HOSTS`.
        switch_interval: The value of `sys.setswitchinterval` from joining until
            shutdown, so that calls get past a thread that computes in Python. It is
            from 0.00001 to 1, and the default is 0.0005. The interval is left alone if
            this is 0, or if the program has changed it from Python's 0.005. Variable:
            `RPCBACKENDS_SWITCH_INTERVAL`.
    """

    rpc_timeout: float = 60.0  # 0 means no limit
    init_method: str = "env://"
    num_worker_threads: int = 16
    max_worker_threads: int = 512
    init_timeout: float = 1800.0
    device_maps: Mapping[str, Mapping[Any, Any]] = field(default_factory=dict)

    bind_host: str | None = _from_environment("RPCBACKENDS_BIND_HOST")
    advertised_host: str | None = _from_environment("RPCBACKENDS_ADVERTISED_HOST")
    interface: str | None = _from_environment(
        "RPCBACKENDS_INTERFACE", "TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"
    )
    ports: Sequence[int] | None = field(default_factory=_ports_from_environment)
    silence_timeout: float | None = _seconds_from_environment(
        "RPCBACKENDS_SILENCE_TIMEOUT", None
    )
    reconnect_grace: float = _seconds_from_environment(
        "RPCBACKENDS_RECONNECT_GRACE", 30.0
    )

    secret: str | bytes | None = field(
        default_factory=_secret_from_environment, repr=False
    )
    secret_file: str | os.PathLike[str] | None = field(
        default_factory=lambda: _environment.protection("RPCBACKENDS_SECRET_FILE")
    )
    use_local_secret: bool | None = field(  # None: unless there is TLS or an opt-out
        default_factory=lambda: _environment.flag("RPCBACKENDS_USE_LOCAL_SECRET")
    )
    tls: Tls | None = field(default_factory=_tls_from_environment)
    if_unprotected: Literal["refuse", "warn", "allow"] = _word_from_environment(
        "RPCBACKENDS_IF_UNPROTECTED", "refuse"
    )
    allowlist: Collection[Any] | None = None

    metrics: bool = True
    wrap_connection: Callable[[Connection, str], Connection] | None = None
    between_hosts: Literal["tcp", "grpc"] = _word_from_environment(
        "RPCBACKENDS_BETWEEN_HOSTS", "tcp"
    )
    switch_interval: float = _seconds_from_environment(
        "RPCBACKENDS_SWITCH_INTERVAL", 0.0005
    )  # 0 leaves the interpreter's alone

    def validate(self) -> None:
        """Raise an error that names the first setting that makes no sense."""
        _refuse_unread_protections()
        for name in ("rpc_timeout", "reconnect_grace", "switch_interval"):
            check_seconds(name, getattr(self, name))
        interval = self.switch_interval
        if interval is True or (interval and not 1e-5 <= interval <= 1):
            raise ValueError(
                "switch_interval must be from 0.00001 to 1 second, or 0 to leave "
                f"Python's alone, not {interval!r}"
            )
        check_seconds("init_timeout", self.init_timeout, allow_zero=False)
        if self.silence_timeout is not None:
            check_seconds("silence_timeout", self.silence_timeout, allow_zero=False)
            if LONGEST_SILENCE < self.silence_timeout < math.inf:
                raise ValueError(
                    f"silence_timeout can be at most {LONGEST_SILENCE} seconds, "
                    f"or infinite, not {self.silence_timeout!r}"
                )
        for name in ("num_worker_threads", "max_worker_threads"):
            check_count(name, getattr(self, name), 1)
        if not isinstance(self.init_method, str):
            raise TypeError(f"init_method must be a URL, not {self.init_method!r}")
        if self.ports is not None and not (
            isinstance(self.ports, Sequence)
            and self.ports
            and all(isinstance(port, int) and 0 <= port < 2**16 for port in self.ports)
        ):
            raise ValueError(f"ports must be a range or list of ports: {self.ports!r}")
        check_choice("if_unprotected", self.if_unprotected, ("refuse", "warn", "allow"))
        check_choice("between_hosts", self.between_hosts, ("tcp", "grpc"))
        if not isinstance(self.secret, str | bytes | None):
            raise TypeError(f"secret must be text or bytes, not {type(self.secret)}")
        if self.secret is not None and not self.secret.strip():
            raise ValueError("secret is empty; leave it out to use this user's own")
        for name in ("use_local_secret", "metrics"):
            if isinstance(flag := getattr(self, name), str):
                raise TypeError(f"{name} must be True or False, not the text {flag!r}")
        if self.tls is not None and not isinstance(self.tls, Tls):
            raise TypeError(f"tls must be a Tls, not {type(self.tls).__name__}")
        if isinstance(self.allowlist, str):
            raise TypeError("allowlist must be a collection, not one string")
