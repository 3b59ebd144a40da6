"""The successor to `torch.distributed.rpc`. Start with `rpcbackends.rpc`."""

import logging

__all__ = ["__version__"]
__version__ = "0.1.0"

logging.getLogger(__name__).addHandler(logging.NullHandler())
