"""The scope rules: which fixtures the pytest process sets up, and which each rank."""

from typing import Any, NamedTuple

import cloudpickle
import pytest

from rpctest.messages import SharedFixture

FixtureKey = tuple[str, str]


class Effects(NamedTuple):
    """What a fixture did as the pytest process set it up; see `fixture_effects`."""

    is_only_in_memory: bool = False
    settings: dict[str, object] = {}


EFFECTS = pytest.StashKey[dict[pytest.FixtureDef[Any], Effects]]()

# Their fixtures act on the process that has them: `setup_class`, event loops, mocks.
_PER_PROCESS_PLUGINS = ("_pytest", "pytest_asyncio", "pytest_mock")


def fixture_key(fixturedef: pytest.FixtureDef[Any]) -> FixtureKey:
    return fixturedef.argname, fixturedef.func.__qualname__


def is_shared(fixturedef: pytest.FixtureDef[Any]) -> bool:
    """Whether the pytest process sets the fixture up, and the ranks get a copy."""
    if fixturedef.argname in ("tmp_path", "tmp_path_factory"):
        return True
    return fixturedef.scope != "function" and not _is_per_process(fixturedef)


def is_for_ranks_only(fixturedef: pytest.FixtureDef[Any]) -> bool:
    """Whether the pytest process leaves the fixture out for a `dist_init` test."""
    return fixturedef.scope == "function" and not is_shared(fixturedef)


def _is_per_process(fixturedef: pytest.FixtureDef[Any]) -> bool:
    package = fixturedef.func.__module__.partition(".")[0]
    return package in _PER_PROCESS_PLUGINS or fixturedef.argname == "event_loop_policy"


def supply(
    fixturedef: pytest.FixtureDef[Any], request: Any, value: object
) -> tuple[object]:
    """Answer `pytest_fixture_setup` with `value`, so that the fixture does not run."""
    fixturedef.cached_result = (value, fixturedef.cache_key(request), None)
    # pytest reads the cache; any result but None only ends the hook.
    return (value,)


def pack_shared(item: pytest.Function) -> dict[FixtureKey, SharedFixture]:
    """Pickle the values of the shared fixtures that were set up for `item`."""
    info = item._fixtureinfo
    fixturedefs = [found for chain in info.name2fixturedefs.values() for found in chain]
    wanted = set(info.argnames).union(
        *(found.argnames for found in fixturedefs if not is_shared(found))
    )
    # One with no result is overridden by a closer fixture.
    shared = [f for f in fixturedefs if is_shared(f) and f.cached_result]
    values = {found: _pack(found, found.argname in wanted) for found in shared}
    left_behind = {found.argname for found in shared if not values[found][1]}
    packed = {}
    for found in shared:
        effects = item.config.stash.get(EFFECTS, {}).get(found, Effects())
        packed[fixture_key(found)] = SharedFixture(
            values[found][0],
            effects.is_only_in_memory and left_behind.isdisjoint(found.argnames),
            cloudpickle.dumps(effects.settings),
        )
    return packed


def _pack(fixturedef: pytest.FixtureDef[Any], is_wanted: bool) -> tuple[bytes, bool]:
    """Return a pickle, and whether it is of the value and not of a stand-in."""
    assert fixturedef.cached_result
    value = fixturedef.cached_result[0]
    if isinstance(value, pytest.TempPathFactory):
        value.getbasetemp()  # or each rank would make, or clear, its own
    try:
        return cloudpickle.dumps(value), True
    except Exception as error:  # `__reduce__` can raise anything
        explanation = (
            f"the {fixturedef.scope}-scoped fixture {fixturedef.argname!r} cannot "
            "work across processes: it is set up once, in the pytest process, and "
            f"its value cannot be pickled for the ranks ({error}). Give it function "
            "scope to set it up in each rank, or have it return something plain, "
            "such as a path or an address."
        )
    if is_wanted:
        pytest.fail(explanation, pytrace=False)
    return cloudpickle.dumps(_LeftBehind(explanation)), False


def pack_or_explain(value: object, name: str) -> bytes:
    """Pickle `value`, or else something that says, if it is used, why it is absent."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # `__reduce__` can raise anything
        return cloudpickle.dumps(
            _LeftBehind(
                f"{name} was set by pytest_sessionstart, which runs once, in the "
                f"pytest process, and cannot be pickled for the ranks ({error}). Set "
                "it in pytest_configure, which runs for them too."
            )
        )


class _LeftBehind:
    """Stands in for a value that no rank is known to need."""

    def __init__(self, explanation: str) -> None:
        self.explanation = explanation

    def __reduce__(self) -> tuple[Any, ...]:
        return _LeftBehind, (self.explanation,)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(self.explanation)
