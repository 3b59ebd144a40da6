"""A call as its caller wrote it, and the way that its callee takes it apart."""

from typing import Any, NamedTuple

from rpcbackends._protocol import messages
from rpcbackends._protocol.messages import Layout, Terms
from rpcbackends._wire.names import display_name, importable_name, resolve

FETCH_NAME = "RRef.to_here"
_new_tuple = tuple.__new__  # several times faster than a NamedTuple's constructor
_ARGS, _ARGS_AND_KWARGS, _WITH_FUNCTION, _METHOD = Layout


class Request(NamedTuple):
    message: type[messages.Request]
    function: str  # importable if the layout is ARGS or ARGS_AND_KWARGS
    layout: Layout
    value: Any
    target: Any
    terms: Terms | None = None
    actor: Any = None  # its RRef, which goes along to keep it alive


FETCH = Request(messages.Fetch, FETCH_NAME, _ARGS, (), None)


def request_for(
    message: type[messages.Request],
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
) -> Request:
    name = importable_name(function)
    if name is None:
        value = (function, args, kwargs or {})
        return Request(message, display_name(function), _WITH_FUNCTION, value, function)
    if kwargs:
        return Request(message, name, _ARGS_AND_KWARGS, (args, kwargs), function)
    return _new_tuple(Request, (message, name, _ARGS, args, function, None, None))


def method_request(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], terms: Terms, actor: Any
) -> Request:
    layout, value = (_ARGS_AND_KWARGS, (args, kwargs)) if kwargs else (_ARGS, args)
    return _new_tuple(Request, (messages.Call, name, layout, value, None, terms, actor))


def method_of(function: str) -> str:
    return function.rpartition(".")[2]


def arguments_of(request: messages.Request, value: Any) -> tuple[Any, Any]:
    return (value, {}) if request.layout is _ARGS else value


def take_apart(request: messages.Request, value: Any) -> tuple[Any, Any, Any]:
    """Return the function, the positional arguments and the keyword ones."""
    if request.layout is _ARGS:
        return resolve(request.function), value, {}
    if request.layout is _ARGS_AND_KWARGS:
        return resolve(request.function), *value
    if request.layout is _METHOD:
        return value[0]._serve_method, value[1:], {}
    return value
