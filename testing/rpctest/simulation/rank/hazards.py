"""Finds the lines before which a switch of threads is most likely to matter.

Nearly every race ends in a change to shared state that rests on an earlier look at
it, in a loop over a container that changes meanwhile, or in a sleep that begins just
after its wake-up.
"""

import dis
import functools
from types import CodeType

from rpctest.simulation.choices import Ambush, Point

_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR"}
_LOOKUPS = {"LOAD_ATTR", "LOAD_METHOD"}
_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert"),
    *("pop", "popitem", "popleft", "remove", "setdefault", "update"),
}
_SLEEPS = {"acquire", "wait"}
_VIEWS = {"items", "keys", "values"}
_TELLTALES = {dis.opmap[name] for name in (*_STORES, "GET_ITER")}

# Comprehensions and generators whose first loop is over a view that their maker took.
_over_views: set[CodeType] = set()


@functools.cache
def hazards_of(code: CodeType, ambush: Ambush) -> dict[int | None, int]:
    """Return the kind of `Point` at each such line."""
    if ambush is Ambush.CHANGES:
        return _changes_and_loops(code)
    if _SLEEPS.isdisjoint(code.co_names):
        return {}
    return dict.fromkeys(_changes_and_loops(code), Point.SLEEP)


def _changes_and_loops(code: CodeType) -> dict[int | None, int]:
    if code in _over_views:
        return {line: Point.LOOP for *_, line in code.co_lines()}
    is_plain = _TELLTALES.isdisjoint(code.co_code[::2])
    # No other thread has an object that is being made.
    if code.co_name == "__init__" or (is_plain and _MUTATORS.isdisjoint(code.co_names)):
        return {}
    found: dict[int | None, int] = {}
    steps = [step for step in dis.get_instructions(code) if step.opname != "PRECALL"]
    inner = None
    for n, step in enumerate(steps):
        line = step.positions.lineno if step.positions else None
        if isinstance(step.argval, CodeType):
            inner = step.argval
        elif step.opname in _STORES or _looks_up(step, _MUTATORS):
            found.setdefault(line, Point.CHANGE)
        elif step.opname == "GET_ITER" and _looks_up(steps[n - 2], _VIEWS):
            if inner and steps[n + 1].opname == "CALL":
                _over_views.add(inner)
            else:
                found[line] = Point.LOOP
    return found


def _looks_up(step: dis.Instruction, names: set[str]) -> bool:
    return step.opname in _LOOKUPS and step.argval in names
