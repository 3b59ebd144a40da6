"""The globals that a notebook's by-value functions share on a worker.

Every message brings the sender's value of each global that its functions use. While
that stays the same, the worker keeps the object that it has, with whatever its calls
have done to it. A new value replaces it for the functions that arrive from then on.
"""

import builtins
import threading
import weakref
from typing import Any, NamedTuple

from rpcbackends._scheduling.signals import shielded


class Global(NamedTuple):
    value: Any
    version: Any  # changes with the sender's value; None if it is always to be taken
    requires_grad: bool


class _View(dict[str, Any]):
    """The globals of functions that assign none.

    It keeps the values of its own message, so that calls in a loop over a global do
    not see each other's. Only a name that some function assigns is looked up afresh.
    """

    __slots__ = ("__weakref__", "shared")

    shared: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.shared[name]


class Namespace:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._shared: dict[str, Any] = _blank()
        self._versions: dict[str, Any] = {}
        self._assigned: set[str] = set()
        self._views: weakref.WeakValueDictionary[int, _View] = (
            weakref.WeakValueDictionary()
        )

    @shielded
    def globals_for(self, assigned: frozenset[str]) -> dict[str, Any]:
        """Return the globals for a function that assigns these names."""
        with self._lock:
            if not assigned:
                view = _View(_blank())
                view.shared = self._shared
                self._views[id(view)] = view
                return view
            if new := assigned - self._assigned:
                self._assigned |= new
                for view in list(self._views.values()):
                    for name in new:
                        view.pop(name, None)
            return self._shared

    @shielded
    def fill(self, own: dict[str, Any], sent: dict[str, Global], linked: bool) -> None:
        """Give a function its globals. `linked` tensors lead to the sender's graph."""
        with self._lock:
            for name, (value, version, requires_grad) in sent.items():
                for_this_call = linked and requires_grad
                is_known = version is not None and self._versions.get(name) == version
                if is_known and name in self._shared and not for_this_call:
                    value = self._shared[name]
                elif not for_this_call or own is self._shared or name in self._assigned:
                    self._shared[name] = value
                    self._versions[name] = None if for_this_call else version
                if name not in self._assigned:
                    own[name] = value


def _blank() -> dict[str, Any]:
    return {"__name__": "__main__", "__builtins__": builtins}


def shared_behind(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return the globals that a function finds apart from those in its own dict."""
    return namespace.shared if isinstance(namespace, _View) else {}


_namespaces: dict[str, Namespace] = {}


def namespace_of(process: str) -> Namespace:
    return _namespaces.get(process) or _namespaces.setdefault(process, Namespace())
