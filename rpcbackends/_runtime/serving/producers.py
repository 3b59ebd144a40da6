"""The callee's side of streams: runs a generator only while its reader keeps up."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterable, Callable, Iterable
from types import CoroutineType
from typing import Any

from rpcbackends._group.peer import TO_START, Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import WINDOW_BYTES, WINDOW_ITEMS, Item, Taken
from rpcbackends._runtime.jobs import Job, Suspended
from rpcbackends._runtime.loops import Loop, until_done
from rpcbackends._runtime.serving.replies import Replies
from rpcbackends._runtime.serving.tasks import run_as_task
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.waiting import OpenWork
from rpcbackends._wire.values import Encoded, Payload

_new_tuple = tuple.__new__
_END = object()

Submit = Callable[..., None]


class Producers:
    def __init__(
        self, router: Router, replies: Replies, callbacks: Executor, work: OpenWork
    ) -> None:
        self.router = router
        self.replies = replies
        self.callbacks = callbacks
        self.work = work
        self.open: dict[tuple[int, int], _Producer] = {}  # by reader and call
        router.route(Taken, self._on_taken)

    def start(
        self, job: Job, suspended: Suspended, submit: Submit, loop: Callable[[], Loop]
    ) -> None:
        body = suspended.body
        is_async = isinstance(body, AsyncIterable)
        if not (is_async or isinstance(body, Iterable)):
            if isinstance(body, CoroutineType):
                body.close()
            raise TypeError(
                f"{job.function} cannot be streamed, since it does not yield: it "
                f"returned {type(body).__name__}"
            )
        running = loop() if is_async else None
        producer = _Producer(self, job, suspended, submit)
        self.open[producer.key] = producer
        job.when_cancelled(producer, producer.on_cancelled)
        if job.peer.why_lost is not None:
            self.cancel(job)
        if running is None:
            producer.advance()
        else:
            run_as_task(
                running, job, suspended, producer.drain, producer.succeed, producer.fail
            )
        # Only a waiting reader holds up a shutdown: a stream may never be read.
        self.work.end(job)

    def cancel(self, job: Job) -> None:
        job.is_dropped = job.is_cancelled = True
        self.callbacks.submit(job.pass_on_cancel)

    def on_lost(self, peer: Peer) -> None:
        for producer in list(self.open.values()):
            if producer.job.peer is peer:
                self.cancel(producer.job)

    def close(self) -> None:
        for producer in list(self.open.values()):
            producer.job.is_cancelled = True
            producer.resume_if_due()

    def _on_taken(self, sender: Member, taken: Taken, payload: Payload) -> None:
        if producer := self.open.get((sender.incarnation, taken.call_id)):
            producer.taken = taken
            producer.resume_if_due()


class _Producer:
    def __init__(
        self, owner: Producers, job: Job, suspended: Suspended, submit: Submit
    ) -> None:
        self.job = job
        self.key = job.peer.member.incarnation, job.request.call_id
        self.taken = Taken(job.request.call_id, 0, 0)
        self._owner = owner
        self._body, self._context, self._modes = suspended
        self._submit = submit
        self._iterator: Any = None
        self._sent_bytes = 0
        self._paused: list[Callable[[], Any]] = []  # how to go on, while it is

    def advance(self) -> None:
        try:
            is_over = self._context.run(self._modes.run, self._produce)
        except BaseException as error:
            self.fail(error)
        else:
            if is_over:
                self.succeed(None)
            else:
                self._pause(functools.partial(self._submit, self.advance))

    def _produce(self) -> bool:
        """Send what the reader has room for, and say whether that was all."""
        job = self.job
        if self._iterator is None:
            self._iterator = iter(self._body)
        iterator = self._iterator
        with contextlib.ExitStack() as ending:
            ending.callback(getattr(iterator, "close", tuple))
            while not job.is_cancelled:
                if not (self._is_window_open() and job.peer.has_room(TO_START)):
                    ending.pop_all()
                    return False
                if (item := next(iterator, _END)) is _END:
                    return True
                self._send(item)
            raise job.cancelled_error()

    async def drain(self) -> None:
        job, iterator = self.job, aiter(self._body)
        try:
            while not job.is_cancelled:
                if not (self._is_window_open() and job.peer.has_room(TO_START)):
                    room = Outcome()
                    self._pause(room.settle)
                    await until_done(room)
                    continue
                if (item := await anext(iterator, _END)) is _END:
                    return
                self._send(item)
                if not job.items % WINDOW_ITEMS:
                    await asyncio.sleep(0)  # it may never await anything itself
            raise job.cancelled_error()
        finally:
            job.task, task = None, job.task  # its cleaning up is not to be cancelled
            if hasattr(iterator, "aclose"):
                await iterator.aclose()
            del task

    def _send(self, item: Any) -> None:
        job = self.job
        encoded, notes = Encoded(item, job.peer.allocate), None
        if job.hooks:
            notes = {key: hook.pack(encoded.tensors) for key, hook in job.hooks.items()}
        message = _new_tuple(Item, (self.key[1], job.items, notes))
        self._sent_bytes += self._owner.router.send(job.peer, message, encoded)
        job.items += 1

    def _is_window_open(self) -> bool:
        _, items, size = self.taken
        return (
            self.job.items - items < WINDOW_ITEMS
            and self._sent_bytes - size < WINDOW_BYTES
        )

    def _pause(self, resume: Callable[[], Any]) -> None:
        self._paused.append(resume)
        self.resume_if_due()

    def resume_if_due(self) -> None:
        job = self.job
        if not job.is_cancelled:
            if not (self._paused and self._is_window_open()):
                return
            if not job.peer.has_room(TO_START):
                job.peer.park(self._owner.callbacks.submit, self.resume_if_due)
                return
        try:
            resume = self._paused.pop()
        except IndexError:  # it is running
            return
        resume()

    def on_cancelled(self) -> None:
        owner = self._owner
        owner.work.add(self)  # a shutdown waits for the generator to clean up
        if self.key not in owner.open:
            owner.work.end(self)
        self.resume_if_due()

    def succeed(self, result: None) -> None:
        self._end(self._owner.replies.succeed, result)

    def fail(self, error: BaseException) -> None:
        self._end(self._owner.replies.fail, error)

    def _end(self, answer: Callable[[Job, Any], None], outcome: Any) -> None:
        self._body = self._iterator = None
        self._paused.clear()
        del self._owner.open[self.key]
        try:
            answer(self.job, outcome)
        finally:
            self._owner.work.end(self)
