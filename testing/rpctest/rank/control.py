"""A rank's line to the driver."""

import itertools
import os
import queue
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from rpctest import messages
from rpctest.server import kill_group

THREAD_NAME = "rpctest-control"


class Aborted(BaseException):
    """The test is over because of another rank. No `except Exception` stops it."""


class Control:
    """Lets any thread ask the driver, and answers the driver while the test hangs."""

    def __init__(
        self, channel: Connection, snapshot: Callable[[], messages.Snapshot]
    ) -> None:
        self._channel = channel
        self._snapshot = snapshot
        self._sending = threading.Lock()
        self._ids = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[messages.Reply]] = {}
        threading.Thread(target=self._listen, name=THREAD_NAME, daemon=True).start()

    def tell(self, message: object) -> None:
        with self._sending:
            self._channel.send(message)

    def ask(self, action: object) -> Any:
        __tracebackhide__ = True
        request = messages.Request(next(self._ids), action)
        answer = self._waiting[request.id] = queue.SimpleQueue()
        self.tell(request)
        reply = answer.get()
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
                    self.tell(self._snapshot())
        except (EOFError, OSError):
            kill_group(os.getpid())
