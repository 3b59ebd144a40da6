"""The parent of one worker: it says how that ended, and ends whatever that started.

The driver holds the other end of its lifeline, a socket. When the driver shuts that, or
dies, the keeper kills the worker. It then writes one line, and hangs up once nothing is
left. So the driver needs no SIGCHLD, and never signals a pid that may have been reused.
"""

import ctypes
import os
import selectors
import signal
import sys
import time
import traceback
from contextlib import suppress

import psutil

from rpcbackends._environment import count_oom_kills

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # of prctl
_TERM_SECONDS = 1.0


def fork_worker(lifeline: int, worker_only: list[int]) -> None:
    """Return in a new process, of which this one becomes the keeper."""
    _prctl(_SET_CHILD_SUBREAPER, 1)  # orphans come here, even from other sessions
    keeper, oom_kills = os.getpid(), count_oom_kills()
    if (worker := os.fork()) == 0:
        os.close(lifeline)
        os.setpgid(0, 0)
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() != keeper:
            os._exit(1)
        return
    try:
        for descriptor in worker_only:
            os.close(descriptor)
        how = _await_end(worker, lifeline, oom_kills)
        with suppress(OSError):  # the driver is gone
            os.write(lifeline, f"{how}\n".encode())
        end_descendants()
        with suppress(OSError):  # where there are no subreapers
            os.killpg(worker, signal.SIGKILL)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _await_end(worker: int, lifeline: int, oom_kills: int) -> str:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    selector = selectors.DefaultSelector()
    for descriptor in woken, lifeline:
        selector.register(descriptor, selectors.EVENT_READ)
    earlier_oom_kills = oom_kills
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker:
            code = os.waitstatus_to_exitcode(status)
            return describe_end(code, count_oom_kills() > earlier_oom_kills)
        if pid:  # an orphan
            continue
        if not (ready := selector.select(1.0)):
            # Only a kill of the last second or two can have been this worker's.
            earlier_oom_kills, oom_kills = oom_kills, count_oom_kills()
        for key, _ in ready:
            if key.fd == woken:
                os.read(woken, 512)
            else:
                selector.unregister(lifeline)
                os.kill(worker, signal.SIGKILL)


def describe_end(code: int, is_memory_out: bool) -> str:
    if code >= 0:
        return f"it exited with status {code}"
    name = {known.value: known.name for known in signal.Signals}.get(-code, -code)
    how = f"it was ended by the signal {name} ({signal.strsignal(-code)})"
    if -code == signal.SIGKILL and is_memory_out:
        return f"{how}, just as the kernel killed a process for being out of memory"
    return how


def end_descendants() -> None:
    """SIGTERM first, so that Python's resource tracker can remove what others left."""
    deadline, warned = time.monotonic() + _TERM_SECONDS, set()
    while _reap():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() >= deadline:
                    process.kill()
                elif process not in warned:
                    warned.add(process)
                    process.terminate()
        time.sleep(0.02)


def _reap() -> bool:
    """Collect the children that have ended, and say whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
