"""Fails a test whose fault rule never struck, since it has then tested nothing."""

import itertools
from collections.abc import Callable
from typing import Any

from rpctest.checks.events import Event, FaultRule
from rpctest.usercode import user_stack

_MAKE_RULES = ("delay", "drop", "duplicate", "hold", "kill", "reorder")


class Rules:
    """The rules that one rank has set, on collectives or on RPC's frames."""

    def __init__(self, tell: Callable[[Event], None]) -> None:
        self._tell = tell
        self._ids = itertools.count()
        self._required: list[tuple[Any, FaultRule]] = []

    def require(self, rule: Any, description: str) -> None:
        told = FaultRule(next(self._ids), description, user_stack(), hits=None)
        self._required.append((rule, told))
        self._tell(told)

    def tell_hits(self) -> None:
        for rule, told in self._required:
            self._tell(told._replace(hits=rule.hits))


class RequiredFaults:
    """Stands for `faults`, and has each rule strike unless it has `optional=True`."""

    def __init__(self, faults: object, rules: Rules) -> None:
        self._faults = faults
        self._rules = rules

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._faults, name)
        if name not in _MAKE_RULES:
            return member

        def make_rule(*kinds: Any, optional: bool = False, **options: Any) -> Any:
            __tracebackhide__ = True
            rule = member(*kinds, **options)
            if not optional:
                shown = [getattr(kind, "name", repr(kind)) for kind in kinds]
                shown += (f"{key}={value!r}" for key, value in options.items())
                self._rules.require(rule, f"{name}({', '.join(shown)})")
            return rule

        return make_rule
