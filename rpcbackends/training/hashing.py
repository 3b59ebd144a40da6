"""SHA-256 of a file's pieces, taken beside the writing or reading of the next ones."""

import hashlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

_PIECES_AHEAD = 8  # that the caller may be, of the hashing
_WORTH_A_THREAD_BYTES = 64 << 10


class Hasher:
    """Use it in a `with` block, after which `hexdigest` has the result."""

    hexdigest: str

    def __enter__(self) -> Self:
        self._digest = hashlib.sha256()
        self._thread = ThreadPoolExecutor(1, "rpcbackends-hash")
        self._updates: deque[Future[None]] = deque()
        return self

    def add(self, piece: memoryview) -> memoryview:
        """Return the piece, which must not change until the block has ended."""
        updates = self._updates
        if len(piece) < _WORTH_A_THREAD_BYTES and (not updates or updates[-1].done()):
            self._digest.update(piece)
            return piece
        updates.append(self._thread.submit(self._digest.update, piece))
        if len(updates) > _PIECES_AHEAD:
            updates.popleft().result()
        return piece

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown()
        self.hexdigest = self._digest.hexdigest()
