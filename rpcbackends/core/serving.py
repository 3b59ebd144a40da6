"""The callee's side: run each request once, and answer it."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rpcbackends.core.calls import ARGS, ARGS_AND_KWARGS, WITH_FUNCTION
from rpcbackends.core.extensions import CallHook, CallSite
from rpcbackends.errors import RpcError, WorkerLostError
from rpcbackends.mesh.peer import Peer
from rpcbackends.protocol.kinds import Kind
from rpcbackends.protocol.members import Member
from rpcbackends.scheduling.outcome import Outcome
from rpcbackends.wire.allowlist import refusal
from rpcbackends.wire.failures import pack_error, unpack_error
from rpcbackends.wire.names import resolve
from rpcbackends.wire.values import Encoded, Payload

if TYPE_CHECKING:
    from rpcbackends.core.agent import Agent

logger = logging.getLogger(__name__)

# torch's own marker, so that functions decorated by either work here.
RETURNS_FUTURE = "_wrapped_async_rpc_function"


class Deferred(NamedTuple):
    """A function returns this to have the future's value sent in its place."""

    future: Any


@dataclass(frozen=True)
class _RemoteFailure:
    """The failure of a `remote` function, kept as it will be sent."""

    packed: Sequence[Any]

    def __call__(self) -> BaseException:
        return unpack_error(self.packed)


class Job:
    __slots__ = (
        "call_id",
        "cell",
        "failed",
        "function",
        "kind",
        "layout",
        "notes",
        "hooks",
        "payload",
        "peer",
        "size",
        "started",
    )

    cell: Outcome  # that `remote` fills, or that `to_here` reads

    def __init__(
        self, kind: Kind, peer: Peer, fields: Sequence[Any], payload: Payload
    ) -> None:
        self.call_id, self.function, self.layout, _, self.notes = fields
        self.kind = kind
        self.peer = peer
        self.payload = payload
        self.size = payload.size
        self.failed = False
        self.hooks: dict[str, CallHook] = {}
        self.started = time.monotonic()


def _all_of(scopes: list[AbstractContextManager[Any]]) -> AbstractContextManager[Any]:
    return scopes[0] if len(scopes) == 1 else _nested(scopes)


