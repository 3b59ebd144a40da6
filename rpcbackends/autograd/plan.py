"""Divides one worker's part of a pass into backward runs of torch's engine.

A component that one message feeds runs directly, when that message arrives. All the
others share one run, in which a gate waits for each message, latest sent first. That
cannot deadlock: of the messages outstanding anywhere, the one that was sent last
depends only on messages that have been delivered.
"""

from typing import NamedTuple

import torch

from rpcbackends._torch import post_accumulate_hooks, tensor_hooks
from rpcbackends.autograd.graph import Component, Graph
from rpcbackends.autograd.nodes import rank_above_gates

ROOTS = -1  # stands for the roots, as if they were a message

Feeds = dict[int, list[torch.Tensor]]  # by message, the tokens of its live sends


class PassPlan(NamedTuple):
    """Which messages get a run of their own, and which share the gated run."""

    direct: Feeds
    gated: Feeds  # in the order of the gates
    roots_are_gated: bool


def make_plan(
    graph: Graph, live: list[int], roots: Component | None, single_run: bool
) -> PassPlan:
    """Plan for the `live` sends, and for the roots if they are here. Hold the lock."""
    feeders: dict[Component, set[int]] = {}
    for number in live:
        _, message, component = graph.sent[number]
        feeders.setdefault(component.find(), set()).add(message)
    if roots is not None:
        feeders.setdefault(roots.find(), set()).add(ROOTS)

    together = list(feeders.values())
    if len(feeders) > 1:
        together += _feeders_of_hooked_leaves(graph, feeders)
    gated: set[int] = set()
    for group in together:
        if single_run or len(group) > 1:
            gated |= group
    if gated:
        rank_above_gates(graph.take_new_nodes())

    plan = PassPlan({}, {}, ROOTS in gated)
    for number in reversed(live):
        token, message, _ = graph.sent[number]
        feeds = plan.gated if message in gated else plan.direct
        feeds.setdefault(message, []).append(token)
    return plan


def _feeders_of_hooked_leaves(
    graph: Graph, feeders: dict[Component, set[int]]
) -> list[set[int]]:
    """A leaf's hooks must run once, on the sum, so its users have to share a run."""
    groups = []
    for leaf, users in graph.leaves.items():
        if len(users) > 1 and (tensor_hooks(leaf) or post_accumulate_hooks(leaf)):
            components = {user.find() for user in users}
            groups.append(set().union(*(feeders.get(c, ()) for c in components)))
    return groups
