"""What a worker says of itself, to its program and to `rpcbackends status`."""

import dataclasses
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from rpcbackends._group.directory import Directory
from rpcbackends._runtime.calling.pending import PendingCall
from rpcbackends._runtime.jobs import Job
from rpcbackends._scheduling.waiting import OpenWork
from rpcbackends.observe.metrics import ActorMetrics

_MOST_CALLS = 100


class CallInfo(NamedTuple):
    """A call that has not ended, as `calls_in_flight` lists it.

    Attributes:
        direction: `"outgoing"` if this worker made it, or `"incoming"` if it serves it.
        peer: The name of the worker at the other end.
        function: The name of the function.
        seconds: The time since the call was made, or since it arrived.
    """

    direction: Literal["outgoing", "incoming"]
    peer: str
    function: str
    seconds: float


def list_calls(
    outgoing: Iterable[PendingCall], incoming: Iterable[Job]
) -> list[CallInfo]:
    outgoing, incoming, now = list(outgoing), list(incoming), time.monotonic()
    calls = [
        CallInfo("outgoing", call.peer.member.name, call.function, now - call.created)
        for call in outgoing
    ]
    calls += [
        CallInfo("incoming", job.peer.member.name, job.function, now - job.arrived)
        for job in incoming
    ]
    return sorted(calls, key=lambda call: -call.seconds)


def list_open_work(work: OpenWork) -> tuple[tuple[str, str], ...]:
    """Describe what a graceful shutdown waits for, each with the other worker in it."""
    now = time.monotonic()
    found: dict[tuple[str, str], tuple[str, str]] = {}
    for item, deadline in work.deadlines.copy().items():
        if deadline <= now:
            continue
        item = getattr(item, "call", item)  # of a stream
        if isinstance(item, PendingCall | Job):
            other, way = item.peer.member.name, (
                "from" if isinstance(item, Job) else "to"
            )
            # The first for each worker, so that a long queue hides no other.
            text = f"a call of {item.function:.200} {way} {other}"
            found.setdefault((other, way), (text, other))
        else:
            found["", ""] = "a callback or a backward pass", ""
    return tuple(found.values())[:_MOST_CALLS]


def list_stacks() -> list[dict[str, str]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return [
        {
            "thread": names.get(id, str(id)),
            "stack": "".join(traceback.format_stack(top)),
        }
        for id, top in sys._current_frames().items()
        if id != threading.get_ident()
    ]


def describe(
    directory: Directory,
    address: str,
    gauges: dict[str, int],
    calls: list[CallInfo],
    actors: list[ActorMetrics],
) -> dict[str, Any]:
    return {
        **directory.me.as_json(),
        "address": address,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "gauges": gauges,
        "calls": [call._asdict() for call in calls[:_MOST_CALLS]],
        "actors": [dataclasses.asdict(actor) for actor in actors[:_MOST_CALLS]],
        "peers": [
            {**peer.member.as_json(), "address": peer.address}
            for peer in list(directory.live.values())
        ],
    }
