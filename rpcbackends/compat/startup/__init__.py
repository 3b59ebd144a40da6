"""The folder that `rpcbackends run` puts on PYTHONPATH. Add no other module to it."""
