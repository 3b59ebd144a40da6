"""The callee's side: run each request once, when its caller has room for the result."""

import contextlib
import contextvars
import functools
import time
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from rpcbackends._group.directory import Directory
from rpcbackends._group.peer import TO_START, Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import (
    Call,
    Cancel,
    Create,
    Credit,
    Fetch,
    Id,
    Layout,
    Overtaken,
    Request,
    Terms,
    checked,
    kind_of,
)
from rpcbackends._runtime.extensions import CallSite, Extension
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.jobs import RETURNS_FUTURE, Deferred, Job, Suspended, served
from rpcbackends._runtime.loops import LazyLoop
from rpcbackends._runtime.modes import OwnModes
from rpcbackends._runtime.observers import Observers
from rpcbackends._runtime.references import References
from rpcbackends._runtime.requests import take_apart
from rpcbackends._runtime.serving.operators import recording
from rpcbackends._runtime.serving.producers import Producers
from rpcbackends._runtime.serving.replies import RemoteFailure, Replies
from rpcbackends._runtime.serving.tasks import run_as_task
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import MakeError
from rpcbackends._scheduling.signals import shielded
from rpcbackends._torch import NativeFuture
from rpcbackends._wire.allowlist import Allowlist, refusal
from rpcbackends._wire.values import Payload
from rpcbackends.errors import RpcCancelledError, RpcTimeoutError, SerializationError

# Is given a job and the step that it surrounds, and returns what that step would.
Interceptor = Callable[[Job, Callable[[], Any]], Any]

_GENERATORS = {types.GeneratorType, types.AsyncGeneratorType}


def _all_of(scopes: list[AbstractContextManager[Any]]) -> AbstractContextManager[Any]:
    return scopes[0] if len(scopes) == 1 else _nested(scopes)


