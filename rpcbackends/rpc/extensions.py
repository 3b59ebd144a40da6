"""Declares the extensions that each agent of this process starts with."""

from collections.abc import Callable

from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.extensions import Extension
from rpcbackends.autograd.extension import Autograd

# A worker must take part in autograd even if its own code never mentions it.
extensions: list[Callable[[Agent], Extension]] = [Autograd]


def register_extension(extension: Callable[[Agent], Extension]) -> None:
    """Add an extension to every agent that starts from now on."""
    if extension not in extensions:
        extensions.append(extension)
