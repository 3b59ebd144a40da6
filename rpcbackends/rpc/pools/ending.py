"""The graceful end of some of a pool's workers, or of all.

Each worker knows when it is idle, and the group's vote knows when all are. What is left
for the driver is to say what it waits for, and to give up on a worker that cannot vote:
one that is frozen, or holds its GIL in a call that nobody wants.
"""

import functools
import itertools
from collections.abc import Callable

from rpcbackends._runtime.status import list_open_work
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.rpc.pools.messages import DRIVER, Leave
from rpcbackends.rpc.pools.supervisor import Slot, Supervisor

logger = RuntimeLogger(__name__)

_POLL_SECONDS = 2.5
_EXIT_SECONDS = 15.0


def end_all(supervisor: Supervisor) -> None:
    agent = supervisor.agent

    def finish(seconds: float) -> bool:
        try:
            agent.wait_until_finished(seconds)
        except RpcTimeoutError:
            return False
        return True

    # First the driver's own calls, some of which may await a worker's replacement.
    _wait(supervisor, finish, None)
    slots = _stop_replacing(supervisor, supervisor.everyone())
    voters = tuple(slot.incarnation for slot in slots)
    for worker in voters:
        agent.router.tell(worker, Leave((agent.me.incarnation, *voters)))
    agent.leaving.call_vote(voters)
    _wait(supervisor, finish, None)
    _await_exits(supervisor, slots)


def end_some(supervisor: Supervisor, slots: list[Slot]) -> None:
    agent, slots = supervisor.agent, _stop_replacing(supervisor, slots)
    peers = [peer for slot in slots if (peer := agent.group.live.get(slot.incarnation))]

    def wait_until(condition: Callable[[], bool]) -> None:
        _wait(
            supervisor, functools.partial(supervisor.changed.wait_for, condition), slots
        )

    wait_until(lambda: all(peer.is_drained() for peer in peers))  # or `Leave` overtakes
    for slot in slots:
        agent.router.tell(slot.incarnation, Leave(()))
    wait_until(lambda: not any(map(supervisor.is_serving, slots)))
    _await_exits(supervisor, slots)


def _stop_replacing(supervisor: Supervisor, slots: list[Slot]) -> list[Slot]:
    """Return those that serve."""
    serving = []
    for slot in slots:
        slot.is_leaving = True
        if supervisor.is_serving(slot):
            serving.append(slot)
        else:
            supervisor.kill(slot, "the pool no longer needs it")
    return serving


def _await_exits(supervisor: Supervisor, slots: list[Slot]) -> None:
    supervisor.changed.wait_for(lambda: all(s.why_ended for s in slots), _EXIT_SECONDS)


def _wait(
    supervisor: Supervisor, wait: Callable[[float], bool], ending: list[Slot] | None
) -> None:
    """Call `wait` until it returns True. `ending` is None when the whole pool is."""
    names = None if ending is None else {slot.name for slot in ending}
    was_stuck: set[Slot] = set()
    if wait(0.1):
        return
    for turn in itertools.count(1):
        poll = supervisor.poll(supervisor.everyone())
        if wait(_POLL_SECONDS):
            return
        slots = list(filter(supervisor.is_serving, supervisor.everyone()))
        silent = [slot for slot in slots if slot.report.number < poll]
        reports = {slot.name: slot.report.work for slot in slots if slot not in silent}
        reports[DRIVER] = list_open_work(supervisor.agent.work)
        work = [
            f"{what} (on {name})"
            for name, listed in reports.items()
            for what, other in listed
            if names is None or name in names or other in names
        ]
        # Work that is wanted shows on its caller too, so a silent worker has none.
        stuck = {s for s in silent if not work and (names is None or s.name in names)}
        for slot in stuck & was_stuck:
            why = "it does not answer, and nobody waits for it"
            logger.warning("killing %s: %s", slot.name, why)
            slot.is_leaving = True
            supervisor.kill(slot, why)
        was_stuck = stuck
        if work and (turn in (2, 8) or turn % 24 == 0):
            logger.warning(
                "after %.0f s, the pool still waits for: %s%s",
                turn * _POLL_SECONDS,
                "; ".join(work[:8]),
                " and more" if len(work) > 8 else "",
            )
