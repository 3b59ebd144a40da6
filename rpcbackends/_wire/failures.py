"""Exceptions that cross workers with their type, attributes, causes and traceback.

Pickle rebuilds an exception by calling its class with `args`, which fails for many
classes. So an exception is taken apart, each part is pickled alone, and the receiver
builds it through its built-in base class. The remote traceback joins its text.

An exception's class may do anything when it is read, pickled, built or annotated, so
nothing here raises: a part that cannot be had is left out.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rpcbackends._wire import pickling
from rpcbackends.errors import RpcError
from rpcbackends.observe.tracebacks import attempt, format_error, summarize

_REMOTE_TEXT = "_remote_traceback"
_DEEPEST_NESTING = 32  # of causes and groups; the text still shows the rest
_CAUSE, _CONTEXT, _SUPPRESSED, _ARGS = (
    vars(BaseException)[name]
    for name in ("__cause__", "__context__", "__suppress_context__", "args")
)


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


class _Packed(NamedTuple):
    summary: str
    remote: str
    kind: bytes | None = None
    builtin_arguments: Sequence[bytes] = ()
    args: Sequence[bytes] = ()
    attributes: dict[str, bytes | None] = {}
    members: Sequence[Any] | None = None  # of a group
    cause: Any = None
    context: Any = None
    is_context_suppressed: bool = False


def pack_error(error: BaseException, worker: str) -> tuple[Any, ...]:
    """Describe an exception as plain data. What cannot be pickled is left out."""
    return _pack(error, f"\n\nOn {worker}:\n{format_error(error)}", [])


def unpack_error(packed: Sequence[Any]) -> Exception:
    """Build a new exception from `pack_error`'s description.

    One whose class this worker lacks becomes an `RpcError` that names the class.
    """
    found = _Packed(*packed)
    try:
        error = _rebuild(found)
    except BaseException as problem:
        why = summarize(problem)
        error = RpcError(f"{found.summary} (not rebuilt here: {why}){found.remote}")
    cause, context = (it and unpack_error(it) for it in (found.cause, found.context))
    _link(error, cause, context, found.is_context_suppressed)
    return error  # type: ignore[return-value]


def copy_error(error: BaseException) -> BaseException:
    """Return an equal exception without the traceback, which keeps frames alive."""
    return _copy(error, [])


def _pack(error: BaseException, remote: str, ancestors: list[int]) -> _Packed:
    ancestors = [*ancestors, id(error)]

    def inner(other: BaseException | None) -> _Packed | None:
        if other is None or not _may_follow(other, ancestors):
            return None
        return _pack(other, "", ancestors)

    bare = _Packed(summarize(error).replace(_remote_text(error), "").strip(), remote)
    cause, context = _CAUSE.__get__(error), _CONTEXT.__get__(error)
    return attempt(lambda: _with_parts(error, bare, inner), bare)._replace(
        cause=inner(cause),
        context=None if context is cause else inner(context),
        is_context_suppressed=_SUPPRESSED.__get__(error),
    )


def _with_parts(
    error: BaseException, bare: _Packed, inner: Callable[..., Any]
) -> _Packed:
    if not issubclass(type(error), Exception):
        return bare  # SystemExit and its like must not end the caller
    parts, members = _take_apart(error), None
    if isinstance(error, BaseExceptionGroup):
        members = list(filter(None, map(inner, error.exceptions)))
        parts = _with_members(parts, error.message, None, error.exceptions)
    return bare._replace(
        kind=_try_dumps(parts.kind),
        builtin_arguments=[_dumps_or_repr(it) for it in parts.builtin_arguments],
        args=[_dumps_or_repr(argument) for argument in parts.args],
        attributes={
            name: _try_dumps(value)
            for name, value in parts.attributes.items()
            if type(name) is str and name.isidentifier()
        },
        members=members,
    )


def _rebuild(packed: _Packed) -> BaseException:
    if packed.kind is None:
        return RpcError(packed.summary + packed.remote)
    parts = _Parts(
        pickling.loads(packed.kind),
        tuple(map(pickling.loads, packed.builtin_arguments)),
        tuple(map(pickling.loads, packed.args)),
        {k: pickling.loads(v) for k, v in packed.attributes.items() if v is not None},
    )
    if packed.members is not None:
        members = [unpack_error(member) for member in packed.members]
        parts = _with_members(parts, parts.builtin_arguments[0], members, None)
    return _with_remote_text(parts, packed.remote)


def _with_members(parts: _Parts, message: str, members: Any, old: Any) -> _Parts:
    """Put `members` in a group's parts, in place of the `old` ones."""
    args = parts.args
    if len(args) == 2 and (
        args[1] is None if old is None else _is_list_of(args[1], old)
    ):
        args = args[0], members
    return parts._replace(builtin_arguments=(message, members), args=args)


