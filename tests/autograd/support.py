import torch

from rpcbackends import autograd, rpc
from rpctest import current_cluster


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
