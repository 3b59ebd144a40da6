"""A log that goes to a URL is written to a disk, as object stores cannot append."""

import logging
import tempfile
import time
from pathlib import Path

from rpcbackends.training.folders import Folder

logger = logging.getLogger(__name__)

_INTERVAL = 30.0  # seconds


class Mirror:
    """Files written under `path` reach `target`, each one whole, when pushed."""

    def __init__(self, target: Folder) -> None:
        self._target = target
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._pushed: dict[str, int] = {}  # name -> size; a log only grows
        self._due = 0.0
        target.create()
        if isinstance(target.location, Path):
            self.path = target.location
        else:
            self._scratch = tempfile.TemporaryDirectory(prefix="rpcbackends-log-")
            self.path = Path(self._scratch.name)

    def pull(self, name: str) -> None:
        """Start from the file that an earlier run left, if there is one."""
        if self._scratch is not None and name in self._target.entries():
            self._pushed[name] = (self.path / name).write_bytes(self._target.read(name))

    def push_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.push()

    def push(self) -> None:
        """A failure loses nothing yet: the next push sends it all."""
        try:
            self._upload()
        except OSError as error:
            logger.warning("Could not upload a log to %s: %s", self._target, error)
        self._due = time.monotonic() + _INTERVAL

    def close(self) -> None:
        if self._scratch is not None:
            try:
                self._upload()
            finally:
                self._scratch.cleanup()
                self._scratch = None

    def _upload(self) -> None:
        for file in self.path.iterdir() if self._scratch else ():
            if file.stat().st_size != self._pushed.get(file.name):
                self._target.publish(file.name, data := file.read_bytes())
                self._pushed[file.name] = len(data)
