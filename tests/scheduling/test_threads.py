"""The runtime's threads, which block signals only while they start."""

import signal

from rpcbackends._scheduling.threads import start_thread


def blocked_signals():
    return signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_thread_and_its_starter_end_up_with_the_starters_signal_mask():
    masks = []

    def starter():
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])
        start_thread("child", lambda: masks.append(blocked_signals())).join()
        masks.append(blocked_signals())

    start_thread("starter", starter).join()
    assert masks == [{signal.SIGUSR2}] * 2
