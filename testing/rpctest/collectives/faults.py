"""Faults that strike a rank's collectives."""

import threading
import time
from collections.abc import Callable, Collection
from typing import Self

from rpctest.collectives.signatures import OPERATORS

_SYNONYMS = {
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "isend": "send",
    "irecv": "recv",
}
_OPERATIONS = sorted({name for name, _ in OPERATORS.values()} | _SYNONYMS.keys())


class CollectiveFault:
    """One rule. It lasts until its `with` block ends, or until `end`."""

    def __init__(
        self,
        operations: Collection[str],
        action: Callable[[], object],
        count: int | None,
        skip: int,
    ) -> None:
        for operation in operations:
            if operation not in _OPERATIONS:
                raise ValueError(
                    f"unknown collective {operation!r}; choose from "
                    f"{', '.join(_OPERATIONS)}"
                )
        if skip < 0 or (count is not None and count < 0):
            raise ValueError(f"count and skip cannot be negative: {count}, {skip}")
        self.hits = 0
        self._operations = {_SYNONYMS.get(name, name) for name in operations}
        self._action = action
        self._count = count
        self._skip = skip
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        self._count = 0

    def _strike(self, operation: str) -> None:
        # DTensor and the functional collectives call the coalesced forms.
        names = operation, operation.removesuffix("_coalesced")
        if self._operations and self._operations.isdisjoint(names):
            return
        with self._lock:
            self._skip -= 1
            if self._skip >= 0 or (
                self._count is not None and self.hits >= self._count
            ):
                return
            self.hits += 1
        self._action()


class CollectiveFaults:
    """`cluster.collective_faults`. With no operation named, a rule takes any."""

    def __init__(
        self, intercept: Callable[[], object], die: Callable[[], None]
    ) -> None:
        self._intercept = intercept
        self._die = die
        self._rules: list[CollectiveFault] = []

    def delay(
        self, *operations: str, seconds: float, count: int | None = None, skip: int = 0
    ) -> CollectiveFault:
        """Make this rank late to `count` collectives, after letting `skip` pass."""
        if not seconds >= 0:
            raise ValueError(f"seconds cannot be negative: {seconds!r}")
        return self._add(
            CollectiveFault(operations, lambda: time.sleep(seconds), count, skip)
        )

    def kill(self, *operations: str, skip: int = 0) -> CollectiveFault:
        """Kill this rank inside a collective, before it has sent its part."""
        return self._add(CollectiveFault(operations, self._die, 1, skip))

    def _add(self, rule: CollectiveFault) -> CollectiveFault:
        self._intercept()
        self._rules.append(rule)
        return rule

    def strike(self, operation: str) -> None:
        for rule in self._rules:
            rule._strike(operation)
