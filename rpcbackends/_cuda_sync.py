"""Orders a thread's own CUDA stream with the default one, which the runtime uses.

Two things can go wrong when a tensor passes between streams. The receiver's kernels may
start before the sender's have ended, so one stream waits for the other. And torch's
allocator reuses a freed block as soon as the stream that allocated it is ready, so the
block must be recorded on the other stream too. torch's own futures do both.

Neither function blocks the host, nor does anything on a default stream.
"""

import gc
import types
from collections.abc import Iterator

import torch

from rpcbackends._torch import sparse_indices, sparse_values

# These lead to the whole program, and not to a part of a value.
_OPAQUE = type, types.ModuleType, types.FunctionType, types.FrameType


def publish_streams(value: object = None) -> None:
    """Have the runtime wait for what this thread has queued, and then use `value`."""
    if torch.cuda.is_initialized():
        for own, default in _side_streams():
            _hand_over(value, own, default)


def catch_up_streams(value: object = None) -> None:
    """Have this thread wait for what the runtime has queued, and then use `value`."""
    if torch.cuda.is_initialized():
        for own, default in _side_streams():
            _hand_over(value, default, own)


def _side_streams() -> Iterator[tuple[torch.cuda.Stream, torch.cuda.Stream]]:
    for index in range(torch.cuda.device_count()):
        own = torch.cuda.current_stream(index)
        default = torch.cuda.default_stream(index)
        if own != default:
            yield own, default


def _hand_over(
    value: object, giver: torch.cuda.Stream, taker: torch.cuda.Stream
) -> None:
    taker.wait_stream(giver)
    for storage in storages_in(value):
        if storage.device == taker.device:
            block = torch.empty(0, dtype=torch.uint8, device=storage.device)
            block.set_(storage).record_stream(taker)


def storages_in(value: object) -> Iterator[torch.UntypedStorage]:
    """Yield the storage of each tensor in a value, but none behind an RRef."""
    waiting = [value]
    seen: dict[int, object] = {}  # keeps each alive, so that no other takes its id
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, _OPAQUE):
            continue
        seen[id(item)] = item
        if not isinstance(item, torch.Tensor):
            if not str(type(item).__module__).startswith("rpcbackends."):
                waiting += gc.get_referents(item)
        elif type(item).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            waiting.append(vars(item))  # a wrapper, such as a DTensor or a jagged one
        elif item.layout is torch.strided:
            yield item.untyped_storage()
        elif item.layout is torch.sparse_coo:
            waiting += sparse_indices(item), sparse_values(item)
        elif item.layout in (torch.sparse_csr, torch.sparse_bsr):
            waiting += item.crow_indices(), item.col_indices(), item.values()
        elif item.layout in (torch.sparse_csc, torch.sparse_bsc):
            waiting += item.ccol_indices(), item.row_indices(), item.values()
