"""Brings the checks to ranks that another harness starts, on this host.

The `monitor` listens on a socket, whose path is in the environment. Each Python process
below it loads `startup/sitecustomize.py`, and from there `agent`, which connects if and
when the process joins a process group.
"""
