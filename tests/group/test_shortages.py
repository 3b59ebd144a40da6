"""A passing want of threads, descriptors or memory, and faults of the runtime's own."""

import contextlib
import gc
import logging
import os
import resource
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from rpcbackends import rpc
from rpcbackends.errors import SerializationError
from tests.group.support import BACKENDS, Log, join, leave, starts_itself

MIB = 1 << 20


@contextlib.contextmanager
def limited(what, to):
    before = resource.getrlimit(what)
    resource.setrlimit(what, (to, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(what, before)


def address_space_for(size):
    return limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + size)


@contextlib.contextmanager
def no_threads():
    threading.stack_size(1024 * MIB)
    try:
        with address_space_for(512 * MIB):
            yield
    finally:
        threading.stack_size(0)


def no_descriptors():
    gc.collect()  # or one would come free meanwhile
    with open(os.devnull) as lowest:
        return limited(resource.RLIMIT_NOFILE, lowest.fileno())


@pytest.mark.parametrize(
    "backend, shortage",
    [*((backend, no_threads) for backend in BACKENDS), ("hybrid", no_descriptors)],
)
@starts_itself()
def test_joiners_are_admitted_again_after_a_shortage(cluster, backend, shortage):
    if cluster.rank == 0:
        join(backend, dynamic=True)
        log = Log()
        with shortage():
            cluster.post("short")
            cluster.wait("tried")
        assert log.lines("a connection: ", logging.WARNING)
        cluster.post("plenty")
    else:
        cluster.wait("short")
        with contextlib.suppress(RuntimeError):  # a waiting `accept` has a descriptor
            join(backend, dynamic=True, init_timeout=2)
            rpc.shutdown()
        cluster.post("tried")
        cluster.wait("plenty")
        join(backend, dynamic=True)
        assert rpc.rpc_sync(0, abs, (-1,)) == 1
    leave()


everyone = threading.Barrier(4)


def meet():
    return everyone.wait(100)


@starts_itself()
def test_queued_calls_start_once_threads_can(cluster):
    join("hybrid")
    if cluster.rank == 0:
        log = Log()
        with no_threads():
            cluster.post("short")
            log.wait_for("work must wait")
    else:
        cluster.wait("short")
        futures = [rpc.rpc_async(0, meet) for _ in range(4)]
        assert sorted(future.wait() for future in futures) == [0, 1, 2, 3]
    leave()


@pytest.mark.parametrize("backend", BACKENDS)
@starts_itself()
def test_a_message_too_large_for_its_receiver_fails_alone(cluster, backend):
    join(backend)
    rpc.rpc_sync(1 - cluster.rank, torch.sum, (torch.ones(4 * MIB),))
    cluster.barrier()
    if cluster.rank == 0:
        with address_space_for(400 * MIB):
            cluster.post("short")
            with pytest.raises(SerializationError, match="worker0 cannot receive"):
                rpc.rpc_sync(1, torch.empty, (600 * MIB,), {"dtype": torch.uint8})
            cluster.wait("refused")
    else:
        cluster.wait("short")
        huge = torch.empty(600 * MIB, dtype=torch.uint8)
        with pytest.raises(SerializationError, match="worker0 cannot receive.*memory"):
            rpc.rpc_sync(0, len, (huge,))
        assert rpc.rpc_sync(0, torch.sum, (torch.ones(MIB),)) == MIB
        cluster.post("refused")
    leave()


def small_tensors(mib):
    """They are complex, so they travel inline and not in a bundle."""
    return [torch.ones(2048, dtype=torch.complex64) for _ in range(mib * 64)]


@pytest.mark.parametrize("room", [64, 200], ids=["to receive", "to unpack"])
@starts_itself()
def test_inline_data_for_which_there_is_no_room_fails_alone(cluster, room):
    join("hybrid")
    assert rpc.rpc_sync(1 - cluster.rank, len, (small_tensors(2),)) == 128
    cluster.barrier()
    if cluster.rank == 0:
        with address_space_for(room * MIB):
            cluster.post("short")
            cluster.wait("refused")
    else:
        cluster.wait("short")
        with pytest.raises(SerializationError, match="worker0 cannot receive.*memory"):
            rpc.rpc_sync(0, len, (small_tensors(160),))
        assert rpc.rpc_sync(0, abs, (-1,)) == 1
        cluster.post("refused")
    leave()


OUR_OWN_BUG = """
import os, queue, sys
from rpcbackends import rpc
from rpcbackends._runtime.current import current_agent

rank = int(os.fork() == 0)
options = rpc.RpcBackendOptions(init_method=sys.argv[1])
rpc.init_rpc(f"worker{rank}", None, rank, 2, options)
if rank == 0:
    current_agent().pending._end = lambda *_: {}["a slip"]
    watched = queue.SimpleQueue()
    rpc.watch_membership(watched.put)
    rpc.rpc_async(1, abs, (1,))
    print(watched.get().reason)
    os.wait()
    sys.stdout.flush()
    os._exit(0)
rpc.shutdown()
"""


def test_a_fault_of_our_own_is_shown_and_not_blamed_on_the_peer(tmp_path):
    program = [sys.executable, "-c", OUR_OWN_BUG, f"file://{tmp_path}/store"]
    done = subprocess.run(program, capture_output=True, text=True, timeout=120)
    assert "failed in this worker" in done.stdout and "bad data" not in done.stdout
    assert "KeyError: 'a slip'" in done.stderr
