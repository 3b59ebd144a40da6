import asyncio
import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rpcbackends.observe import Guard, guard_statuses


def broken(*args):
    raise OSError("disk full")


def test_a_healthy_function_keeps_its_result_name_and_docstring():
    @Guard("healthy")
    def double(x):
        """Twice x."""
        return 2 * x

    assert (double(2), double.__name__, double.__doc__) == (4, "double", "Twice x.")


def test_a_failure_is_logged_once_and_switches_off_its_guard_alone(caplog):
    guard, other = Guard("exporter"), Guard("tracer")
    export, sibling = guard(fallback=7)(broken), guard(lambda: "ran")

    assert [export(), export(), sibling()] == [7, 7, None]
    assert other.call(len, "abc") == 3
    [record] = caplog.records
    assert "exporter" in record.getMessage() and record.exc_info[0] is OSError
    status = guard.status()
    assert (status.enabled, status.failures, status.skipped) == (False, 1, 2)
    assert status.last_error == "OSError: disk full"
    assert status in guard_statuses() and other.status().enabled


def test_a_strict_guard_raises_and_stays_on(caplog):
    guard = Guard("asked for", strict=True)
    for _ in range(2):
        with pytest.raises(OSError, match="disk full"):
            guard(broken)()
    assert guard.status().enabled and guard.status().failures == 2
    assert not caplog.records


def test_budget_and_reset(caplog):
    guard = Guard("flaky", budget=3)
    states = [(guard.call(broken), guard.status().enabled)[1] for _ in range(3)]
    assert states == [True, True, False] and len(caplog.records) == 1
    guard.reset()
    assert guard.call(len, "ab") == 2 and guard.status().failures == 0


def test_cooldown_switches_the_guard_back_on(monkeypatch):
    now = time.monotonic()
    guard = Guard("passing fault", cooldown=600)
    guard.call(broken)
    assert guard.call(len, "ab") is None
    monkeypatch.setattr(time, "monotonic", lambda: now + 1200)
    assert guard.call(len, "ab") == 2
    guard.call(broken)
    assert not guard.status().enabled


def test_a_fallback_is_a_value_and_a_factory_makes_fresh_ones():
    guard = Guard("fallbacks")
    assert guard(fallback=broken)(broken)() is broken
    fresh = guard(fallback_factory=list)(broken)
    assert fresh() == [] and fresh() is not fresh()
    assert guard(fallback_factory=broken)(broken)() is None
    with pytest.raises(TypeError, match="not both"):
        guard(fallback=1, fallback_factory=list)


def test_cleanup_runs_while_the_guard_is_off():
    guard = Guard("writer")
    guard.call(broken)
    assert guard(cleanup=True)(lambda: "closed")() == "closed"
    assert guard(cleanup=True)(broken)() is None


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_interrupts_pass_through(kind):
    guard = Guard("interrupted")

    @guard
    def observe():
        raise kind

    with pytest.raises(kind):
        observe()
    assert guard.status().failures == 0


def test_on_disable_is_called_once_under_contention_and_may_fail():
    seen = []
    guard = Guard("shared", budget=5, on_disable=lambda s: broken(seen.append(s)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(guard(broken), range(200)))
    status = guard.status()
    assert len(seen) == 1 and not seen[0].enabled
    assert status.failures + status.skipped == 200


def test_coroutines_and_callable_objects():
    class Upload:
        async def __call__(self, fail):
            await asyncio.sleep(0)
            return broken() if fail else "sent"

    for function in (Upload(), Upload().__call__):
        upload = Guard("upload")(fallback="skipped")(function)
        results = [asyncio.run(upload(fail)) for fail in (False, True, False)]
        assert results == ["sent", "skipped", "skipped"]


def test_generators_end_early_then_yield_their_fallback():
    @Guard("rows")(fallback=["none"])
    def rows():
        yield (yield 1)
        broken()

    running = rows()
    assert [next(running), running.send(2), *running] == [1, 2]
    assert list(rows()) == ["none"]


def test_async_generators_end_early_then_yield_their_fallback():
    @Guard("rows")(fallback=["none"])
    async def rows():
        yield 1
        broken()

    async def collect():
        return [row async for row in rows()]

    assert [asyncio.run(collect()), asyncio.run(collect())] == [[1], ["none"]]


@pytest.mark.parametrize("reaction", ["ignore", "swallow", "fail"])
def test_the_error_of_a_watched_block_stays_the_users(reaction):
    guard = Guard("timer")

    @contextlib.contextmanager
    @guard(fallback=[None])
    def timed():
        try:
            yield
        except ValueError:
            if reaction == "ignore":
                raise
            if reaction == "fail":
                broken()

    for _ in range(2):
        with pytest.raises(ValueError, match="the user's"), timed():
            raise ValueError("the user's")
    assert guard.status().failures == (reaction == "fail")


def test_the_error_of_a_watched_async_block_stays_the_users():
    guard = Guard("timer")

    @contextlib.asynccontextmanager
    @guard
    async def timed():
        yield

    async def work():
        async with timed():
            raise ValueError("the user's")

    with pytest.raises(ValueError, match="the user's"):
        asyncio.run(work())
    assert guard.status().failures == 0


@pytest.mark.parametrize("options", [{"budget": 0}, {"cooldown": 0}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Guard("bad", **options)


def test_the_package_does_not_import_torch():
    code = "import sys, rpcbackends.observe; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_fallback_is_computed_from_the_arguments_when_failing_and_when_off():
    guard = Guard("wrapper")

    @guard(fallback_from=lambda items, *, times: items * times)
    def count(items, *, times):
        raise OSError

    @guard(fallback_from=lambda items: items)
    def each(items):
        yield 1 / 0

    assert [count([1], times=2), count([2], times=1)] == [[1, 1], [2]]
    assert list(each("ab")) == ["a", "b"] and guard.status().skipped == 2
    with pytest.raises(TypeError, match="fallback_from alone"):
        guard(fallback=1, fallback_from=abs)


def test_strictness_is_decided_for_each_error(caplog):
    fatal = {KeyError}
    guard = Guard("picky", budget=2, strict=lambda error: type(error) in fatal)
    with pytest.raises(KeyError):
        guard.call({}.pop, "absent")
    fatal.clear()
    assert guard.call({}.pop, "absent") is None
    assert (guard.status().failures, guard.status().enabled) == (2, True)
    assert "'picky' failed" in caplog.text
    assert Guard("broken", strict=lambda error: 1 / 0).call({}.pop, 1) is None
    with pytest.raises(TypeError, match="a function of the error"):
        Guard("careless", strict=lambda: True)
