"""Lets one job at a time use a folder of checkpoints, on a disk or at a URL.

Object stores have no locks, and on shared disks they are often switched off. So the job
that owns a folder keeps a file in it, and rewrites the file every few seconds. Another
job watches the file: if it changes, the folder is in use, and if it stays the same for
long enough, its owner is dead. No clocks are compared. On the owner's own host there is
no wait after a kill, since its process can be looked up.

A job that was only stalled may thus lose its folder, and of two that start together,
the later write wins. So the owner looks at the file again before each commit.
"""

import contextlib
import itertools
import json
import os
import socket
import threading
import time
import uuid
from typing import Any

import psutil

from rpcbackends.training.checkpoints import patiently, writing
from rpcbackends.training.errors import CheckpointError
from rpcbackends.training.folders import Folder

NAME = ".claim"
RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0
_POLL_SECONDS = 0.25

_held_here: set[str] = set()  # the tokens of this process's claims


class Claim:
    """Held from construction until `release`. A thread of its own renews it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._token = str(uuid.uuid4())
        self._renewals = itertools.count()
        self._lock = threading.Lock()  # for reading and writing the file
        self._is_released = threading.Event()
        self._wait_until_free()
        with writing(folder):
            self._write()
        _held_here.add(self._token)
        self._thread = threading.Thread(
            target=self._renew, name="rpcbackends-claim", daemon=True
        )
        self._thread.start()

    def check(self) -> None:
        """Raise if another job has taken the folder."""
        with self._lock:
            if patiently(self._folder, self._read).get("token") != self._token:
                raise CheckpointError(
                    f"Another job has taken over {self._folder}, so this one stops"
                )

    def release(self) -> None:
        self._is_released.set()
        self._thread.join()
        _held_here.discard(self._token)
        with contextlib.suppress(OSError):  # then the claim expires
            if self._read().get("token") == self._token:
                self._folder.publish(NAME, b"{}")  # in case it may not be deleted
                self._folder.remove(NAME)

    def _wait_until_free(self) -> None:
        first = found = patiently(self._folder, self._read)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while found and not _has_ended(found) and time.monotonic() < deadline:
            if found != first or found.get("token") in _held_here:
                raise CheckpointError(
                    f"{self._folder} is in use by another job, process "
                    f"{found.get('pid')} on {found.get('host')}. Give each job a "
                    "folder of its own"
                )
            time.sleep(_POLL_SECONDS)
            found = patiently(self._folder, self._read)

    def _renew(self) -> None:
        while not self._is_released.wait(RENEWAL_SECONDS):
            with self._lock, contextlib.suppress(OSError):  # the next may get through
                if self._read().get("token") != self._token:
                    return
                self._write()

    def _read(self) -> dict[str, Any]:
        try:
            return json.loads(self._folder.read(NAME))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}  # a host that lost power may have left the file empty

    def _write(self) -> None:
        owner = {"host": _this_host(), "pid": os.getpid(), "token": self._token}
        claim = owner | {"renewal": next(self._renewals)}
        self._folder.publish(NAME, json.dumps(claim).encode())


def _this_host() -> str:
    """Containers may share a host's name, but not its process ids."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _has_ended(claim: dict[str, Any]) -> bool:
    """Whether the owner is known to be gone, which only its own host can tell."""
    if claim.get("host") != _this_host():
        return False
    if claim["pid"] == os.getpid():
        return claim["token"] not in _held_here
    try:
        return psutil.Process(claim["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
