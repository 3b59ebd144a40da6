"""Distributed autograd: gradients through calls and RRefs. See docs/autograd.md."""

from rpcbackends.autograd.api import backward, context, get_gradients
from rpcbackends.autograd.extension import Autograd
from rpcbackends.core.extensions import register_extension

__all__ = ["backward", "context", "get_gradients"]

register_extension(Autograd)
