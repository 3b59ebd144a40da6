"""One worker's share of a context's graph, recorded as messages come and go.

Every tensor that leaves carries its ancestors: the sends, on any worker, that its
gradient will reach. So the ancestors of the roots are exactly the sends that take part
in a pass, and nobody has to ask. The walk that finds them also joins into components
the sends that share a node, since one backward of the engine has to serve those.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import CheckpointFunction

from rpcbackends._torch import (
    LEAF_NODE,
    Node,
    function_of,
    is_dtensor,
    node_class,
)
from rpcbackends.autograd import ancestors
from rpcbackends.autograd.ancestors import NO_ANCESTORS, Ancestors, PackedAncestors
from rpcbackends.autograd.deep_graphs import LONGEST_PATH, break_path_at
from rpcbackends.autograd.gradients import divert_to_context, exempt_from_contexts
from rpcbackends.autograd.nodes import ANCHOR, Recv, Send, record
from rpcbackends.autograd.running import Origin, active_run
from rpcbackends.errors import SerializationError

Edge = tuple[Node, int]

_PLAIN_LEAVES = torch.Tensor, torch.nn.Parameter
_RECV_NODE = node_class(Recv)


class Component:
    """Sends whose gradients meet in a node, as a member of a union-find forest."""

    __slots__ = ("_parent",)

    def __init__(self) -> None:
        self._parent: Component | None = None

    def find(self) -> Component:
        member = self
        while (parent := member._parent) is not None:
            member._parent = parent._parent or parent
            member = member._parent
        return member

    def join(self, other: Component) -> None:
        mine, theirs = self.find(), other.find()
        if mine is not theirs:
            mine._parent = theirs


class Sent(NamedTuple):
    """One tensor that left. Its number is its place in `Graph.sent`."""

    token: torch.Tensor  # its grad_fn is the Send node
    message: int  # the number of the first send of the same message
    component: Component


# What a message says about its tensors that require grad: the number of its first send,
# and for each of them its position among all of the tensors, and its ancestors.
Links = tuple[int, Sequence[tuple[int, PackedAncestors]]]


class Graph:
    """The sends and receives of one context on one worker, and the nodes between them.

    Every thread that makes or serves a call of the context adds to it, under `lock`.
    """

    def __init__(self, context_id: int) -> None:
        self.lock = threading.RLock()
        self.sent: list[Sent] = []
        self.received: list[Node] = []  # one Recv node for each message
        self.leaves: dict[torch.Tensor, list[Component]] = {}
        self.meets_other_workers = False
        self.hides_leaves = False  # a reentrant checkpoint's are known only in backward
        self.has_collectives = False  # then every rank must run the nodes in one order
        self._context_id = context_id
        # The number is the length of the longest unbroken path from the node down.
        self._visited: dict[Node, tuple[Component, Ancestors, int]] = {}
        self._taken = 0, 0  # how many of `_visited`, and of `sent`

    def take_new_nodes(self) -> list[Node]:
        """Return the nodes added since the last call, but no leaf's. Hold the lock."""
        (visited, sent), self._taken = self._taken, (len(self._visited), len(self.sent))
        newest = itertools.islice(reversed(self._visited), len(self._visited) - visited)
        return [*newest, *(send.token.grad_fn for send in self.sent[sent:])]

    def send(self, tensors: list[torch.Tensor]) -> Links | None:
        """Record the tensors of an outgoing message."""
        linked = []
        with self.lock:
            message = len(self.sent)
            for position, tensor in enumerate(tensors):
                if tensor.requires_grad:
                    token = record(Send, tensor, len(self.sent))
                    component, found = self.walk(token.grad_fn.next_functions)
                    self.sent.append(Sent(token, message, component))
                    linked.append((position, ancestors.pack(found)))
        return (message, linked) if linked else None

    def receive(self, sender: int, links: Links, tensors: list[torch.Tensor]) -> None:
        """Replace an incoming message's tensors with ones that lead back to it."""
        message, linked = links
        arrived, found = [], []
        for number, (position, packed) in enumerate(linked, message):
            if not isinstance(tensor := tensors[position], torch.Tensor):
                raise SerializationError(
                    "a tensor that requires grad pickles itself as something other "
                    "than a tensor, so its gradient would be lost. Send it detached"
                )
            upstream = ancestors.unpack(packed)
            upstream[sender] = upstream.get(sender, 0) | 1 << number
            arrived.append(tensor)
            found.append(upstream)
        origin = Origin(self._context_id, sender, message, found)
        outputs = record(Recv, ANCHOR, arrived, origin)
        self.received.append(outputs[0].grad_fn)
        for (position, _), tensor in zip(linked, outputs, strict=True):
            if type(tensor) is not torch.Tensor:
                vars(tensor).update(vars(tensors[position]) | vars(tensor))
            tensors[position] = tensor

    def walk(self, start: Iterable[Edge]) -> tuple[Component, Ancestors]:
        """Return the component and the ancestors of some edges. Hold the lock.

        Each node is entered once per context. The stack is explicit, since a graph
        can be far deeper than Python's.
        """
        component, visited, union = Component(), self._visited, ancestors.union
        stack: list[tuple[Node, Iterator[Edge], Ancestors, int]] = []
        node, edges, found, height = None, iter(start), NO_ANCESTORS, 0
        while True:
            for child, slot in edges:
                if child is None:
                    continue
                if (kind := type(child)) is LEAF_NODE:
                    self._reach_leaf(child, component)
                elif kind is _RECV_NODE:
                    found = union(found, self._reach_recv(child, slot, component))
                elif (known := visited.get(child)) is not None:
                    if known[0] is not component:
                        component.join(known[0])
                    found = union(found, known[1])
                    if known[2] > height:
                        height = known[2]
                else:
                    if isinstance(child, BackwardCFunction):
                        self._reach_custom_function(child)
                    stack.append((node, edges, found, height))
                    node, edges, found = child, iter(child.next_functions), NO_ANCESTORS
                    height = 0
                    break
            else:
                if not stack:
                    return component, found
                height += 1
                if height == LONGEST_PATH:
                    break_path_at(node)
                    height = 0
                visited[node] = component, found, height
                node, edges, above, sibling = stack.pop()
                if sibling > height:
                    height = sibling
                if above:
                    found = union(found, above)

    def _reach_custom_function(self, node: Node) -> None:
        if issubclass(function_of(node), CheckpointFunction):
            _Recomputation.install(node)
            self.hides_leaves = True

    def _reach_leaf(self, node: Node, component: Component) -> None:
        leaf = node.variable
        divert_to_context(node, leaf)
        users = self.leaves.setdefault(leaf, [])
        if not users and type(leaf) not in _PLAIN_LEAVES and is_dtensor(leaf):
            self.has_collectives = True
        if not users or users[-1] is not component:
            users.append(component)

    def _reach_recv(self, node: Node, slot: int, component: Component) -> Ancestors:
        self.meets_other_workers = True
        first = self._visited.setdefault(node, (component, NO_ANCESTORS, 0))[0]
        if first is not component:
            component.join(first)
        origin: Origin = node.origin
        # A node of another context raises if a pass gets as far as running it.
        ours = origin.context_id == self._context_id
        return origin.ancestors[slot] if ours else NO_ANCESTORS


