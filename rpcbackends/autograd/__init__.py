"""Distributed autograd: gradients through calls and RRefs. See docs/autograd.md.

In the forward, `extension` joins each call of a context, and `graph` records the
tensors that cross as the `nodes` Send and Recv. In the backward, `plan` divides a
worker's share of the graph into runs of torch's engine, `passes` executes them as
gradients arrive, and `gradients` keeps what reaches the leaves. `contexts` opens and
releases contexts. The other modules make one feature of torch work in a pass.
"""

from rpcbackends.autograd.api import backward, context, get_gradients

__all__ = ["backward", "context", "get_gradients"]
