"""A backward pass, as the root sees it and as each other worker does.

Gradients flow one way and are never answered. Each worker reports to the root once:
that it has finished, or why it failed. After a failure the root aborts the rest.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from rpcbackends import _torch
from rpcbackends._group.peer import TO_SEND
from rpcbackends._runtime.agent import Agent
from rpcbackends._scheduling.signals import interruptible, raised_by_handler, shielded
from rpcbackends._scheduling.waiting import take
from rpcbackends._wire.failures import pack_error
from rpcbackends.autograd import ancestors, ddp, fsdp
from rpcbackends.autograd.contexts import notify, released_error
from rpcbackends.autograd.graph import Component
from rpcbackends.autograd.messages import Abort, Failed, Finished, Gradient, PassHeader
from rpcbackends.autograd.nodes import TOKEN_GRADIENT, make_gate
from rpcbackends.autograd.plan import make_plan
from rpcbackends.autograd.running import Origin, active_run
from rpcbackends.autograd.scope import Within
from rpcbackends.autograd.state import Context
from rpcbackends.errors import RpcTimeoutError, ShutdownError

Gradients = list[torch.Tensor | None]
Payload = Any  # `load()` gives the Gradients of one message


class Aborted(Exception):
    """Unwinds a run of a pass that has failed elsewhere."""


class EngineRun:
    """One backward of torch's engine: what its nodes and hooks need to find."""

    def __init__(self, owner: Pass) -> None:
        self.context_id = owner.context.id
        self.gradients = owner.context.gradients
        self.arrived: dict[int, torch.Tensor | None] = {}
        self.reduced: set[torch.Tensor] = set()
        self.storages: set[int] = set()
        self._owner = owner

    def collect(self, leaf: torch.Tensor, gradient: torch.Tensor, keep: bool) -> None:
        if not self._owner.failed:
            self.gradients.add(leaf, gradient, keep)

    def send_back(self, origin: Origin, gradients: Gradients) -> None:
        self._owner.send_back(origin, gradients)

    def recording(self) -> Within:
        return Within(self._owner.context)

    def load(self, message: int, payload: Payload) -> None:
        self.arrived.update(enumerate(payload.load(), message))

    def execute(
        self, roots: list[torch.Tensor], tokens: list[torch.Tensor], retain_graph: bool
    ) -> None:
        starts = *roots, *tokens
        seeds = *map(torch.ones_like, roots), *[TOKEN_GRADIENT] * len(tokens)
        outer, started = active_run.set(self), time.monotonic()
        # On a device's own thread, nodes would neither find the run nor keep to the
        # order that makes gates safe.
        was_threaded = _torch.is_engine_threaded()
        _torch.set_engine_threaded(False)
        try:
            interruptible(_torch.run_backward, starts, seeds, retain_graph)
        finally:
            _torch.set_engine_threaded(was_threaded)
            active_run.reset(outer)
            self._owner.observers.backward_ended(started)


