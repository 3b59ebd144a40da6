"""A file of callers' keys, which its owner may edit while the server runs."""

import codecs
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rpcbackends.service.identity import checked_public_key
from rpcbackends.service.serving.request import Request

logger = logging.getLogger(__name__)

# A second edit this soon after the first may leave the file's times as they were.
_CLOCK_TICK_NS = 2_000_000_000


class AllowList:
    """A file of callers' public keys, which you may edit while the server runs.

    Give it to a `TensorServer` as `allow`. Each line has a public key, and then
    optionally a priority. `#` starts a comment. An edit applies from the next call. An
    empty or missing file allows nobody, and neither does a line that cannot be read. At
    first such a problem raises, and later it is logged.

    Args:
        path: The file.
        also: Keys that are allowed whatever the file says.

    Attributes:
        problems: What was wrong with the file when it was last read.
    """

    def __init__(self, path: str | os.PathLike[str], also: Iterable[str] = ()) -> None:
        self._path = Path(path).expanduser()
        self._also = dict.fromkeys(map(checked_public_key, also), 0.0)
        self._stamp: tuple[int, ...] | None = None
        self._content: bytes | None = None
        self._priorities = self._also
        self.problems: list[str] = []
        self._refresh()
        if self.problems:
            raise ValueError(self.problems[0])

    def __contains__(self, key: object) -> bool:
        return key in self._current()

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def priority(self, request: Request) -> float:
        """Return the number beside the caller's key, or 0.

        Give this method to the server as its `priority`.
        """
        return self._priorities.get(request.caller, 0.0)

    def _current(self) -> dict[str, float]:
        before = self.problems
        try:
            self._refresh()
        except OSError as error:
            self._stamp, self._content, self._priorities = None, None, self._also
            self.problems = [str(error)]
        if self.problems and self.problems != before:
            logger.error("Until this is mended it allows nobody: %s", self.problems[0])
        return self._priorities

    def _refresh(self) -> None:
        status = self._path.stat()
        stamp = status.st_ino, status.st_size, status.st_ctime_ns
        if stamp == self._stamp:
            return
        is_settled = time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS
        if (content := self._path.read_bytes()) != self._content:
            self._take(content)
        self._stamp, self._content = stamp if is_settled else None, content

    def _take(self, content: bytes) -> None:
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig", "replace")
        listed: dict[str, float] = {}
        problems = []
        for number, line in enumerate(text.splitlines(), 1):
            if words := line.partition("#")[0].split():
                try:
                    key, priority = _parse(words)
                    if listed.setdefault(key, priority) != priority:
                        raise ValueError("the key has another priority above")
                except ValueError as error:
                    problems.append(f"{self._path}, line {number}: {error}")
        self._priorities, self.problems = self._also | listed, problems


def _parse(words: list[str]) -> tuple[str, float]:
    key = checked_public_key(words[0][:80])
    try:
        [priority] = map(float, words[1:] or ["0"])
    except ValueError:
        priority = math.nan
    if not math.isfinite(priority):
        raise ValueError("only a priority, which is a number, or a # may follow a key")
    return key, priority
