"""What the server imports once, so that no rank has to."""

import ctypes
import gc
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from rpctest.runtimes import runtime_for

# Each rank would import these on first use. torch's take seconds: the first optimizer
# and the first backward pass need them.
_IMPORTED_LAZILY = (
    "encodings.idna",
    "grpc._channel",
    "grpc._interceptor",
    "grpc._server",
    "grpc._utilities",
    "rpctest.watching.interception",
    "torch._dynamo",
    "torch.fx.experimental.symbolic_shapes",
    "torch.profiler._cupti_monitor",
    "torch.testing",
)

_MADV_COLLAPSE = 25


def make_forks_cheap() -> None:
    # A collection in a rank would otherwise copy every page that holds an object.
    gc.freeze()
    if sys.platform != "linux":
        return
    # Forking and exiting cost by the page, and take a third of the time with huge
    # ones. It is only advice: a kernel that cannot follow it changes nothing.
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _, _, _, *name = line.split()
        if permissions == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(address, 16) for address in span.split(b"-"))
            madvise(start, end - start, _MADV_COLLAPSE)


def preload(backends: Iterable[str]) -> None:
    """Import torch and the backends, without starting a thread."""
    for name in _IMPORTED_LAZILY:
        if importlib.util.find_spec(name):
            importlib.import_module(name)
    for backend in backends:
        try:
            runtime_for(backend).preload()
        except Exception:
            # Its own tests will fail with this error; other backends' can run.
            traceback.print_exc()
