"""Turns a call into a message, and its answer back into a value."""

import functools
import threading
import time
from collections.abc import Mapping
from typing import Any

from rpcbackends._group.peer import Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.frames import Kind
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import ActorGone, ExtensionHeaders, Id
from rpcbackends._runtime.calling.pending import PendingCall, PendingCalls
from rpcbackends._runtime.devices import DeviceMaps
from rpcbackends._runtime.extensions import CallSite, Extension
from rpcbackends._runtime.jobs import CancelScope, current_scope
from rpcbackends._runtime.requests import Request, new_tuple
from rpcbackends._scheduling.signals import interruptible
from rpcbackends._wire.buffers import pool
from rpcbackends._wire.values import Encoded, Payload
from rpcbackends.errors import RpcError, WorkerLostError

_NO_ARGUMENTS = Encoded((), pool.allocate)
_NOT_SENT = functools.partial(RpcError, "the call could not be sent")
_HELD_BACK = " before it was sent, as too much waited for that worker. It never started"

# A call's captured arguments, and the headers of the extensions that have joined it.
Captured = tuple[Encoded, ExtensionHeaders | None]


class _ActorSequence:
    """Numbers this worker's calls to one actor, which starts them in that order."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.next = 0


class Sender:
    """Works on the calling thread, in shielded code, in two steps.

    `capture` may wait, runs user code, and can fail with nobody the wiser. `send` does
    neither, and from then on the call ends through the table of pending calls.
    """

    def __init__(
        self,
        router: Router,
        pending: PendingCalls,
        extensions: Mapping[str, Extension],
        device_maps: DeviceMaps,
    ) -> None:
        self.device_maps = device_maps
        self._router = router
        self._pending = pending
        self._extensions = extensions
        # By the incarnation of the actor's worker, and then by the actor.
        self._sequences: dict[int, dict[Id, _ActorSequence]] = {}
        router.route(ActorGone, self._on_actor_gone)

    def capture(
        self,
        call: PendingCall,
        request: Request,
        blocking: bool = False,
        encoded: Encoded | None = None,
    ) -> Captured | None:
        """Copy the arguments, once the callee has room for them.

        Returns None, and sets the call's `failure`, if the call is not to be sent.
        """
        peer, parent = call.peer, current_scope()
        if parent and not parent.knows_of_cancel and call.kind is not Kind.REMOTE:
            call.parent = parent
            if parent.is_cancelled:
                call.failure, call.is_cancelled = parent.cancelled_error, True
                return None
        if (peer.is_behind or not peer.credits.is_left) and not self._hold_back(call):
            call.failure = call.timeout_error(_HELD_BACK)
            return None
        where = call.kind, peer.member, call.function, request.target, blocking
        site = new_tuple(CallSite, where)
        try:
            for key, extension in self._extensions.items():
                if (hook := extension.start_call(site)) is not None:
                    call.hooks = {**call.hooks, key: hook}
            encoded = encoded or request.encoded
            if not request.value and request.actor_ref is None:
                encoded = _NO_ARGUMENTS
            elif encoded is None:
                devices = self.device_maps.forward.get(peer.member.name)
                encoded = interruptible(Encoded, request.value, peer.allocate, devices)
            if not call.hooks:
                return encoded, None
            return encoded, {k: h.pack(encoded.tensors) for k, h in call.hooks.items()}
        except BaseException:
            call.finish_hooks()
            raise

    def send(
        self, call: PendingCall, request: Request, captured: Captured | None
    ) -> None:
        """Enter the call in the table, and send it. Its `on_end` must have been set."""
        if not self._pending.add(call) or captured is None:
            return
        try:
            if (actor := call.options.actor) is None:
                self._transmit(call, request, captured, request.options)
            else:
                self._transmit_in_sequence(call, request, captured, actor)
        except WorkerLostError:
            self._pending.fail(call.id, call.peer.lost_error)
        except BaseException:
            call.is_cancelled = True  # so it is not logged: the caller gets this error
            self._pending.fail(call.id, _NOT_SENT)
            raise
        if call.parent is not None:
            self._follow_parent(call, call.parent)

    def load(
        self, call: PendingCall, payload: Payload, headers: ExtensionHeaders | None
    ) -> Any:
        """Decode the call's result, or an item of its stream. It runs user code."""
        if not call.hooks and (scalar := payload.scalar()):
            return scalar[0]
        function, worker = call.function, call.peer.member.name
        device_map = self.device_maps.reverse.get(worker)
        if not call.hooks and device_map is None:
            return interruptible(payload.load_result, function, worker)
        tensors = payload.tensors(device_map)
        for key, hook in call.hooks.items():
            if headers and key in headers:
                hook.unpack(headers[key], tensors)
        return interruptible(payload.load_result, function, worker, tensors)

    def on_lost(self, peer: Peer) -> None:
        self._sequences.pop(peer.member.incarnation, None)

    def _hold_back(self, call: PendingCall) -> bool:
        """Wait until the callee can take more. Return False if the call times out."""
        restarts, worker = call.options.restarts_timeout, call.peer.member.incarnation
        while not call.peer.wait_until_callable(call.remaining()):
            # This wait is the tail of the actor's queue, so its progress counts here.
            if restarts and worker in self._pending.progress_times:
                call.restart_timeout(self._pending.progress_times.get(worker, 0))
            if not call.remaining():
                return False
        if restarts:
            call.restart_timeout(time.monotonic())
        return True

    def _transmit_in_sequence(
        self, call: PendingCall, request: Request, captured: Captured, actor: Id
    ) -> None:
        sequences = self._sequences.setdefault(call.peer.member.incarnation, {})
        sequence = sequences.get(actor) or sequences.setdefault(actor, _ActorSequence())
        # Only a call that is sent uses up a number, as a gap would stop all later ones.
        with sequence.lock:
            expires, streams, _, _, _, closes, restarts = call.options
            options = expires, streams, actor, sequence.next, None, closes, restarts
            self._transmit(call, request, captured, options)
            sequence.next += 1

    def _transmit(
        self, call: PendingCall, request: Request, captured: Captured, options: object
    ) -> None:
        peer, (encoded, headers) = call.peer, captured
        fields = call.id, call.function, request.layout, request.value_id, headers
        message = new_tuple(request.message, (*fields, call.seconds_allowed, options))
        body, small = self._router.pack(peer, message, encoded, request.actor_ref)
        buffers, call.is_small = encoded.buffers, small
        size = len(body) + sum(map(len, buffers)) if buffers else len(body)
        call.bytes_sent = size
        peer.send(call.kind, body, buffers, small)
        peer.credits.spend(size)

    def _follow_parent(self, call: PendingCall, parent: CancelScope) -> None:
        """Cancel the call if the job that made it is cancelled."""
        pending = self._pending
        cancel = functools.partial(pending.cancel, call.id, parent.cancelled_error)
        parent.when_cancelled(call.id, cancel)
        if call.id not in pending.table:
            parent.on_cancel.pop(call.id, None)

    def _on_actor_gone(self, sender: Member, news: ActorGone, _: Payload) -> None:
        self._sequences.get(sender.incarnation, {}).pop(news.actor, None)
