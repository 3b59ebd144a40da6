"""`dist_init`, and the description of a test that it records."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from rpcbackends.transports import Feature

MARK = "dist_init"
DEFAULT_WORLD_SIZE = 4


@dataclass(frozen=True)
class Spec:
    """The arguments of `dist_init`."""

    world_size: int | None
    setup_rpc: bool
    setup_process_group: bool
    clean_shutdown: bool
    check_leaks: bool
    timeout: float | None
    rpc_options: Mapping[str, Any]
    requires: Collection[Feature]


def dist_init(
    test: Any = None,
    /,
    *,
    world_size: int | None = None,
    setup_rpc: bool = True,
    setup_process_group: bool = False,
    clean_shutdown: bool = True,
    check_leaks: bool = True,
    timeout: float | None = None,
    rpc_options: Mapping[str, Any] | None = None,
    requires: Collection[Feature] = (),
) -> Any:
    """Run a test, or each test of a class, in several fresh processes at once.

    Args:
        world_size: The number of ranks: by default the class's `world_size`, or 4.
        setup_rpc: Start RPC before the test, with the names "worker<rank>".
        setup_process_group: Start the default process group, on gloo.
        clean_shutdown: End RPC gracefully. If false, it ends abruptly, and what
            it still holds does not count as a leak.
        check_leaks: Fail if RRefs, autograd contexts, threads or processes remain.
        timeout: Seconds for the test's body; by default `rpctest_timeout`, 60.
        rpc_options: Fields of the backend's options, such as `rpc_timeout`.
        requires: Features without which a backend skips the test as unsupported.
    """
    if world_size is not None:
        check_world_size(world_size)
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be positive seconds, not {timeout!r}")
    spec = Spec(
        world_size,
        setup_rpc,
        setup_process_group,
        clean_shutdown,
        check_leaks,
        timeout,
        dict(rpc_options or {}),
        tuple(requires),
    )

    def decorate(target: Any) -> Any:
        if not callable(target):
            raise TypeError(
                f"dist_init takes its options by keyword, as in world_size={target!r}"
            )
        marked = getattr(pytest.mark, MARK)(spec=spec)(target)
        return pytest.mark.usefixtures("cluster")(marked)

    return decorate if test is None else decorate(test)


def check_world_size(world_size: object) -> None:
    if not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, not {world_size!r}")


def spec_of(item: pytest.Item) -> Spec | None:
    """Return the test's `dist_init` arguments, or None for an ordinary test."""
    mark = item.get_closest_marker(MARK)
    if mark is None:
        return None
    if "spec" not in mark.kwargs:
        raise pytest.UsageError(
            f"{item.nodeid}: use the decorator rpctest.dist_init, not its mark"
        )
    return mark.kwargs["spec"]


def key_of(item: pytest.Item) -> str:
    """Name a test so that another pytest process finds it, whatever its arguments."""
    inside_module = [
        node.name
        for node in item.listchain()
        if isinstance(node, pytest.Class | pytest.Item)
    ]
    return "::".join([str(item.path), *inside_module])
