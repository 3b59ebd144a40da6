"""`WorkerInfo`, with the checks and the errors of torch's."""

import re
from typing import Any

from rpcbackends import rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends.errors import UnknownWorkerError
from rpcbackends.rpc.workers import find_peer

_NAME = re.compile(r"[\w:.\-]{1,127}", re.ASCII)


class WorkerInfo(rpc.WorkerInfo):
    __slots__ = ()

    def __init__(self, name: str, id: int) -> None:
        if not _NAME.fullmatch(name):
            raise RuntimeError(
                f"Worker name must match {_NAME.pattern}, so it must be non-empty and "
                f"shorter than 128 characters: {name!r}"
            )
        super().__init__(name, id)


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """Return the `WorkerInfo` of the worker with this name or rank, or of this one."""
    agent = current_agent()
    if worker_name is None:
        return WorkerInfo(agent.me.name, agent.me.rank)
    try:
        member = find_peer(agent, destination(worker_name)).member
    except UnknownWorkerError as error:
        raise UnknownWorkerError(f"could not find destination: {error}") from None
    return WorkerInfo(member.name, member.rank)


def destination(to: Any) -> Any:
    if not isinstance(to, (str, int, rpc.WorkerInfo)):
        raise ValueError(f"a worker is a name, a rank or a WorkerInfo, not {to!r}")
    return to