@contextlib.contextmanager
def _nested(scopes: list[AbstractContextManager[Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope)
        yield


def _around(step: Callable[..., Any], interceptor: Interceptor) -> Callable[..., Any]:
    return lambda job, *args: interceptor(job, functools.partial(step, job, *args))


class Server:
    to_actor: Callable[[Job, Id, Terms], None]  # the actors need us, so they set it

    def __init__(
        self,
        directory: Directory,
        router: Router,
        references: References,
        replies: Replies,
        producers: Producers,
        loop: LazyLoop,
        observers: Observers,
        extensions: dict[str, Extension],
        allowlist: Allowlist | None,
        workers: Executor,
        callbacks: Executor,
    ) -> None:
        self._peers = directory.by_id
        self._router = router
        self._references = references
        self._replies = replies
        self._producers = producers
        self._loop = loop
        self._observers = observers
        self._early_cancels: set[tuple[Peer, int]] = set()
        self._extensions = extensions
        self._allowlist = allowlist
        self._workers = workers
        self._callbacks = callbacks
        self._call_step: Callable[[Job], Any] = self._invoke
        self._function_step: Callable[[Job, Any], Any] = self._apply
        router.route(Call, self._on_call)
        router.route(Create, self._on_create)
        router.route(Fetch, self._on_fetch)
        router.route(Credit, self._on_credit)
        router.route(Cancel, self._on_cancel)
        router.route(Overtaken, self._on_overtaken)

    def intercept_calls(self, interceptor: Interceptor) -> None:
        """Surround each served call, from the loading of its arguments on."""
        self._call_step = _around(self._call_step, interceptor)

    def intercept_functions(self, interceptor: Interceptor) -> None:
        """Surround each served function alone, within the scopes of its hooks."""
        self._function_step = _around(self._function_step, interceptor)

    def allowlist_for(self, job: Job) -> Allowlist | None:
        return None if job.peer is self._router.myself else self._allowlist

    def cancel(self, job: Job) -> None:
        self._producers.cancel(job)

    def refuse(self, job: Job, why: MakeError | None) -> None:
        """Answer a job without running it."""
        self._take_up(job)
        del job.payload
        if why is None:
            self._replies.succeed(job, None)
        else:
            self._replies.fail(job, why())

    def on_lost(self, peer: Peer) -> None:
        self._producers.on_lost(peer)
        for key in list(self._early_cancels):
            if key[0] is peer:
                self._early_cancels.discard(key)

    def _on_cancel(self, sender: Member, cancel: Cancel, payload: Payload) -> None:
        key = self._peers[sender.incarnation], cancel.call_id
        if (job := self._replies.unanswered.get(key)) is not None:
            job.is_dropped = True
            if not cancel.only_if_queued:
                self.cancel(job)
        # The two lanes come in either order, so whichever is second clears the mark.
        if cancel.may_be_early:
            self._toggle_early_cancel(key)

    def _on_overtaken(self, sender: Member, end: Overtaken, payload: Payload) -> None:
        peer = self._peers[sender.incarnation]
        self._toggle_early_cancel((peer, end.call_id))

    def _toggle_early_cancel(self, key: tuple[Peer, int]) -> None:
        self._early_cancels.symmetric_difference_update((key,))

    def _on_credit(self, sender: Member, credit: Credit, payload: Payload) -> None:
        self._peers[sender.incarnation].credits.repay(credit.amount)

    def _on_call(self, sender: Member, request: Call, payload: Payload) -> None:
        job = self._replies.owe(self._peers[sender.incarnation], request, payload)
        if self._early_cancels and (job.peer, request.call_id) in self._early_cancels:
            job.is_dropped = True
        if (terms := request.terms) is None or terms.actor is None:
            self._workers.submit(self.run, job, True)
        else:
            self.to_actor(job, terms.actor, terms)

    def _on_create(self, sender: Member, request: Create, payload: Payload) -> None:
        value = self._references.announce(_value_id(request), sender)
        job = self._replies.owe(self._peers[sender.incarnation], request, payload)
        job.value = value
        if request.terms is not None and request.terms.blueprint is not None:
            self.to_actor(job, _value_id(request), request.terms)
        else:
            self._workers.submit(self.run, job)  # its answer is tiny, and needs no room

    def _on_fetch(self, sender: Member, request: Fetch, payload: Payload) -> None:
        value = self._references.value(_value_id(request))
        job = self._replies.owe(self._peers[sender.incarnation], request, payload)
        job.value = value
        self._take_up(job)
        if not value.done:
            self._replies.defer(job)
        # Not in the pool of user functions, which could all be waiting for this.
        value.when_done(
            functools.partial(self._callbacks.submit, self._start_fetch, job)
        )

    def _take_up(self, job: Job) -> None:
        if amount := job.peer.credits.owe(job.size):
            self._router.tell(job.peer.member.incarnation, Credit(amount))

    def run(self, job: Job, needs_room: bool = False) -> None:
        if needs_room and job.peer.is_behind and not job.peer.has_room(TO_START):
            job.peer.park(self._workers.submit, functools.partial(self.run, job))
            return
        try:
            self._take_up(job)
            if job.is_dropped or job.request.terms is not None:
                _check_wanted(job)
            served.set(job)
            result = self._call_step(job)
            if type(result) is Suspended:
                self._resume(job, result)
                return
            if type(result) is Deferred:
                self._defer(job, result.future)
                return
        except BaseException as error:
            self._replies.fail(job, error)
        else:
            self._replies.succeed(job, result)

    def _invoke(self, job: Job) -> Any:
        payload, request = job.payload, job.request
        del job.payload
        if self._allowlist is not None and job.peer is not self._router.myself:
            if request.layout is Layout.WITH_FUNCTION:
                raise refusal(request.function)
            if not _is_method(job):  # which is checked by the class of its object
                self._allowlist.check_function(request.function)
        if request.notes is None:
            return self._function_step(job, payload.load())
        tensors = self._attach_hooks(job, payload)
        with _all_of([hook.scope() for hook in job.hooks.values()]):
            return self._function_step(job, payload.load(tensors))

    def _apply(self, job: Job, value: Any) -> Any:
        if job.host is None:
            function, args, kwargs = take_apart(job.request, value)
        else:
            function, args, kwargs = job.host.take_apart(job, value)
        if (spans := self._observers.operator_spans) is not None:
            function = recording(spans, function)
        result = function(*args, **kwargs)
        terms = job.request.terms
        if type(result) is types.CoroutineType or (terms is not None and terms.streams):
            return Suspended(result, contextvars.copy_context(), OwnModes())
        if type(result) in _GENERATORS and type(job.request) is Call:
            raise SerializationError(
                f"{job.function} returned a generator, which cannot be sent: read it "
                "with rpc.stream, or with the stream method of an actor's method"
            )
        return Deferred(result) if hasattr(function, RETURNS_FUTURE) else result

    def _resume(self, job: Job, suspended: Suspended) -> None:
        host, replies = job.host, self._replies
        loop = self._loop.get if host is None else host.loop
        if _streams(job):
            submit = self._workers.submit if host is None else host.submit
            self._producers.start(job, suspended, submit, loop)
            return
        running = loop()
        replies.defer(job)
        succeed = functools.partial(replies.succeed, job)
        fail = functools.partial(replies.fail, job)
        run_as_task(running, job, suspended, lambda: suspended.body, succeed, fail)

    def _attach_hooks(self, job: Job, payload: Payload) -> list[torch.Tensor]:
        """Let the extensions that the caller named join the call."""
        notes = job.request.notes or {}
        site = CallSite(kind_of[type(job.request)], job.peer.member, job.function)
        for key, note in notes.items():
            if (extension := self._extensions.get(key)) is not None:
                job.hooks[key] = extension.serve_call(site, note)
        tensors = payload.tensors()
        for key, hook in job.hooks.items():
            hook.unpack(notes[key], tensors)
        return tensors

    def _defer(self, job: Job, future: Any) -> None:
        if not isinstance(future, NativeFuture):
            raise TypeError(
                f"{job.function} is marked async_execution, so it must return a "
                f"torch.futures.Future, not {type(future).__name__}"
            )
        self._replies.defer(job)
        if job.host is not None:
            job.host.release(job)  # a later call may be what completes the future
        finish = functools.partial(self._finish_deferred, job)
        if isinstance(future, Future):
            future.add_own_callback(finish)
        else:
            future.add_done_callback(finish)

    @shielded
    def _finish_deferred(self, job: Job, done: Any) -> None:
        try:
            result = done.value()
        except BaseException as error:
            self._replies.fail(job, error)
        else:
            self._replies.succeed(job, result)

    def _start_fetch(self, job: Job) -> None:
        if job.peer.has_room(TO_START):
            self._fetch(job)
        else:
            job.peer.park(self._callbacks.submit, functools.partial(self._fetch, job))

    def _fetch(self, job: Job) -> None:
        value, payload = job.value, job.payload
        del job.value, job.payload
        if isinstance(value.failure, RemoteFailure):
            value.failure.is_read = True
            self._replies.fail_as_packed(job, value.failure.packed)
            return
        try:
            if job.request.notes is not None:
                self._attach_hooks(job, payload)
            result = value.result()
        except BaseException as error:
            self._replies.fail(job, error)
        else:
            self._replies.succeed(job, result)


def _is_method(job: Job) -> bool:
    if job.host is None or (terms := job.request.terms) is None:
        return job.request.layout is Layout.METHOD
    return terms.blueprint is None


def _streams(job: Job) -> bool:
    return (terms := job.request.terms) is not None and terms.streams


def _check_wanted(job: Job) -> None:
    terms, timeout = job.request.terms, job.request.timeout
    if job.is_dropped:
        raise RpcCancelledError(f"{job.function} was dropped before it started")
    # A stream's timeout runs only while its reader waits.
    expires = terms is not None and terms.expires and not terms.streams
    if expires and timeout and time.monotonic() - job.started > timeout:
        raise RpcTimeoutError(
            f"RPC ran for more than set timeout ({timeout:g} s): {job.function} "
            "timed out before it started"
        )


def _value_id(request: Request) -> Id:
    return request.value_id or checked(request.value_id, Id)
