"""Loses, delays, repeats and reorders the frames of any backend, for tests."""

import random
import threading
from collections import Counter
from collections.abc import Callable, Collection
from typing import Self

from rpcbackends._protocol.frames import Kind
from rpcbackends.transports.base import Connection
from rpcbackends.transports.faulty_connection import (
    Action,
    Decision,
    FaultyConnection,
    Rules,
)

Peers = str | Collection[str] | None

_CHAOS_FLOOR = 0.05
_CHAOS_LONGEST_DELAY = 0.02
_CHAOS_ACTIONS = (Action.DROP, Action.DELAY, Action.DUPLICATE, Action.REORDER)


class Fault:
    """A rule of `Faults`, in force until `end` is called or its `with` block ends.

    Attributes:
        hits: How many frames the rule has acted on.
    """

    def __init__(
        self,
        owner: "Faults",
        decide: Callable[[Kind | None, str], Decision | None],
        cut_off: Collection[str] = (),
    ) -> None:
        self.hits = 0
        self._owner = owner
        self._decide = decide
        self._cut_off = cut_off

    def wait(self, hits: int = 1, timeout: float = 20) -> None:
        """Wait until the rule has acted on so many frames, or raise `TimeoutError`."""
        changed = self._owner._changed
        with changed:
            if not changed.wait_for(lambda: self.hits >= hits, timeout):
                raise TimeoutError(
                    f"the fault hit {self.hits} frames in {timeout:g} s, not {hits}"
                )

    def end(self) -> None:
        """Lift the rule, and release the frames that it holds. Idempotent."""
        self._owner._end(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class Faults:
    """Loses, delays, repeats and reorders the frames that this process sends.

    In a `dist_init` test, use `cluster.faults`. Elsewhere, pass `wrap` as an option::

        faults = Faults()
        options = RpcBackendOptions(wrap_connection=faults.wrap)
        ...
        with faults.drop(Kind.CALL, to="worker1", count=1):
            ...

    A rule matches frames of the given `kinds` (all, if none is given) that go `to` one
    worker or several (all, if None). It lets the first `skip` of them pass, then acts
    on `count` of them (all, if None). The first rule that matches a frame decides.

    The runtime sends a lost frame again, and that counts as another frame. So to stage
    a race, use `hold` without `count`. The runtime also delivers in order, so a held
    frame stalls the later ones in its lane.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._rules: list[Fault] = []
        self._chaos: list[Fault] = []
        self._connections: list[FaultyConnection] = []
        self._counts: Counter[str] = Counter()

    def wrap(self, connection: Connection, peer: str) -> Connection:
        """Return `connection`, which leads to the worker `peer`, under these faults."""
        rules = Rules(
            self._is_idle, self._is_cut_off, self._decide_frame, self._is_in_force
        )
        wrapped = FaultyConnection(connection, peer, rules)
        with self._changed:
            self._connections = [c for c in self._connections if not c.is_closed]
            self._connections.append(wrapped)
        return wrapped

    def drop(
        self, *kinds: Kind, to: Peers = None, count: int | None = None, skip: int = 0
    ) -> Fault:
        """Lose the matching frames."""
        return self._add(Decision(Action.DROP), kinds, to, count, skip)

    def delay(
        self,
        *kinds: Kind,
        seconds: float,
        to: Peers = None,
        count: int | None = None,
        skip: int = 0,
    ) -> Fault:
        """Send the matching frames `seconds` late. Other frames overtake them."""
        if not 0 < seconds <= threading.TIMEOUT_MAX:
            raise ValueError(f"seconds must be positive and finite, not {seconds!r}")
        return self._add(Decision(Action.DELAY, seconds), kinds, to, count, skip)

    def duplicate(
        self, *kinds: Kind, to: Peers = None, count: int | None = None, skip: int = 0
    ) -> Fault:
        """Send the matching frames twice."""
        return self._add(Decision(Action.DUPLICATE), kinds, to, count, skip)

    def reorder(
        self, *kinds: Kind, to: Peers = None, count: int | None = None, skip: int = 0
    ) -> Fault:
        """Send each frame after the one that follows it, if one follows soon."""
        return self._add(Decision(Action.REORDER), kinds, to, count, skip)

    def hold(
        self, *kinds: Kind, to: Peers = None, count: int | None = None, skip: int = 0
    ) -> Fault:
        """Keep frames back until the rule ends, then send them in order."""
        return self._add(Decision(Action.HOLD), kinds, to, count, skip)

    def partition(self, *peers: str) -> Fault:
        """Lose everything to and from `peers`, until the rule ends and heals it."""
        if not peers:
            raise ValueError("name at least one worker to be cut off from")
        cut_off = _names(peers)
        lost = Decision(Action.DROP)
        fault = Fault(self, lambda _, peer: lost if peer in cut_off else None, cut_off)
        with self._changed:
            self._rules.insert(0, fault)
        return fault

    def chaos(self, seed: int | str, rate: float = 0.1) -> Fault:
        """Drop, delay, duplicate or reorder about `rate` of the frames, by `seed`.

        It acts on at least 5% of the frames that no other rule has matched.
        """
        if not _CHAOS_FLOOR <= rate < 1:
            raise ValueError(f"rate must be from {_CHAOS_FLOOR} to below 1, not {rate}")
        fault = Fault(self, _ChaosSchedule(seed, rate))
        with self._changed:
            self._chaos.append(fault)
        return fault

    def heal(self) -> None:
        """End every rule but chaos."""
        for fault in list(self._rules):
            fault.end()

    def counts(self) -> dict[str, int]:
        """Count the `frames` sent under any rule, and those `dropped` and so on."""
        with self._changed:
            return dict(self._counts)

    def _is_idle(self) -> bool:
        return not (self._rules or self._chaos)

    def _is_cut_off(self, peer: str) -> bool:
        return any(peer in fault._cut_off for fault in list(self._rules))

    def _decide_frame(self, kind: Kind | None, peer: str) -> Decision | None:
        with self._changed:
            self._counts["frames"] += 1
            for fault in self._rules + self._chaos:
                if decision := fault._decide(kind, peer):
                    fault.hits += 1
                    self._counts[decision.action.value] += 1
                    self._changed.notify_all()
                    return decision._replace(rule=fault)
        return None

    def _is_in_force(self, rule: object) -> bool:
        return rule in self._rules

    def _add(
        self,
        decision: Decision,
        kinds: Collection[Kind],
        to: Peers,
        count: int | None,
        skip: int,
    ) -> Fault:
        for kind in kinds:
            if not isinstance(kind, Kind):
                raise TypeError(f"expected a rpcbackends.transports.Kind, not {kind!r}")
        if skip < 0 or (count is not None and count < 1):
            raise ValueError(f"need count >= 1 and skip >= 0, not {count} and {skip}")
        peers = None if to is None else _names(to)
        matched = 0

        def decide(kind: Kind | None, peer: str) -> Decision | None:
            nonlocal matched
            if (kinds and kind not in kinds) or (
                peers is not None and peer not in peers
            ):
                return None
            matched += 1
            spent = count is not None and matched > skip + count
            return None if matched <= skip or spent else decision

        fault = Fault(self, decide)
        with self._changed:
            self._rules.append(fault)
        return fault

    def _end(self, fault: Fault) -> None:
        with self._changed:
            self._rules = [rule for rule in self._rules if rule is not fault]
            self._chaos = [rule for rule in self._chaos if rule is not fault]
            connections = list(self._connections)
        for connection in connections:
            connection.release_held()


def _names(peers: str | Collection[str]) -> frozenset[str]:
    names = [peers] if isinstance(peers, str) else peers
    if not isinstance(names, Collection) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"peers go by their worker names, not as {peers!r}")
    return frozenset(names)


class _ChaosSchedule:
    """One random stream for each peer, so that traffic to one shifts no other's."""

    def __init__(self, seed: int | str, rate: float) -> None:
        self._seed = seed
        self._rate = rate
        self._streams: dict[str, random.Random] = {}
        self._seen = 0
        self._hit = 0

    def __call__(self, kind: Kind | None, peer: str) -> Decision | None:
        if peer not in self._streams:
            self._streams[peer] = random.Random(f"{self._seed} {peer}")
        stream = self._streams[peer]
        chosen = stream.random() < self._rate
        decision = Decision(
            stream.choice(_CHAOS_ACTIONS), stream.uniform(0, _CHAOS_LONGEST_DELAY)
        )
        self._seen += 1
        if not chosen and self._hit >= _CHAOS_FLOOR * self._seen:
            return None
        self._hit += 1
        return decision
