"""The successor to `torch.distributed.rpc`. Start with `rpcbackends.rpc`.

The test kit that comes with it is the package `rpctest`.
"""

import sys

__all__ = ["__version__"]
__version__ = "0.3.0"

if sys.platform == "win32":
    raise ImportError("rpcbackends does not run on Windows: use WSL or a container")
