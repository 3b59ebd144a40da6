"""Joining a group, leaving it, and living beside the rest of a program."""

import contextlib
import multiprocessing
import os
import re
import resource
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from rpctest import Feature, current_cluster, dist_init
from rpctest.conformance.cases.support import (
    KEPT,
    NO_TIMEOUT,
    call,
    echo,
    hold,
    keep,
    on_rank_zero,
    own_name,
    posting_once_waiting,
)

LOOPBACK = "127.0.0.1"

each_shutdown_error = pytest.mark.parametrize(
    "is_typed", [False, True], ids=["RuntimeError", "ShutdownError"]
)


def assert_pair_talks(cluster):
    other = cluster.name(1 - cluster.rank)
    assert call(other, own_name) == other


def session(cluster, init_method, world_size=None, **options):
    return cluster.rpc.session(
        cluster.name(cluster.rank),
        backend=cluster.backend,
        rank=cluster.rank,
        world_size=world_size or cluster.world_size,
        rpc_backend_options=cluster.rpc.RpcBackendOptions(
            init_method=init_method, **options
        ),
    )


@contextlib.contextmanager
def shared_port(cluster):
    """Reserve a port that a store can still listen on, and tell every rank."""
    with socket.socket() as reservation:
        if cluster.rank == 0:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((LOOPBACK, 0))
            cluster.post("port", reservation.getsockname()[1])
        yield cluster.wait("port"), reservation


# Names and ranks


@dist_init(world_size=3)
def test_worker_info(cluster):
    own = cluster.rpc.get_worker_info()
    assert (own.name, own.id) == (cluster.name(cluster.rank), cluster.rank)
    for rank in range(3):
        info = cluster.rpc.get_worker_info(worker_name=cluster.name(rank))
        assert (info.name, info.id) == (cluster.name(rank), rank)


@dist_init(world_size=2)
@on_rank_zero
def test_worker_info_is_a_value(cluster):
    first, second = map(cluster.rpc.get_worker_info, ["worker0", "worker1"])
    assert first != second
    assert {first, second, cluster.rpc.get_worker_info()} == {first, second}
    assert call("worker1", echo, first) == first


@dist_init(world_size=3)
def test_worker_infos_list_the_group_in_order_of_rank(cluster):
    expected = [cluster.rpc.get_worker_info(cluster.name(rank)) for rank in range(3)]
    assert list(cluster.rpc.get_worker_infos()) == expected


@dist_init(world_size=1, setup_rpc=False)
@pytest.mark.parametrize(
    "name", ["", "two words", "a*b", "w" * 500], ids=["empty", "space", "star", "long"]
)
def test_invalid_name_is_refused(cluster, name):
    with pytest.raises((ValueError, RuntimeError), match="(?i)worker name"):
        cluster.init_rpc(name)


@dist_init(world_size=2, setup_rpc=False)
def test_names_are_the_application_choice(cluster):
    names = ["trainer:0", "parameter-server_A"]
    cluster.init_rpc(names[cluster.rank])
    assert [call(name, own_name) for name in names] == names
    cluster.rpc.shutdown()


@dist_init(world_size=2, setup_rpc=False)
def test_duplicate_name_is_refused(cluster):
    with pytest.raises(RuntimeError, match="twin"):
        cluster.init_rpc("twin")


# Starting


@dist_init(world_size=2, setup_rpc=False)
def test_rendezvous_through_a_file(cluster, tmp_path):
    cluster.init_rpc(init_method=f"file://{tmp_path}/store")
    assert_pair_talks(cluster)
    cluster.rpc.shutdown()


@dist_init(world_size=2, setup_rpc=False)
def test_session_over_tcp(cluster):
    with shared_port(cluster) as (port, _):
        with session(cluster, f"tcp://{LOOPBACK}:{port}"):
            assert_pair_talks(cluster)
        assert not cluster.rpc.is_initialized()


@dist_init(world_size=2, setup_rpc=False)
def test_session_over_the_environment(cluster):
    with shared_port(cluster) as (port, _):
        os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
        with session(cluster, "env://"):
            assert_pair_talks(cluster)


@dist_init(world_size=2, setup_rpc=False)
def test_rendezvous_through_the_store_of_a_launcher(cluster):
    with shared_port(cluster) as (port, listener):
        if cluster.rank == 0:
            listener.listen()
            descriptor = listener.detach()
            keep(
                dist.TCPStore(
                    LOOPBACK,
                    port,
                    None,
                    True,
                    master_listen_fd=descriptor,
                    use_libuv=False,
                )
            )
        os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        cluster.init_rpc(init_method="env://")
        assert_pair_talks(cluster)
        cluster.rpc.shutdown()
    cluster.barrier()
    KEPT.clear()


