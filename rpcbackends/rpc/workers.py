"""Naming workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rpcbackends._group.peer import Peer
from rpcbackends._protocol.members import Member
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import current_agent
from rpcbackends.errors import UnknownWorkerError


@dataclass(frozen=True, slots=True, repr=False)
class WorkerInfo:
    """A member of the group. Any call takes one as its destination.

    Attributes:
        name: The name under which it joined.
        id: Its rank.
    """

    name: str
    id: int

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


def info_of(member: Member) -> WorkerInfo:
    return WorkerInfo(member.name, member.rank)


def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    """Return the `WorkerInfo` of the named worker, or of this one."""
    agent = current_agent()
    if worker_name is None:
        return info_of(agent.me)
    return info_of(find_peer(agent, worker_name).member)


def get_worker_infos() -> list[WorkerInfo]:
    """Return the live workers, this one included, in order of rank."""
    return [info_of(member) for member in current_agent().directory.members()]


def find_peer(agent: Agent, worker: Any) -> Peer:
    directory = agent.directory
    if isinstance(worker, str):
        peer = directory.by_name.get(worker)
    elif isinstance(worker, WorkerInfo):
        peer = directory.by_name.get(worker.name)
    elif isinstance(worker, int) and not isinstance(worker, bool):
        peer = directory.by_rank.get(worker)
    else:
        raise TypeError(f"a worker is a name, a rank or a WorkerInfo, not {worker!r}")
    if peer is None:
        names = [member.name for member in directory.members()]
        shown = ", ".join(names[:16]) + (" and more" if len(names) > 16 else "")
        raise UnknownWorkerError(
            f"Unknown destination worker {worker!r}: the group has {shown}"
        )
    return peer


class MembershipEvent(NamedTuple):
    """What `watch_membership` passes to its callback.

    Attributes:
        kind: Either `"joined"` or `"lost"`. A worker that leaves is lost too.
        worker: The worker that joined or was lost.
        reason: Why it was lost, or None if it joined.
    """

    kind: Literal["joined", "lost"]
    worker: WorkerInfo
    reason: str | None


def watch_membership(callback: Callable[[MembershipEvent], None]) -> Callable[[], None]:
    """Call back, in order, for each worker that joins or is lost from now on.

    Returns a function that ends the subscription, as `shutdown` also does.
    """
    if not callable(callback):
        raise TypeError(f"the callback must be callable, not {callback!r}")

    def on_change(member: Member, why_lost: str | None) -> None:
        kind: Literal["joined", "lost"] = "joined" if why_lost is None else "lost"
        callback(MembershipEvent(kind, info_of(member), why_lost))

    return current_agent().watchers.add(on_change)
