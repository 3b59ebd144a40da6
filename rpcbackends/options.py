"""The settings of one worker."""

import numbers
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rpcbackends.transports import Connection, Tls

_LONGEST_SILENCE = 2_000_000  # transports count it in 32 bits of milliseconds


def _from_environment(*names: str, default: Any = None) -> Any:
    def read() -> Any:
        return next(filter(None, map(os.environ.get, names)), default)

    return field(default_factory=read)


def _tls_from_environment() -> Tls | None:
    names = [f"RPCBACKENDS_TLS_{part}" for part in ("AUTHORITY", "CERTIFICATE", "KEY")]
    missing = [name for name in names if not os.environ.get(name)]
    if missing == names:
        return None
    if missing:
        raise ValueError(f"mutual TLS also needs {' and '.join(missing)}")
    server_name = os.environ.get("RPCBACKENDS_TLS_SERVER_NAME") or None
    return Tls(*(os.environ[name] for name in names), server_name)  # type: ignore


def _ports_from_environment() -> Sequence[int] | None:
    text = os.environ.get("RPCBACKENDS_PORTS")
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
        text = os.environ.get(name)
        try:
            return float(text) if text else default
        except ValueError:
            raise ValueError(f"{name} is {text!r}; give a number of seconds") from None

    return field(default_factory=read)


@dataclass
class RpcBackendOptions:
    """Settings for `init_rpc`. Times are in seconds. See docs/api.md for each."""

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
        default_factory=lambda: os.environ.get("RPCBACKENDS_SECRET") or None, repr=False
    )
    secret_file: str | os.PathLike[str] | None = _from_environment(
        "RPCBACKENDS_SECRET_FILE"
    )
    use_local_secret: bool = field(
        default_factory=lambda: os.environ.get("RPCBACKENDS_USE_LOCAL_SECRET") == "1"
    )
    tls: Tls | None = field(default_factory=_tls_from_environment)
    if_unprotected: Literal["refuse", "warn", "allow"] = _from_environment(
        "RPCBACKENDS_IF_UNPROTECTED", default="refuse"
    )
    allowlist: Collection[Any] | None = None

    metrics: bool = True
    wrap_connection: Callable[[Connection, str], Connection] | None = None

    def validate(self) -> None:
        """Raise an error that names the first setting that makes no sense."""
        for name in ("rpc_timeout", "reconnect_grace"):
            check_seconds(name, getattr(self, name))
        check_seconds("init_timeout", self.init_timeout, allow_zero=False)
        if self.silence_timeout is not None:
            check_seconds("silence_timeout", self.silence_timeout, allow_zero=False)
            if self.silence_timeout > _LONGEST_SILENCE:
                raise ValueError(
                    f"silence_timeout can be at most {_LONGEST_SILENCE} seconds, "
                    f"not {self.silence_timeout!r}"
                )
        for name in ("num_worker_threads", "max_worker_threads"):
            count = getattr(self, name)
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a positive integer, not {count!r}")
        if not isinstance(self.init_method, str):
            raise TypeError(f"init_method must be a URL, not {self.init_method!r}")
        if self.ports is not None and not (
            isinstance(self.ports, Sequence)
            and self.ports
            and all(isinstance(port, int) and 0 <= port < 2**16 for port in self.ports)
        ):
            raise ValueError(f"ports must be a range or list of ports: {self.ports!r}")
        if self.if_unprotected not in ("refuse", "warn", "allow"):
            raise ValueError(
                "if_unprotected must be 'refuse', 'warn' or 'allow', "
                f"not {self.if_unprotected!r}"
            )
        if not isinstance(self.secret, str | bytes | None):
            raise TypeError(f"secret must be text or bytes, not {type(self.secret)}")
        if self.tls is not None and not isinstance(self.tls, Tls):
            raise TypeError(f"tls must be a Tls, not {type(self.tls).__name__}")
        if isinstance(self.allowlist, str):
            raise TypeError("allowlist must be a collection, not one string")


def check_seconds(name: str, value: Any, *, allow_zero: bool = True) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not (float(value) > 0 or (allow_zero and value == 0)):
        least = "zero or more" if allow_zero else "more than zero"
        raise ValueError(f"{name} must be {least} seconds, not {value!r}")