@dist_init(world_size=2, setup_rpc=False)
def test_rank_zero_may_start_last(cluster):
    if cluster.rank == 0:
        cluster.wait("joining")
    with posting_once_waiting("joining", on_ranks=[1]):
        cluster.init_rpc()
    assert_pair_talks(cluster)
    cluster.rpc.shutdown()


@dist_init(world_size=1, setup_rpc=False)
def test_peer_that_never_joins(cluster, tmp_path):
    alone = {"init_method": f"file://{tmp_path}/store", "init_timeout": 0.3}
    with (
        pytest.raises(cluster.errors.timeout, match=r"\b1\b"),
        session(cluster, world_size=2, **alone),
    ):
        pass
    with session(cluster, cluster.init_method):
        assert call("worker0", own_name) == "worker0"


@dist_init(world_size=2)
def test_second_init_is_refused_and_harmless(cluster):
    with pytest.raises(RuntimeError, match="already"):
        cluster.init_rpc()
    assert_pair_talks(cluster)


@dist_init(world_size=2, setup_rpc=False)
def test_start_and_shutdown_print_nothing(cluster, capfd):
    cluster.init_rpc()
    assert_pair_talks(cluster)
    cluster.rpc.shutdown()
    out, err = capfd.readouterr()
    if torch.__version__ < "2.13":  # the gloo in some of these has a line of its own
        out = re.sub(r"(?m)^\[Gloo\] Rank \d+ is connected to .*\n", "", out)
    assert (out, err) == ("", "")


def assert_every_use_raises(rpc, error_type):
    for start in (rpc.rpc_sync, rpc.rpc_async, rpc.remote):
        with pytest.raises(error_type, match="not been initialized"):
            start("worker0", own_name)
    with pytest.raises(error_type, match="not been initialized"):
        rpc.get_worker_info()


@dist_init(world_size=1, setup_rpc=False)
@each_shutdown_error
def test_use_before_init_and_after_shutdown(cluster, is_typed):
    error_type = cluster.errors.shutdown if is_typed else RuntimeError
    assert_every_use_raises(cluster.rpc, error_type)
    cluster.init_rpc()
    cluster.rpc.shutdown()
    assert_every_use_raises(cluster.rpc, error_type)


# Stopping


@dist_init(world_size=2, setup_rpc=False)
def test_worker_serves_while_it_waits_in_shutdown(cluster):
    cluster.init_rpc()
    if cluster.rank == 0:
        cluster.wait("parking")
        for _ in range(20):
            assert call("worker1", call, "worker0", own_name) == "worker0"
            time.sleep(0.01)  # idle moments, in which a hasty shutdown would end
    with posting_once_waiting("parking", on_ranks=[1]):
        cluster.rpc.shutdown()


@dist_init(world_size=2, setup_rpc=False)
def test_session_waits_in_shutdown_beyond_the_call_timeout(cluster):
    with contextlib.ExitStack() as joined:
        joined.enter_context(session(cluster, cluster.init_method, rpc_timeout=0.1))
        if cluster.rank == 1:
            with posting_once_waiting("parking"):
                joined.close()
        else:
            cluster.wait("parking")
            time.sleep(0.4)  # several times the timeout
            assert cluster.rpc.rpc_sync(1, own_name, timeout=NO_TIMEOUT) == "worker1"


@dist_init(world_size=2, setup_rpc=False)
def test_shutdown_with_a_timeout_names_who_is_missing(cluster):
    cluster.init_rpc()
    if cluster.rank == 0:
        with pytest.raises(cluster.errors.timeout, match="worker1"):
            cluster.rpc.shutdown(timeout=0.2)
        cluster.post("gave up")
    else:
        cluster.wait("gave up")
        cluster.rpc.shutdown(graceful=False)


@dist_init(world_size=3, setup_rpc=False, requires=[Feature.FAILURE_DETECTION])
def test_session_outlives_the_rank_that_hosts_its_store(cluster):
    with (
        shared_port(cluster) as (port, _),
        session(cluster, f"tcp://{LOOPBACK}:{port}"),
    ):
        cluster.barrier()
        if cluster.rank == 0:
            cluster.kill(0)
        cluster.wait_until_node_failure(0)
        other = cluster.name(3 - cluster.rank)
        assert call(other, own_name) == other


