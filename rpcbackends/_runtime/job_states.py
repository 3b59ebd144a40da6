"""The life of a served call, as a state machine with no I/O, lock or clock.

A plain function, a coroutine, an actor's method and a stream all follow it:

    QUEUED -> LOADING -> STARTED <-> PAUSED

and each of these states can lead to ANSWERED, once. Calling an `async def` only makes
a coroutine. That job goes back to QUEUED, for an event loop, and from there straight to
STARTED.

Whatever else depends on how far a call has come is read from here, so that no kind of
call has rules of its own: whether it may still start, whether it holds its caller's
credits, and how long a graceful shutdown waits for it. `serving/job_table.py` acts on
the transitions.

A call is *wanted* unless it has been cancelled, or has expired before it started.
"""

import enum
import math


class State(enum.IntEnum):
    QUEUED = 0  # no thread has it, so any thread may drop it
    LOADING = 1  # a thread is decoding its arguments
    STARTED = 2
    PAUSED = 3  # it awaits what may never come: a future, a value, or its consumer
    ANSWERED = 4


class Event(enum.IntEnum):
    LOAD = 0
    START = 1
    REQUEUE = 2
    PAUSE = 3
    RESUME = 4
    ANSWER = 5
    DROP = 6  # leave the queue without running


QUEUED, LOADING, STARTED, PAUSED, ANSWERED = State
LOAD, START, REQUEUE, PAUSE, RESUME, ANSWER, DROP = Event

TRANSITIONS: dict[Event, dict[State, State]] = {
    # These three lead towards running, and only a call that is wanted takes them.
    LOAD: {QUEUED: LOADING},
    # A function that ran code of its own before it made a coroutine starts twice.
    START: dict.fromkeys([QUEUED, LOADING, STARTED], STARTED),
    REQUEUE: {STARTED: QUEUED},
    # Any call takes these.
    PAUSE: {STARTED: PAUSED},
    RESUME: {PAUSED: STARTED},
    ANSWER: dict.fromkeys([QUEUED, LOADING, STARTED, PAUSED], ANSWERED),
    # Only a call that is not wanted takes this.
    DROP: {QUEUED: ANSWERED},
}
_ONLY_IF_WANTED = {LOAD, START, REQUEUE}


class JobState:
    """One call's state, and what its callee has heard from its caller.

    `advance` needs a lock around it. The flags, which only go from False to True, and
    the deadline are set without one. Whoever sets them then tries `DROP`.
    """

    state = QUEUED
    holds_credits = True
    has_started = False  # stays as it was once the call is answered
    is_cancelled = False
    is_timed_out = False  # by its caller's clock, which started before ours
    is_abandoned = False  # nobody waits for its answer, though it may still run

    def __init__(
        self, deadline: float, expires: bool, must_run: bool, is_stream: bool
    ) -> None:
        # When its caller stops waiting; for a stream, when its consumer's lease ends.
        self.deadline = deadline
        self.expires = expires  # it must not start after the deadline
        self.must_run = must_run  # a shutdown waits for it to start, however long
        self.is_stream = is_stream

    def advance(self, event: Event, now: float) -> bool:
        """Make a transition. Return False, and change nothing, if it is not allowed."""
        has_expired = self.expires and not self.has_started and self.has_timed_out(now)
        if self.is_cancelled or has_expired:
            if event in _ONLY_IF_WANTED:
                return False
        elif event is DROP:
            return False
        if (state := TRANSITIONS[event].get(self.state)) is None:
            return False
        self.state, self.holds_credits = state, state < STARTED
        if state is not ANSWERED:
            self.has_started = state >= STARTED
        return True

    def has_timed_out(self, now: float) -> bool:
        return self.is_timed_out or now >= self.deadline

    def open_until(self) -> float:
        """Return until when a graceful shutdown waits, if the call stays as it is."""
        state = self.state
        if self.is_stream:
            # One that is ending has its generator to clean up, and its answer to send.
            return math.inf if self.is_cancelled or state is ANSWERED else self.deadline
        if state is PAUSED or (state is QUEUED and not self.must_run):
            return (
                -math.inf if self.is_abandoned or self.is_timed_out else self.deadline
            )
        return math.inf
