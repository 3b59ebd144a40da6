"""The life of a context: opened on one worker, joined by others, released on all.

A release travels the way that the calls did: each worker passes it to those that it
called. It can overtake a call, so it also says which of the opener's contexts are
closed, and a late call does not bring one back. A worker whose caller dies asks the
opener to send it the release instead. The opener's death releases everything.
"""

import contextlib
import threading
import time
from typing import Any

from rpcbackends._protocol.members import Member
from rpcbackends._runtime.agent import Agent
from rpcbackends._scheduling.signals import shielded
from rpcbackends.autograd.messages import AskForRelease, ClosedContexts, Release
from rpcbackends.autograd.scope import active_context, current_context
from rpcbackends.autograd.state import Context
from rpcbackends.errors import ShutdownError, WorkerLostError

RANK_SHIFT = 48  # as in torch, an id holds the opener's rank above a serial number
# A loop of short contexts should not pay for a message each time round, so
# releases that follow another this closely wait, and go together.
_RELEASE_INTERVAL = 0.01


class ContextTable:
    """The contexts that are alive on this worker. Any thread may use it."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._contexts: dict[int, Context] = {}
        self._opened_here: set[int] = set()
        self._closed: dict[int, ClosedContexts] = {}  # by opener
        self._unsent: dict[tuple[int, int], list[int]] = {}  # by worker and opener
        self._next_sending = 0.0
        # A worker that takes over a rank must not reuse its predecessor's ids.
        serial = agent.me.incarnation % (1 << RANK_SHIFT - 1)
        self._next_id = agent.me.rank << RANK_SHIFT | serial

    @shielded
    def all(self) -> list[Context]:
        with self._lock:
            return list(self._contexts.values())

    def get(self, context_id: int) -> Context | None:
        return self._contexts.get(context_id)

    def find(self, context_id: int) -> Context:
        if not isinstance(context_id, int):
            raise TypeError(f"context_id must be an int, not {context_id!r:.80}")
        context = self.get(context_id)
        if context is None:
            if self._agent.stopped:  # by another thread, or a signal's handler
                raise self._agent.shutdown_error()
            raise RuntimeError(
                f"Could not find autograd context with id: {context_id}. It has been "
                f"released, or no call has brought it to {self._agent.me.name}"
            )
        return context

    @shielded
    def open(self) -> Context:
        """Start a context, and make it this thread's current one."""
        if (outer := current_context()) is not None:
            raise RuntimeError(
                f"Already have an autograd context id for this thread ({outer.id}): "
                "contexts do not nest, and a callee runs in that of its caller"
            )
        me = self._agent.me.incarnation
        with self._lock:
            context = Context(self._next_id, me, me)
            self._next_id += 1
            self._contexts[context.id] = context
            self._opened_here.add(context.id)
        active_context.set(context)
        return context

    def join(self, context_id: int, opener: int, caller: int) -> Context | None:
        """Return the context that a call names, or None if the call came too late."""
        with self._lock:
            context = self._contexts.get(context_id)
            if context is not None or self._closed_by(opener).covers(context_id):
                return context
            context = self._contexts[context_id] = Context(context_id, opener, caller)
        # Looking after the entry is made leaves no moment at which a loss is missed.
        for worker in {opener, caller}:
            if not self._agent.directory.is_alive(worker):
                self._on_loss(context, worker)
        return None if context.released else context

    @shielded
    def release(self, context: Context, reason: Exception | None = None) -> None:
        """Drop a context here and on those we called. Its passes fail with `reason`."""
        if active_context.get() is context:
            active_context.set(None)
        with self._lock:
            if self._contexts.pop(context.id, None) is None:
                return
            self._opened_here.discard(context.id)
        with context.lock:
            context.released = True
        for callback in context.on_release:
            callback()
        for running in context.running_passes():
            running.fail(reason or released_error(context.id))
        callees = context.callees - {self._agent.me.incarnation, context.opener}
        self._send_releases(callees, context.id, context.opener)

    def on_ask_for_release(
        self, sender: Member, request: AskForRelease, payload: Any
    ) -> None:
        context = self.get(request.context_id)
        if context is None or not context.add_callee(sender.incarnation):
            self._send_releases(
                {sender.incarnation}, request.context_id, request.opener
            )

    def on_release(self, sender: Member, release: Release, payload: Any) -> None:
        with self._lock:
            known = self._closed_by(release.opener)
            self._closed[release.opener] = max(
                known, release.closed, key=ClosedContexts.age
            )
        for context in filter(None, map(self.get, release.context_ids)):
            self.release(context)

    def on_member_lost(self, worker: int) -> None:
        with self._lock:
            self._closed.pop(worker, None)
        for context in self.all():
            self._on_loss(context, worker)

    def _on_loss(self, context: Context, lost: int) -> None:
        """Make sure that a context is still released, though a worker is gone."""
        if lost == context.opener:
            self.release(context, self._agent.directory.lost_error(lost))
        elif lost == context.caller:
            notify(
                self._agent, context.opener, AskForRelease(context.opener, context.id)
            )

    def _closed_by(self, opener: int) -> ClosedContexts:
        if opener == self._agent.me.incarnation:
            return ClosedContexts(self._next_id, tuple(self._opened_here))
        return self._closed.get(opener, ClosedContexts())

    def _send_releases(self, workers: set[int], context_id: int, opener: int) -> None:
        with self._lock:
            already_due = bool(self._unsent)
            for worker in workers:
                self._unsent.setdefault((worker, opener), []).append(context_id)
            delay = self._next_sending - time.monotonic()
        if already_due or not workers:
            return
        if delay > 0:
            self._agent.timers.call_later(delay, self._flush_releases)
        else:
            self._flush_releases()

    def _flush_releases(self) -> None:
        with self._lock:
            unsent, self._unsent = self._unsent, {}
            self._next_sending = time.monotonic() + _RELEASE_INTERVAL
            closed = {opener: self._closed_by(opener) for _, opener in unsent}
        for (worker, opener), context_ids in unsent.items():
            notify(self._agent, worker, Release(opener, context_ids, closed[opener]))


def released_error(context_id: int) -> RuntimeError:
    return RuntimeError(
        f"Autograd context {context_id} was released during its backward pass"
    )


def notify(agent: Agent, worker: int, message: Any) -> None:
    """Post a message, or drop it if its receiver is lost or RPC has shut down."""
    with contextlib.suppress(WorkerLostError, ShutdownError):
        agent.router.post(worker, message)
