"""Copies a value within this process, much as sending it would."""

import io

import torch

from rpcbackends._wire import pickling


def snapshot(value: object, keeps_graph: bool) -> object:
    """Tensors stay on their devices. With `keeps_graph`, a leaf's copy leads to it."""
    file = io.BytesIO()
    pickler = pickling.MessagePickler(file, lambda _: True)
    pickler.dump(value)
    with torch.enable_grad():
        tensors = [
            (
                tensor.clone()
                if keeps_graph or not tensor.is_leaf
                else tensor.detach().clone().requires_grad_(tensor.requires_grad)
            )
            for tensor in pickler.tensors
        ]
    return pickling.loads(file.getvalue(), (), tensors, pickler.references, True)