def edges_of(values: Iterable[Any]) -> list[Edge]:
    """Return the edges that lead into those of the values that require grad."""
    return [
        (value.grad_fn or get_gradient_edge(value).node, value.output_nr)
        for value in values
        if isinstance(value, torch.Tensor) and value.requires_grad
    ]


class _Recomputation:
    """The function of a reentrant checkpoint, whose graph exists only in backward."""

    def __init__(self, function: Any) -> None:
        self._function = function

    @classmethod
    def install(cls, node: Node) -> None:
        function = getattr(node, "run_function", None)  # a subclass may have none
        if function is not None and not isinstance(function, cls):
            node.run_function = cls(function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)  # a subclass may treat it as its module

    def __call__(self, *inputs: Any) -> Any:
        run = active_run.get()
        if run is None:
            return self._function(*inputs)
        # The checkpoint reads the gradients of its inputs from their `.grad`.
        exempt_from_contexts(item for item in inputs if isinstance(item, torch.Tensor))
        with run.recording():
            outputs = self._function(*inputs)
        results = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        recomputed = Graph(run.context_id)
        recomputed.walk(edges_of(results))
        if recomputed.meets_other_workers:
            raise RuntimeError(
                "A reentrant checkpoint cannot make calls, or use a remote tensor that "
                "is not one of its arguments. Pass use_reentrant=False"
            )
        return outputs
