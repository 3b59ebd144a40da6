"""Ends the run when the test reaches for something that no seed can own."""

import _thread
import functools
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from rpctest.control import Aborted
from rpctest.imports import when_imported
from rpctest.simulation import turns
from rpctest.simulation.rank.scheduler import Scheduler, here
from rpctest.stacks import format_threads

_SOCKET = "a real socket"
_PROCESS = "another process"


def refuse(scheduler: Scheduler, what: str) -> NoReturn:
    # The conductor hears of it too, so no `except` turns it into a pass.
    stack = format_threads([threading.current_thread()])
    scheduler.send(turns.Uncontrolled(what, stack))
    raise Aborted(f"it used {what}")


def _forbid(
    holder: Any, name: str, what: str, unless: Callable[..., object] | None = None
) -> None:
    real = getattr(holder, name)

    @functools.wraps(real, updated=())
    def guard(*args: Any, **kwargs: Any) -> Any:
        scheduler = here()
        is_importing = scheduler and scheduler.running.unswitchable
        if scheduler and not is_importing and not (unless and unless(*args)):
            refuse(scheduler, what)
        return real(*args, **kwargs)

    setattr(holder, name, guard)


def _sends_nothing(connection: socket.socket, *_: object) -> bool:
    return connection.type == socket.SOCK_DGRAM  # connecting only finds a route


def _limit_torch(distributed: Any) -> None:
    what = "a process group's backend that is made by hand, or by an older torch"
    for name in ("ProcessGroupGloo", "ProcessGroupNCCL"):
        if hasattr(distributed, name):
            _forbid(getattr(distributed, name), "__init__", what)
    _forbid(distributed.TCPStore, "__init__", f"a TCP store, on {_SOCKET}")


def _route_signals() -> None:
    real_kill, real_thread_kill = os.kill, signal.pthread_kill

    @functools.wraps(real_kill)
    def kill(pid: int, number: int, /) -> None:
        scheduler = here()
        if scheduler is None or not number:
            real_kill(pid, number)
        elif pid != os.getpid():
            scheduler.send(turns.Signal(pid, int(number)))
        elif callable(signal.getsignal(number)):
            scheduler.interrupt(number)
            scheduler.wait(0)
        else:
            real_kill(pid, number)

    @functools.wraps(real_thread_kill)
    def thread_kill(ident: int, number: int, /) -> None:
        if here() and number and callable(signal.getsignal(number)):
            kill(
                os.getpid(), number
            )  # whichever thread gets it, the main one handles it
        else:
            real_thread_kill(ident, number)

    os.kill, signal.pthread_kill = kill, thread_kill


def install() -> None:
    for name in ("listen", "accept", "sendto"):
        _forbid(socket.socket, name, _SOCKET)
    for name in ("connect", "connect_ex"):
        _forbid(socket.socket, name, _SOCKET, unless=_sends_nothing)
    for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp", "system"):
        _forbid(os, name, _PROCESS)
    _forbid(subprocess.Popen, "__init__", _PROCESS)
    when_imported(
        "multiprocessing.process", lambda m: _forbid(m.BaseProcess, "start", _PROCESS)
    )
    _forbid(_thread, "start_new_thread", "a thread that is no threading.Thread")
    for name in ("alarm", "setitimer"):
        _forbid(signal, name, "a timer of the operating system")
    _route_signals()
    when_imported("torch.distributed", _limit_torch)
    when_imported("grpc", lambda grpc: _forbid(grpc, "server", f"gRPC, on {_SOCKET}"))
