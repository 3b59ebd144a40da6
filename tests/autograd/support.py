import functools

import torch

from rpcbackends import autograd, rpc
from rpctest import current_cluster, dist_init


def on_rank_zero(world_size=2, **options):
    """Like `dist_init`, for a test whose other ranks only serve."""

    def decorate(test):
        @functools.wraps(test)
        def on_every_rank(*args, **kwargs):
            cluster = current_cluster()
            if cluster.rank == 0:
                test(*args, **kwargs)
            cluster.barrier()

        return dist_init(world_size=world_size, **options)(on_every_rank)

    return decorate


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def call(rank, function, *args, **kwargs):
    return rpc.rpc_sync(rank, function, args=args, kwargs=kwargs)


def gradient_of(context_id, tensor):
    """The gradient of a tensor here, or of the one behind an RRef, as a list."""
    if isinstance(tensor, rpc.RRef):
        if not tensor.is_owner():
            return call(tensor.owner(), gradient_of, context_id, tensor)
        tensor = tensor.local_value()
    found = autograd.get_gradients(context_id).get(tensor)
    return None if found is None else found.tolist()


def context_count():
    return rpc.debug_counters()["autograd_contexts"]


def wait_in_backward(tensor, reached, go_on):
    """Return a copy whose backward posts one flag, and then waits for another."""

    def pause(_):
        current_cluster().post(reached)
        current_cluster().wait(go_on)

    copy = tensor.clone()
    copy.register_hook(pause)
    return copy
