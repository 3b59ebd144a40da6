"""One actor: its object, its queue of calls, and the threads that run them.

An actor has `concurrency` slots. A job takes one when it is dispatched to a thread, and
keeps it until its result has been encoded, so that no later call can change that. Only
an `async_execution` method gives its slot up early, on returning its future. The job to
dispatch is the one that has waited longest, unless its caller must wait:

- for its previous call to start. Decoding arguments takes time, and a call that was
  dispatched beside a larger one would otherwise start first.
- for room, because it is not reading the results that it has been sent.

With one slot, everything runs on one thread, which is an event loop's if the class has
a coroutine. With more, coroutines run on the loop and other methods on threads.
"""

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from rpcbackends._group.peer import TO_START, Myself, Peer
from rpcbackends._protocol.messages import RESTART_INTERVAL_SHARE, ActorSpec
from rpcbackends._runtime.job_states import ANSWERED
from rpcbackends._runtime.jobs import Job, Runner, Step
from rpcbackends._runtime.modes import thread_defaults
from rpcbackends._runtime.requests import (
    Invocation,
    invocation_of,
    method_arguments,
    method_name,
)
from rpcbackends._runtime.serving.caller_queue import CallerQueue
from rpcbackends._runtime.serving.job_table import JobTable
from rpcbackends._runtime.serving.runners import LoopRunner
from rpcbackends._scheduling.executor import Executor, OwnThreads
from rpcbackends._scheduling.outcome import MakeError
from rpcbackends._thread_count import follow_thread_count
from rpcbackends._wire.allowlist import Allowlist
from rpcbackends.errors import RpcError
from rpcbackends.observe.metrics import ActorMetrics


