"""Tells of the ways, other than collectives and files, in which ranks wait for others.

Each is coarse, and so can only add order: all stores count as one channel, and so do
all pipes, since a parent may pass a message on from one to another.
"""

import sys
from collections.abc import Callable
from typing import Any

from rpctest.checks.events import Acquired, Released
from rpctest.imports import when_imported
from rpctest.usercode import frames
from rpctest.watching.reporter import Reporter, surround

STORES, _PIPES = "stores", "pipes"
_STORE_WRITES = ("set", "multi_set", "append", "delete_key", "queue_push")
_STORE_READS = ("get", "multi_get", "wait", "check", "num_keys", "list_keys")
_STORE_READS += ("queue_pop", "queue_len")  # type: ignore[assignment]
_STORE_EXCHANGES = ("add", "compare_set", "barrier")
# The kit's own messages, and a loader's with its workers, do not reach other ranks.
_PRIVATE = ("rpctest.control", "rpctest.children", "torch.utils.data")


def watch_signals(reporter: Reporter) -> None:
    def telling(kind: type[Released | Acquired], channel: Any) -> Callable[..., None]:
        def tell(owner: Any, *_: object, **__: object) -> None:
            if reporter.is_open and not _is_private():
                reporter.tell(kind(channel(owner) if callable(channel) else channel))

        return tell

    def watch_stores(c10d: Any) -> None:
        for name in (*_STORE_WRITES, *_STORE_READS, *_STORE_EXCHANGES):
            before = None if name in _STORE_READS else telling(Released, STORES)
            after = None if name in _STORE_WRITES else telling(Acquired, STORES)
            # A store that is written in Python has methods of its own.
            for kind in (c10d.Store, *c10d.Store.__subclasses__()):
                if name in vars(kind):
                    surround(kind, name, before, after)

    def watch_pipes(module: Any) -> None:
        surround(module.Connection, "_send_bytes", before=telling(Released, _PIPES))
        for name in ("_recv_bytes", "_poll"):
            surround(module.Connection, name, after=telling(Acquired, _PIPES))

    def watch_semaphores(module: Any) -> None:
        """multiprocessing builds its locks, events and barriers on these."""

        def name_of(lock: Any) -> object:
            return lock._semlock.name or lock._semlock.handle

        class Methods:
            def acquire(lock: Any, *args: Any, **kwargs: Any) -> bool:
                return lock._semlock.acquire(*args, **kwargs)

            def release(lock: Any) -> None:
                lock._semlock.release()

        for owner, takes, gives in (
            (module.SemLock, "__enter__", "__exit__"),
            (Methods, "acquire", "release"),
        ):
            surround(owner, takes, after=telling(Acquired, name_of))
            surround(owner, gives, before=telling(Released, name_of))
        # Each lock has its own attributes of these names, which only a property hides.
        for name in ("acquire", "release"):
            bind = getattr(Methods, name).__get__
            setattr(module.SemLock, name, property(bind, lambda *_: None))

    when_imported("torch.distributed.distributed_c10d", watch_stores)
    when_imported("multiprocessing.connection", watch_pipes)
    when_imported("multiprocessing.synchronize", watch_semaphores)


def _is_private() -> bool:
    """Say whether the closest caller outside multiprocessing is one of `_PRIVATE`."""
    for frame in frames(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("multiprocessing.", "rpctest.watching.")):
            return module.startswith(_PRIVATE)
    return False