@contextlib.contextmanager
def _nested(scopes: list[AbstractContextManager[Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope)
        yield


class Server:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.jobs: set[Job] = set()
        for kind in Kind.CALL, Kind.REMOTE, Kind.FETCH:
            agent.on_message(kind, functools.partial(self._on_request, kind))

    def _on_request(
        self, kind: Kind, sender: Member, fields: Sequence[Any], payload: Payload
    ) -> None:
        agent = self._agent
        job = Job(kind, agent.group.by_id[sender.incarnation], fields, payload)
        self.jobs.add(job)
        if kind is Kind.FETCH:
            self._take_up(job)
            job.cell = agent.references.cell(fields[3])
            # Not in the pool of user functions, which could all be waiting for this.
            job.cell.when_done(
                functools.partial(agent.callbacks.submit, self._fetch, job)
            )
            return
        if kind is Kind.REMOTE:
            job.cell = agent.references.announce(fields[3], sender)
        agent.workers.submit(self._run, job)

    def _take_up(self, job: Job) -> None:
        if amount := job.peer.credits.owe(job.size):
            with contextlib.suppress(WorkerLostError):
                self._agent.post_in_order(
                    job.peer.member.incarnation, Kind.CREDIT, amount
                )

    def _run(self, job: Job) -> None:
        agent = self._agent
        if not agent.serving:
            agent.started.wait()
            if agent.stopped:
                return
        self._take_up(job)
        try:
            result = self._invoke(job)
            if type(result) is Deferred:
                self._defer(job, result.future)
                return
        except BaseException as error:
            packed = pack_error(error, str(agent.me))
        else:
            self._succeed(job, result)
            return
        finally:
            if not torch.is_grad_enabled():  # the next function must not inherit that
                torch.set_grad_enabled(True)
        self._fail(job, packed)

    def _invoke(self, job: Job) -> Any:
        payload, allowlist = job.payload, self._agent.allowlist
        del job.payload
        if allowlist is not None and job.peer is not self._agent.group.myself:
            if job.layout == WITH_FUNCTION:
                raise refusal(job.function)
            allowlist.check_function(job.function)
        if job.notes is None:
            return self._apply(job, payload.load())
        tensors = self._board(job, payload)
        with _all_of([hook.scope() for hook in job.hooks.values()]):
            return self._apply(job, payload.load(tensors))

    def _apply(self, job: Job, value: Any) -> Any:
        if job.layout == ARGS:
            function = resolve(job.function)
            result = function(*value)
        elif job.layout == ARGS_AND_KWARGS:
            function = resolve(job.function)
            result = function(*value[0], **value[1])
        else:
            function, args, kwargs = value
            result = function(*args, **kwargs)
        return Deferred(result) if hasattr(function, RETURNS_FUTURE) else result

    def _board(self, job: Job, payload: Payload) -> list[torch.Tensor]:
        """Let the extensions that the caller named join the call."""
        site = CallSite(job.kind, job.peer.member, job.function)
        for key, note in job.notes.items():
            if (extension := self._agent.extensions.get(key)) is not None:
                job.hooks[key] = extension.serve_call(site, note)
        tensors = payload.tensors()
        for key, hook in job.hooks.items():
            hook.unpack(job.notes[key], tensors)
        return tensors

    def _defer(self, job: Job, future: Any) -> None:
        if not isinstance(future, torch._C.Future):
            raise TypeError(
                f"{job.function} is marked async_execution, so it must return a "
                f"torch.futures.Future, not {type(future).__name__}"
            )

        def finish(done: Any) -> None:
            try:
                result = done.value()
            except BaseException as error:
                self._fail(job, pack_error(error, str(self._agent.me)))
            else:
                self._succeed(job, result)

        future.add_done_callback(finish)

    def _fetch(self, job: Job) -> None:
        cell, payload = job.cell, job.payload
        del job.cell, job.payload
        try:
            if job.notes is not None:
                self._board(job, payload)
            if isinstance(cell.failure, _RemoteFailure):
                self._answer(job, Kind.ERROR, cell.failure.packed)
                return
            value = cell.result()
        except BaseException as error:
            self._fail(job, pack_error(error, str(self._agent.me)))
        else:
            self._succeed(job, value)

    def _succeed(self, job: Job, result: Any) -> None:
        if job.kind is Kind.REMOTE:
            job.cell.settle(result)
            del job.cell
            result = None
        self._send_result(job, result)

    def _fail(self, job: Job, packed: Sequence[Any]) -> None:
        job.failed = True
        logger.debug("%s failed: %s", job.function, packed[0])
        if job.kind is Kind.REMOTE:
            # The RRef exists all the same, and raises when it is read.
            job.cell.settle(failure=_RemoteFailure(packed))
            del job.cell
            self._send_result(job, None)
        else:
            self._answer(job, Kind.ERROR, packed)

    def _send_result(self, job: Job, result: Any) -> None:
        job.peer.wait_for_room()
        try:
            encoded, notes = Encoded(result, job.peer.allocate), None
            if job.hooks:
                hooks = job.hooks.items()
                notes = {key: p.pack(encoded.tensors) for key, p in hooks}
        except BaseException as error:
            self._answer(job, Kind.ERROR, pack_error(error, str(self._agent.me)))
        else:
            self._answer(job, Kind.RESULT, notes, encoded)

    def _answer(
        self, job: Job, kind: Kind, detail: Any, encoded: Encoded | None = None
    ) -> None:
        agent = self._agent
        # First, so that a caller who has its answer finds the callee done.
        self.jobs.discard(job)
        sent = 0
        try:
            try:
                sent = agent.send(job.peer, kind, (job.call_id, detail), encoded)
            except WorkerLostError:
                raise
            except (RpcError, TypeError, ValueError, OverflowError) as error:
                kind, packed = Kind.ERROR, pack_error(error, str(agent.me))
                sent = agent.send(job.peer, kind, (job.call_id, packed), None)
        except WorkerLostError:
            logger.debug("the caller of %s is gone", job.function)
        finally:
            agent.observers.call_ended(
                "incoming",
                job.peer.member,
                job.call_id,
                job.function,
                job.started,
                job.failed or kind is Kind.ERROR,
                sent,
                job.size,
            )
            for hook in job.hooks.values():
                hook.finish()