class Pass(abc.ABC):
    """One worker's part in a pass. Make it with the lock of the graph held.

    Any thread may deliver gradients or fail it. It is in `context.passes` while it
    runs, and whoever removes it from there decides how it ends, exactly once.
    """

    def __init__(
        self,
        agent: Agent,
        submit: Callable[..., None],
        context: Context,
        header: PassHeader,
        roots: Component | None = None,
    ) -> None:
        if context.sharded_calls:
            raise RuntimeError(
                "A backward pass began while a sharded module was still running a "
                "forward of its context. Wait for all such futures first"
            )
        self.context = context
        self.failed = False
        self.observers = agent.observers
        self._agent = agent
        self._submit = submit
        self._header = header
        self._root = header.pass_id[0]
        self._live = ancestors.unpack(header.live)
        self._ddp_modules = ddp.modules_in(context)
        self._fsdp_groups = fsdp.groups_in(context.graph)
        single_run = bool(
            self._ddp_modules or self._fsdp_groups or context.graph.has_collectives
        )
        mine = ancestors.sends_of(self._live, agent.me.incarnation)
        self._plan = make_plan(context.graph, mine, roots, single_run)
        self._has_gated_run = bool(self._plan.gated) or self._plan.roots_are_gated
        self._runs_left = len(self._plan.direct) + self._has_gated_run
        self._answered: set[tuple[int, int]] = set()
        # Only one thread of a pass ever waits. It gets its messages here.
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._early: dict[int, Payload] = {}
        # A local backward has one thread, and nodes count on that: those that rewind
        # the generator, for one. Direct runs never wait, so they can share a queue.
        # The one that is running stays at its front. The context's lock guards it.
        self._direct: collections.deque[tuple[int, Payload]] = collections.deque()

    def register(self) -> bool:
        """Start to receive messages and failures. Return False if it is too late."""
        context = self.context
        with context.lock:
            if self._header.pass_id in context.aborted:
                return False
            context.passes[self._header.pass_id] = self
        if context.released:
            self.fail(released_error(context.id))
        for worker in {self._root, *self._live}:
            if not self._agent.directory.is_alive(worker):
                self.on_member_lost(worker)
        return not self.failed

    def deliver(self, message: int, payload: Payload) -> None:
        """Take the gradients of one message. Safe on a reader thread."""
        if message in self._plan.gated:
            self._events.put((message, payload))
        elif self._enqueue(message, payload):
            self._submit(self._run_or_fail, self._run_queue)

    def on_member_lost(self, worker: int) -> None:
        if worker == self._root or worker in self._live:
            self.fail(self._agent.directory.lost_error(worker))

    def fail(self, error: BaseException) -> None:
        """End the pass here, and tell whoever has to know. The first error counts."""
        context = self.context
        with context.lock:
            if context.passes.pop(self._header.pass_id, None) is None:
                return
            context.aborted.add(self._header.pass_id)
            self.failed = True
        self._spread_failure(error)

    @shielded
    def send_back(self, origin: Origin, gradients: Gradients) -> None:
        """Return the gradients of a received message to its sender."""
        if self.failed:
            raise Aborted
        key = origin.sender, origin.message
        live = self._live.get(origin.sender, 0) >> origin.message
        if key in self._answered or not live & (1 << len(gradients)) - 1:
            raise RuntimeError(
                "A backward that was started inside a distributed pass reached a "
                "tensor from another worker. Such a nested backward must stay local"
            )
        self._answered.add(key)
        self._dispatch(origin, gradients)

    @abc.abstractmethod
    def _spread_failure(self, error: BaseException) -> None:
        """Wake the waiting thread, and pass the failure on."""

    @abc.abstractmethod
    def _finish_run(self) -> None: ...

    @abc.abstractmethod
    def _next_event(self) -> Any:
        """Wait for a message and its payload, or for None: a cue to look again."""

    def _dispatch(
        self, origin: Origin, gradients: Gradients, last: bool = False
    ) -> None:
        peer = self._agent.directory.peer(origin.sender)
        if self.observers.spans is not None:
            ends = self._agent.me, peer.member
            key = self._header.pass_id, origin.message
            self.observers.gradients_moved(*ends, True, key)
        message = Gradient(self._header, origin.message, last)
        post = functools.partial(
            self._agent.router.post, origin.sender, message, gradients
        )
        if peer.has_room(TO_SEND):
            post()
        else:  # so that the passes which a frozen peer makes fail leave nothing behind
            peer.park(
                self._submit, functools.partial(self._run_or_fail, post), self._is_over
            )

    def _is_over(self) -> bool:
        return self.context.released or self._header.pass_id in self.context.aborted

    def _run_or_fail(self, step: Callable[..., None], *arguments: Any) -> None:
        try:
            if not self.failed:
                step(*arguments)
        except BaseException as error:  # a hook's SystemExit must reach the root too
            self.fail(error)

    def _enqueue(self, message: int, payload: Payload) -> bool:
        """Queue a direct run. Return True if no thread is working through the queue."""
        with self.context.lock:
            self._direct.append((message, payload))
            return len(self._direct) == 1

    def _run_queue(self) -> None:
        while not self.failed:
            self._run_direct(*self._direct[0])
            with self.context.lock:
                self._direct.popleft()
                if not self._direct:
                    return

    def _run_direct(self, message: int, payload: Payload) -> None:
        run = EngineRun(self)
        run.load(message, payload)
        if self.failed:
            return
        run.execute([], self._plan.direct[message], self._header.retain_graph)
        self._finish_run()

    def _run_gated(self, roots: list[torch.Tensor]) -> None:
        run = EngineRun(self)
        chain: list[torch.Tensor] = []
        for message, tokens in reversed(self._plan.gated.items()):
            wait = functools.partial(self._wait_at_gate, run, message)
            chain = [make_gate(wait, [*chain, *tokens])]
        with contextlib.ExitStack() as stack:
            if self._ddp_modules:
                reducing = ddp.reducing(self._ddp_modules, self.context.gradients)
                run.reduced |= stack.enter_context(reducing)
            if self._fsdp_groups:
                reducing = fsdp.reducing(self._fsdp_groups, self.context.gradients)
                run.reduced |= stack.enter_context(reducing)
            run.execute(roots, chain, self._header.retain_graph)
        self._finish_run()

    @shielded
    def _wait_at_gate(self, run: EngineRun, message: int) -> None:
        while message not in self._early:
            if (event := self._next_event()) is not None:
                self._early[event[0]] = event[1]
        run.load(message, self._early.pop(message))

    def _count_run(self) -> bool:
        """Note that a run has ended, and return whether it was the last."""
        with self.context.lock:
            self._runs_left -= 1
            return not self._runs_left

    def _unregister(self) -> bool:
        """End the pass here. Return False if a failure came first."""
        with self.context.lock:
            return self.context.passes.pop(self._header.pass_id, None) is not None


