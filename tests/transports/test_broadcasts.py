"""The descriptors and memory of broadcasts, when receivers are slow or keep them."""

import ctypes
import os
import resource
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
import torch

from rpcbackends import rpc
from tests.launching import run_python
from tests.ranks import on_rank_zero

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
kept = []


def be_an_ordinary_user(most_files):
    """Give up, on this thread, root's exemption from the limit on files in flight."""
    libc, word = ctypes.CDLL(None), ctypes.c_uint32
    version, capabilities = (word * 2)(0x20080522, 0), (word * 6)()
    assert libc.capset(version, capabilities) == 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def add_one(tensor):
    return int(tensor.add_(1).max())


def keep(tensor):
    kept.append(tensor)


def open_slabs():
    links = [Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd")]
    return [link for link in links if "rpcbackends-broadcast" in str(link.resolve())]


def broadcast_to_a_frozen_worker(count):
    """Return how many slabs were open at the worst moment."""
    receiver = psutil.Process(rpc.rpc_sync(1, os.getpid))
    receiver.send_signal(signal.SIGSTOP)
    try:
        tensors = (torch.full((20_000,), n) for n in range(count))
        calls = [rpc.broadcast([1, 1], add_one, (tensor,)) for tensor in tensors]
        slabs = len(open_slabs())
    finally:
        receiver.send_signal(signal.SIGCONT)
    for n, futures in enumerate(calls):
        assert [future.wait() for future in futures] == [n + 1] * 2
    return slabs


@on_rank_zero()
def test_unread_broadcasts_take_few_descriptors_and_share_no_writes():
    assert 0 < broadcast_to_a_frozen_worker(200) <= 32


def test_a_broadcast_takes_the_socket_when_no_descriptor_can_be_sent():
    program = "from tests.transports.test_broadcasts import *; with_none_to_spare()"
    assert "taking the slower socket" in run_python("-c", program)


def with_none_to_spare():
    be_an_ordinary_user(200)
    with rpc.spawn(1):
        near, _far = socket.socketpair()
        with pytest.raises(OSError, match="Too many references"):
            for _ in range(4):
                socket.send_fds(near, [b"x"], [0] * 150)
        assert broadcast_to_a_frozen_worker(3)


@on_rank_zero()
def test_a_kept_broadcast_pins_no_earlier_one(cluster):
    def reuses_the_large_slab():
        rpc.broadcast([1], len, (torch.ones(4 << 20),))[0].wait()
        rpc.rpc_sync(1, int)  # whose answer returns the slab
        before = len(open_slabs())
        rpc.broadcast([1], keep, (torch.ones(20_000),))[0].wait()
        return len(open_slabs()) == before

    cluster.wait_until(reuses_the_large_slab, "a slab to be reused")
    files = [os.open(link, os.O_RDONLY) for link in open_slabs()]
    cluster.wait_until(
        lambda: min(os.fstat(file).st_blocks for file in files) * 512 < 100_000,
        "the slab to be cut down",
    )
    assert rpc.rpc_sync(1, sum_kept) == 20_000
    for file in files:
        os.close(file)


def sum_kept():
    return kept[-1].sum()
