"""A rank's line to the driver."""

import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from rpctest import messages
from rpctest.server import kill_group

THREAD_NAME = "rpctest-control"
# When pytest dies, the server gets this long to show our stacks and end us.
_ORPHAN_SECONDS = 3


class Aborted(BaseException):
    """The test is over because of another rank. No `except Exception` stops it."""


class Control:
    """Lets any thread ask the driver, and answers the driver while the test hangs."""

    def __init__(self, channel: Connection, answer: Callable[[object], object]) -> None:
        self._channel = channel
        self._answer = answer
        self._sending = threading.Lock()
        self._ids = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[messages.Reply]] = {}
        threading.Thread(target=self._listen, name=THREAD_NAME, daemon=True).start()

    def tell(self, message: object) -> None:
        with self._sending:
            try:
                self._channel.send(message)
            except ConnectionError:
                end_as_an_orphan()

    def ask(self, action: object, seconds: float | None = None) -> Any:
        """Return the driver's answer, or None if it takes longer than `seconds`."""
        __tracebackhide__ = True
        is_main = threading.current_thread() is threading.main_thread()
        request = messages.Request(next(self._ids), action, is_main)
        answer = self._waiting[request.id] = queue.SimpleQueue()
        self.tell(request)
        try:
            reply = answer.get(timeout=seconds)
        except queue.Empty:
            return None
        if reply.refusal is not None:
            raise Aborted(reply.refusal)
        return reply.value

    def _listen(self) -> None:
        try:
            while True:
                message = self._channel.recv()
                if isinstance(message, messages.Reply):
                    self._waiting.pop(message.id).put(message)
                else:
                    self.tell(self._answer(message))
        except (EOFError, OSError):
            end_as_an_orphan()


def end_as_an_orphan() -> None:
    time.sleep(_ORPHAN_SECONDS)
    kill_group(os.getsid(0))
