"""Tells a peer that is frozen or unreachable from one that only holds its GIL.

An unreachable one shows in the kernel's keepalive. For a frozen one, the kernel would
go on answering, so each worker also beats a pulse: a thread stays inside one huge
`send` of zeros, which needs no GIL, and which goes on whenever the watcher reads a
little. Each connection gets one, since any other watcher may have frozen too. In a
ring, whose threads must not grow with its size, only a few do, and their watchers tell
the rest.
"""

import contextlib
import math
import signal
import socket
import struct
import sys
import threading

from rpcbackends._scheduling.threads import start_thread
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports.tcp.paired_sockets import PairedSockets

logger = RuntimeLogger(__name__)

CHECKS = 8  # in one silence timeout
_FEW_PULSES = 3
_PULSE_WINDOW_BYTES = 4096
_MOST_DRAINED_BYTES = 256 << 10
_ZEROS = [bytes(256 << 10)] * 1024
_LONGEST_KEEPALIVE = 32767  # seconds; the kernel takes no more
# Of Linux's tcp_info: retransmissions, probes, and milliseconds since the last answer.
_TCP_INFO = struct.Struct("2xBB52xI")


class _State:
    gets_pulse = sends_pulse = False
    quiet_checks = unanswered_checks = 0


class SilenceDetector:
    """Closes each connection whose peer has been silent for the timeout.

    The listener's thread calls `check`; any thread may add or discard a connection.
    """

    def __init__(self, timeout: float, is_ring: bool) -> None:
        self._timeout = timeout
        self._most_pulses = _FEW_PULSES if is_ring else math.inf
        self._lock = threading.Lock()
        self._states: dict[PairedSockets, _State] = {}
        self._pulses: set[threading.Thread] = set()

    def add(self, sockets: PairedSockets) -> None:
        sockets.frames.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sockets.pulse.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, _PULSE_WINDOW_BYTES
        )
        if sys.platform == "linux":
            seconds = min(math.ceil(self._timeout / 4), _LONGEST_KEEPALIVE)
            for name in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
                sockets.frames.setsockopt(socket.IPPROTO_TCP, name, seconds)
            clamp = socket.TCP_WINDOW_CLAMP, _PULSE_WINDOW_BYTES
            sockets.pulse.setsockopt(socket.IPPROTO_TCP, *clamp)
        with self._lock:
            if not sockets.is_closed:
                self._states[sockets] = _State()
        self._start_pulse()

    def discard(self, sockets: PairedSockets) -> None:
        with self._lock:
            self._states.pop(sockets, None)

    def close(self) -> None:
        for sockets in list(self._states):
            sockets.close()
        for thread in list(self._pulses):
            thread.join(timeout=1)

    def check(self) -> None:
        """Checks are counted, not seconds: our own stall is not a peer's silence."""
        for sockets, state in list(self._states.items()):
            with contextlib.suppress(OSError):  # its reader meets the break
                if self._is_frozen(sockets, state) or self._is_cut_off(sockets, state):
                    sockets.close(f"it was silent for {self._timeout:g} s")
        self._start_pulse()

    def _is_frozen(self, sockets: PairedSockets, state: _State) -> bool:
        has_heard, sockets.has_heard = sockets.has_heard, False
        with contextlib.suppress(BlockingIOError):
            if sockets.pulse.recv(_MOST_DRAINED_BYTES, socket.MSG_DONTWAIT):
                has_heard = state.gets_pulse = True
        state.quiet_checks = 0 if has_heard else state.quiet_checks + 1
        return state.gets_pulse and state.quiet_checks >= CHECKS

    def _is_cut_off(self, sockets: PairedSockets, state: _State) -> bool:
        if sys.platform != "linux":
            return False
        info = sockets.frames.getsockopt(
            socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size
        )
        resent, probes, unanswered_ms = _TCP_INFO.unpack(info)
        # A stalled reader is probed ever more rarely, so an answer may be on its way.
        is_late = (resent or probes) and unanswered_ms >= self._timeout * 1000
        state.unanswered_checks = state.unanswered_checks + 1 if is_late else 0
        return state.unanswered_checks > 1

    def _start_pulse(self) -> None:
        with self._lock:
            if (
                len(self._pulses) >= self._most_pulses
                or (sockets := self._without_pulse()) is None
            ):
                return
            try:
                thread = start_thread("pulse", self._send_pulse, sockets)
            except (RuntimeError, MemoryError) as error:  # the next check tries again
                logger.debug("cannot start a pulse: %r", error)
                return
            self._states[sockets].sends_pulse = True
            self._pulses.add(thread)

    def _without_pulse(self) -> PairedSockets | None:
        waiting = (
            sockets for sockets, state in self._states.items() if not state.sends_pulse
        )
        return next(waiting, None)

    def _send_pulse(self, sockets: PairedSockets) -> None:
        # A signal would end the `send`, and the next one has to wait for the GIL.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(OSError):
            while True:
                sockets.pulse.sendmsg(_ZEROS)
        with self._lock:
            self._pulses.discard(threading.current_thread())
        self._start_pulse()
