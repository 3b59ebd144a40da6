"""The reading side of a peer's arena: blocks become tensors without a copy."""

import _thread
import collections
import contextlib
import ctypes
import itertools
import mmap
import os
import threading
from collections.abc import Callable

import numpy

from rpcbackends.protocol.packets import ProtocolError
from rpcbackends.transports.local.shared_memory import ARENA_BYTES, map_arena
from rpcbackends.wire.buffers import address_of, lease, pool

# A program may keep what it receives for ever. Past these, it gets private copies.
_MOST_BORROWED_BYTES = 256 << 20
_MOST_BORROWED_BLOCKS = 256
_WORTH_A_PACKET = 32 << 20  # smaller blocks go back with the next packet
_MOVE_TO_FIXED_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED

_serials = itertools.count()
_borrowed: dict[int, memoryview] = {}  # over all peers, each on whole pages
_borrowed_bytes = 0


class PeerArena:
    def __init__(self, descriptor: int, send_returns: Callable[[], None]) -> None:
        if os.fstat(descriptor).st_size != ARENA_BYTES:
            raise OSError("the peer's arena has the wrong size")
        self._memory = map_arena(descriptor)
        self._send_returns = send_returns
        self._pid = os.getpid()
        self.returned: collections.deque[int] = collections.deque()  # offsets

    def borrow(self, offset: int, size: int) -> memoryview:
        """Return a block's bytes. Its offset joins `returned` once they are unused."""
        global _borrowed_bytes
        if offset % mmap.PAGESIZE or not 0 <= offset < offset + size <= ARENA_BYTES:
            raise ProtocolError(f"no block has {size} bytes at offset {offset}")
        whole = memoryview(self._memory)
        if (
            _borrowed_bytes >= _MOST_BORROWED_BYTES
            or len(_borrowed) >= _MOST_BORROWED_BLOCKS
        ):
            copy = pool.allocate(size)
            numpy.copyto(numpy.asarray(copy), whole[offset : offset + size])
            self._give_back(offset, size)
            return copy
        serial = next(_serials)
        _borrowed[serial] = whole[offset : offset + size + -size % mmap.PAGESIZE]
        _borrowed_bytes += size

        def end_of_use() -> None:
            global _borrowed_bytes
            del _borrowed[serial]
            _borrowed_bytes -= size
            self._give_back(offset, size)

        return lease(self._memory, offset, size, end_of_use)

    def _give_back(self, offset: int, size: int) -> None:
        self.returned.append(offset)
        if size >= _WORTH_A_PACKET and os.getpid() == self._pid:
            # This is a finalizer, which may take no lock: hence a bare thread.
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                _thread.start_new_thread(self._send_returns, ())


class _Fork(threading.local):
    """Gives a forked child private copies of borrowed blocks, as of any other memory.

    Otherwise its tensors would change when the parent gave those blocks back.
    """

    copies: list[tuple[memoryview, mmap.mmap]] = []

    def before(self) -> None:
        self.copies = []
        for block in list(_borrowed.values()):
            copy = mmap.mmap(-1, len(block), flags=mmap.MAP_PRIVATE)
            copy[:] = block
            self.copies.append((block, copy))

    def in_parent(self) -> None:
        self.copies = []

    def in_child(self) -> None:
        for block, copy in self.copies:
            source, target = address_of(memoryview(copy)), address_of(block)
            size, flags = ctypes.c_size_t(len(block)), _MOVE_TO_FIXED_ADDRESS
            pointer = ctypes.c_void_p
            if _libc.mremap(pointer(source), size, size, flags, pointer(target)) == -1:
                raise OSError(ctypes.get_errno(), "cannot unshare a received tensor")
        _moved.extend(self.copies)


_libc = ctypes.CDLL(None, use_errno=True)
_moved: list[object] = []  # their finalizers would unmap addresses that they have left
_fork = _Fork()
os.register_at_fork(
    before=_fork.before, after_in_parent=_fork.in_parent, after_in_child=_fork.in_child
)
