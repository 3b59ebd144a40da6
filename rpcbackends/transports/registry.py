"""Finds a backend's transport by name."""

from importlib.metadata import EntryPoint, entry_points

from rpcbackends.transports.base import Transport

ENTRY_POINT_GROUP = "rpcbackends.transports"
#: The name of the backend that `init_rpc` uses unless it is given another.
DEFAULT_BACKEND = "hybrid"

# Named, not imported: a process loads only the backend that it uses.
_BUILT_IN = {
    "hybrid": "rpcbackends.transports.hybrid:HybridTransport",
    "grpc": "rpcbackends.transports.grpc:GrpcTransport",
    "process_group": "rpcbackends.transports.gloo:GlooTransport",
    "tcp": "rpcbackends.transports.tcp.transport:TcpTransport",
}
_registered: dict[str, type[Transport]] = {}


def register_transport(name: str, transport: type[Transport]) -> None:
    """Give a `Transport` subclass a name for `init_rpc`, in this process alone.

    The commands do not see that name. For them, declare an entry point.

    Raises:
        ValueError: Another backend already has the name.
    """
    if not (isinstance(transport, type) and issubclass(transport, Transport)):
        raise TypeError(f"expected a subclass of Transport, not {transport!r}")
    is_taken = name in _BUILT_IN or _installed(name)
    if is_taken or _registered.get(name, transport) is not transport:
        raise ValueError(f"there already is a backend called {name!r}")
    _registered[name] = transport


def backend_names() -> list[str]:
    """Return the names of the built-in backends, then those of installed ones."""
    installed = entry_points(group=ENTRY_POINT_GROUP).names
    return [*_BUILT_IN, *sorted(installed - _BUILT_IN.keys())]


def check_backend(name: str) -> None:
    """Raise `ValueError` if no backend has that name. Imports none."""
    if not (name in _registered or name in _BUILT_IN or _installed(name)):
        known = ", ".join(backend_names())
        raise ValueError(f"unknown backend {name!r}; choose from {known}")


def load_transport(name: str) -> type[Transport]:
    """Import and return the `Transport` subclass of the backend called `name`.

    Raises:
        ValueError: No backend has that name.
    """
    if name in _registered:
        return _registered[name]
    check_backend(name)
    found = _installed(name)
    if name in _BUILT_IN and found:
        raise ValueError(
            f"the installed backend {found[0].value} has the name of the built-in "
            f"{name!r}: give its entry point another name"
        )
    if not found:
        return EntryPoint(name, _BUILT_IN[name], ENTRY_POINT_GROUP).load()
    transport = found[0].load()
    if not (isinstance(transport, type) and issubclass(transport, Transport)):
        raise TypeError(
            f"backend {name!r} points at {found[0].value}, which is not a subclass "
            "of rpcbackends.transports.Transport"
        )
    return transport


def _installed(name: str) -> list[EntryPoint]:
    return list(entry_points(group=ENTRY_POINT_GROUP, name=name))
