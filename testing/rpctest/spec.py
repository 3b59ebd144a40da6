"""`dist_init`, and the description of a test that it records."""

import dataclasses
import enum
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pytest

MARK = "dist_init"
DEFAULT_WORLD_SIZE = 4


@dataclasses.dataclass(frozen=True)
class Spec:
    """The options of a test: its own, else its class's, else these."""

    world_size: int | Sequence[int] | None = None
    stages: Sequence[int] | None = None
    setup_rpc: bool = True
    setup_process_group: bool = False
    process_group_backend: str = "gloo"
    clean_shutdown: bool = True
    check_leaks: bool = True
    check_collectives: bool = True
    check_replicas: bool = True
    check_buffers: bool = True
    check_files: bool = True
    check_errors: bool = True
    timeout: float | None = None
    rpc_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    requires: Collection[enum.Enum] = ()


def dist_init(
    test: Any = None,
    /,
    *,
    world_size: int | Sequence[int] | None = None,
    stages: Sequence[int] | None = None,
    setup_rpc: bool | None = None,
    setup_process_group: bool | None = None,
    process_group_backend: str | None = None,
    clean_shutdown: bool | None = None,
    check_leaks: bool | None = None,
    check_collectives: bool | None = None,
    check_replicas: bool | None = None,
    check_buffers: bool | None = None,
    check_files: bool | None = None,
    check_errors: bool | None = None,
    timeout: float | None = None,
    rpc_options: Mapping[str, Any] | None = None,
    requires: Collection[enum.Enum] | None = None,
) -> Any:
    """Run a test, or each test of a class, in several fresh processes at once.

    Use it bare or with arguments. On a method or a subclass, it changes only those of
    the class's options that it names. The test runs once for each `--rpc-backend`, even
    with `setup_rpc=False`, since it may call `cluster.init_rpc`.

    Each rank has torchrun's variables, such as `RANK`, `LOCAL_RANK` and `WORLD_SIZE`,
    and a free `MASTER_ADDR` and `MASTER_PORT` unless a fixture has set them. It has its
    own seed for `random`, NumPy and torch, derived from the run's seed. A seed for
    NumPy or torch that a test module sets on import is kept.

    A rank that reaches the end of the test keeps serving calls until all ranks have.
    After a skip or an xfail in one rank, the others run on until they finish or can
    only be waiting for it, and the test still fails if one of them fails or hangs.
    `sys.exit(0)` ends a rank at once. If every rank calls it the test fails, unless the
    call is the test's own last statement, outside any `if` or loop.

    Args:
        test: The function, method or class, when the decorator is used bare.
        world_size: The number of ranks: by default the class's `world_size`, or 4. A
            list makes one test for each size, as does parametrizing `world_size`.
        stages: World sizes on which one test runs in turn, each time in new processes
            and with the same `tmp_path`. `cluster.stage` says which turn it is.
        setup_rpc: Start RPC before the test, with the names `worker0`, `worker1` and
            so on. True by default.
        setup_process_group: Start the default process group. False by default.
        process_group_backend: That group's backend, "gloo" by default. Naming one
            starts the group. With "nccl" each rank gets its own GPU, and the test is
            skipped if there are too few.
        clean_shutdown: End RPC gracefully, which is the default. If false, RPC ends
            abruptly, and the RRefs and contexts that it still holds are not leaks.
        check_leaks: Fail if RRefs, autograd contexts, threads or child processes
            remain `rpctest_leak_timeout` seconds after the test. This check and the
            five below are on by default.
        check_collectives: Fail if the ranks' collectives do not match, or deadlock.
        check_replicas: Fail if tensors that are declared equal across ranks differ.
        check_buffers: Fail if a tensor is used while a collective works on it.
        check_files: Fail if ranks race for a file.
        check_errors: Fail for a remote function's or callback's error that nobody read.
        timeout: Seconds for the test's body: by default the setting `rpctest_timeout`,
            which is 60. Setup and teardown each get at least 120.
        rpc_options: Fields of the backend's options, such as `{"rpc_timeout": 5}`.
        requires: Members of `Feature`. On a backend that lacks one of them, the test
            is skipped as unsupported.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    named = _checked({name: given[name] for name in given.keys() - {"test"}})

    def decorate(target: Any) -> Any:
        if not callable(target):
            raise TypeError(
                f"dist_init takes its options by keyword, as in world_size={target!r}"
            )
        marked = getattr(pytest.mark, MARK)(options=named)(target)
        return pytest.mark.usefixtures("cluster")(marked)

    return decorate if test is None else decorate(test)


def _checked(named: dict[str, Any]) -> dict[str, Any]:
    if "timeout" in named and not named["timeout"] > 0:
        raise ValueError(f"timeout must be positive seconds, not {named['timeout']!r}")
    if "world_size" in named and "stages" in named:
        raise ValueError("stages gives the world sizes: leave out world_size")
    if "stages" in named:
        named |= {"stages": _sizes("stages", named["stages"]), "world_size": None}
    elif isinstance(size := named.get("world_size"), list | tuple | range):
        named |= {"world_size": _sizes("world_size", size), "stages": None}
    elif size is not None:
        check_world_size(size)
        named["stages"] = None
    if "process_group_backend" in named:
        named.setdefault("setup_process_group", True)
    named["rpc_options"] = dict(named.get("rpc_options", {}))
    if "requires" in named:
        named["requires"] = tuple(named["requires"])
    return named


def _sizes(option: str, sizes: object) -> tuple[int, ...]:
    if not isinstance(sizes, list | tuple | range) or not sizes:
        raise ValueError(f"{option} must list at least one size, not {sizes!r}")
    for size in sizes:
        check_world_size(size)
    return tuple(sizes)


def check_world_size(world_size: object) -> None:
    if not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, not {world_size!r}")


def spec_of(item: pytest.Item) -> Spec | None:
    """Return the test's `dist_init` arguments, or None for an ordinary test."""
    if item.get_closest_marker(MARK) is None:
        return None
    spec = Spec()
    # From the outermost to the closest, and from a base class to its heirs.
    for mark in (mark for node in item.listchain() for mark in node.own_markers):
        if mark.name != MARK:
            continue
        if "options" not in mark.kwargs:
            raise pytest.UsageError(
                f"{item.nodeid}: use the decorator rpctest.dist_init, not its mark"
            )
        named = mark.kwargs["options"]
        rpc_options = {**spec.rpc_options, **named["rpc_options"]}
        spec = dataclasses.replace(spec, **named | {"rpc_options": rpc_options})
    return spec


def key_of(item: pytest.Item) -> str:
    """Name a test so that another pytest process finds it, whatever its arguments."""
    inside_module = [
        node.name
        for node in item.listchain()
        if isinstance(node, pytest.Class | pytest.Item)
    ]
    return "::".join([str(item.path), *inside_module])
