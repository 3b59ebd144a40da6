"""`_all_gather` and `_barrier`, on which libraries build their own groups.

Each worker hands its value to the first by name, who sends the whole back to all.
"""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any, cast

from rpcbackends import rpc
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.extensions import Extension
from rpcbackends.errors import RpcError, RpcTimeoutError
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT, is_unset, seconds_for
from rpcbackends.rpc.workers import find_peer

Round = tuple[tuple[str, ...], int]  # who takes part, and how often they have before


class AllGatherStates:
    """The values that have arrived, and an event. Libraries build gathers from it."""

    def __init__(self) -> None:
        self.gathered_objects: dict[str, Any] = {}
        self.proceed_signal = threading.Event()


class Gathers(Extension):
    key = "gathers"

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.changed = agent.group.changed  # which every loss notifies too
        self.counts: dict[tuple[str, ...], Any] = collections.defaultdict(
            itertools.count
        )
        self.values: dict[Round, dict[str, Any]] = collections.defaultdict(dict)
        self.outcomes: dict[Round, dict[str, Any] | Exception] = {}

    def close(self) -> None:
        self.changed.notify()

    def wait(self, awaited: Callable[[], Collection[str]], limit: float | None) -> None:
        """Wait until no worker is awaited. Raise if one that is has gone."""

        def is_over() -> bool:
            for name in (names := awaited()):
                if self.agent.stopped:
                    raise self.agent.shutdown_error()
                if (peer := find_peer(self.agent, name)).why_lost is not None:
                    raise peer.lost_error()
            return not names

        if not self.changed.wait_for(is_over, limit):
            raise _timed_out(awaited(), limit)


def all_gather(
    obj: Any,
    worker_names: Iterable[str] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> dict[str, Any]:
    """Return every named worker's `obj`, by name. All of them must call this.

    By default it waits without limit for the live workers to arrive.
    """
    gathers = _current()
    agent = gathers.agent
    names = tuple(sorted(set(worker_names or _everyone(agent))))
    if agent.me.name not in names:
        raise ValueError(f"{agent.me.name} is not one of {list(names)}")
    limit = None if is_unset(timeout) else seconds_for(agent, timeout)
    round = names, next(gathers.counts[names])
    if agent.me.name == names[0]:
        _contribute(round, names[0], obj)
        return _lead(gathers, round, limit, timeout)
    rpc.rpc_sync(names[0], _contribute, (round, agent.me.name, obj), timeout=timeout)
    gathers.wait(lambda: () if round in gathers.outcomes else names[:1], limit)
    outcome = gathers.outcomes.pop(round)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def barrier(worker_names: Iterable[str]) -> None:
    """Wait until all of the named workers have called this."""
    all_gather(None, worker_names)


def wait_all_workers(timeout: float = 0) -> None:
    """Wait until every worker has called this."""
    all_gather(None, timeout=timeout)


def _lead(
    gathers: Gathers, round: Round, limit: float | None, timeout: float
) -> dict[str, Any]:
    names = round[0]
    try:
        gathers.wait(lambda: set(names) - gathers.values[round].copy().keys(), limit)
    except RpcError as error:
        for name in names[1:]:
            with contextlib.suppress(RpcError):  # the first error is on its way up
                rpc.rpc_async(name, _receive_outcome, (round, error))
        raise
    finally:
        values = gathers.values.pop(round)
    sent = {
        name: rpc.rpc_async(name, _receive_outcome, (round, values), timeout=timeout)
        for name in names[1:]
    }
    late = []
    for name, future in sent.items():
        try:
            future.wait()
        except RpcTimeoutError:
            late.append(name)
    if late:
        raise _timed_out(late, seconds_for(gathers.agent, timeout))
    return values


def _contribute(round: Round, name: str, value: Any) -> None:
    gathers = _current()
    gathers.values[round][name] = value
    gathers.changed.notify()


def _receive_outcome(round: Round, outcome: dict[str, Any] | Exception) -> None:
    gathers = _current()
    gathers.outcomes[round] = outcome
    gathers.changed.notify()


def _everyone(agent: Agent) -> Iterable[str]:
    # The dead of a fixed group count, or survivors could disagree on who takes part.
    if agent.is_dynamic:
        return [member.name for member in agent.directory.members()]
    return list(agent.directory.by_name)


def _timed_out(names: Iterable[str], seconds: float | None) -> RpcTimeoutError:
    return RpcTimeoutError(
        f"{', '.join(sorted(names))} timed out in _all_gather after "
        f"{seconds or 0:.2f} seconds"
    )


def _current() -> Gathers:
    return cast(Gathers, current_agent().extensions[Gathers.key])
