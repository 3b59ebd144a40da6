"""The simulator's stand-ins, in a process that it has not taken over."""

from rpctest.simulation.rank import locks


def test_a_reentrant_lock_can_be_made_before_threading_is_taken_over():
    """Which modules load before `threading`, with their locks, varies by install."""
    lock = locks.RLock()
    with lock:
        assert lock.acquire(blocking=False)
        lock.release()
