"""One actor: its object, its queue of calls, and the threads that run them."""

import asyncio
import collections
import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

from rpcbackends._group.peer import TO_START, Peer
from rpcbackends._protocol.messages import Blueprint, Terms
from rpcbackends._runtime.jobs import Job, served
from rpcbackends._runtime.loops import LazyLoop, Loop, OwnThread
from rpcbackends._runtime.requests import arguments_of, method_of, take_apart
from rpcbackends._runtime.serving.replies import Replies
from rpcbackends._runtime.serving.server import Server
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import MakeError
from rpcbackends._scheduling.waiting import this_thread
from rpcbackends.errors import RpcError
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.observe.metrics import ActorMetrics

logger = RuntimeLogger(__name__)


class _Threads:
    """Unlike a pool's, they stay for life, and keep what a method does to them."""

    def __init__(self) -> None:
        self.started: list[threading.Thread] = []
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def grow_to(self, count: int) -> None:
        while len(self.started) < count:
            thread = threading.Thread(
                target=self._serve, name="rpcbackends-actor", daemon=True
            )
            thread.start()
            self.started.append(thread)

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        self._tasks.put((function, *args))

    def close(self) -> None:
        self._tasks.put(None)

    def _serve(self) -> None:
        this_thread.pool = OwnThread()
        while (task := self._tasks.get()) is not None:
            try:
                contextvars.Context().run(*task)
            except BaseException as error:
                logger.failure("a task of an actor failed", error)
            del task
        self.close()  # for the next thread


class _Line:
    """The calls of one caller that may not join the queue yet."""

    def __init__(self) -> None:
        self.turn = 0  # of the next to join it
        self.early: dict[int, Job] = {}
        self.stalled: list[Job] = []  # until the caller reads its results


def _terms(job: Job) -> Terms:
    return cast(Terms, job.request.terms)


