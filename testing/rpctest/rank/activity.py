"""Tells the driver whether this rank can go on without the others."""

import gc
import signal
import sys
import threading
import time
from collections.abc import Collection
from types import FrameType

from rpctest.control import THREAD_NAME, Control
from rpctest.messages import Activity, Place, Snapshot
from rpctest.rank.leaks import RESIDENT_THREADS, child_processes
from rpctest.runtimes import Runtime, is_rpc_running
from rpctest.stacks import format_threads

# Where torch waits in C++ for collectives that it has started there.
_WAITING_FILES = (
    "/torch/_ops.py",
    "/torch/autograd/graph.py",
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/rendezvous.py",
    "/torch/distributed/utils.py",
    "/torch/nn/parallel/distributed.py",
)
_RENDEZVOUS_FUNCTIONS = {"init_rpc", "shutdown"}
_GRPC_THREADS = ("(_serve)", "(_run)")
# An idle process group still polls its sockets.
_IDLE_SHARE_OF_A_CORE = 0.1


class ActivityProbe:
    """Answers the driver's probes. Only the control thread uses it.

    `runtime` is the RPC runtime under test, if the harness knows of one. The
    `bystanders` are threads that have no part in the test.
    """

    def __init__(
        self, runtime: Runtime | None, bystanders: Collection[threading.Thread] = ()
    ) -> None:
        self._bystanders = bystanders
        self._runtime = runtime
        self._positions: object = None
        self._clock = self._cpu = 0.0

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self._calls(),
            format_threads(t for t in threading.enumerate() if t.name != THREAD_NAME),
        )

    def activity(self) -> Activity:
        frames = sys._current_frames()
        threads = {
            thread: frames[thread.ident]
            for thread in threading.enumerate()
            if thread.ident in frames
            and thread not in self._bystanders
            and self._is_the_tests(thread, frames[thread.ident])
        }
        places = {thread: _place_of(frame) for thread, frame in threads.items()}
        place = places.get(threading.main_thread())
        free = [thread for thread, found in places.items() if found is None]
        positions = [(id(f), f.f_lasti) for t, f in threads.items() if t not in free]
        is_still = self._has_rested(positions) or place is Place.RENDEZVOUS
        if (
            not (place and is_still)
            or any(not thread.daemon for thread in free)
            or self._calls()
            or signal.getitimer(signal.ITIMER_REAL)[0]
            or ((children := child_processes()) and children.keys() - _loader_workers())
        ):
            return Activity(None)
        if Place.COLLECTIVE in places.values():
            place = Place.COLLECTIVE
        serves_rpc = self._runtime is not None and self._runtime.is_initialized()
        return Activity(place, bool(free), serves_rpc)

    def _calls(self) -> list[str]:
        if self._runtime is None:
            return ["runs RPC"] * is_rpc_running()
        try:
            return (
                self._runtime.describe_calls() if self._runtime.is_initialized() else []
            )
        except RuntimeError:  # between the two questions
            return ["is starting or ending RPC"]

    def _is_the_tests(self, thread: threading.Thread, frame: FrameType) -> bool:
        prefixes = self._runtime.thread_prefixes if self._runtime else ()
        others = (THREAD_NAME, "QueueFeederThread", *RESIDENT_THREADS, *prefixes)
        if isinstance(thread, threading._DummyThread) or thread.name.startswith(others):
            return False
        # gRPC's threads have no names of their own, and act only for a call.
        if thread.name.endswith(_GRPC_THREADS) and _functions(frame, within="grpc._"):
            return False
        return "_event_listener" not in _functions(frame)  # that of torch's harness

    def _has_rested(self, positions: object) -> bool:
        clock, cpu = time.monotonic(), time.process_time() - time.thread_time()
        is_idle = cpu - self._cpu < _IDLE_SHARE_OF_A_CORE * (clock - self._clock)
        has_moved = positions != self._positions
        self._positions, self._clock, self._cpu = positions, clock, cpu
        return is_idle and not has_moved


def _loader_workers() -> set[int]:
    """A `DataLoader`'s workers only answer their rank, and so cannot free it."""
    loaders = sys.modules.get("torch.utils.data.dataloader")
    kind = getattr(loaders, "_MultiProcessingDataLoaderIter", None)
    iterators = (found for found in gc.get_objects() if type(found) is kind)
    return {w.pid for found in iterators for w in getattr(found, "_workers", ())}


def _place_of(frame: FrameType) -> Place | None:
    if frame.f_code is Control.ask.__code__:
        return None if frame.f_locals["seconds"] else Place.DRIVER
    filename = frame.f_code.co_filename
    is_wait = frame.f_code.co_name == "_wait_for_work" and not frame.f_locals["timeout"]
    if is_wait or filename.endswith(_WAITING_FILES):
        return Place.COLLECTIVE
    if _RENDEZVOUS_FUNCTIONS & _functions(frame, within="rpc"):
        return Place.RENDEZVOUS
    return None


def _functions(frame: FrameType | None, within: str = "") -> set[str]:
    """Name the functions on a stack whose module's name has `within` in it."""
    names = set()
    while frame:
        if within in frame.f_globals.get("__name__", ""):
            names.add(frame.f_code.co_name)
        frame = frame.f_back
    return names
