"""The life of a spawned worker: join, serve, and end when the driver says or dies."""

import ctypes
import enum
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch

from rpcbackends._options import RpcBackendOptions
from rpcbackends._runtime.current import current_agent, find_agent
from rpcbackends._scheduling.threads import start_thread
from rpcbackends.rpc.lifecycle import init_rpc, shutdown

_SET_PARENT_DEATH_SIGNAL = 1  # of prctl


class WorkerSpec(NamedTuple):
    """What a worker's process is started with, and its replacements too."""

    name: str
    rank: int
    backend: str | None
    options: RpcBackendOptions
    threads: int | None  # for torch's operators
    driver_pid: int
    start_method: str | None  # the driver's, for the processes that a worker starts


class Command(enum.Enum):
    """What the driver sends over a worker's control pipe, besides a `Ping`."""

    FINISH_WORK = enum.auto()  # answered with a count of the worker's activity
    LEAVE = enum.auto()


class Ping(NamedTuple):
    """A worker sends it back, to show that it is alive."""

    number: int


def main(
    spec: WorkerSpec, control: Connection, out: Connection, err: Connection
) -> None:
    _die_with_the_driver()
    if os.getppid() != spec.driver_pid:
        return
    # Ctrl-C, or a notebook's interrupt, goes to the process group but means the driver.
    signal.signal(signal.SIGINT, lambda *_: None)
    for pipe, descriptor, text in (out, 1, sys.stdout), (err, 2, sys.stderr):
        text.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        os.dup2(pipe.fileno(), descriptor)
        pipe.close()
    multiprocessing.set_start_method(spec.start_method, force=True)
    if spec.threads is not None:
        torch.set_num_threads(spec.threads)
    init_rpc(spec.name, spec.backend, spec.rank, None, spec.options)
    agent = current_agent()
    control.send(agent.me.incarnation)
    while (command := control.recv()) is not Command.LEAVE:
        if command is Command.FINISH_WORK:
            agent.wait_until_finished(None)
            control.send(agent.router.activity)
        else:
            control.send(command)
    if find_agent() is agent:
        shutdown()
    # The driver waits for this process, which a forgotten thread must not prolong.
    timer = threading.Timer(5, os._exit, (0,))
    timer.daemon = True
    timer.start()


def _die_with_the_driver() -> None:
    if sys.platform == "linux":  # the kernel does it, even if the GIL is stuck
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
    elif (driver := multiprocessing.parent_process()) is not None:
        start_thread("driver-watch", _exit_after, driver)


def _exit_after(driver: BaseProcess) -> None:
    driver.join()
    os._exit(1)
