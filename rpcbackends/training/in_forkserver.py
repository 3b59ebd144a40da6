"""Imported by multiprocessing's fork server alone, to make it outlive a SIGTERM.

A DataLoader's workers end when their parent does, and since Python 3.14 that is the
fork server. It still ends with the process that started it.
"""

import os
import signal
import sys


def _restore_default() -> None:
    if os.getppid() == _server:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


_server = os.getpid()
if "multiprocessing.forkserver import main" in " ".join(sys.orig_argv):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    os.register_at_fork(after_in_child=_restore_default)
