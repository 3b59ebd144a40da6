"""Exceptions that cross workers with their type, attributes, text and traceback."""

import functools
import logging
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from rpcbackends.errors import RpcError
from rpcbackends.wire import pickling

logger = logging.getLogger(__name__)

_REMOTE_TEXT = "_remote_traceback"


class _Parts(NamedTuple):
    """Enough to build an exception without calling its class's own constructor."""

    kind: type[BaseException]
    builtin_arguments: tuple[Any, ...]
    args: tuple[Any, ...]
    attributes: dict[str, Any]


class _Message(str):
    """An argument that equals the original message, but prints with the traceback."""

    remote = ""

    def __str__(self) -> str:
        return str.__str__(self) + self.remote


class _Key(_Message):
    """KeyError prints the `repr` of its argument."""

    def __repr__(self) -> str:
        return str.__repr__(self) + self.remote


def pack_error(error: BaseException, worker: str) -> tuple[Any, ...]:
    """Describe an exception as plain data. What cannot be pickled is left out."""
    remote = f"\n\nOn {worker}:\n{''.join(traceback.format_exception(error))}"
    summary = "".join(traceback.format_exception_only(error))
    parts = _take_apart(error)
    return (
        _printable(summary.replace(getattr(error, _REMOTE_TEXT, ""), "").strip()),
        _printable(remote.rstrip()),
        # SystemExit and its like must not end the caller.
        _try_dumps(parts.kind) if isinstance(error, Exception) else None,
        [_dumps_or_repr(argument) for argument in parts.builtin_arguments],
        [_dumps_or_repr(argument) for argument in parts.args],
        {name: _try_dumps(value) for name, value in parts.attributes.items()},
    )


def unpack_error(packed: Sequence[Any]) -> Exception:
    """Build a new exception from `pack_error`'s description.

    One whose class this worker lacks becomes an `RpcError` that names the class.
    """
    summary, remote, kind, builtin_arguments, args, attributes = packed
    try:
        if kind is None:
            return RpcError(summary + remote)
        parts = _Parts(
            pickling.loads(kind),
            tuple(map(pickling.loads, builtin_arguments)),
            tuple(map(pickling.loads, args)),
            {k: pickling.loads(v) for k, v in attributes.items() if v is not None},
        )
        return _with_remote_text(parts, remote)  # type: ignore[return-value]
    except Exception as problem:
        return RpcError(f"{summary} (not rebuilt here: {problem!r}){remote}")


def copy_error(error: BaseException) -> BaseException:
    """Return an equal exception with no traceback, which so pins no frame."""
    parts = _take_apart(error)
    remote = getattr(error, _REMOTE_TEXT, None)
    try:
        return _with_remote_text(parts, remote) if remote else _build(parts)
    except Exception:
        logger.debug("cannot copy a %s", type(error).__name__, exc_info=True)
        return error


def _builtin_base(kind: type) -> Any:
    return next(
        base
        for base in kind.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )


def _take_apart(error: BaseException) -> _Parts:
    kind = vars(type(error)).get("_original_class", type(error))
    _, builtin_arguments, *state = _builtin_base(kind).__reduce__(error)
    attributes = {**vars(error), **(state[0] if state and state[0] else {})}
    attributes.pop(_REMOTE_TEXT, None)
    if "__notes__" in attributes:
        attributes["__notes__"] = list(attributes["__notes__"])
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    if isinstance(error, (AttributeError, NameError)):
        slots.append("name")
    for name in slots:
        if not name.startswith("__") and hasattr(error, name):
            attributes[name] = getattr(error, name)
    return _Parts(kind, _plain(builtin_arguments), _plain(error.args), attributes)


def _plain(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(str.__str__(a) if isinstance(a, _Message) else a for a in arguments)


def _build(parts: _Parts) -> BaseException:
    base = _builtin_base(parts.kind)
    try:
        error = base.__new__(parts.kind, *parts.builtin_arguments)
    except TypeError:  # a class written in C, with an allocator of its own
        error = parts.kind.__new__(parts.kind, *parts.builtin_arguments)
    base.__init__(error, *parts.builtin_arguments)
    object.__setattr__(error, "args", parts.args)
    for name, value in parts.attributes.items():
        object.__setattr__(error, name, value)
    return error


def _with_remote_text(parts: _Parts, remote: str) -> BaseException:
    kind: Any = parts.kind
    parts = parts._replace(attributes={**parts.attributes, _REMOTE_TEXT: remote})
    args = parts.args or ("",)
    if len(args) == 1 and type(args[0]) is str:
        is_key = issubclass(parts.kind, KeyError)
        message = _Key(args[0]) if is_key else _Message(args[0])
        message.remote = remote
        error = _build(parts._replace(args=(message,)))
        if remote in str(error):
            return error
    return _build(parts._replace(kind=_annotating_subclass(kind)))


@functools.lru_cache(maxsize=256)
def _annotating_subclass(kind: Any) -> type[BaseException]:
    """For classes whose text does not come from one string argument."""

    class Annotating(kind):
        _original_class = kind

        def __str__(self) -> str:
            return kind.__str__(self) + getattr(self, _REMOTE_TEXT, "")

        def __reduce__(self) -> tuple[Any, ...]:
            return _with_remote_text, (_take_apart(self), getattr(self, _REMOTE_TEXT))

    for attribute in ("__name__", "__qualname__", "__module__"):
        setattr(Annotating, attribute, getattr(kind, attribute))
    return Annotating


def _try_dumps(value: Any) -> bytes | None:
    try:
        return pickling.dumps_whole(value)
    except Exception:
        logger.debug("part of an exception cannot be pickled", exc_info=True)
        return None


def _dumps_or_repr(value: Any) -> bytes:
    return _try_dumps(value) or pickling.dumps_whole(object.__repr__(value))


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
