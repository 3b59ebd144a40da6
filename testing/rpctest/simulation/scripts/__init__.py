"""Searches a script that was written for torchrun or `mp.spawn`, as one pytest test."""