class WorkerPass(Pass):
    """The part of a worker other than the root. It runs on the autograd pool."""

    _held_back: tuple[Origin, Gradients] | None = None

    def start(self, message: int, payload: Payload) -> None:
        """Begin with the first message to arrive, on the thread that planned."""
        if message in self._plan.gated:
            self.deliver(message, payload)
            self._run_or_fail(self._run_gated, [])
            return
        if self._has_gated_run:
            self._submit(self._run_or_fail, self._run_gated, [])
        if self._enqueue(message, payload):
            self._run_or_fail(self._run_queue)

    def _dispatch(
        self, origin: Origin, gradients: Gradients, last: bool = False
    ) -> None:
        # A final direct run waits for nobody, so its last gradient for the root can
        # be kept a moment, and double as the report.
        final = self._runs_left == 1 and not self._has_gated_run
        if not final or origin.sender != self._root:
            super()._dispatch(origin, gradients)
            return
        earlier, self._held_back = self._held_back, (origin, gradients)
        if earlier is not None:
            super()._dispatch(*earlier)

    def _finish_run(self) -> None:
        if not self._count_run():
            return
        if self._held_back is not None:
            super()._dispatch(*self._held_back, last=True)
            self._unregister()
        elif self._unregister():
            notify(self._agent, self._root, Finished(*self._header[:2]))

    def _spread_failure(self, error: BaseException) -> None:
        self._events.put(None)
        if not isinstance(error, Aborted):
            report_failure(self._agent, self._header, error)

    def _next_event(self) -> Any:
        # No deadline: the root has one, and its abort or its death ends this wait.
        if self.failed:
            raise Aborted
        return take(self._events)


class RootPass(Pass):
    """The part of the worker that called `backward`, mostly on the calling thread."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._others = set(self._live) - {self._root}
        self._unfinished = set(self._others)
        self._error: BaseException | None = None
        self.thread = threading.current_thread()

    def run(self, roots: list[torch.Tensor]) -> None:
        try:
            if self.register():
                self._drive(roots)
        except BaseException as error:
            self.fail(error)
            if raised_by_handler(error) is not None:
                raise  # even if the pass had failed already
        if not self._unregister():
            # Another thread may be between marking the failure and handing it over.
            while self._error is None:
                take(self._events)
            try:
                raise self._error
            finally:
                self._error = None  # its traceback holds this frame

    def deliver(self, message: int, payload: Payload) -> None:
        if self._has_gated_run:
            super().deliver(message, payload)
        else:
            self._events.put((message, payload))  # the calling thread is free for it

    def on_finished(self, worker: int) -> None:
        self._unfinished.discard(worker)
        self._events.put(None)

    def _drive(self, roots: list[torch.Tensor]) -> None:
        if not self._plan.roots_are_gated:
            EngineRun(self).execute(roots, [], self._header.retain_graph)
            roots = []
        if self._has_gated_run:
            self._run_gated(roots)
        while self._runs_left or self._unfinished:
            if (event := self._next_event()) is not None:
                self._run_direct(*event)

    def _finish_run(self) -> None:
        if self._count_run():
            self._events.put(None)

    def _spread_failure(self, error: BaseException) -> None:
        if self._agent.stopped:
            # What the peers make of our goodbye can get here before our own reason.
            error = shutdown_error(self._agent)
        self._error = error
        self._events.put(None)
        for worker in self._others:
            notify(self._agent, worker, Abort(*self._header[:2]))

    def _next_event(self) -> Any:
        if self.failed:
            raise Aborted
        timeout = self._agent.options.rpc_timeout
        try:
            return take(self._events, timeout or None)
        except queue.Empty:
            waiting = set(self._unfinished) or {self._root}
            names = sorted(
                self._agent.directory.peer(worker).member.name for worker in waiting
            )
            raise RpcTimeoutError(
                f"The backward pass timed out after {timeout:g} s without news, "
                f"waiting for {', '.join(names)}"
            ) from None


def shutdown_error(agent: Agent) -> ShutdownError:
    return ShutdownError(f"{agent.me.name} shut down in a backward pass")


def report_failure(agent: Agent, header: PassHeader, error: BaseException) -> None:
    failed = Failed(header.context_id, header.pass_id, pack_error(error, str(agent.me)))
    notify(agent, header.pass_id[0], failed)
