"""The callee's side: run each request once, when its caller has room for the result."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from rpcbackends.core.extensions import CallSite, Extension
from rpcbackends.core.futures import Future
from rpcbackends.core.jobs import RETURNS_FUTURE, Deferred, Job
from rpcbackends.core.references import References
from rpcbackends.core.replies import RemoteFailure, Replies
from rpcbackends.core.requests import take_apart
from rpcbackends.mesh.directory import Directory
from rpcbackends.mesh.peer import TO_START
from rpcbackends.mesh.router import Router
from rpcbackends.protocol.members import Member
from rpcbackends.protocol.messages import (
    Call,
    Create,
    Credit,
    Fetch,
    Id,
    Layout,
    Request,
    checked,
    kind_of,
)
from rpcbackends.scheduling.executor import Executor
from rpcbackends.scheduling.signals import shielded
from rpcbackends.torch_adapter import NativeFuture
from rpcbackends.wire.allowlist import Allowlist, refusal
from rpcbackends.wire.values import Payload

# Is given a job and the step that it surrounds, and returns what that step would.
Interceptor = Callable[[Job, Callable[[], Any]], Any]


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
    def __init__(
        self,
        directory: Directory,
        router: Router,
        references: References,
        replies: Replies,
        extensions: dict[str, Extension],
        allowlist: Allowlist | None,
        workers: Executor,
        callbacks: Executor,
    ) -> None:
        self._directory = directory
        self._router = router
        self._references = references
        self._replies = replies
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

    def intercept_calls(self, interceptor: Interceptor) -> None:
        """Surround each served call, from the loading of its arguments on."""
        self._call_step = _around(self._call_step, interceptor)

    def intercept_functions(self, interceptor: Interceptor) -> None:
        """Surround each served function alone, within the scopes of its hooks."""
        self._function_step = _around(self._function_step, interceptor)

    def _on_credit(self, sender: Member, credit: Credit, payload: Payload) -> None:
        self._directory.by_id[sender.incarnation].credits.repay(credit.amount)

    def _new_job(self, sender: Member, request: Request, payload: Payload) -> Job:
        job = Job(self._directory.by_id[sender.incarnation], request, payload)
        self._replies.owe(job)
        return job

    def _on_call(self, sender: Member, request: Call, payload: Payload) -> None:
        self._workers.submit(self._start, self._new_job(sender, request, payload))

    def _on_create(self, sender: Member, request: Create, payload: Payload) -> None:
        value = self._references.announce(_value_id(request), sender)
        job = self._new_job(sender, request, payload)
        job.value = value
        self._workers.submit(self._run, job)  # its answer is tiny, so it needs no room

    def _on_fetch(self, sender: Member, request: Fetch, payload: Payload) -> None:
        value = self._references.value(_value_id(request))
        job = self._new_job(sender, request, payload)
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

    def _start(self, job: Job) -> None:
        if not job.peer.is_behind or job.peer.has_room(TO_START):
            self._run(job)
        else:
            job.peer.park(self._workers.submit, functools.partial(self._run, job))

    def _run(self, job: Job) -> None:
        try:
            self._take_up(job)
            result = self._call_step(job)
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
            if request.layout is not Layout.METHOD:  # the RRef checks its value's
                self._allowlist.check_function(request.function)
        if request.notes is None:
            return self._function_step(job, payload.load())
        tensors = self._attach_hooks(job, payload)
        with _all_of([hook.scope() for hook in job.hooks.values()]):
            return self._function_step(job, payload.load(tensors))

    def _apply(self, job: Job, value: Any) -> Any:
        function, args, kwargs = take_apart(job.request, value)
        result = function(*args, **kwargs)
        return Deferred(result) if hasattr(function, RETURNS_FUTURE) else result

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


def _value_id(request: Request) -> Id:
    return request.value_id or checked(request.value_id, Id)
