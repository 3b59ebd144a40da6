"""What a worker says of itself, to its program and to `rpcbackends status`."""

import dataclasses
import os
import socket
import time
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from rpcbackends._group.directory import Directory
from rpcbackends._runtime.calling.pending import PendingCall
from rpcbackends._runtime.jobs import Job
from rpcbackends.observe.metrics import ActorMetrics

_MOST_CALLS = 100


class CallInfo(NamedTuple):
    direction: Literal["outgoing", "incoming"]
    peer: str
    function: str
    seconds: float  # since it was made, or since it arrived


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
