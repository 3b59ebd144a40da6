"""The successor to `torch.distributed.rpc`. Start with `rpcbackends.rpc`."""

__all__ = ["__version__"]
__version__ = "0.1.0"
