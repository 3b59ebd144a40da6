"""Properties of a served call's life, over seeded sequences of whatever can happen."""

import math
import random
import types

import pytest

from rpcbackends._runtime.job_states import (
    ANSWER,
    ANSWERED,
    DROP,
    PAUSED,
    QUEUED,
    START,
    STARTED,
    TRANSITIONS,
    Event,
    JobState,
    State,
)
from rpcbackends._runtime.serving.caller_queue import CallerQueue

KINDS = {
    "plain": {"expires": False, "must_run": True, "is_stream": False},
    "drop_expired": {"expires": True, "must_run": False, "is_stream": False},
    "close": {"expires": False, "must_run": False, "is_stream": False},
    "stream": {"expires": False, "must_run": True, "is_stream": True},
}
FLAGS = "is_cancelled", "is_timed_out", "is_abandoned"
DEADLINE = 10


def lives(kind):
    """Yield, for each of many lives, a copy of the job before and after each event."""
    for seed in range(500):
        chance, now, steps = random.Random(seed), 0, []
        job = JobState(DEADLINE, **KINDS[kind])
        for _ in range(30):
            now += chance.random()
            if chance.random() < 0.1:
                setattr(job, chance.choice(FLAGS), True)
            weights = [0.1 if event is ANSWER else 1 for event in Event]
            (event,) = chance.choices(list(Event), weights)
            before = snapshot(job)
            moved = job.advance(event, now)
            steps.append((now, before, event, moved, snapshot(job)))
        yield steps


def snapshot(job):
    names = "state", "has_started", "holds_credits", *FLAGS
    fields = {name: getattr(job, name) for name in names}
    return types.SimpleNamespace(**fields, open_until=job.open_until())


def has_expired(kind, job, now):
    is_late = job.is_timed_out or now >= DEADLINE
    return kind == "drop_expired" and is_late and not job.has_started


each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
def test_the_lives_take_every_transition(kind):
    taken = {
        (event, before.state)
        for steps in lives(kind)
        for _, before, event, moved, _ in steps
        if moved
    }
    assert taken == {(e, state) for e, row in TRANSITIONS.items() for state in row}


@each_kind
def test_a_call_is_answered_at_most_once_and_can_always_be(kind):
    for steps in lives(kind):
        for _, before, event, moved, after in steps:
            if before.state is ANSWERED or not moved:
                assert not moved and after == before
            if event is ANSWER:
                assert after.state is ANSWERED


@each_kind
def test_a_call_starts_exactly_when_it_is_still_wanted(kind):
    for steps in lives(kind):
        for now, before, event, moved, _ in steps:
            is_unwanted = before.is_cancelled or has_expired(kind, before, now)
            if event is START and before.state <= STARTED:
                assert moved != is_unwanted
            if event is DROP:
                assert moved == (is_unwanted and before.state is QUEUED)


@each_kind
def test_credits_are_held_until_the_call_runs_or_is_answered(kind):
    for steps in lives(kind):
        for *_, job in steps:
            assert job.holds_credits != (job.has_started or job.state is ANSWERED)


@each_kind
def test_a_dropped_call_says_that_it_never_started(kind):
    for steps in lives(kind):
        for _, before, event, moved, after in steps:
            if moved and after.state is ANSWERED:
                assert after.has_started == (before.state in (STARTED, PAUSED))
                assert not (event is DROP and after.has_started)


@pytest.mark.parametrize("kind", ["plain", "drop_expired", "close"])
def test_a_shutdown_waits_for_work_but_not_for_what_may_never_come(kind):
    for steps in lives(kind):
        for *_, job in steps:
            waits = job.state is PAUSED or (job.state is QUEUED and kind != "plain")
            if not waits:
                assert job.open_until == math.inf
            elif job.is_abandoned or job.is_timed_out:
                assert job.open_until < 0
            else:
                assert job.open_until == DEADLINE


def test_a_shutdown_waits_for_a_stream_until_its_lease_ends_or_it_has_cleaned_up():
    for steps in lives("stream"):
        for *_, job in steps:
            is_ending = job.is_cancelled or job.state is ANSWERED
            assert job.open_until == (math.inf if is_ending else DEADLINE)


@pytest.mark.parametrize("seed", range(20))
def test_an_actors_calls_come_out_in_order_however_they_arrive(seed):
    chance = random.Random(seed)
    jobs = [
        types.SimpleNamespace(
            options=types.SimpleNamespace(actor_sequence=number),
            request=types.SimpleNamespace(call_id=number),
            state=chance.choice([State.QUEUED, State.QUEUED, State.ANSWERED]),
        )
        for number in range(50)
    ]
    queue = CallerQueue(None)
    out = [job for new in chance.sample(jobs, 50) for job in queue.put_in_order(new)]
    assert out == [job for job in jobs if job.state is QUEUED]
    assert queue.early_jobs() == []
