import queue
import signal
import sys
import threading
import time

import pytest

from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.waiting import Notifier, take, wait_with
from rpctest import dist_init

WAITS = {
    "outcome": lambda timeout: Outcome().wait(timeout),
    "notifier": lambda timeout: Notifier().wait_for(bool, timeout),
    "queue": lambda timeout: take(queue.SimpleQueue(), timeout),
    "event": lambda timeout: wait_with(threading.Event().wait, timeout),
}


def main_thread_is_waiting():
    frame = sys._current_frames()[threading.main_thread().ident]
    while frame is not None and frame.f_code is not wait_with.__code__:
        frame = frame.f_back
    return frame is not None


def take_a_signal(cluster):
    cluster.wait_until(main_thread_is_waiting, "the wait")
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)


@pytest.mark.parametrize("kind", WAITS)
@dist_init(world_size=1)
def test_a_signal_that_another_thread_takes_ends_a_wait(cluster, kind):
    thief = threading.Thread(target=take_a_signal, args=(cluster,))
    with pytest.raises(KeyboardInterrupt):
        thief.start()
        WAITS[kind](None)
    thief.join()


def test_a_timeout_that_spans_several_sleeps_is_kept():
    started = time.monotonic()
    with pytest.raises(queue.Empty):
        take(queue.SimpleQueue(), 0.6)
    assert time.monotonic() - started >= 0.6
