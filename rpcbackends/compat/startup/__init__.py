"""The folder that `rpcbackends run` puts on PYTHONPATH. It must hold no other module."""
