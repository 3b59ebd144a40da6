"""The lines at which an ambush holds a thread."""

import inspect

from rpctest.simulation.choices import Ambush, Point
from rpctest.simulation.rank.hazards import hazards_of


def found_in(function, ambush):
    lines, first = inspect.getsourcelines(function)
    hazards = hazards_of(function.__code__, ambush)
    return {lines[number - first].strip(): kind for number, kind in hazards.items()}


def tidy(table, seen):
    count = len(table)
    for value in table.values():
        seen.add(value)
    for key in list(table.keys()):
        del table[key]
    return count


def sleep_unless_done(state, wakeup):
    if not state.is_done:
        state.waiter = wakeup
        wakeup.acquire()


def test_changes_are_found_and_loops_over_a_dict_but_not_over_its_copy():
    assert found_in(tidy, Ambush.CHANGES) == {
        "for value in table.values():": Point.LOOP,
        "seen.add(value)": Point.CHANGE,
        "del table[key]": Point.CHANGE,
    }


def test_only_a_function_that_sleeps_can_lose_its_wake_up():
    found = found_in(sleep_unless_done, Ambush.SLEEPERS)
    assert found == {"state.waiter = wakeup": Point.SLEEP}
    assert not found_in(tidy, Ambush.SLEEPERS)
