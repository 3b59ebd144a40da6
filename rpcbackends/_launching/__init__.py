"""Starts a pool's local processes from one import of torch, and cleans up after each.

    the driver -> a forker -> a keeper -> the worker -> whatever that starts

`children.py` is the driver's side. Nothing here imports torch by itself.
"""
