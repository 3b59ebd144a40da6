"""What one worker keeps for one context."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

from rpcbackends.autograd.gradients import GradientStore
from rpcbackends.autograd.graph import Graph
from rpcbackends.autograd.messages import PassId


class RunningPass(Protocol):
    """A worker's part in a backward pass, as messages and failures reach it."""

    def deliver(self, message: int, payload: Any) -> None: ...

    def fail(self, error: BaseException) -> None: ...

    def on_member_lost(self, worker: int) -> None: ...


class Context:
    """One context's state on one worker, shared by the threads of its calls."""

    def __init__(self, context_id: int, opener: int, caller: int) -> None:
        self.id = context_id
        self.opener = opener
        self.caller = caller  # whose call brought it here, and who sends the release
        self.graph = Graph(context_id)
        self.gradients = GradientStore()
        self.ddp_modules: set[Any] = set()  # those whose forward ran in the context
        self.sharded_calls: set[Any] = set()  # those made here that have not ended
        self.lock = threading.Lock()  # for what follows; never held for long
        self.released = False
        self.callees: set[int] = set()
        self.passes: dict[PassId, RunningPass] = {}
        self.aborted: set[PassId] = set()
        self.on_release: list[Callable[[], Any]] = []

    def when_released(self, callback: Callable[[], Any]) -> None:
        """Call back once the context is released. The callback must not block."""
        with self.lock:
            if not self.released:
                self.on_release.append(callback)
                return
        callback()

    def add_callee(self, worker: int) -> bool:
        """Note a worker to send the release to. Return False if it is too late."""
        with self.lock:
            if not self.released:
                self.callees.add(worker)
            return not self.released

    def running_passes(self) -> list[RunningPass]:
        with self.lock:
            return list(self.passes.values())
