"""Shared memory between real workers."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch

from rpcbackends import rpc
from rpctest import dist_init

MIB = 1 << 20
ARENA = "/memfd:rpcbackends-arena"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def join(cluster):
    options = rpc.RpcBackendOptions(init_method=cluster.init_method)
    return rpc.session(cluster.name(cluster.rank), "hybrid", cluster.rank, 2, options)


def filled(value, size=MIB):
    return torch.full((size // 4,), value, dtype=torch.int32)


def mapping_of(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line


def arenas():
    """Return the status of each arena that this process has open."""
    links = [Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd")]
    ours = [link for link in links if str(link.resolve()).startswith(ARENA)]
    return list({link.stat().st_ino: link.stat() for link in ours}.values())


def shared_mib():
    return sum(arena.st_blocks for arena in arenas()) * 512 / MIB


@dist_init(world_size=2, setup_rpc=False)
def test_a_tensor_is_read_in_place_from_a_private_nameless_file(cluster):
    with join(cluster):
        tensor = rpc.rpc_sync(1 - cluster.rank, filled, (7,))
        assert ARENA in mapping_of(tensor) and tensor.eq(7).all()
        # With no name, nothing can be left behind, whatever kills the workers.
        assert [(a.st_nlink, a.st_mode & 0o777) for a in arenas()] == [(0, 0o600)] * 2
    assert tensor.add_(1).eq(8).all()


@dist_init(world_size=2, setup_rpc=False)
def test_thousands_of_held_tensors_stay_intact_and_exhaust_nothing(cluster):
    with join(cluster):
        if cluster.rank == 0:
            descriptors = len(os.listdir("/proc/self/fd"))
            held = [rpc.rpc_sync(1, filled, (n, MIB // 8)) for n in range(3000)]
            assert len(os.listdir("/proc/self/fd")) == descriptors
            assert shared_mib() < 64
            assert all(tensor.eq(n).all() for n, tensor in enumerate(held))
            held.clear()
            assert ARENA in mapping_of(rpc.rpc_sync(1, filled, (1,)))


@dist_init(world_size=2, setup_rpc=False)
def test_a_view_keeps_its_block_from_reuse(cluster):
    with join(cluster):
        if cluster.rank == 0:
            view = rpc.rpc_sync(1, filled, (-1,))[5:10].numpy()
            for n in range(50):
                assert rpc.rpc_sync(1, filled, (n,)).eq(n).all()
            assert view.tolist() == [-1] * 5
            assert shared_mib() < 8


@dist_init(world_size=2, setup_rpc=False)
def test_a_huge_block_is_given_back_with_no_further_call(cluster):
    with join(cluster):
        if cluster.rank == 0:
            tensor = rpc.rpc_sync(1, filled, (1, 300 * MIB))
            assert shared_mib() >= 300
            del tensor
            cluster.wait_until(lambda: shared_mib() < 1, "the block to be freed")


@dist_init(world_size=2, setup_rpc=False)
def test_a_received_tensor_outlives_its_sender(cluster):
    with join(cluster):
        if cluster.rank == 0:
            tensor = rpc.rpc_sync(1, filled, (3,))
            cluster.kill(1)
    assert tensor.eq(3).all()


@dist_init(world_size=2, setup_rpc=False)
def test_a_forked_child_has_its_own_copy_of_a_received_tensor(cluster):
    with join(cluster):
        if cluster.rank == 0:
            freed, kept = (rpc.rpc_sync(1, filled, (n,)) for n in (-1, -2))
            address, (reader, writer) = freed.data_ptr(), os.pipe()
            if (child := os.fork()) == 0:
                os.read(reader, 1)
                kept.numpy()[:] = 0
                os._exit(int((freed.numpy() != -1).any()))
            del freed
            reused = {rpc.rpc_sync(1, filled, (n,)).data_ptr() for n in range(20)}
            os.write(writer, b"x")
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
            assert address in reused and kept.eq(-2).all()


SMALL_SHM_PROGRAM = """
    import multiprocessing, sys, torch
    from rpcbackends import rpc

    def work(rank):
        options = rpc.RpcBackendOptions(init_method=sys.argv[1])
        with rpc.session(f"worker{rank}", "hybrid", rank, 2, options):
            for size in [] if rank else [100_000, 5_000_000, 100_000, 9_000_000]:
                sent = torch.arange(size)
                assert rpc.rpc_sync(1, torch.sum, (sent,)) == sent.sum()

    other = multiprocessing.get_context("fork").Process(target=work, args=(1,))
    other.start()
    work(0)
    other.join()
    sys.exit(other.exitcode)
