"""What a job does once its runner has given it a thread.

It decodes the arguments and calls the function. The result is sent at once, unless it
stands for one to come: a coroutine, a future, or the items of a stream.
"""

import contextlib
import contextvars
import functools
import inspect
import time
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from rpcbackends._cuda_sync import catch_up_streams
from rpcbackends._group.peer import TO_START, Myself
from rpcbackends._protocol.messages import Call, Layout, kind_of
from rpcbackends._runtime.extensions import CallSite, Extension, Interceptor
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.job_states import LOAD, PAUSE, START
from rpcbackends._runtime.jobs import (
    RETURNS_FUTURE,
    FutureResult,
    Job,
    Suspended,
    current_job,
)
from rpcbackends._runtime.modes import TaskModes
from rpcbackends._runtime.observers import Observers
from rpcbackends._runtime.serving.job_table import JobTable
from rpcbackends._runtime.serving.operators import recording
from rpcbackends._runtime.serving.producers import Producers
from rpcbackends._runtime.serving.replies import RemoteFailure
from rpcbackends._runtime.serving.tasks import await_coroutine, run_as_task
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.signals import shielded
from rpcbackends._torch import NativeFuture
from rpcbackends._wire.allowlist import Allowlist, refusal
from rpcbackends._wire.values import Payload
from rpcbackends.errors import SerializationError

_GENERATORS = {types.GeneratorType, types.AsyncGeneratorType}
_RREF_METHOD = Layout.RREF_METHOD


