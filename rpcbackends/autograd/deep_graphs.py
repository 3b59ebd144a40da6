"""Lets a deep graph be freed without overflowing the stack.

torch frees nodes in a loop only until Python has looked at them, as our walk does.
After that each one frees its children from inside its own destructor, whenever and
wherever the last reference goes. So the walk breaks every long path into short ones.
"""

import threading
from typing import Any

from rpcbackends._scheduling.signals import finalizer
from rpcbackends._torch import Node

LONGEST_PATH = 200  # between two breaks

_KEY = "rpcbackends.children"


class _Freeing(threading.local):
    waiting: list[Any] | None = None


_freeing = _Freeing()


class _Children:
    """Outlasts a node's own edges, and then leaves the rest to the outermost loop."""

    def __init__(self, node: Node) -> None:
        self._edges = [node.next_functions]

    @finalizer
    def __del__(self, freeing: _Freeing = _freeing) -> None:
        # `freeing` is bound early because globals are cleared at interpreter exit.
        if freeing.waiting is not None:
            freeing.waiting.append(self._edges.pop())
            return
        freeing.waiting = waiting = self._edges
        try:
            while waiting:
                waiting.pop()
        finally:
            freeing.waiting = None


def break_path_at(node: Node) -> None:
    node.metadata[_KEY] = _Children(node)
