"""FSDP2 in a distributed pass.

It takes the gradients of the gathered parameters from their `.grad`, and adds its
reduced shards to the `.grad` of the sharded ones. So for the length of one run the
former are left alone, and the context's gradients are swapped into the latter.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends.autograd.gradients import (
    GradientStore,
    one_pass_at_a_time,
    swapped_into_grad,
)
from rpcbackends.autograd.graph import Graph

Group = Any  # the parameters that one `fully_shard` call manages


def groups_in(graph: Graph) -> list[Group]:
    """Return the groups whose parameters a pass over the graph may reach."""
    groups = _torch.fsdp_groups()
    if not groups or graph.hides_leaves:
        return groups
    return [
        group
        for group in groups
        if any(p in graph.leaves for p in _torch.gathered_parameters(group))
    ]


@contextlib.contextmanager
def reducing(groups: list[Group], store: GradientStore) -> Iterator[set[torch.Tensor]]:
    """Let the groups reduce into `store`. Gives the leaves that they look after."""
    gathered = {p for g in groups for p in _torch.gathered_parameters(g)}
    sharded = {p for g in groups for p in _torch.sharded_parameters(g)}
    with one_pass_at_a_time(groups, "An FSDP module"), contextlib.ExitStack() as undo:
        for parameter in sharded:
            undo.enter_context(swapped_into_grad(parameter, store))
        try:
            yield gathered | sharded
            _check_reduced(groups)
        except BaseException:
            for parameter in gathered:
                parameter.grad = None  # or the next pass would reduce it as its own
            raise


def _check_reduced(groups: list[Group]) -> None:
    for group in filter(_torch.reduces_gradients, groups):
        if any(p.grad is not None for p in _torch.gathered_parameters(group)):
            raise RuntimeError(
                "FSDP left gradients unreduced in this pass. It does so when several "
                "microbatches go through a reentrant checkpoint: pass "
                "use_reentrant=False"
            )