def slowly(value):
    """Return only when every worker has been waiting in shutdown for a moment."""
    cluster = current_cluster()
    for rank in range(cluster.world_size):
        cluster.wait(f"rank {rank} is parked")
    time.sleep(0.1)  # in which a hasty shutdown would end
    return value


def shut_down_and_say_so(cluster):
    with posting_once_waiting(f"rank {cluster.rank} is parked"):
        cluster.rpc.shutdown()


@dist_init(world_size=2, setup_rpc=False)
def test_graceful_shutdown_completes_calls_in_flight(cluster):
    cluster.init_rpc()
    futures = [cluster.rpc.rpc_async(1 - cluster.rank, slowly, (n,)) for n in range(5)]
    shut_down_and_say_so(cluster)
    assert all(future.done() for future in futures)
    assert [future.wait() for future in futures] == list(range(5))


def hand_on(route):
    keep(slowly("visited"))
    if route:
        current_cluster().rpc.rpc_async(route[0], hand_on, args=(route[1:],))


@dist_init(world_size=3, setup_rpc=False)
def test_graceful_shutdown_waits_for_calls_that_calls_start(cluster):
    cluster.init_rpc()
    if cluster.rank == 0:
        cluster.rpc.rpc_async(1, hand_on, args=([2, 0],))
    shut_down_and_say_so(cluster)
    assert KEPT == ["visited"]


@dist_init(world_size=2, setup_rpc=False)
def test_shutdown_with_rrefs_still_held(cluster):
    cluster.init_rpc()
    rref = cluster.rpc.remote(1 - cluster.rank, echo, args=("value",))
    assert rref.to_here() == "value"
    cluster.rpc.shutdown()
    with pytest.raises(RuntimeError):
        rref.to_here()


@dist_init(world_size=2, setup_rpc=False)
@each_shutdown_error
def test_abrupt_shutdown_fails_its_pending_calls(cluster, is_typed):
    error_type = cluster.errors.shutdown if is_typed else RuntimeError
    cluster.init_rpc()
    if cluster.rank == 0:
        future = cluster.rpc.rpc_async("worker1", hold, timeout=NO_TIMEOUT)
        cluster.wait("started")
        cluster.rpc.shutdown(graceful=False)
        cluster.post("release")
        with pytest.raises(error_type):
            future.wait()
    else:
        cluster.wait("release")
        cluster.rpc.shutdown(graceful=False)


@dist_init(world_size=2, setup_rpc=False)
def test_abrupt_shutdown_fails_the_calls_of_others(cluster):
    cluster.init_rpc()
    if cluster.rank == 0:
        with pytest.raises(cluster.errors.worker_lost, match="worker1"):
            cluster.rpc.rpc_sync("worker1", hold, timeout=NO_TIMEOUT)
        cluster.post("release")
        cluster.rpc.shutdown()
    else:
        cluster.wait("started")
        cluster.rpc.shutdown(graceful=False)
        cluster.wait("release")


def threads_beyond(known):
    # Python keeps a stand-in for ever for each native thread that it has seen.
    threads = set(threading.enumerate()) - known
    return [thread for thread in threads if not thread.name.startswith("Dummy")]


@dist_init(world_size=2, setup_rpc=False)
def test_shutdown_ends_its_threads(cluster):
    before = set(threading.enumerate())
    cluster.init_rpc()
    cluster.rpc.rpc_async(1 - cluster.rank, own_name).then(echo).wait()
    cluster.rpc.shutdown()
    cluster.wait_until(lambda: not threads_beyond(before), "the threads to end")


@dist_init(world_size=1, setup_rpc=False)
def test_session_shuts_down_when_its_block_raises(cluster):
    with pytest.raises(KeyError), session(cluster, cluster.init_method):
        assert cluster.rpc.is_initialized()
        raise KeyError("in the block")
    assert not cluster.rpc.is_initialized()


# Starting again


@dist_init(world_size=2, setup_rpc=False)
def test_init_again_after_shutdown(cluster, tmp_path):
    for attempt in range(2):
        cluster.init_rpc(init_method=f"file://{tmp_path}/store{attempt}")
        assert_pair_talks(cluster)
        cluster.rpc.shutdown()


def gradient_through(worker):
    autograd, x = current_cluster().autograd, torch.ones(1, requires_grad=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [call(worker, torch.mul, x, 3).sum()])
        return autograd.get_gradients(context_id)[x].item()