class ActorRunner(Runner):
    """Starts each caller's calls in order, and runs at most `concurrency` at a time.

    Any thread may use it. The job table calls runners, so this never calls the table
    with its lock held: it has the callback pool do so.
    """

    def __init__(
        self, jobs: JobTable, allowlist: Allowlist | None, callbacks: Executor
    ) -> None:
        # Both are set when the constructor arrives.
        self.name = "an actor"
        self.spec = ActorSpec(1, ())
        self._jobs = jobs
        self._allowlist = allowlist
        self._callbacks = callbacks
        self._lock = threading.Lock()
        self._instance: Any = None
        self._is_built = False
        self._why_ended: MakeError | None = None

        self._callers: dict[Peer, CallerQueue] = {}
        self._waiting_callers: dict[CallerQueue, None] = {}  # those with a job waiting
        self._places = itertools.count()
        self._steps: dict[Job, Step] = {}  # of each job that has not been dispatched
        self._slot_holders: dict[Job, CallerQueue | None] = (
            {}
        )  # the jobs that hold slots
        self._ended_count = 0
        self._restart_timeouts_at = math.inf

        self._waiting_closes: set[Job] = set()
        self._closing: Job | None = None  # the close that waits for running jobs

        self._threads = OwnThreads()
        self._prepare_thread: Callable[[], None] = follow_thread_count
        self._on_threads: set[Job] = set()
        self._loop = LoopRunner("actor")

    @property
    def is_alive(self) -> bool:
        return self._why_ended is None

    def is_running(self, job: Job) -> bool:
        return job in self._slot_holders

    def needs_this_thread(self, job: Job) -> bool:
        """Say whether the job would run on an event loop that is this thread's."""
        loop, thread = self._loop.loop, threading.current_thread()
        return loop is not None and loop.thread is thread and self._is_for_loop(job)

    def callers(self) -> list[Peer]:
        return list(self._callers)

    def metrics(self, id: str) -> ActorMetrics:
        counts = len(self._slot_holders), len(self._steps), self._ended_count
        return ActorMetrics(id, self.name, self.spec.concurrency, *counts)

    # The runner's interface

    def enqueue(self, job: Job, step: Step) -> None:
        with self._lock:
            if job.state is not ANSWERED:
                self._steps[job] = step
            if (spec := job.options.actor_spec) is not None:
                self.name, self.spec = job.function, spec
                self._dispatch(job, None)
                return
            if (caller := self._callers.get(job.peer)) is None:
                caller = self._callers[job.peer] = CallerQueue(job.peer)
            for ordered in caller.put_in_order(job):
                self._join_queue(ordered, caller)
            self._fill_slots()

    def enqueue_on_loop(self, job: Job, step: Step) -> None:
        self._loop.enqueue(job, step)

    def withdraw(self, job: Job) -> None:
        self._loop.withdraw(job)
        with self._lock:
            self._steps.pop(job, None)
            self._waiting_closes.discard(job)
            if (caller := self._callers.get(job.peer)) and job in caller.waiting:
                self._leave_queue(job, caller)
                self._fill_slots()
        self.release(job)

    def on_started(self, job: Job) -> None:
        has_one_slot = self.spec.concurrency == 1
        if not has_one_slot and job.task is None and job not in self._on_threads:
            return  # it is only making its coroutine, which will say so again
        if time.monotonic() >= self._restart_timeouts_at:
            self._restart_timeouts(job)
        if has_one_slot or (caller := self._slot_holders.get(job)) is None:
            return
        if caller.waiting and len(self._slot_holders) < self.spec.concurrency:
            # This job has not entered its method yet. A thread woken from here could
            # get into its own first; the detour gives this one the time to go on.
            self._callbacks.submit(self._let_next_start, job, caller)
        else:
            self._let_next_start(job, caller)

    def release(self, job: Job) -> None:
        with self._lock:
            if job not in self._slot_holders:
                return
            if (caller := self._slot_holders.pop(job)) is not None:
                caller.starting.discard(job)
                self._ended_count += 1
            self._on_threads.discard(job)
            self._fill_slots()
        if job.options.closes and self._why_ended is not None:
            self.end(self._why_ended)

    def invocation(self, job: Job, value: Any) -> Invocation:
        if job.options.actor_spec is not None:
            return self._construct, invocation_of(job.request, value), {}
        if job.options.closes:
            return getattr(self._instance, "close", lambda: None), (), {}
        name = method_name(job.request)
        if self._allowlist is not None and not isinstance(job.peer, Myself):
            self._allowlist.check_method(self._instance, name)
        if not callable(method := getattr(self._instance, name)):
            raise TypeError(
                f"{job.function} is not a method, and a handle cannot read attributes: "
                "give the actor a method that returns it"
            )
        return method, *method_arguments(job.request, value)

    # The actor's beginning and end

    def _construct(self, kind: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._instance = kind(*args, **kwargs)
        self._prepare_thread = thread_defaults()

    def on_built(self, failure: MakeError | None) -> None:
        if failure is not None:
            self.end(functools.partial(_constructor_error, self.name, failure))
        with self._lock:
            self._is_built = True
            self._fill_slots()

    def on_lost(self, peer: Peer) -> None:
        """Refuse the calls that follow one that will now never arrive."""
        with self._lock:
            if (caller := self._callers.pop(peer, None)) is not None:
                for job in caller.early_jobs():
                    self._refuse(job, peer.lost_error)

    def end(self, why: MakeError) -> list[threading.Thread]:
        """Refuse all later calls. Return the threads, which end after their jobs."""
        with self._lock:
            self._why_ended = self._why_ended or why
            self._fill_slots()
        return self._stop_threads()

    def _stop_threads(self) -> list[threading.Thread]:
        # The object is let go of on its own thread, for the sake of its finalizer.
        if self.spec.coroutines and self._loop.loop is not None:
            self._loop.loop.submit(self._let_go)
        else:
            self._threads.submit(self._let_go)
        self._threads.close()
        return [*self._threads.started, *self._loop.close()]

    def _let_go(self) -> None:
        self._instance = None

    # Order and timeouts

    def _let_next_start(self, job: Job, caller: CallerQueue) -> None:
        with self._lock:
            caller.starting.discard(job)
            self._fill_slots()

    def _unpark(self, caller: CallerQueue) -> None:
        with self._lock:
            caller.is_parked = False
            self._fill_slots()

    def _restart_timeouts(self, started: Job) -> None:
        """The actor is making progress, so no job is to time out for having waited."""
        with self._lock:
            waiting = [
                *self._steps,
                *(j for j in self._slot_holders if not j.has_started),
            ]
            jobs = [job for job in (started, *waiting) if job.options.restarts_timeout]
            self._restart_timeouts_at = min(map(_next_restart, jobs), default=math.inf)
        self._callbacks.submit(self._jobs.restart_timeouts, jobs)

    # Scheduling. These need the lock held.

    def _join_queue(self, job: Job, caller: CallerQueue) -> None:
        caller.waiting[job] = next(self._places)
        self._waiting_callers[caller] = None
        if job.options.restarts_timeout:
            self._restart_timeouts_at = min(
                self._restart_timeouts_at, _next_restart(job)
            )
        if job.options.closes:
            # A stream need never end by itself, so the close cannot wait behind one.
            self._waiting_closes.add(job)
            for stream in [
                running for running in self._slot_holders if running.is_stream
            ]:
                self._cancel_stream(stream, job)

    def _leave_queue(self, job: Job, caller: CallerQueue) -> None:
        del caller.waiting[job]
        if not caller.waiting:
            del self._waiting_callers[caller]

    def _fill_slots(self) -> None:
        while self._waiting_callers and (caller := self._next_caller()) is not None:
            job = next(iter(caller.waiting))
            self._leave_queue(job, caller)
            if job.state is ANSWERED:  # it has been dropped, and is being withdrawn
                continue
            if self._why_ended is not None:
                self._refuse(job, self._why_ended)
            elif job.options.closes:
                why = f"the actor {self.name} was closed by {job.peer.member.name}"
                self._why_ended, self._closing = functools.partial(RpcError, why), job
            elif job.is_stream and self._waiting_closes:
                self._cancel_stream(job, next(iter(self._waiting_closes)))
            else:
                self._dispatch(job, caller)
        if self._closing is not None and not self._slot_holders:
            job, self._closing = self._closing, None
            if job.state is ANSWERED:  # cancelled too late to keep the actor open
                self._stop_threads()
            else:
                self._dispatch(job, None)

    def _next_caller(self) -> CallerQueue | None:
        """Return the caller whose first job is to leave the queue now, if any is."""
        if self._why_ended is not None:
            return next(iter(self._waiting_callers))
        if not self._is_built or len(self._slot_holders) >= self.spec.concurrency:
            return None
        ready = [caller for caller in self._waiting_callers if self._is_ready(caller)]
        if len(ready) == 1:
            return ready[0]
        return min(ready, key=CallerQueue.first_place, default=None)

    def _is_ready(self, caller: CallerQueue) -> bool:
        peer = caller.peer
        if not caller.is_parked and peer.is_behind and not peer.has_room(TO_START):
            caller.is_parked = True
            peer.park(self._callbacks.submit, functools.partial(self._unpark, caller))
        if caller.is_parked:
            return False
        if not caller.starting:
            return True
        # The event loop keeps its jobs in order by itself.
        first = next(iter(caller.waiting))
        return self._is_for_loop(first) and caller.starting.isdisjoint(self._on_threads)

    def _is_for_loop(self, job: Job) -> bool:
        concurrency, coroutines = self.spec
        if not coroutines:
            return False
        is_method = job.options.actor_spec is None and not job.options.closes
        is_coroutine = method_name(job.request) in coroutines
        return concurrency == 1 or is_coroutine or not is_method

    def _dispatch(self, job: Job, caller: CallerQueue | None) -> None:
        """Give a job a slot and a thread. A constructor or a close has no `caller`."""
        step = self._steps.pop(job)
        self._slot_holders[job] = caller
        if caller is not None:
            caller.starting.add(job)
        try:
            if self._is_for_loop(job):
                self._loop.enqueue(job, step)
            else:
                self._on_threads.add(job)
                self._threads.grow_to(len(self._on_threads), self._prepare_thread)
                self._threads.submit(step, job)
        except (RuntimeError, OSError, MemoryError) as error:
            why = f"{self.name} could not start a thread: {error}"
            self._refuse(job, functools.partial(RpcError, why))

    def _refuse(self, job: Job, why: MakeError) -> None:
        self._steps.pop(job, None)
        self._waiting_closes.discard(job)
        if job.options.closes:  # to close what has ended is no mistake
            self._callbacks.submit(self._jobs.succeed, job, None)
        else:
            self._callbacks.submit(lambda: self._jobs.fail(job, why()))

    def _cancel_stream(self, stream: Job, close: Job) -> None:
        reason = f"by {close.peer.member.name}, which closed its actor"
        self._callbacks.submit(self._jobs.cancel, stream, reason)


def _next_restart(job: Job) -> float:
    return time.monotonic() + RESTART_INTERVAL_SHARE * (job.request.timeout or math.inf)


def _constructor_error(name: str, failure: MakeError) -> BaseException:
    error = failure()
    error.add_note(f"The actor does not exist: the constructor of {name} failed.")
    return error
