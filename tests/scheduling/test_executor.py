import queue
import threading

import pytest

from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.timers import Timers
from rpcbackends._scheduling.waiting import Notifier, OpenWork


@pytest.fixture
def make_executor():
    timers, made = Timers(), []

    def make(size, most):
        made.append(Executor("test", size, most, timers, OpenWork(Notifier())))
        return made[-1]

    yield make
    for executor in made:
        executor.close(patience=10)
    timers.close()
    assert not [t for t in threading.enumerate() if t.name == "rpcbackends-test"]


def test_a_waiting_task_gives_up_its_slot_even_at_the_cap(make_executor):
    executor = make_executor(size=1, most=1)

    def descend(depth, result):
        below = Outcome()
        if depth:
            executor.submit(descend, depth - 1, below)
            below.wait()
        result.settle(below.result() + 1 if depth else 0)

    top = Outcome()
    executor.submit(descend, 100, top)
    assert top.wait(30) and top.result() == 100


def test_the_pool_grows_when_tasks_wait_unseen(make_executor):
    executor, everyone = make_executor(size=2, most=64), threading.Barrier(13)
    for _ in range(12):
        executor.submit(everyone.wait, 60)
    assert everyone.wait(60) in range(13)


def test_the_pool_never_grows_past_its_cap(make_executor):
    executor, started = make_executor(size=1, most=3), queue.SimpleQueue()
    release = threading.Event()
    for number in range(5):
        executor.submit(lambda n: (started.put(n), release.wait(60)), number)
    assert sorted(started.get(timeout=60) for _ in range(3)) == [0, 1, 2]
    with pytest.raises(queue.Empty):
        started.get(timeout=0.3)
    release.set()
    assert sorted(started.get(timeout=60) for _ in range(2)) == [3, 4]


def test_a_task_that_raises_costs_no_thread(make_executor, caplog):
    executor, after = make_executor(size=1, most=1), Outcome()
    executor.submit(exit, 3)
    executor.submit(after.settle, "ran")
    assert after.wait(30) and "SystemExit" in caplog.text


def test_tasks_that_wait_for_each_other_all_start_after_a_brisk_run(make_executor):
    executor, meeting = make_executor(4, 4), threading.Barrier(5)
    for _ in range(20_000):
        executor.submit(int)
    for _ in range(4):
        executor.submit(meeting.wait, 60)
    assert meeting.wait(60) in range(5)