class Mailbox:
    def __init__(self, server: Server, replies: Replies, callbacks: Executor) -> None:
        self.name = "an actor"  # until its constructor arrives
        self._server = server
        self._replies = replies
        self._callbacks = callbacks
        self._lock = threading.Lock()
        self._instance: Any = None
        self._blueprint = Blueprint(1, ())
        self._is_built = False
        self._why_ended: MakeError | None = None
        self._closing: Job | None = None  # while it waits for the calls that run
        self._lines: dict[Peer, _Line] = collections.defaultdict(_Line)
        self._queue: collections.deque[Job] = collections.deque()
        self._running: set[Job] = set()
        self._threaded: set[Job] = set()
        self._own_waits: dict[Job, tuple[Peer, int]] = {}
        self._ended = 0
        self._threads = _Threads()
        self._loop = LazyLoop("actor")

    @property
    def is_alive(self) -> bool:
        return self._why_ended is None

    def callers(self) -> list[Peer]:
        return list(self._lines)

    def metrics(self, number: str) -> ActorMetrics:
        lines = list(self._lines.values())
        queued = len(self._queue) + sum(len(x.early) + len(x.stalled) for x in lines)
        counts = len(self._running), queued, self._ended
        return ActorMetrics(number, self.name, self._blueprint.concurrency, *counts)

    # What arrives. Readers call these.

    def build(self, job: Job, blueprint: Blueprint) -> None:
        self.name, self._blueprint, job.host = job.function, blueprint, self
        with self._lock:
            self._start(job, on_loop=bool(blueprint.coroutines))

    def on_built(self, failure: MakeError | None) -> None:
        if failure is not None:
            self.end(functools.partial(_constructor_error, self.name, failure))
        with self._lock:
            self._is_built = True
            self._admit()

    def put(self, job: Job) -> None:
        with self._lock:
            line = self._lines[job.peer]
            line.early[_terms(job).turn] = job
            while (due := line.early.pop(line.turn, None)) is not None:
                line.turn += 1
                self._queue.append(due)
            self._admit()
            if job.host is None and self._why_ended is None:
                self._replies.defer(job)  # what is ahead of it may never end

    def on_lost(self, peer: Peer) -> None:
        """Refuse the calls that follow one that will now never arrive."""
        with self._lock:
            if (line := self._lines.pop(peer, None)) is not None:
                for job in [*line.stalled, *line.early.values()]:
                    self._refuse(job, peer.lost_error)
                line.stalled.clear()

    def end(self, why: MakeError) -> list[threading.Thread]:
        """Let go of the object, on its own thread. Returns the threads that end."""
        with self._lock:
            self._why_ended = self._why_ended or why
            self._admit()
            if self._blueprint.coroutines and self._loop.started:
                self._loop.started.submit(self._let_go)
            else:
                self._threads.submit(self._let_go)
            self._threads.close()
        return [*self._threads.started, *self._loop.close()]

    def _let_go(self) -> None:
        self._instance = None

    # These need the lock held.

    def _admit(self) -> None:
        waiting, running = self._queue, self._running
        while waiting and self._why_ended is not None:
            self._refuse(waiting.popleft(), self._why_ended)
        concurrency, coroutines = self._blueprint
        while waiting and self._is_built and len(running) < concurrency:
            job = waiting.popleft()
            line = self._lines.get(job.peer)
            if line is not None and (line.stalled or not job.peer.has_room(TO_START)):
                self._stall(line, job)
            elif _terms(job).closes and not job.is_dropped:
                self._begin_closing(job)
            else:
                self._start(job, bool(coroutines) and self._is_for_loop(job.function))
        if self._closing is not None and not running:
            job, self._closing = self._closing, None
            self._start(job, on_loop=bool(coroutines))

    def _is_for_loop(self, function: str) -> bool:
        concurrency, coroutines = self._blueprint
        return concurrency == 1 or method_of(function) in coroutines

    def _start(self, job: Job, on_loop: bool) -> None:
        self._replies.take_back(job)
        try:
            if on_loop:
                submit = self._loop.get().submit
            else:
                submit = self._threads.submit
                self._threads.grow_to(len(self._threaded) + 1)
                self._threaded.add(job)
        except (RuntimeError, OSError, MemoryError) as error:
            why = f"{self.name} could not start a thread: {error}"
            self._refuse(job, functools.partial(RpcError, why))
        else:
            job.host = self
            self._running.add(job)
            submit(self._server.run, job)

    def _stall(self, line: _Line, job: Job) -> None:
        line.stalled.append(job)
        if len(line.stalled) == 1:
            job.peer.park(self._callbacks.submit, lambda: self._unstall(line))

    def _begin_closing(self, job: Job) -> None:
        self._why_ended = functools.partial(
            RpcError, f"the actor {self.name} was closed by {job.peer.member.name}"
        )
        self._closing = job
        for running in self._running:
            if _terms(running).streams:
                self._server.cancel(running)
        while self._queue:
            self._refuse(self._queue.popleft(), self._why_ended)

    def _refuse(self, job: Job, why: MakeError) -> None:
        # To close what has ended is no mistake.
        reason = None if _terms(job).closes else why
        self._callbacks.submit(self._server.refuse, job, reason)

    def _unstall(self, line: _Line) -> None:
        with self._lock:
            self._queue.extendleft(reversed(line.stalled))
            line.stalled.clear()
            self._admit()

    # What its jobs ask.

    def take_apart(self, job: Job, value: Any) -> tuple[Any, Any, Any]:
        terms = _terms(job)
        if terms.blueprint is not None:
            return self._construct, take_apart(job.request, value), {}
        if terms.closes:
            return getattr(self._instance, "close", lambda: None), (), {}
        name = method_of(job.function)
        if (allowlist := self._server.allowlist_for(job)) is not None:
            allowlist.check_method(self._instance, name)
        if not callable(method := getattr(self._instance, name)):
            raise TypeError(
                f"{job.function} is not a method, and a handle cannot read attributes: "
                "give the actor a method that returns it"
            )
        return method, *arguments_of(job.request, value)

    def _construct(self, kind: Any, args: Any, kwargs: Any) -> None:
        self._instance = kind(*args, **kwargs)

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        """Resume a generator on the kind of thread that began it."""
        runner = self._threads if self._threads.started else self._loop.get()
        runner.submit(function, *args)

    def loop(self) -> Loop:
        return self._loop.get()

    def release(self, job: Job) -> None:
        with self._lock:
            if job not in self._running:
                return
            self._running.remove(job)
            self._threaded.discard(job)
            self._ended += _terms(job).blueprint is None
            self._admit()
        if _terms(job).closes and self._why_ended is not None:
            self.end(self._why_ended)

    @contextlib.contextmanager
    def awaiting(
        self, call: tuple[Peer, int], cancel: Callable[[], Any], blocks: bool
    ) -> Iterator[None]:
        """Surround a wait for a call to this actor. Raise if it could never start."""
        job, awaited = served.get(), self._replies.unanswered.get(call)
        if job not in self._running or awaited is None or job is None:
            yield
            return
        loop = self._loop.started
        holds_loop = blocks and loop and loop.thread is threading.current_thread()
        if holds_loop and self._is_for_loop(awaited.function):
            problem = "the wait blocks the event loop that would run it: use await"
        elif not blocks and asyncio.current_task() is not job.task:
            yield  # a task in the background, which its method may well outrun
            return
        elif self._is_last_to_wait(job, call):
            problem = (
                f"the actor has concurrency={self._blueprint.concurrency}, and waits "
                "for itself: call the method on self, or raise its concurrency"
            )
        else:
            try:
                yield
            finally:
                self._own_waits.pop(job, None)
            return
        self._own_waits.pop(job, None)
        cancel()
        raise RpcError(
            f"deadlock: {job.function} waits for {awaited.function} of the same "
            f"actor, which could never start, since {problem}"
        )

    def _is_last_to_wait(self, job: Job, call: tuple[Peer, int]) -> bool:
        unanswered = self._replies.unanswered
        with self._lock:
            self._own_waits[job] = call
            awaited = [unanswered.get(key) for key in list(self._own_waits.values())]
            # One that has run and left its slot awaits only a future.
            stuck = [x for x in awaited if x and (x.host is None or x in self._running)]
            return len(stuck) >= self._blueprint.concurrency


def _constructor_error(name: str, failure: MakeError) -> BaseException:
    error = failure()
    error.add_note(f"The actor does not exist: the constructor of {name} failed.")
    return error
