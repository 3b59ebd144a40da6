"""Distributed autograd: gradients through calls and RRefs. See docs/autograd.md."""

from rpcbackends.autograd.api import backward, context, get_gradients

__all__ = ["backward", "context", "get_gradients"]
