"""Plugs autograd into an agent: its part in calls, and its own messages."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

import torch

from rpcbackends._cuda_sync import catch_up_streams, publish_streams
from rpcbackends._protocol.members import Member
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.extensions import CallHook, CallSite, Extension
from rpcbackends._scheduling.signals import shielded
from rpcbackends._wire.failures import unpack_error
from rpcbackends.autograd import ancestors, tapes
from rpcbackends.autograd.contexts import ContextTable, released_error
from rpcbackends.autograd.gradients import measure_unshared_gradients
from rpcbackends.autograd.graph import edges_of
from rpcbackends.autograd.messages import (
    Abort,
    AskForRelease,
    Failed,
    Finished,
    Gradient,
    PassHeader,
    Release,
)
from rpcbackends.autograd.passes import (
    Aborted,
    Payload,
    RootPass,
    WorkerPass,
    report_failure,
    shutdown_error,
)
from rpcbackends.autograd.scope import Within, current_context
from rpcbackends.autograd.state import Context, RunningPass

_FAILING_RANK = "_failing_rank"


class _CallLinker(CallHook):
    """Links the tensors of one call into a context. Both sides work alike."""

    def __init__(
        self, context: Context, peer: int, grad_mode: bool, repeated: bool
    ) -> None:
        self._context = context
        self._peer = peer
        self._grad_mode = grad_mode  # the caller's
        self._repeated = repeated  # a checkpoint will make the call again

    def pack(self, tensors: list[torch.Tensor]) -> Any:
        context = self._context
        linked = self._grad_mode and not context.released
        links = context.graph.send(tensors) if linked else None
        return context.id, context.opener, self._grad_mode, links, self._repeated

    def unpack(self, note: Any, tensors: list[torch.Tensor]) -> None:
        if note is not None and (links := note[3]) is not None:
            self._context.graph.receive(self._peer, links, tensors)

    def scope(self) -> AbstractContextManager[Any]:
        within = Within(self._context, None if self._grad_mode else False)
        return _without_draws(within) if self._repeated else within


@contextlib.contextmanager
def _without_draws(within: Within) -> Iterator[None]:
    with within, tapes.DrawRefuser().active():
        yield


class Autograd(Extension):
    """One worker's autograd: its contexts, and its part in every backward pass.

    Callers' and callees' threads link tensors into contexts. Reader threads deliver
    gradients and reports, and hand whatever can block or run user code to a pool.
    """

    key = "autograd"

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.contexts = ContextTable(agent)
        self._pass_numbers = itertools.count()
        # A separate pool, since the calls that wait for a pass can fill the agent's.
        pool = agent.new_executor("autograd", agent.options.num_worker_threads)
        self._submit = pool.submit
        agent.router.route(Release, self.contexts.on_release)
        agent.router.route(AskForRelease, self.contexts.on_ask_for_release)
        agent.router.route(Gradient, self._on_gradient)
        for report in Finished, Failed, Abort:
            agent.router.route(report, self._on_report)

    def start_call(self, site: CallSite) -> CallHook | None:
        context = current_context()
        if context is None or not context.add_callee(site.peer.incarnation):
            return None
        repeated = tapes.this_thread.mode is not None
        return _CallLinker(
            context, site.peer.incarnation, torch.is_grad_enabled(), repeated
        )

    def serve_call(self, site: CallSite, note: Any) -> CallHook:
        context_id, opener, grad_mode, _, repeated = note
        context = self.contexts.join(context_id, opener, site.peer.incarnation)
        if context is None:
            return CallHook()
        return _CallLinker(context, site.peer.incarnation, grad_mode, repeated)

    def bind(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_call_within, current_context(), callback)

    def on_member_lost(self, member: Member) -> None:
        for context in self.contexts.all():
            for running in context.running_passes():
                running.on_member_lost(member.incarnation)
        self.contexts.on_member_lost(member.incarnation)

    def on_graceful_shutdown(self) -> None:
        for context in self.contexts.all():
            for running in context.running_passes():
                if (
                    isinstance(running, RootPass)
                    and running.thread is threading.current_thread()
                ):
                    running.fail(shutdown_error(self.agent))

    def counters(self) -> dict[str, int]:
        return {"autograd_contexts": len(self.contexts.all())}

    def count_running_passes(self) -> int:
        return sum(len(context.passes) for context in self.contexts.all())

    def close(self) -> None:
        for context in self.contexts.all():
            self.contexts.release(context, shutdown_error(self.agent))

    @shielded
    def backward(
        self, context: Context, roots: list[torch.Tensor], retain_graph: bool
    ) -> None:
        measure_unshared_gradients()
        pass_id = self.agent.me.incarnation, next(self._pass_numbers)
        with context.graph.lock:
            component, live = context.graph.walk(edges_of(roots))
            header = PassHeader(context.id, pass_id, retain_graph, ancestors.pack(live))
            own = RootPass(self.agent, self._submit, context, header, component)
        own.run(roots)
        # The gradients were made both on this thread and on the pool's.
        publish_streams()
        catch_up_streams()

    def _on_gradient(
        self, sender: Member, gradient: Gradient, payload: Payload
    ) -> None:
        header, message, last = gradient
        if (observers := self.agent.observers).spans is not None:
            key = header.pass_id, message
            observers.gradients_moved(sender, self.agent.me, False, key)
        context = self.contexts.get(header.context_id)
        running = context.passes.get(header.pass_id) if context else None
        if running is not None:
            running.deliver(message, payload)
            if last and isinstance(running, RootPass):
                running.on_finished(sender.incarnation)
        elif header.pass_id[0] != self.agent.me.incarnation:
            self._submit(self._join_pass, header, message, payload)

    def _join_pass(self, header: PassHeader, message: int, payload: Payload) -> None:
        """Plan this worker's part in a pass, unless an earlier message just has."""
        try:
            measure_unshared_gradients()
            context = self.contexts.get(header.context_id)
            if context is None:
                raise released_error(header.context_id)
            with context.graph.lock:
                if (running := context.passes.get(header.pass_id)) is not None:
                    running.deliver(message, payload)
                    return
                part = WorkerPass(self.agent, self._submit, context, header)
                if not part.register():
                    return
        except Exception as error:
            report_failure(self.agent, header, error)
        else:
            part.start(message, payload)

    def _on_report(self, sender: Member, report: Any, payload: Payload) -> None:
        context_id, pass_id = report.context_id, report.pass_id
        context = self.contexts.get(context_id)
        if context is None:
            return
        with context.lock:
            running = context.passes.get(pass_id)
            if isinstance(report, Abort):
                context.aborted.add(pass_id)
        if running is None:
            return
        if isinstance(report, Finished):
            cast(RootPass, running).on_finished(sender.incarnation)
        elif isinstance(report, Abort):
            running.fail(Aborted())
        else:
            # Rebuilding an exception can run user code, which a reader must not.
            self._submit(_fail_with, running, report, sender)


def _fail_with(running: RunningPass, report: Failed, sender: Member) -> None:
    error = unpack_error(report.error)
    object.__setattr__(error, _FAILING_RANK, sender.rank)  # its class may be frozen
    running.fail(error)


def failing_rank(error: BaseException, default: int) -> int:
    """Return the rank of the worker on which a pass raised this, if it was another."""
    return vars(error).get(_FAILING_RANK, default)


def _call_within(
    context: Context | None, callback: Callable[..., Any], *args: Any
) -> Any:
    with Within(context):
        return callback(*args)


def current_autograd() -> Autograd:
    """Return the running agent's extension, or raise ShutdownError."""
    return cast(Autograd, current_agent().extensions[Autograd.key])
