"""Serves calls as torch does: what it prints, what it raises, and what it measures."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from rpcbackends._protocol.messages import Layout
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.extensions import Extension
from rpcbackends._runtime.jobs import FutureResult, Job
from rpcbackends._torch import NativeFuture
from rpcbackends._warnings import as_torch
from rpcbackends._wire.names import resolve
from rpcbackends.compat import profiler, rref
from rpcbackends.compat.agent import gil_probe
from rpcbackends.compat.futures import raising_runtime_errors
from rpcbackends.compat.torchscript import builtin_name
from rpcbackends.errors import SerializationError
from rpcbackends.observe.tracebacks import format_error, summarize


class TorchServing(Extension):
    key = "torch"

    def __init__(self, agent: Agent) -> None:
        self._me = agent.me
        self.around_call = self._fail_as_torch_would
        self.around_function = _profile_for_the_server
        self.make_rref = rref.wrap_handle
        as_torch.set()

    def close(self) -> None:
        as_torch.clear()

    def bind(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(raising_runtime_errors, callback)

    def _fail_as_torch_would(self, serve: Callable[[Job], Any], job: Job) -> Any:
        if gil_probe.enabled:
            gil_probe.sample()
        try:
            result = serve(job)
        except Exception as error:
            # Programs that never read a result count on this to show its failure.
            print(f"On {self._me}:\n{format_error(error)}\n", file=sys.stderr)
            _raise_as_torch_would(error, job)
            raise
        if type(result) is FutureResult and not isinstance(result.future, NativeFuture):
            raise RuntimeError(
                "Functions decorated with @rpc.async_function must return a "
                f"torch.futures.Future object, but {job.function} returned "
                f"{type(result.future).__name__}"
            )
        return result


def _profile_for_the_server(run: Callable[..., Any], job: Job, value: Any) -> Any:
    watching = profiler.server_profiles[-1:]
    # A call that its caller profiles is being recorded already.
    if not watching or profiler.KEY in job.hooks:
        return run(job, value)
    with profiler.recording(watching[0].settings):
        return run(job, value)


def _raise_as_torch_would(error: Exception, job: Job) -> None:
    """Raise a RuntimeError where torch has one, since that is what programs catch."""
    summary = summarize(error)
    if isinstance(error, SerializationError):
        if isinstance(error.__cause__, AttributeError):
            raise SerializationError(
                f"{error}. The RPC pickler does not serialize the code of a function "
                "or class that can be imported"
            ) from error
        return
    if isinstance(error, RuntimeError):
        return
    is_named = job.request.layout in (Layout.ARGS, Layout.ARGS_AND_KWARGS)
    function = resolve(job.function) if is_named else None
    if isinstance(function, torch.jit.ScriptFunction):
        raise RuntimeError(summary) from error
    if isinstance(error, TypeError) and builtin_name(function):
        raise RuntimeError(
            "Overloaded torch operator invoked from Python failed to match any "
            f"schema: {error}"
        ) from error
    try:
        type(error)(summary)
    except Exception:
        raise RuntimeError(
            "an exception's class cannot be built from a message. Original exception "
            f"on remote side was {summary}"
        ) from error