class Invoker:
    """Runs jobs, the same way for every runner. Each job that it is given is answered.

    `run` runs user code, on the runner's thread. `fetch` is for reader threads.
    """

    def __init__(
        self,
        jobs: JobTable,
        producers: Producers,
        observers: Observers,
        extensions: Mapping[str, Extension],
        allowlist: Allowlist | None,
        callbacks: Executor,
    ) -> None:
        self._jobs = jobs
        self._producers = producers
        self._observers = observers
        self._extensions = extensions
        self._allowlist = allowlist
        self._callbacks = callbacks

    def run(self, job: Job) -> None:
        jobs = self._jobs
        try:
            if not jobs.advance(job, LOAD):
                raise job.unwanted_error()
            current_job.set(job)
            result = self._intercepted_load_and_call(job)
            if type(result) is FutureResult:
                self._await_future(job, result.future)
            elif type(result) is not Suspended:
                jobs.succeed(job, result)
            elif job.is_stream:
                self._producers.run(job, result)
            else:
                run_as_task(jobs, job, result, functools.partial(await_coroutine, jobs))
        except BaseException as error:
            jobs.fail(job, error)

    # These two are made on first use, since extensions are made after the invoker.

    @functools.cached_property
    def _intercepted_load_and_call(self) -> Callable[[Job], Any]:
        around = [extension.around_call for extension in self._extensions.values()]
        return functools.reduce(_surround, filter(None, around), self._load_and_call)

    @functools.cached_property
    def _intercepted_call(self) -> Callable[[Job, Any], Any]:
        around = [extension.around_function for extension in self._extensions.values()]
        return functools.reduce(_surround, filter(None, around), self._call)

    def _load_and_call(self, job: Job) -> Any:
        payload, job.payload = job.payload, None
        assert payload is not None
        if self._allowlist is not None and not isinstance(job.peer, Myself):
            _check_function(self._allowlist, job)
        if job.request.headers is None:
            return self._intercepted_call(job, payload.load())
        tensors = self._attach_hooks(job, payload)
        with _all_of([hook.scope() for hook in job.hooks.values()]):
            return self._intercepted_call(job, payload.load(tensors))

    def _call(self, job: Job, value: Any) -> Any:
        if job.request.layout is not _RREF_METHOD:
            function, args, kwargs = job.runner.invocation(job, value)
        else:
            function, args, kwargs = self._call_method_of_rref, value, {}
        spans = self._observers.operator_spans
        call = function if spans is None else recording(spans, function)
        self._jobs.start(job)
        result = call(*args, **kwargs)
        if job.is_stream or type(result) is types.CoroutineType:
            context = contextvars.copy_context()
            return Suspended(result, context, TaskModes(), not _is_lazy(function))
        if type(result) in _GENERATORS and type(job.request) is Call:
            raise SerializationError(
                f"{job.function} returned a generator, which cannot be sent: read it "
                "with rpc.stream, or with the stream method of an actor's method"
            )
        return FutureResult(result) if hasattr(function, RETURNS_FUTURE) else result

    def _call_method_of_rref(
        self, rref: Any, name: str, kwargs: dict[str, Any] | None, /, *args: Any
    ) -> Any:
        outcome: Outcome = rref._handle.value
        outcome.wait()
        catch_up_streams(value := outcome.result())
        if self._allowlist is not None:
            self._allowlist.check_method(value, name)
        method = getattr(value, name)
        result = method(*args, **(kwargs or {}))
        return FutureResult(result) if hasattr(method, RETURNS_FUTURE) else result

    def _attach_hooks(self, job: Job, payload: Payload) -> list[torch.Tensor]:
        """Let the extensions that the caller named join the call."""
        headers = job.request.headers or {}
        site = CallSite(kind_of[type(job.request)], job.peer.member, job.function)
        for key, header in headers.items():
            if (extension := self._extensions.get(key)) is not None:
                job.hooks[key] = extension.serve_call(site, header)
        tensors = payload.tensors()
        for key, hook in job.hooks.items():
            hook.unpack(headers[key], tensors)
        return tensors

    # Functions that are marked `async_execution`

    def _await_future(self, job: Job, future: Any) -> None:
        if not isinstance(future, NativeFuture):
            raise TypeError(
                f"{job.function} is marked async_execution, so it must return a "
                f"torch.futures.Future, not {type(future).__name__}"
            )
        self._jobs.advance(job, PAUSE)
        job.when_cancelled(FutureResult, functools.partial(self._jobs.abandon, job))
        job.runner.release(job)  # an actor's later call may be what completes it
        answer = functools.partial(self._answer_from_future, job)
        if isinstance(future, Future):
            future.add_own_callback(answer)
        else:
            future.add_done_callback(answer)

    @shielded
    def _answer_from_future(self, job: Job, done: "torch.futures.Future[Any]") -> None:
        try:
            result = done.value()
        except BaseException as error:
            self._jobs.fail(job, error)
        else:
            self._jobs.succeed(job, result)

    # `to_here`

    def fetch(self, job: Job, value: Outcome) -> None:
        """Answer with an RRef's value, once it has been made and its caller has room.

        It uses the callback pool, as every thread of the other could be waiting for it.
        """
        self._jobs.advance(job, START)
        if not value.done:
            self._jobs.advance(job, PAUSE)
        submit = self._callbacks.submit
        value.when_done(functools.partial(submit, self._send_value_when_room, job))

    def _send_value_when_room(self, job: Job) -> None:
        if job.peer.has_room(TO_START):
            self._send_value(job)
        else:
            send = functools.partial(self._send_value, job)
            job.peer.park(self._callbacks.submit, send)

    def _send_value(self, job: Job) -> None:
        value, payload = job.value, job.payload
        assert value is not None and payload is not None
        if isinstance(value.failure, RemoteFailure):
            if not job.is_abandoned and not job.has_timed_out(time.monotonic()):
                value.failure.is_read = True
            self._jobs.fail_as_packed(job, value.failure.packed)
            return
        try:
            if job.request.headers is not None:
                self._attach_hooks(job, payload)
            result = value.result()
        except BaseException as error:
            self._jobs.fail(job, error)
        else:
            self._jobs.succeed(job, result)


def _is_lazy(function: Callable[..., Any]) -> bool:
    """Say whether calling it runs none of its body. Decorators are looked through."""
    function = inspect.unwrap(function)
    return (
        inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
        or inspect.isgeneratorfunction(function)
    )


def _check_function(allowlist: Allowlist, job: Job) -> None:
    if job.request.layout is Layout.WITH_FUNCTION:
        raise refusal(job.function)
    # A method is checked later, by the class of its object.
    if job.options.actor is None and job.request.layout is not _RREF_METHOD:
        allowlist.check_function(job.function)


def _surround(step: Callable[..., Any], interceptor: Interceptor) -> Callable[..., Any]:
    return functools.partial(interceptor, step)


def _all_of(scopes: list[AbstractContextManager[Any]]) -> AbstractContextManager[Any]:
    return scopes[0] if len(scopes) == 1 else _nested(scopes)


@contextlib.contextmanager
def _nested(scopes: list[AbstractContextManager[Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope)
        yield
