"""A file of callers' keys, which its owner may edit while the server runs."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rpcbackends.service.identity import checked_public_key
from rpcbackends.service.serving.request import Request

logger = logging.getLogger(__name__)


class AllowList:
    """The keys in a file, and those in `also`. Give it to a server as `allow`.

    Each line is a public key, then optionally a priority; `#` starts a comment. The
    file is read again whenever it changes. If it then cannot be read, an error is
    logged and the last good list stays.
    """

    def __init__(self, path: str | os.PathLike[str], also: Iterable[str] = ()) -> None:
        self._path = Path(path).expanduser()
        self._also = dict.fromkeys(map(checked_public_key, also), 0.0)
        self._stamp = self._read_stamp()
        self._priorities = self._read()

    def __contains__(self, key: object) -> bool:
        return key in self._current()

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def priority(self, request: Request) -> float:
        """Return the number beside the caller's key, or 0. Give it as `priority`."""
        return self._priorities.get(request.caller, 0.0)

    def _current(self) -> dict[str, float]:
        if (stamp := self._read_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self._priorities = self._read()
            except (OSError, ValueError) as error:
                logger.error("The allow list stays as it was: %s", error)
        return self._priorities

    def _read_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:  # Reading the file says why.
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    def _read(self) -> dict[str, float]:
        try:
            lines = self._path.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise ValueError(f"{self._path} is not UTF-8 text") from None
        listed: dict[str, float] = {}
        for number, line in enumerate(lines, 1):
            if words := line.partition("#")[0].split():
                try:
                    key, priority = _parse(words)
                    if listed.setdefault(key, priority) != priority:
                        raise ValueError("the key has another priority above")
                except ValueError as error:
                    raise ValueError(f"{self._path}, line {number}: {error}") from None
        return self._also | listed


def _parse(words: list[str]) -> tuple[str, float]:
    key = checked_public_key(words[0][:80])
    try:
        [priority] = map(float, words[1:] or ["0"])
    except ValueError:
        priority = math.nan
    if not math.isfinite(priority):
        raise ValueError("only a priority, which is a number, or a # may follow a key")
    return key, priority
