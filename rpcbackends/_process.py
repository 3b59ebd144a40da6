"""Changes to the whole process."""

import contextlib
import functools
import os
from collections.abc import Callable

Hook = Callable[[], object]

_before_fork: list[Hook] = []
_after_fork_in_parent: list[Hook] = []
_after_fork_in_child: list[Hook] = []


def on_fork(
    *,
    before: Hook | None = None,
    in_parent: Hook | None = None,
    in_child: Hook | None = None,
) -> None:
    """Like `os.register_at_fork`: `before` hooks run last first, others in order."""
    if before is not None:
        _before_fork.insert(0, before)
    if in_parent is not None:
        _after_fork_in_parent.append(in_parent)
    if in_child is not None:
        _after_fork_in_child.append(in_child)


def _run_all(hooks: list[Hook]) -> None:
    """Run every hook, even after one has raised."""
    with contextlib.ExitStack() as stack:
        for hook in reversed(hooks):
            stack.callback(hook)


os.register_at_fork(
    before=functools.partial(_run_all, _before_fork),
    after_in_parent=functools.partial(_run_all, _after_fork_in_parent),
    after_in_child=functools.partial(_run_all, _after_fork_in_child),
)