"""


@pytest.mark.parametrize(
    "limit, warnings",
    [("mount -t tmpfs -o ro tmpfs /dev/shm", 0), ("ulimit -f 9999", 2)],
)
def test_shared_memory_needs_no_dev_shm_and_its_lack_costs_one_warning(
    tmp_path, limit, warnings
):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*private, limit], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    program = ["-W", "always::RuntimeWarning", "-c", textwrap.dedent(SMALL_SHM_PROGRAM)]
    done = subprocess.run(
        [*private, f'{limit} && exec "$@"', "-", sys.executable, *program]
        + [f"file://{tmp_path}/rendezvous"],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("taking the slower socket") == warnings


FORK_PROGRAM = """
    import collections, os, sys, torch

    received = collections.deque(maxlen=16)

    def receive(number, tensor):
        received.append((number, tensor))

    def send(numbers):
        for number in numbers:
            rpc.rpc_sync(0, receive, (number, torch.full((100_000,), number)))

    rank = int(os.fork() == 0)
    # Hooks run last to first, so these arrive between the backend's and the fork.
    os.register_at_fork(before=lambda: rpc.rpc_sync(1, send, (range(16),)))
    from rpcbackends import rpc

    options = rpc.RpcBackendOptions(init_method=sys.argv[1])
    with rpc.session(f"worker{rank}", "hybrid", rank, 2, options):
        if rank == 0:
            reader, writer = os.pipe()
            if (child := os.fork()) == 0:
                os.read(reader, 1)
                intact = [n for n, tensor in received if (tensor.numpy() == n).all()]
                os._exit(intact != list(range(16)))
            rpc.rpc_sync(1, send, (range(100, 200),))
            os.write(writer, b"x")
            assert os.waitpid(child, 0)[1] == 0
    if rank == 0:
        os.wait()
"""


def test_a_tensor_that_arrives_during_a_fork_never_changes_in_the_child(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(textwrap.dedent(FORK_PROGRAM))
    command = [sys.executable, program, f"file://{tmp_path}/rendezvous"]
    subprocess.run(command, check=True, timeout=120)


@dist_init(world_size=2, setup_rpc=False)
def test_what_is_kept_from_a_dead_worker_pins_only_its_own_size(cluster):
    with join(cluster):
        if cluster.rank == 0:
            small, large = (rpc.rpc_sync(1, filled, (3, n)) for n in (20_000, 9 * MIB))
            rpc.rpc_sync(1, filled, (0, 40 * MIB))
            cluster.kill(1)
            cluster.wait_until(lambda: shared_mib() < 10, "its arena to be freed")
            assert large.eq(3).all()
            del large
            assert shared_mib() < 0.1 and small.eq(3).all()


@dist_init(world_size=2, setup_rpc=False)
def test_address_space_follows_use_and_an_idle_worker_gives_all_back(cluster):
    def mapped_mib():
        maps = psutil.Process().memory_maps()
        return sum(it.size for it in maps if it.path.startswith(ARENA)) / MIB

    with join(cluster):
        assert mapped_mib() == 0
        cluster.barrier()
        if cluster.rank == 0:
            rpc.rpc_sync(1, torch.neg, (filled(1, 10 * MIB),))
            assert 0 < mapped_mib() <= 32
        cluster.barrier()
        cluster.wait_until(lambda: mapped_mib() == shared_mib() == 0, "all to be freed")
