"""Brings the checks to ranks that another harness starts, on this host.

The `monitor` listens on a socket, whose path is in the environment. Each Python process
below it loads `startup/sitecustomize.py`, and from there `agent`, which connects if and
when the process joins a process group.

Under `rpcbackends check`, a finding is printed at the end, a deadlock ends the command
and shows each rank's stack, and Ctrl-C or SIGTERM shows the collectives that ranks are
waiting in. Under `--rpc-check-children`, a finding fails the test in which it came, or
else the session. A deadlock there kills the ranks, so a pool of them is lost.
"""
