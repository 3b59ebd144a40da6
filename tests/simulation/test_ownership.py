"""What the seed owns inside a rank: time, threads, asyncio and chance."""

import asyncio
import concurrent.futures
import dataclasses
import os
import queue
import signal
import threading
import time
from time import sleep

import pytest
import torch

from rpcbackends import errors, rpc
from rpctest import dist_init

pytestmark = pytest.mark.simulated(seeds=3)
alone = dist_init(world_size=1, setup_rpc=False)
HOUR = 3600
MADE_AT_IMPORT = threading.Lock()
READ_AT_IMPORT = time.monotonic(), time.time()


@dist_init(world_size=2, rpc_options={"rpc_timeout": HOUR})
def test_an_hours_timeout_passes_in_virtual_time(cluster):
    if cluster.rank == 0:
        before = time.monotonic(), time.time(), time.perf_counter_ns() / 1e9
        with pytest.raises(errors.RpcTimeoutError):
            rpc.rpc_sync("worker1", sleep, args=(2 * HOUR,))
        after = time.monotonic(), time.time(), time.perf_counter_ns() / 1e9
        for start, end in zip(before, after, strict=True):
            assert end - start == pytest.approx(HOUR, abs=1)


@alone
def test_a_clock_read_at_import_is_the_simulators():
    sleep(HOUR)
    for before, after in zip(
        READ_AT_IMPORT, (time.monotonic(), time.time()), strict=True
    ):
        assert after - before == pytest.approx(HOUR, abs=5)


@alone
def test_a_lock_made_at_import_is_the_simulators():
    order = []

    def hold(name):
        with MADE_AT_IMPORT:
            order.append(name)
            sleep(HOUR)
            order.append(name)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(hold, "ab"))
    assert "".join(order) in ("aabb", "bbaa")


@alone
def test_waits_with_timeouts_end_on_time():
    started = time.monotonic()
    assert not threading.Event().wait(HOUR)
    assert not threading.Semaphore(0).acquire(timeout=HOUR)
    for empty in queue.Queue(), queue.SimpleQueue():
        with pytest.raises(queue.Empty):
            empty.get(timeout=HOUR)
    timer = threading.Timer(2 * HOUR, list)
    timer.start()
    timer.join(HOUR)
    assert timer.is_alive()
    timer.join()
    assert time.monotonic() - started == pytest.approx(6 * HOUR, abs=1)


@dist_init(world_size=2, setup_rpc=False)
def test_a_thread_that_spins_starves_nobody(cluster):
    seen = []
    if cluster.rank == 1:
        cluster.post("go")
        return
    waiter = threading.Thread(target=lambda: seen.append(cluster.wait("go")))
    waiter.start()
    while not seen:
        pass
    waiter.join()


@dist_init(world_size=2)
def test_asyncio_runs_on_the_virtual_clock(cluster):
    async def main():
        slow = rpc.rpc_async(1 - cluster.rank, sleep, args=(30,))
        await asyncio.gather(asyncio.sleep(HOUR), asyncio.to_thread(sleep, HOUR))
        await slow
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), HOUR)

    started = time.monotonic()
    asyncio.run(main())
    assert time.monotonic() - started == pytest.approx(2 * HOUR, abs=1)


@alone
def test_a_native_future_gives_up_the_turn():
    future = torch.futures.Future()
    threading.Timer(HOUR, future.set_result, [7]).start()
    assert torch.futures.wait_all([future]) == [7]


@dist_init(world_size=2, setup_rpc=False)
def test_a_signal_interrupts_another_ranks_sleep(cluster):
    if cluster.rank == 0:
        os.kill(cluster.wait("pid"), signal.SIGINT)
        return
    with pytest.raises(KeyboardInterrupt):
        cluster.post("pid", os.getpid())
        sleep(HOUR)


@dist_init(world_size=2, setup_rpc=False)
def test_each_seed_finds_tmp_path_empty(cluster, tmp_path):
    (tmp_path / str(cluster.rank)).touch(exist_ok=False)


@dist_init(world_size=2, setup_rpc=False)
def test_a_killed_rank_restarts(cluster):
    if cluster.restarts:
        cluster.post("back", cluster.rank)
    elif cluster.rank == 0:
        cluster.kill(1)
        cluster.restart(1)
        assert cluster.wait("back") == 1


@pytest.mark.simulated
@dist_init(world_size=1, setup_rpc=False)
def test_equal_dataclasses_stay_one_member_of_a_set():
    @dataclasses.dataclass(frozen=True)
    class Point:
        x: int

    assert len({Point(1), Point(1), Point(2)}) == 2