@dist_init(world_size=2, setup_rpc=False)
def test_init_again_under_another_name_and_rank(cluster, tmp_path):
    for prefix, rank in [("old", cluster.rank), ("new", 1 - cluster.rank)]:
        address = f"file://{tmp_path}/{prefix}"
        cluster.init_rpc(f"{prefix}{rank}", rank=rank, init_method=address)
        assert cluster.rpc.get_worker_info().id == rank
        assert cluster.rpc.remote(1 - rank, own_name).to_here() == f"{prefix}{1 - rank}"
        assert gradient_through(1 - rank) == 3
        cluster.rpc.shutdown()


@dist_init(world_size=2, setup_rpc=False)
@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_session_again_at_the_same_address(cluster, tmp_path, scheme):
    with shared_port(cluster) as (port, _):
        place = f"{LOOPBACK}:{port}" if scheme == "tcp" else tmp_path / "store"
        for turn, early_rank in enumerate([None, 1, 0, None]):
            if early_rank == 1 - cluster.rank:
                cluster.wait(f"back for turn {turn}")
            with contextlib.ExitStack() as joined:
                with posting_once_waiting(f"back for turn {turn}", [early_rank]):
                    joined.enter_context(session(cluster, f"{scheme}://{place}"))
                assert_pair_talks(cluster)


# Dynamic membership

DYNAMIC = {"setup_rpc": False, "requires": [Feature.DYNAMIC_MEMBERSHIP]}


def join_in_turn(cluster):
    for rank in range(cluster.world_size):
        if rank == cluster.rank:
            cluster.init_rpc(world_size=None)
        cluster.barrier()


def leave_in_turn(cluster, ranks):
    for rank in ranks:
        cluster.barrier()
        if rank == cluster.rank:
            cluster.rpc.shutdown()
    cluster.barrier()


@dist_init(world_size=1, **DYNAMIC)
def test_dynamic_group_starts_with_one_worker(cluster):
    cluster.init_rpc(world_size=None)
    assert call("worker0", own_name) == "worker0"
    cluster.rpc.shutdown()


@dist_init(world_size=3, **DYNAMIC)
def test_newcomers_and_earlier_workers_reach_each_other(cluster):
    join_in_turn(cluster)
    names = ["worker0", "worker1", "worker2"]
    assert [call(name, own_name) for name in names] == names
    leave_in_turn(cluster, [2, 1, 0])


@dist_init(world_size=3, **DYNAMIC)
def test_workers_join_a_dynamic_group_at_once(cluster):
    cluster.init_rpc(world_size=None)
    cluster.barrier()
    assert [gradient_through(cluster.name(rank)) for rank in range(3)] == [3, 3, 3]
    leave_in_turn(cluster, [2, 1, 0])


@dist_init(world_size=3, **DYNAMIC)
def test_dynamic_group_goes_on_after_a_worker_leaves(cluster):
    join_in_turn(cluster)
    leave_in_turn(cluster, [2])
    if cluster.rank != 2:
        with pytest.raises(RuntimeError, match="worker2"):
            call("worker2", own_name)
        assert_pair_talks(cluster)
    leave_in_turn(cluster, [1, 0])


@dist_init(world_size=2, **DYNAMIC)
def test_worker_rejoins_under_the_same_name(cluster):
    address = cluster.init_method
    join_in_turn(cluster)
    assert_pair_talks(cluster)
    leave_in_turn(cluster, [1])
    if cluster.rank == 1:
        cluster.init_rpc(world_size=None, init_method=address)
    cluster.barrier()
    assert_pair_talks(cluster)
    leave_in_turn(cluster, [1, 0])


@dist_init(
    world_size=3,
    setup_rpc=False,
    requires=[Feature.DYNAMIC_MEMBERSHIP, Feature.FAILURE_DETECTION],
)
def test_replacement_takes_the_name_and_rank_of_a_dead_worker(cluster):
    if cluster.rank != 2:
        cluster.init_rpc(world_size=None)
    cluster.barrier()
    if cluster.rank == 0:
        cluster.kill(1)
        with pytest.raises(cluster.errors.worker_lost):
            call("worker1", own_name)
    cluster.barrier()
    if cluster.rank == 2:
        cluster.init_rpc("worker1", rank=1, world_size=None)
        cluster.post("replaced", os.getpid())
    replacement = cluster.wait("replaced")
    assert call("worker1", os.getpid) == replacement
    leave_in_turn(cluster, [2, 0])


# The rest of the program


def sum_over_the_default_group(number):
    total = torch.tensor(number)
    dist.all_reduce(total)
    return total.item()


