"""How a pool's worker ends, and what is said of it."""

import os
import random
import signal
import threading
import time

import numpy
import pytest
import torch

from rpcbackends import _environment, rpc
from rpcbackends._launching.keeper import describe_end
from rpcbackends.errors import RpcError, RpcTimeoutError, WorkerLostError
from tests.pools import support
from tests.pools.support import is_running, wait_until
from tests.process.sweep import count_lines, hit, lines_to_hit


def test_a_crash_is_reported_with_its_signal_call_and_stack(pool):
    text = r"(?s)SIGSEGV.*yet to answer \S+decode_frame.*line \d+ in decode_frame"
    with pytest.raises(WorkerLostError, match=text):
        rpc.rpc_sync("worker0", support.decode_frame)
    with pytest.raises(WorkerLostError, match="exited with status 7"):
        rpc.rpc_sync("worker1", os._exit, (7,))


def test_a_kill_for_memory_is_told_apart(tmp_path, monkeypatch):
    (tmp_path / "memory.events").write_text("oom 5\noom_kill 3\noom_group_kill 0\n")
    monkeypatch.setattr(_environment, "_cgroups", lambda _: [tmp_path])
    assert _environment.count_oom_kills() == 3
    assert "out of memory" in describe_end(-signal.SIGKILL, True)
    assert "memory" not in describe_end(-signal.SIGKILL, False)
    assert "memory" not in describe_end(-signal.SIGSEGV, True)


def test_kill_ends_a_stuck_worker_and_all_that_it_started(pool):
    daemon = rpc.rpc_sync("worker0", support.start_daemon)
    rref = rpc.remote("worker0", dict)
    stuck = rpc.rpc_async("worker0", support.hold_the_gil)
    assert is_running(daemon)
    pool.kill("worker0")
    with pytest.raises(WorkerLostError, match=r"pool\.kill.*hold_the_gil"):
        stuck.wait()
    assert not is_running(daemon)
    pool.wait()
    for worker in "driver", *pool.workers:
        for read in rpc.RRef.local_value, rpc.RRef.to_here:
            with pytest.raises(WorkerLostError):
                rpc.rpc_sync(worker, read, (rref,))


@pytest.mark.parametrize("concurrency", [1, 3])
def test_an_actor_sets_a_signal_handler(pool, concurrency):
    [engine] = pool.actors(support.Engine, workers=["worker0"], concurrency=concurrency)
    with pytest.raises(AttributeError):
        engine.missing().wait()  # so it has been built
    os.kill(pool.pids["worker0"], signal.SIGUSR1)
    assert engine.was_signalled().wait()
    with pytest.raises(ValueError, match="main thread"):
        rpc.rpc_sync("worker0", signal.signal, (signal.SIGALRM, print))


def test_forked_workers_draw_different_numbers(pool):
    def draw():
        return torch.rand(1).item(), numpy.random.rand(), random.random()

    added = pool.grow(2)
    first, second = (rpc.rpc_sync(worker, draw) for worker in added)
    pool.shrink(added)
    assert len({*first, *second}) == 6


def test_shrink_waits_for_wanted_calls_alone_and_says_so(pool, tmp_path, caplog):
    sleeping, frozen = pool.grow(2)
    wanted = rpc.rpc_async(sleeping, support.wait_for_file, (tmp_path / "go",))
    cancelled = rpc.rpc_async(sleeping, time.sleep, (600,), timeout=0)
    for worker, task in (sleeping, signal.pause), (frozen, support.hold_the_gil):
        with pytest.raises(RpcTimeoutError):
            rpc.rpc_sync(worker, task, timeout=0.3)
    cancelled.cancel()
    shrinking = threading.Thread(target=pool.shrink, args=([sleeping, frozen],))
    shrinking.start()
    wait_until(lambda: "wait_for_file" in caplog.text)
    (tmp_path / "go").touch()
    shrinking.join()
    assert wanted.wait() == sleeping
    assert f"killing {frozen}" in caplog.text


def test_the_pool_works_from_callbacks(pool):
    def use(_):
        [added] = pool.grow()
        pool.kill(added)
        pool.wait()
        pool.shrink([added])
        with pytest.raises(RpcError, match="cannot run inside"):
            pool.close()
        return list(pool.map(abs, [-1]))

    assert rpc.rpc_async("worker0", int).then(use).wait() == [1]


@pytest.mark.parametrize("name", ["map", "all", "remote", "wait", "kill", "resize"])
def test_ctrl_c_at_any_line_leaves_the_pool_working(pool, name):
    counters = pool.actors(support.Counter, on_restart=id)

    def kill():
        pool.kill("worker0")
        counters[0].add().wait()

    operation = {
        "map": lambda: list(pool.map(abs, range(3))),
        "all": lambda: [future.wait() for future in counters.all.add()],
        "remote": lambda: counters[0].add.remote().to_here(),
        "wait": pool.wait,
        "kill": kill,
        "resize": lambda: pool.shrink(pool.grow()),
    }[name]
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        lines = count_lines(operation, distinct=True)
        for line in lines_to_hit(lines, 3 if name in ("kill", "resize") else 12, name):
            hit(operation, line, KeyboardInterrupt, distinct=True)
            pool.shrink(pool.workers[2:])
            pool.wait()
            assert all(future.wait() for future in counters.all.add())
            assert list(pool.map(abs, range(3))) == [0, 1, 2]
    finally:
        signal.signal(signal.SIGINT, earlier)
