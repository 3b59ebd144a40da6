"""Functions and classes that cannot be imported, on top of cloudpickle's reducers.

A notebook's definitions go by value. But a worker that was forked from the notebook, or
that ran the same cells, has its own, and a copy would split their globals and break
`isinstance`. So each comes with a claim: its name, and a manifest of hashes of all that
it uses. A worker whose `__main__` matches the claim uses its own definition, and
ignores the rest. Nothing is ever written to a function or class that the receiver
defined.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from rpcbackends._process import on_fork
from rpcbackends._wire import names
from rpcbackends._wire.fingerprints import DEFINITIONS, Outline, digest, global_names
from rpcbackends._wire.names import is_interactive
from rpcbackends._wire.namespaces import Global, namespace_of, shared_behind
from rpcbackends.errors import SerializationError

Reduction = tuple[Any, ...]
# For each global that a definition needs, directly or not: None if it is data, or else
# the hash of its code, the hash of the data in it, and its address.
Manifest = dict[str, tuple[bytes, bytes | None, int] | None]
Claim = tuple[str, Manifest]  # a qualified name in `__main__`, and what it must match

_originals: weakref.WeakSet[type] = weakref.WeakSet()  # defined here, and sent
# Of each class that was received: the versions of its data attributes.
_copies: weakref.WeakKeyDictionary[type, dict[str, Any]] = weakref.WeakKeyDictionary()
_from_before_a_fork: dict[int, Any] = {}


class _Unsendable(NamedTuple):
    """Stands for a global that cannot be pickled, which only a copy would need."""

    problem: str


def _notebook() -> dict[str, Any] | None:
    main = sys.modules.get("__main__")
    return vars(main) if main is not None and is_interactive(main) else None


def _remember_definitions() -> None:
    """Keep the notebook's definitions, so an address means one object in both forks."""
    found = [
        value
        for value in (_notebook() or {}).copy().values()
        if _is_defined_in_main(value)
    ]
    _from_before_a_fork.update({id(value): value for value in found})


on_fork(before=_remember_definitions)


def _is_defined_in_main(value: Any) -> bool:
    wraps = callable(value) and hasattr(type(value), "cache_info")
    return (wraps or isinstance(value, DEFINITIONS)) and value.__module__ == "__main__"


def _find(namespace: dict[str, Any], path: str) -> Any:
    first, *rest = path.split(".")
    found = namespace.get(first)
    for name in rest:
        found = getattr(found, name, None)
    return found


def _claim(definition: Any, manifests: dict[str, Manifest]) -> Claim | None:
    """Return what a worker needs to tell whether it has this definition too."""
    notebook, path = _notebook(), definition.__qualname__
    if notebook is None or not _is_defined_in_main(definition):
        return None
    if _find(notebook, path) is not definition:
        return None
    top = path.partition(".")[0]
    if top not in manifests:
        manifest = manifests.setdefault(top, {})
        waiting = {top}
        while waiting:
            name = waiting.pop()
            manifest[name] = None
            if _is_defined_in_main(value := notebook[name]):
                outline = Outline(value, notebook)
                manifest[name] = outline.code, outline.data(), id(value)
                waiting |= (outline.names & notebook.keys()) - manifest.keys()
    return path, manifests[top]


def _matching_definition(claim: Claim | None) -> Any:
    """Return this worker's definition, if it and all that it uses are the same."""
    main = sys.modules.get("__main__")
    if claim is None or main is None:
        return None
    namespace, (path, manifest) = vars(main), claim
    if not manifest.keys() <= namespace.keys():
        return None
    for name, entry in manifest.items():
        if entry is not None:
            (code, data, address), value = entry, namespace[name]
            outline = Outline(value, namespace)
            if outline.code != code:
                return None
            # One that was inherited keeps its own state, as an imported one would.
            if id(value) != address and (data is None or outline.data() != data):
                return None
    return _find(namespace, path)


def _describe(name: str, value: Any, may_be_missing: bool, reducers: Any) -> Global:
    if isinstance(value, (*DEFINITIONS, types.ModuleType)):
        return Global(value, None, False)
    try:
        content = digest(value, reducers)
    except Exception as error:
        if not may_be_missing:
            return Global(value, None, False)  # pickling it will say what is wrong
        return Global(
            _Unsendable(f"{name}, which cannot be sent: {error}"), None, False
        )
    # An equal object that is bound anew, such as an empty list, is a new start.
    is_plain = isinstance(value, (int, float, str, bytes))
    version = content.value, None if is_plain else id(value)
    return Global(value, version, content.requires_grad)


