"""Passes a worker's output on to the driver's, with its name before each line."""

import contextlib
import os
import sys
from multiprocessing.connection import Connection

_READ_BYTES = 64 << 10


class OutputForwarder:
    """One of a worker's two output pipes. Only the supervisor's thread reads it."""

    def __init__(self, pipe: Connection, worker: str, stream: str) -> None:
        os.set_blocking(pipe.fileno(), False)
        self.pipe = pipe
        self.last_line = ""
        self._label = f"[{worker}] "
        self._stream = stream  # looked up each time, as notebooks replace it
        self._unfinished = b""

    def forward(self) -> bool:
        """Pass on some of what has come, and say whether there was anything."""
        try:
            data = os.read(self.pipe.fileno(), _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self.pipe.close()
        lines = (self._unfinished + data).splitlines(keepends=True)
        is_partial = data and not data.endswith(b"\n") and len(lines[-1]) < _READ_BYTES
        self._unfinished = lines.pop() if is_partial else b""
        self._write(lines)
        return bool(data)

    def finish(self) -> None:
        """Drain the pipe of a worker that has ended. Its children may keep it open."""
        for _ in range(32):  # more than a pipe holds
            if self.pipe.closed or not self.forward():
                break
        self._write([self._unfinished] if self._unfinished else [])
        self.pipe.close()

    def _write(self, lines: list[bytes]) -> None:
        texts = [line.decode(errors="replace").rstrip("\r\n") for line in lines]
        if texts and (stream := getattr(sys, self._stream)) is not None:
            self.last_line = texts[-1]
            # A closed stream, or a reader that has gone, must not stop the workers.
            with contextlib.suppress(OSError, ValueError):
                stream.write("".join(f"{self._label}{text}\n" for text in texts))
                stream.flush()
