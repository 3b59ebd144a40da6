"""Finds what a test left behind."""

import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Collection
from pathlib import Path

from rpctest import messages
from rpctest.control import Control
from rpctest.runtimes import Runtime
from rpctest.stacks import format_threads

_LEAKABLE = {
    "owned_rrefs": "RRefs that it owns",
    "held_rrefs": "RRefs that it holds",
    "autograd_contexts": "autograd contexts",
}
# Libraries start these once and keep them for the life of the process.
COLLECTIVES_THREAD = "simulated-collectives"
RESIDENT_THREADS = ("tqdm_monitor", COLLECTIVES_THREAD)
_RESIDENT_PROCESSES = (
    "multiprocessing.resource_tracker",
    "multiprocessing.forkserver",
    "torch_shm_manager",
)
_LONGEST_POLL = 0.05


def leaked_references(runtime: Runtime, control: Control, patience: float) -> list[str]:
    """With all other ranks, wait for RRefs and contexts to go; list those that stay."""
    deadline = time.monotonic() + patience
    pause = 0.0005
    while True:
        running = runtime.is_initialized()
        busy = running and bool(runtime.describe_calls())
        counters = runtime.counters() if running else {}
        leaks = [
            f"{what}: {counters[name]}"
            for name, what in _LEAKABLE.items()
            if counters.get(name)
        ]
        state = (
            bool(leaks),
            busy,
            time.monotonic() > deadline,
        )
        states = control.ask(messages.Gather(messages.Stage.TEARDOWN, state))
        leaking, calling, overdue = map(any, zip(*states.values(), strict=True))
        if not leaking or (overdue and not calling):
            return leaks
        if calling:  # a call may hold references until it ends
            deadline = time.monotonic() + patience
        gc.collect()
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_POLL)


def leaked_threads(
    before: Collection[threading.Thread], ignored: tuple[str, ...], patience: float
) -> list[str]:
    """Describe the new threads that do not end, but for names that start as ignored."""
    deadline = time.monotonic() + patience
    new = [
        thread
        for thread in threading.enumerate()
        if thread not in before
        # A native thread that once ran Python code stays listed for ever.
        and not isinstance(thread, threading._DummyThread)
        and not thread.name.startswith(RESIDENT_THREADS + ignored)
        and thread.is_alive()
    ]
    for thread in new:
        thread.join(max(0, deadline - time.monotonic()))
    return [
        f"the thread {thread.name}\n{format_threads([thread])}"
        for thread in new
        if thread.is_alive()
    ]


def leaked_processes(patience: float) -> list[str]:
    """Kill and describe the child processes that do not end."""
    deadline = time.monotonic() + patience
    while (children := _live_children()) and time.monotonic() < deadline:
        time.sleep(_LONGEST_POLL)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    return [f"the child process {pid}: {command}" for pid, command in children.items()]


def _live_children() -> dict[int, str]:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return {}
    return child_processes()


def child_processes() -> dict[int, str]:
    """Return the command of each child, but for those that libraries keep."""
    children = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it ended meanwhile
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                command = os.fsdecode((process / "cmdline").read_bytes())
                if not any(name in command for name in _RESIDENT_PROCESSES):
                    children[int(process.name)] = command.replace("\0", " ").strip()
    return children