@dist_init(world_size=2, setup_rpc=False)
def test_default_process_group_is_left_to_the_application(cluster, tmp_path):
    cluster.init_rpc()
    assert not dist.is_initialized()
    dist.init_process_group(
        "gloo", f"file://{tmp_path}/group", rank=cluster.rank, world_size=2
    )
    cluster.barrier()
    if cluster.rank == 0:
        future = cluster.rpc.rpc_async("worker1", sum_over_the_default_group, (10,))
        assert sum_over_the_default_group(1) == future.wait() == 11
    cluster.rpc.shutdown()
    assert sum_over_the_default_group(1) == 2
    dist.destroy_process_group()


@dist_init(world_size=2)
@on_rank_zero
def test_forked_data_loader_feeds_calls(cluster):
    batches = [torch.full((3,), step) for step in range(4)]
    loader = DataLoader(batches, None, num_workers=1, multiprocessing_context="fork")
    for _ in range(2):
        sums = [call("worker1", torch.sum, batch).item() for batch in loader]
        assert sums == [0, 3, 6, 9]


def run_forked(func, *args):
    """Return a started child process, whose exit code says whether `func` passed."""
    child = multiprocessing.get_context("fork").Process(target=func, args=args)
    child.start()
    return child


def join_and_call(cluster):
    cluster.init_rpc("child", rank=1, world_size=2)
    assert call("worker0", own_name) == "worker0"
    cluster.rpc.shutdown()


@dist_init(world_size=1, setup_rpc=False)
def test_forked_child_joins_a_group(cluster):
    child = run_forked(join_and_call, cluster)
    cluster.init_rpc(world_size=2)
    assert call("child", os.getpid) == child.pid
    cluster.rpc.shutdown()
    child.join()
    assert child.exitcode == 0


def try_the_inherited_runtime():
    with pytest.raises(RuntimeError, match="fork|init_rpc"):
        call("worker1", own_name)


@dist_init(world_size=2)
@on_rank_zero
def test_forked_child_cannot_use_or_harm_its_parent_links(cluster):
    child = run_forked(try_the_inherited_runtime)
    child.join()
    assert child.exitcode == 0
    assert_pair_talks(cluster)


SCRIPT = """
import atexit, importlib, sys, threading

module, backend, address, world_size = sys.argv[1:]
rpc = importlib.import_module(module)
rpc.init_rpc(
    "script", backend, int(world_size) - 1, int(world_size),
    rpc.RpcBackendOptions(init_method=address),
)
"""


@contextlib.contextmanager
def script(cluster, folder, world_size, ending):
    """Run a program that joins as the last rank, and check that it exits quietly."""
    (path := folder / "script.py").write_text(SCRIPT + ending)
    arguments = [cluster.rpc.__name__, cluster.backend, cluster.init_method]
    command = [sys.executable, path, *arguments, str(world_size)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield
            errors = process.communicate()[1]
        finally:
            process.kill()
    assert process.returncode == 0, errors
    assert "Traceback" not in errors


FORGETS_SHUTDOWN = """
running = threading.Event()
def spin():
    running.set()
    while True:
        sum(range(1000))
rpc.rpc_async("script", spin)
running.wait()
"""


@dist_init(world_size=1, setup_rpc=False)
def test_script_that_forgets_shutdown_exits_cleanly(cluster, tmp_path):
    with script(cluster, tmp_path, 1, FORGETS_SHUTDOWN):
        pass


@dist_init(world_size=1, setup_rpc=False)
def test_script_serves_from_an_exit_handler(cluster, tmp_path):
    with (
        script(cluster, tmp_path, 2, "atexit.register(rpc.shutdown)"),
        session(cluster, cluster.init_method, world_size=2),
    ):
        cluster.wait_until(
            lambda: call("script", lambda: not threading.main_thread().is_alive()),
            "the script's main thread to end",
        )
        futures = [cluster.rpc.rpc_async("script", abs, (-n,)) for n in range(20)]
        assert [future.wait() for future in futures] == list(range(20))


def peak_memory_mib():
    unit = 1 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


@dist_init(world_size=2)
@on_rank_zero
def test_values_that_were_dropped_do_not_pile_up(cluster):
    def peaks_after(rounds):
        for _ in range(rounds):
            assert call("worker1", echo, mebibyte).shape == mebibyte.shape
            assert cluster.rpc.remote("worker1", echo, (mebibyte,)).to_here()[-1] == 1
            # A backend may batch its releases by time, and simulated copies take none.
            time.sleep(0.002)
        return torch.tensor([call(rank, peak_memory_mib) for rank in range(2)])

    mebibyte = torch.ones(2**20, dtype=torch.uint8)
    warm = peaks_after(20)
    assert (peaks_after(128) - warm).max() < 96
