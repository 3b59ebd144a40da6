"""Starts the runtime's threads.

All are daemons, so that a worker can still serve from `atexit`, and a forgotten
`shutdown` blocks no exit. Their names share a prefix, by which a stack dump or a check
for leaks tells them from the program's.
"""

import threading
from collections.abc import Callable


def start_thread(
    role: str, target: Callable[..., object], *args: object
) -> threading.Thread:
    """Raises `RuntimeError` or `MemoryError` if the process can have no more."""
    name = f"rpcbackends-{role}"
    thread = threading.Thread(target=target, args=args, name=name, daemon=True)
    thread.start()
    return thread