def _is_list_of(listed: Any, members: Sequence[BaseException]) -> bool:
    is_list = isinstance(listed, list | tuple)
    return is_list and list(map(id, listed)) == list(map(id, members))


def _copy(error: BaseException, ancestors: list[int]) -> BaseException:
    ancestors = [*ancestors, id(error)]

    def inner(other: BaseException | None) -> BaseException | None:
        if other is None or not _may_follow(other, ancestors):
            return None
        return _copy(other, ancestors)

    def build() -> BaseException:
        parts = _take_apart(error)
        if isinstance(error, BaseExceptionGroup):
            members = [m for m in map(inner, error.exceptions) if m is not None]
            parts = _with_members(parts, error.message, members, error.exceptions)
        return _with_remote_text(parts, _remote_text(error))

    if (copy := attempt(build, error)) is not error:
        cause, context = _CAUSE.__get__(error), _CONTEXT.__get__(error)
        context = None if context is cause else inner(context)
        _link(copy, inner(cause), context, _SUPPRESSED.__get__(error))
    return copy


def _may_follow(other: BaseException, ancestors: list[int]) -> bool:
    return id(other) not in ancestors and len(ancestors) < _DEEPEST_NESTING


def _link(error: BaseException, cause: Any, context: Any, is_suppressed: bool) -> None:
    _CAUSE.__set__(error, cause)
    _CONTEXT.__set__(error, cause if context is None else context)
    _SUPPRESSED.__set__(error, is_suppressed)


def _remote_text(error: BaseException) -> str:
    return attempt(lambda: str(vars(error).get(_REMOTE_TEXT, "")), "")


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
    if isinstance(attributes.get("__notes__"), list):
        attributes["__notes__"] = list(attributes["__notes__"])
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    if isinstance(error, (AttributeError, NameError)):
        slots.append("name")
    for name in slots:
        if not name.startswith("__"):
            with contextlib.suppress(AttributeError):  # a slot that was never set
                attributes[name] = object.__getattribute__(error, name)
    args = _plain(_ARGS.__get__(error))
    return _Parts(kind, _plain(builtin_arguments), args, attributes)


def _plain(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(str.__str__(a) if isinstance(a, _Message) else a for a in arguments)


def _allocate(kind: Any, arguments: tuple[Any, ...]) -> BaseException:
    """Of several builtin bases, only the one that gives the layout may allocate."""
    layout = kind
    while layout.__module__ != "builtins":
        layout = layout.__base__
    try:
        return layout.__new__(kind, *arguments)
    except TypeError:  # a class written in C, with an allocator of its own
        return kind.__new__(kind, *arguments)


def _build(parts: _Parts) -> BaseException:
    error = _allocate(parts.kind, parts.builtin_arguments)
    _builtin_base(parts.kind).__init__(error, *parts.builtin_arguments)
    _ARGS.__set__(error, parts.args)
    for name, value in parts.attributes.items():
        object.__setattr__(error, name, value)
    return error


def _with_remote_text(parts: _Parts, remote: str) -> BaseException:
    if not remote:
        return _build(parts)
    kind: Any = parts.kind
    parts = parts._replace(attributes={**parts.attributes, _REMOTE_TEXT: remote})
    args = parts.args or ("",)
    if len(args) == 1 and type(args[0]) is str:
        is_key = issubclass(parts.kind, KeyError)
        message = _Key(args[0]) if is_key else _Message(args[0])
        message.remote = remote
        error = _build(parts._replace(args=(message,)))
        if remote in attempt(lambda: str(error), ""):
            return error
    # A class that refuses subclasses keeps its type, and does without the text.
    kind = attempt(lambda: _annotating_subclass(kind), kind)
    return _build(parts._replace(kind=kind))


@functools.lru_cache(maxsize=256)
def _annotating_subclass(kind: Any) -> type[BaseException]:
    """Return a subclass that prints the remote traceback, if `args` cannot carry it."""

    class Annotating(kind):
        _original_class = kind

        def __str__(self) -> str:
            return attempt(lambda: kind.__str__(self), "") + _remote_text(self)

        def __reduce__(self) -> tuple[Any, ...]:
            return _with_remote_text, (_take_apart(self), _remote_text(self))

    for attribute in ("__name__", "__qualname__", "__module__"):
        setattr(Annotating, attribute, getattr(kind, attribute))
    return Annotating


def _try_dumps(value: Any) -> bytes | None:
    return attempt(lambda: pickling.dumps_whole(value), None)


def _dumps_or_repr(value: Any) -> bytes:
    return _try_dumps(value) or pickling.dumps_whole(object.__repr__(value))
