"""Starts the runtime's threads.

All are daemons, so that a worker can still serve from `atexit`, and a forgotten
`shutdown` blocks no exit. Their names share a prefix, by which a stack dump or a check
for leaks tells them from the program's.

Starting a thread can steal a signal. The C library unblocks signals on both threads,
and either then takes one that was on its way to the main thread. Python runs handlers
only there, so the handler would wait for the main thread's present wait to end. Both
threads therefore keep signals blocked until none is pending. They cannot keep them
blocked for good, since any process that they start would inherit that.
"""

import _signal  # type: ignore[import-not-found]  # `signal` is slow, making enums
import threading
import time
from collections.abc import Callable

_ALL_SIGNALS = _signal.valid_signals()
_POLL_SECONDS, _MOST_POLLS = 0.001, 200


class _Thread(threading.Thread):
    signal_mask: set[int] | None = None  # its starter's, to be restored

    def start(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            return super().start()  # it is awake, so it will notice any signal
        self.signal_mask = mask = _signal.pthread_sigmask(
            _signal.SIG_BLOCK, _ALL_SIGNALS
        )
        try:
            super().start()
        finally:
            _restore_signals(mask)

    def run(self) -> None:
        if self.signal_mask is not None:
            _restore_signals(self.signal_mask)
        super().run()


def _restore_signals(mask: set[int]) -> None:
    for _ in range(_MOST_POLLS):  # bounded, as no other thread may want the signal
        if _signal.sigpending() <= mask:
            break
        time.sleep(_POLL_SECONDS)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def start_thread(
    role: str, target: Callable[..., object], *args: object
) -> threading.Thread:
    """Raises `RuntimeError` or `MemoryError` if the process can have no more."""
    name = f"rpcbackends-{role}"
    thread = _Thread(target=target, args=args, name=name, daemon=True)
    thread.start()
    return thread
