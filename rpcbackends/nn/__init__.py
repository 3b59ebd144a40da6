"""Models that live on other workers.

`place` moves only a model's tensors, and plain PyTorch goes on training it. A
`RemoteModule` or `RemoteStage` runs a module's code on workers, and is trained with
distributed autograd.
"""

from rpcbackends.nn.placement import named_remote_parameters, place, placed_on
from rpcbackends.nn.remote_module import RemoteModule
from rpcbackends.nn.stage import RemoteStage

__all__ = [
    "RemoteModule",
    "RemoteStage",
    "named_remote_parameters",
    "place",
    "placed_on",
]
