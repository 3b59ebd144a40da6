"""Replaces threads, locks, time and chance, before torch or any test is imported.

So a lock that a module makes at import, and a name that it imports from `time`, are
the simulator's. All of them act as the real ones until a rank starts.
"""

import _thread
import gc
import logging
import os
import queue
import sys
import threading
import time
from typing import Any

from rpctest.imports import when_imported
from rpctest.simulation.rank import (
    clock,
    entropy,
    files,
    limits,
    loaders,
    locks,
    native_waits,
    threads,
    tracing,
)

# These go on using the real things.
_EXEMPT = {
    "_frozen_importlib",
    "_pytest",
    "_queue",
    "_thread",
    "importlib",
    "posix",
    "rpctest",
}


def take_over() -> None:
    pairs: list[tuple[Any, Any]] = [
        (_thread.allocate_lock, locks.Lock),
        (_thread.LockType, locks.Lock),
        (_thread.RLock, locks.RLock),
        (queue.SimpleQueue, locks.SimpleQueue),
        (os.urandom, entropy.urandom),
        *((getattr(time, name), ours) for name, ours in clock.replacements().items()),
    ]
    _rebind({id(real): ours for real, ours in pairs})
    for reference in logging._handlerList:  # type: ignore[attr-defined]
        if handler := reference():
            handler.createLock()
    for part in (entropy, threads, tracing, native_waits, limits, files):
        part.install()
    when_imported("torch.utils.data.dataloader", loaders.install)
    when_imported("torch", _take_over_groups)
    # Nothing can reach a simulated rank, and making a secret file would alter a replay.
    os.environ.setdefault("RPCBACKENDS_IF_UNPROTECTED", "allow")


def _take_over_groups(torch: Any) -> None:
    if can_simulate_groups(torch):  # or else `limits` refuses them
        from rpctest.simulation.rank import process_groups

        process_groups.install()


def can_simulate_groups(torch: Any) -> bool:
    """Older versions lack an inert backend that refuses to be called."""
    try:
        options = torch._C._distributed_c10d.FakeProcessGroup.Options
        return bool(options.error_on_collective and torch.library.get_kernel)
    except AttributeError:
        return False


def _rebind(replacements: dict[int, Any]) -> None:
    """Change the globals of the modules that pytest has loaded already."""
    lock_types = {_thread.LockType: locks.Lock, _thread.RLock: locks.RLock}
    replaced = []  # so that no id is used again meanwhile
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _EXEMPT:
            continue
        names = getattr(module, "__dict__", {})
        for key, value in list(names.items()):
            # Threads take `threading`'s own as they start and end, without the baton.
            if type(value) in lock_types and module is not threading:
                replacements.setdefault(id(value), lock_types[type(value)]())
                replaced.append(value)
            if id(value) in replacements:
                names[key] = replacements[id(value)]


def stop_collecting() -> None:
    """From now on the collector runs when the seed or the test says so."""
    gc.disable()
    vars(gc)["enable"] = gc.disable
