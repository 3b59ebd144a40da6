"""The event loop that all servers of a process share: grpc.aio copes with only one."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator

import uvloop

_lock = threading.Lock()
_running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
_users = 0


@contextlib.contextmanager
def shared_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Keep the loop running. Its thread ends when the last user leaves."""
    global _running, _users
    with _lock:
        if _running is None:
            loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
            name = "rpcbackends-service-loop"
            thread = threading.Thread(target=_run, args=[loop], name=name, daemon=True)
            thread.start()
            _running = loop, thread
        loop, thread = _running
        _users += 1
    try:
        yield loop
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _running = None
                loop.call_soon_threadsafe(loop.stop)
                thread.join()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    # Leaving the runner cancels the tasks that remain, and closes the loop.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
