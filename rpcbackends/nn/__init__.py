"""Modules that live on other workers. See docs/modules.md."""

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
