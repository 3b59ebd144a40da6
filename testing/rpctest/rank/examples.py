"""Keeps Hypothesis in step on all ranks.

Each rank runs its own engine from one seed. After every example they exchange how it
went, and each tells its engine the same, so that all generate and shrink alike.
"""

import functools
import os
import random
import threading
import time
import traceback
import types
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from rpctest.control import Aborted, Control
from rpctest.messages import JoinExamples, ShareExample


class FailedElsewhere(Exception):
    """The example failed on another rank."""


class CannotShrink(BaseException):
    """Ends the search, as the ranks' engines have seen different draws."""


class _Result(NamedTuple):
    choices: str
    clock: float
    is_rejected: bool
    origin: str | None  # the type and place of the error
    failure: str | None


class Lockstep:
    """Installed in `hypothesis.core`, once a test has imported it."""

    def __init__(self, rank: int, seed: str, control: Control, test: object) -> None:
        self._is_whole_test = hasattr(test, "is_hypothesis_test")
        self._rank = rank
        self._seed = seed
        self._control = control
        self._runs: Counter[str] = Counter()
        self._ranks_of: weakref.WeakKeyDictionary[Any, frozenset[int]]
        self._ranks_of = weakref.WeakKeyDictionary()
        self._clock = 0.0
        self._main_thread = os.getpid(), threading.get_ident()

    def install(self, core: Any) -> None:
        state = core.StateForActualGivenExecution
        state.run_engine = _around(state.run_engine, self._run)
        state.execute_once = _around(state.execute_once, self._execute)

    def _run(self, run_engine: Callable[[Any], None], state: Any) -> None:
        __tracebackhide__ = True
        if (os.getpid(), threading.get_ident()) != self._main_thread:
            return run_engine(state)
        from hypothesis import settings
        from hypothesis.internal.conjecture import engine

        test = state.wrapped_test
        name = f"{test.__module__}.{test.__qualname__}"
        self._runs[name] += 1
        # Otherwise the user has chosen a seed, or none at all.
        if test._hypothesis_internal_use_generated_seed is not None:
            seed = random.Random(f"{self._seed} {name} {self._runs[name]}").getrandbits(
                64
            )
            test._hypothesis_internal_use_generated_seed = seed
            state.random = random.Random(seed)
        ranks = self._control.ask(JoinExamples(name, self._is_whole_test))
        if len(ranks) == 1:
            return run_engine(state)
        self._ranks_of[state] = ranks
        # The ranks would race on a database, and an example includes their waits.
        deadline = state.settings.deadline
        if deadline == settings.get_profile("default").deadline:
            deadline = None
        state.settings = settings(state.settings, database=None, deadline=deadline)
        # The engine also decides by the clock when to stop.
        self._clock = time.monotonic()
        shared: Any = types.SimpleNamespace(**vars(time))
        shared.monotonic = shared.perf_counter = lambda: self._clock
        own, engine.time = engine.time, shared
        try:
            return run_engine(state)
        finally:
            engine.time = own

    def _execute(
        self, execute_once: Callable[..., Any], state: Any, data: Any, **options: Any
    ) -> Any:
        __tracebackhide__ = True
        if state not in self._ranks_of:
            return execute_once(state, data, **options)
        from hypothesis.errors import Flaky, UnsatisfiedAssumption

        value = error = None
        try:
            value = execute_once(state, data, **options)
        except (Aborted, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as raised:
            error = raised
        # In the last replay, Hypothesis objects if this rank is not one that fails.
        passed_replay = options.get("expected_failure") and isinstance(error, Flaky)
        own = _result_of(data, None if passed_replay else error)
        results: dict[int, _Result] = self._control.ask(
            ShareExample(self._ranks_of[state], own, own.failure)
        )
        self._clock = max(result.clock for result in results.values())
        failed = [rank for rank in sorted(results) if results[rank].failure]
        if len({result.choices for result in results.values()}) > 1:
            if failed and own.failure:
                raise CannotShrink(
                    f"{own.failure}\nThe ranks drew different values, so the example "
                    f"was not shrunk. This rank drew {own.choices}"
                ) from error
            if failed:
                raise Aborted(f"the example failed on rank {failed[0]}")
            del self._ranks_of[state]  # their strategies differ, so each goes alone
        elif failed and options.get("is_final"):
            if not own.failure:
                raise FailedElsewhere(f"the example failed on rank {failed[0]}")
        elif failed:
            # On the rank that failed as well: engines tell bugs apart by their type.
            _raise_stand_in(str(results[failed[0]].origin))
        elif any(result.is_rejected for result in results.values()):
            raise UnsatisfiedAssumption
        if error:
            raise error
        return value


def _result_of(data: Any, error: BaseException | None) -> _Result:
    from hypothesis import errors
    from hypothesis.core import failure_exceptions_to_catch, skip_exceptions_to_reraise

    if isinstance(error, skip_exceptions_to_reraise()):
        raise error
    is_rejected = isinstance(error, errors.UnsatisfiedAssumption)
    origin = failure = None
    if error and isinstance(error, failure_exceptions_to_catch()) and not is_rejected:
        place = traceback.extract_tb(error.__traceback__)[-1]
        origin = f"{type(error).__name__} at {place.filename}:{place.lineno}"
        message = str(error).partition("\n")[0]
        failure = f"{origin}: {message}"
    return _Result(repr(data.choices), time.monotonic(), is_rejected, origin, failure)


@functools.cache
def _stand_in(origin: str) -> type[Exception]:
    return type(origin, (FailedElsewhere,), {})


def _raise_stand_in(origin: str) -> None:
    raise _stand_in(origin)(origin)


def _around(method: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return ours(method, *args, **kwargs)

    return replacement
