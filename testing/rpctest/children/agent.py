"""A process's end of the checks: it talks to the monitor while it is a rank."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import socket
import sys
import threading
from multiprocessing.connection import Client, Connection
from typing import Any, NamedTuple

from rpctest import messages
from rpctest.checks import Check
from rpctest.control import THREAD_NAME
from rpctest.messages import ADDRESS_VARIABLE, CHECKS_VARIABLE
from rpctest.rank.activity import ActivityProbe
from rpctest.runtimes import is_rpc_running
from rpctest.watching.watcher import Watcher


class Hello(NamedTuple):
    """A rank's first message. Ranks of one world have the same `rendezvous`."""

    rendezvous: str
    world_size: int
    rank: int
    pid: int


class Goodbye(NamedTuple):
    """The last message of a rank that has ended well."""


class Flush(NamedTuple):
    """From the monitor, and then back, after all that the rank had to tell."""


@functools.cache
def install() -> None:
    names = os.environ[CHECKS_VARIABLE].split()
    Agent(frozenset(map(Check, names)))


class Agent(Watcher):
    """Has one connection for each default group that its process joins."""

    def __init__(self, checks: frozenset[Check]) -> None:
        super().__init__(checks)
        self._channel: Connection | None = None
        self._sending = threading.Lock()
        os.register_at_fork(after_in_child=self._drop_the_parents_channel)

    def on_join(self, group: Any, store: Any) -> None:
        # The monitor is gone if this process has outlived the command.
        address = os.environ.get(ADDRESS_VARIABLE, "")
        if not os.path.exists(address):
            return
        self._channel = channel = Client(address)
        self._send(Hello(_name_of(store), group.size(), group.rank(), os.getpid()))
        self.watch_files(is_rpc_running)
        self.open(self._send)
        threading.Thread(
            target=self._listen, args=(channel,), name=THREAD_NAME, daemon=True
        ).start()
        # A forked process of multiprocessing's runs only the second.
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def on_leave(self) -> None:
        if channel := self._channel:
            if not _is_failing():
                self._send(Goodbye())
            self.close()
            self._channel = None
            # This wakes the listening thread, which closes the channel.
            with (
                contextlib.suppress(OSError),
                socket.socket(fileno=os.dup(channel.fileno())) as connection,
            ):
                connection.shutdown(socket.SHUT_RDWR)

    def _at_exit(self) -> None:
        if self._channel:
            self.finish()
            self.on_leave()

    def _drop_the_parents_channel(self) -> None:
        self._sending = threading.Lock()
        if channel := self._channel:
            self._channel = None
            channel.close()

    def _send(self, message: object) -> None:
        # The program goes on unchecked if the monitor has gone.
        with self._sending, contextlib.suppress(OSError):
            if channel := self._channel:
                channel.send(message)

    def _listen(self, channel: Connection) -> None:
        probe = ActivityProbe(None)
        with channel, contextlib.suppress(EOFError, OSError):
            while True:
                match question := channel.recv():
                    case messages.Probe():
                        self._send(probe.activity())
                    case messages.TakeSnapshot():
                        self._send(probe.snapshot())
                    case Flush():
                        self.reporter.flush()
                        self._send(question)


def _name_of(store: Any) -> str:
    while inner := getattr(store, "underlying_store", None):
        store = inner
    # Not the host: ranks may each spell it in their own way.
    return str(getattr(store, "port", None) or getattr(store, "path", ""))


def _is_failing() -> bool:
    error = sys.exception() or getattr(sys, "last_value", None)
    return bool(error.code if isinstance(error, SystemExit) else error)
