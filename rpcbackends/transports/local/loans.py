"""The blocks that this process reads in place, over all its peers.

A forked child gets private copies of them, as of any other memory. Otherwise its
tensors would change when the parent gave those blocks back.
"""

import collections
import ctypes
import mmap
import threading
import weakref
from typing import NamedTuple

from rpcbackends._environment import memory_limit
from rpcbackends._process import on_fork
from rpcbackends._scheduling.signals import shielded
from rpcbackends._wire.buffers import Lease, address_of, lend
from rpcbackends.transports.local.arenas import segment_of
from rpcbackends.transports.local.memory_files import libc

# A program may keep what it receives for ever. Past these, it gets private copies.
_MOST_BYTES = min(256 << 20, memory_limit() / 8)
_MOST_BLOCKS = 256
_MOVE_TO_FIXED_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED


class Loan(NamedTuple):
    offset: int
    size: int
    segment: weakref.ref[mmap.mmap]
    returned: collections.deque[int]  # where its offset goes when it ends


class Loans:
    """The process's loans, bounded in number and bytes so that a fork can copy them."""

    def __init__(self) -> None:
        self._reset()
        # Copies that a child has moved. Closing one would unmap its old address.
        self._moved: list[object] = []

    def _reset(self) -> None:
        self.lock = threading.Lock()
        self.ended: collections.deque[Lease] = collections.deque()
        self._leases: set[Lease] = set()
        self._bytes = 0
        # By the thread that is forking: each block, and its copy for the child.
        self._forks: dict[int, list[tuple[memoryview, mmap.mmap]]] = {}
        self._never_returned: list[object] = []

    @property
    def count(self) -> int:
        return len(self._leases)

    def collect(self) -> None:
        with self.lock:
            self._collect()

    # These three need the lock held.

    def may_lend(self) -> bool:
        self._collect()
        # A block lent during a fork would come too late to be copied.
        has_room = self._bytes < _MOST_BYTES and len(self._leases) < _MOST_BLOCKS
        return has_room and not self._forks

    def lend(self, memory: mmap.mmap, loan: Loan) -> memoryview:
        start = loan.offset - len(memory)
        buffer, lease = lend(memory, start, loan.size, self.ended.append, loan)
        self._leases.add(lease)
        self._bytes += loan.size
        return buffer

    def returning_to(self, returned: collections.deque[int]) -> list[Lease]:
        return [lease for lease in self._leases if lease.subject.returned is returned]

    def _collect(self) -> None:
        while self.ended:
            lease = self.ended.popleft()
            self._leases.remove(lease)
            self._bytes -= lease.subject.size
            lease.subject.returned.append(lease.subject.offset)

    @shielded
    def before_fork(self) -> None:
        with self.lock:
            copies = self._forks[threading.get_ident()] = []
            leases = list(self._leases)
        for lease in leases:
            loan, anchor = lease.subject, lease()
            if anchor is None or (memory := loan.segment()) is None:
                continue
            start = loan.offset - segment_of(loan.offset)
            size = loan.size + -loan.size % mmap.PAGESIZE
            block = memoryview(memory)[start : start + size]
            try:
                copy = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            except OSError:  # then parent and child share it, and it is never reused
                self._never_returned.append(anchor)
                continue
            copy[:] = block
            copies.append((block, copy))

    @shielded
    def after_fork_in_parent(self) -> None:
        del self._forks[threading.get_ident()]

    def after_fork_in_child(self) -> None:
        copies = self._forks[threading.get_ident()]
        self._moved += copies
        self._reset()
        for block, copy in copies:
            source, target = address_of(memoryview(copy)), address_of(block)
            size, flags = ctypes.c_size_t(len(block)), _MOVE_TO_FIXED_ADDRESS
            pointer = ctypes.c_void_p
            if libc.mremap(pointer(source), size, size, flags, pointer(target)) == -1:
                raise OSError(ctypes.get_errno(), "cannot unshare a received tensor")


loans = Loans()
on_fork(
    before=loans.before_fork,
    in_parent=loans.after_fork_in_parent,
    in_child=loans.after_fork_in_child,
)
