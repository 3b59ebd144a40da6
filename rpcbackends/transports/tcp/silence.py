"""Tells a peer that is frozen or unreachable from one that only holds its GIL.

An unreachable one shows in the kernel's keepalive. For a frozen one, the kernel would
go on answering, so each worker also beats a pulse: a thread stays inside one huge
`send` of zeros, which needs no GIL, and which goes on whenever the watcher reads a
little. Only a few connections get one, as their watchers tell the rest of the group.
"""

import contextlib
import math
import signal
import socket
import struct
import sys
import threading

from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports.tcp.lines import Line

logger = RuntimeLogger(__name__)

CHECKS = 8  # in one silence timeout
_MOST_PULSES = 3
_PULSE_WINDOW_BYTES = 4096
_MOST_DRAINED_BYTES = 256 << 10
_ZEROS = [bytes(256 << 10)] * 1024
_LONGEST_KEEPALIVE = 32767  # seconds; the kernel takes no more
# Of Linux's tcp_info: retransmissions, probes, and milliseconds since the last answer.
_TCP_INFO = struct.Struct("2xBB52xI")


class _Record:
    has_pulse = False  # from the peer
    is_beaten = False  # by us
    quiet_checks = unanswered_checks = 0


class SilenceWatch:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._lines: dict[Line, _Record] = {}
        self._pulses: set[threading.Thread] = set()

    def add(self, line: Line) -> None:
        line.frames.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        line.pulse.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _PULSE_WINDOW_BYTES)
        if sys.platform == "linux":
            seconds = min(math.ceil(self._timeout / 4), _LONGEST_KEEPALIVE)
            for name in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
                line.frames.setsockopt(socket.IPPROTO_TCP, name, seconds)
            clamp = socket.TCP_WINDOW_CLAMP, _PULSE_WINDOW_BYTES
            line.pulse.setsockopt(socket.IPPROTO_TCP, *clamp)
        with self._lock:
            if not line.is_closed:
                self._lines[line] = _Record()
        self._start_pulse()

    def discard(self, line: Line) -> None:
        with self._lock:
            self._lines.pop(line, None)

    def close(self) -> None:
        for line in list(self._lines):
            line.close()
        for thread in list(self._pulses):
            thread.join(timeout=1)

    def check(self) -> None:
        """Count checks, not seconds: if we stall, that is not a peer's silence."""
        for line, record in list(self._lines.items()):
            with contextlib.suppress(OSError):  # its reader meets the break
                if self._is_frozen(line, record) or self._is_cut_off(line, record):
                    line.close(f"it was silent for {self._timeout:g} s")
        self._start_pulse()

    def _is_frozen(self, line: Line, record: _Record) -> bool:
        has_heard, line.has_heard = line.has_heard, False
        with contextlib.suppress(BlockingIOError):
            if line.pulse.recv(_MOST_DRAINED_BYTES, socket.MSG_DONTWAIT):
                has_heard = record.has_pulse = True
        record.quiet_checks = 0 if has_heard else record.quiet_checks + 1
        return record.has_pulse and record.quiet_checks >= CHECKS

    def _is_cut_off(self, line: Line, record: _Record) -> bool:
        if sys.platform != "linux":
            return False
        info = line.frames.getsockopt(
            socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size
        )
        resent, probes, unanswered_ms = _TCP_INFO.unpack(info)
        # A stalled reader is probed ever more rarely, so an answer may be on its way.
        is_late = (resent or probes) and unanswered_ms >= self._timeout * 1000
        record.unanswered_checks = record.unanswered_checks + 1 if is_late else 0
        return record.unanswered_checks > 1

    def _start_pulse(self) -> None:
        with self._lock:
            if len(self._pulses) >= _MOST_PULSES or (line := self._unbeaten()) is None:
                return
            thread = threading.Thread(
                target=self._beat, args=(line,), name="rpcbackends-pulse", daemon=True
            )
            try:
                thread.start()
            except (RuntimeError, MemoryError) as error:  # the next check tries again
                logger.debug("cannot start a pulse: %r", error)
                return
            self._lines[line].is_beaten = True
            self._pulses.add(thread)

    def _unbeaten(self) -> Line | None:
        waiting = (line for line, record in self._lines.items() if not record.is_beaten)
        return next(waiting, None)

    def _beat(self, line: Line) -> None:
        # A signal would end the `send`, and the next one has to wait for the GIL.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(OSError):
            while True:
                line.pulse.sendmsg(_ZEROS)
        with self._lock:
            self._pulses.discard(threading.current_thread())
        self._start_pulse()
