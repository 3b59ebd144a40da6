"""Starts a pool's local processes from one import of torch, and cleans up after each.

    the driver -> a forker -> a keeper -> the worker -> whatever that starts

`children.py` is the driver's side. Nothing here imports torch by itself.

The forker imports torch once, and forks a keeper for each worker. The keeper forks the
worker, reports how it ended, and kills what it left. Shutting the socket to a keeper
kills its worker, so the driver's death does too.
"""