def _refuse_unsendable(definition: Any, values: dict[str, Global]) -> None:
    for value, _, _ in values.values():
        if isinstance(value, _Unsendable):
            raise SerializationError(
                f"this worker has no like definition of {definition.__qualname__}, so "
                f"it goes by value. But it uses {value.problem}"
            )


class Reducer:
    """Amends cloudpickle's reductions, for one pickle."""

    def __init__(self, reducers: Any) -> None:
        self._describe = functools.partial(_describe, reducers=reducers)
        self._manifests: dict[str, Manifest] = {}
        self._described: dict[tuple[str, bool], Global] = {}
        # The claims of classes, by the address of each of their methods.
        self._class_claims: dict[int, Claim] = {}

    def function(self, function: Any, reduction: Reduction, finish: Any) -> Reduction:
        make, arguments, (attributes, slots), _, _, set_state = reduction
        claim = _claim(function, self._manifests)
        class_claim = self._class_claims.get(id(function))
        used, assigned = global_names(function.__code__)
        sender, sent = None, {}
        if function.__globals__ is _notebook():
            sender = names.process_token
            optional = (claim or class_claim) is not None
            for name, value in slots["__globals__"].items():
                if (name, optional) not in self._described:
                    self._described[name, optional] = self._describe(
                        name, value, optional
                    )
                sent[name] = self._described[name, optional]
            slots["__globals__"] = {}
        elif behind := shared_behind(function.__globals__):
            found = {name: behind[name] for name in used & behind.keys()}
            slots["__globals__"] = found | slots["__globals__"]
        elif claim is None:
            return reduction
        state = set_state, (attributes, slots), claim, class_claim, sender, sent
        recipe = make, arguments, claim, sender, assigned
        return _make_function, recipe, state, None, None, finish

    def kind(self, kind: type, reduction: Reduction) -> Reduction:
        if len(reduction) < 6:  # one of Python's own, which has no importable name
            return reduction
        make, arguments, (members, slots), _, _, set_state = reduction
        if is_original := kind not in _copies:
            _originals.add(kind)
        claim = _claim(kind, self._manifests)
        described = {}
        for name, member in members.items():
            inner = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if not isinstance(inner, types.FunctionType):
                described[name] = self._describe(name, member, claim is not None)
                continue
            described[name] = Global(member, None, False)
            if claim is not None:
                self._class_claims[id(inner)] = claim
        state = set_state, described, slots, is_original
        return _make_class, (make, arguments, claim), state, None, None, _finish_class


def _make_function(
    make: Callable[..., Any],
    arguments: tuple[Any, ...],
    claim: Claim | None,
    sender: str | None,
    assigned: frozenset[str],
) -> Any:
    if (own := _matching_definition(claim)) is not None:
        return own
    if sender is not None:
        code, _, *rest = arguments
        arguments = code, namespace_of(sender).globals_for(assigned), *rest
    return make(*arguments)


def finish_function(function: Any, state: tuple[Any, ...], linked: bool) -> None:
    set_state, rest, claim, class_claim, sender, sent = state
    main = vars(sys.modules["__main__"])
    if claim is not None and _find(main, claim[0]) is function:
        return
    if _matching_definition(class_claim) is not None:
        return  # a method of a class that this worker has defined itself
    _refuse_unsendable(function, sent)
    set_state(function, rest)
    if sender is not None:
        namespace_of(sender).fill(function.__globals__, sent, linked)


def _make_class(
    make: Callable[..., Any],
    arguments: tuple[Any, ...],
    claim: Claim | None,
) -> type:
    if (own := _matching_definition(claim)) is not None:
        _originals.add(own)
        return own
    return make(*arguments)


def _finish_class(kind: type, state: tuple[Any, ...]) -> None:
    set_state, members, slots, from_original = state
    if kind in _originals or (kind in _copies and not from_original):
        return
    _refuse_unsendable(kind, members)
    # A copy follows its original, but keeps what it did to an unchanged attribute.
    versions = _copies.get(kind, {})
    changed = {
        name: member.value
        for name, member in members.items()
        if member.version is None or versions.get(name) != member.version
    }
    set_state(kind, (changed, slots))
    _copies[kind] = {name: member.version for name, member in members.items()}
