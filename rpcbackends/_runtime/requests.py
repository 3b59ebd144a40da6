"""A function and its arguments as they travel: put together, and taken apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rpcbackends._protocol import messages
from rpcbackends._protocol.messages import CallOptions, Id, Layout
from rpcbackends._runtime.unread import Witness
from rpcbackends._wire.names import Reference, display_name, importable_name, resolve
from rpcbackends._wire.values import Encoded

Invocation = tuple[Callable[..., Any], Any, dict[str, Any]]  # function, args, kwargs

# Several times faster than a NamedTuple's constructor, but checked by nothing. So it is
# only for the path that every call takes.
new_tuple = tuple.__new__
_ARGS, _ARGS_AND_KWARGS = Layout.ARGS, Layout.ARGS_AND_KWARGS
_NO_EXTRAS = (None,) * 5


class Request(NamedTuple):
    """A call as its caller wrote it, before anything is encoded."""

    message: type[messages.Request]
    function: str  # importable if the layout is ARGS or ARGS_AND_KWARGS
    layout: Layout
    value: Any
    target: Any = None  # the function itself, for extensions
    options: CallOptions | None = None
    actor_ref: Reference | None = None  # goes along to keep the actor alive
    value_id: Id | None = None  # of the RRef that it fills or reads
    encoded: Encoded | None = None  # `value`, if it has been captured
    witness: Witness | None = None


def function_request(
    message: type[messages.Request],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
) -> Request:
    name = importable_name(function)
    if name is None:
        layout, value = Layout.WITH_FUNCTION, (function, args, kwargs or {})
        return Request(message, display_name(function), layout, value, function)
    if kwargs:
        return Request(message, name, _ARGS_AND_KWARGS, (args, kwargs), function)
    return new_tuple(Request, (message, name, _ARGS, args, function, *_NO_EXTRAS))


def actor_request(
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: CallOptions,
    actor_ref: Reference,
    encoded: Encoded | None,
    witness: Witness | None,
) -> Request:
    layout, value = (_ARGS_AND_KWARGS, (args, kwargs)) if kwargs else (_ARGS, args)
    fields = messages.Call, name, layout, value, None, options, actor_ref, None
    return new_tuple(Request, (*fields, encoded, witness))


def fetch_request(value_id: Id) -> Request:
    return Request(messages.Fetch, "RRef.to_here", _ARGS, (), value_id=value_id)


def invocation_of(request: messages.Request, value: Any) -> Invocation:
    if request.layout is _ARGS:
        return resolve(request.function), value, {}
    if request.layout is _ARGS_AND_KWARGS:
        return resolve(request.function), *value
    return value


def method_name(request: messages.Request) -> str:
    return request.function.rpartition(".")[2]


def method_arguments(request: messages.Request, value: Any) -> tuple[Any, Any]:
    return (value, {}) if request.layout is _ARGS else value
