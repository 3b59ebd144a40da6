"""A view of what this worker is doing."""

import time
from typing import Literal, NamedTuple

from rpcbackends.core.current import current_agent


class CallInfo(NamedTuple):
    direction: Literal["outgoing", "incoming"]
    peer: str
    function: str
    seconds: float  # since it was made, or since it arrived


def debug_counters() -> dict[str, int]:
    """Return the counts that fall to zero when this worker has nothing left.

    `calls_in_flight`: its own calls that have not ended. `owned_rrefs`: its values
    that other workers refer to. `held_rrefs`: its references to other workers'
    values. `autograd_contexts`: the contexts that it takes part in.
    """
    return current_agent().counters()


def calls_in_flight() -> list[CallInfo]:
    """Return the calls that this worker awaits or is serving, the oldest first."""
    agent, now = current_agent(), time.monotonic()
    calls = [
        CallInfo("outgoing", call.peer.member.name, call.function, now - call.started)
        for call in list(agent.calls.table.values())
    ]
    calls += [
        CallInfo("incoming", job.peer.member.name, job.function, now - job.started)
        for job in list(agent.server.jobs)
    ]
    return sorted(calls, key=lambda call: -call.seconds)
