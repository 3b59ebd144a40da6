"""A process that imports the workers' code once, and forks a keeper for each request.

A request is four descriptors: the keeper's lifeline, the worker's two outputs, and a
file for its `main` to read.
"""

import gc
import importlib
import os
import signal
import socket
import sys
from contextlib import suppress

from rpcbackends._launching import keeper


def main(descriptor: int, module: str) -> int:
    """Return a worker's exit status in that worker, and 0 in the forker."""
    # Ctrl-C means the driver. A handler, as programs would inherit `SIG_IGN`.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform == "linux":  # macOS's frameworks do not survive a fork
        importlib.import_module(module)
        gc.freeze()  # or each worker's collector would copy every page
    with socket.socket(fileno=descriptor) as requests:
        descriptors = _fork_on_request(requests)
    if not descriptors:
        with suppress(ChildProcessError):
            os.wait()  # for all the keepers, since SIGCHLD is ignored
        os._exit(0)
    lifeline, out, err, orders = descriptors
    keeper.fork_worker(lifeline, worker_only=[out, err, orders])
    for pipe, standard in (out, 1), (err, 2):
        os.dup2(pipe, standard)
        os.close(pipe)
    with open(orders, "rb") as file:
        data = file.read()
    return importlib.import_module(module).main(data)


def _fork_on_request(requests: socket.socket) -> list[int]:
    """Return a request in its new process, and nothing once the driver hangs up."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        try:
            if os.fork() == 0:
                break
        except OSError as error:
            with suppress(OSError):
                os.write(descriptors[2], f"cannot fork: {error}\n".encode())
        for descriptor in descriptors:
            os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL if descriptors else signal.SIG_IGN)
    return descriptors
