"""Shows a worker's output on the driver, with its name before each line."""

import collections
import contextlib
import os
import queue
import sys
from collections.abc import Callable
from typing import Any, TextIO

from rpcbackends._scheduling.threads import start_thread
from rpcbackends.rpc.pools.messages import Output

_LONGEST_LINE = 64 << 10
_CHARACTERS_IN_A_MESSAGE = 8 << 10
_CRASH = "Fatal Python error"  # how faulthandler begins


class LabelledOutput:
    """One of a worker's two streams, on the driver. One thread at a time writes."""

    def __init__(self, worker: str, stream: str) -> None:
        self.last_lines: collections.deque[str] = collections.deque(maxlen=128)
        self._label = f"[{worker}] "
        self._stream = stream  # looked up each time, as notebooks replace it
        self._unfinished = b""

    def write(self, data: bytes) -> None:
        lines = (self._unfinished + data).splitlines(keepends=True)
        is_partial = not data.endswith(b"\n") and len(lines[-1]) < _LONGEST_LINE
        self._unfinished = lines.pop() if is_partial else b""
        self._show(lines)

    def finish(self) -> None:
        self._show([self._unfinished] if self._unfinished else [])
        self._unfinished = b""

    def crash_stack(self) -> str:
        """Return the Python stack that a crash has left here, or nothing."""
        _, crash, after = "\n".join(self.last_lines).rpartition(_CRASH)
        frames = [line for line in after.splitlines() if line.startswith("  File ")]
        return "\n".join(frames) if crash else ""

    def _show(self, lines: list[bytes]) -> None:
        texts = [line.decode(errors="replace").rstrip("\r\n") for line in lines]
        self.last_lines += texts
        if texts and (stream := getattr(sys, self._stream)) is not None:
            # A closed stream, or a reader that has gone, must not stop the workers.
            with contextlib.suppress(OSError, ValueError):
                stream.write("".join(f"{self._label}{text}\n" for text in texts))
                stream.flush()


class OutputRelay:
    """On a launcher's worker, copies `sys.stdout` and `sys.stderr` to the driver.

    It leaves the descriptors alone: a pipe that this process had to read would lose its
    last words, and could block native code that holds the GIL.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._queue: queue.SimpleQueue[Output | None] = queue.SimpleQueue()
        sys.stdout = _Tee(sys.stdout, "stdout", self._put)
        sys.stderr = _Tee(sys.stderr, "stderr", self._put)
        self._thread: Any = None

    def start(self, send: Callable[[Output], None]) -> None:
        # On a thread of its own, since the runtime may log while it holds a lock.
        self._thread = start_thread("output", self._send_all, send)

    def finish(self) -> None:
        self._queue.put(None)
        if self._thread is not None:
            self._thread.join()

    def _put(self, stream: str, text: str) -> None:
        if os.getpid() == self._pid:
            for start in range(0, len(text), _CHARACTERS_IN_A_MESSAGE):
                part = text[start : start + _CHARACTERS_IN_A_MESSAGE]
                self._queue.put(Output(stream, part.encode(errors="replace")))

    def _send_all(self, send: Callable[[Output], None]) -> None:
        while (output := self._queue.get()) is not None:
            send(output)


class _Tee:
    def __init__(
        self, original: TextIO, stream: str, copy: Callable[[str, str], None]
    ) -> None:
        self._original = original
        self._stream = stream
        self._copy = copy

    def write(self, text: str) -> int:
        count = self._original.write(text)
        self._copy(self._stream, text)
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
