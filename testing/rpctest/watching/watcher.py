"""Puts the watchers into a process. Every harness starts them through this class."""

from __future__ import annotations

import functools
import gc
import inspect
import logging
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from rpctest.checks import Check
from rpctest.checks.events import Acquired, Finding, Released, Timed
from rpctest.collectives import calls
from rpctest.imports import when_imported
from rpctest.watching.files import FileWatcher
from rpctest.watching.reporter import Reporter, surround
from rpctest.watching.signals import STORES, watch_signals

if TYPE_CHECKING:
    import torch

    from rpctest.watching.interception import Interceptor

# These keep the futures of their calls to themselves, and drop them if interrupted.
_UNREADABLE = ("rpcbackends.optim.", "rpcbackends.training.")

_current: Watcher | None = None


def declare_replicas(
    tensors: torch.nn.Module | Mapping[str, torch.Tensor],
    group: torch.distributed.ProcessGroup | None = None,
) -> None:
    """Declare that a module's parameters, or named tensors, are equal across ranks.

    The replicas check then compares them as it does DDP's parameters, for as long as
    the module lives. Declare what torch does not know of, such as the norms of a
    tensor-parallel model, or an embedding that two pipeline stages share. Where the
    check is not running, the call does nothing.

    Args:
        tensors: A module, or a dict of tensors by name. Every rank of `group` gives
            the same names.
        group: The ranks that hold the replicas, by default all.
    """
    import torch

    if not isinstance(tensors, torch.nn.Module | Mapping):
        raise TypeError(
            "declare_replicas takes a module, or a dict of tensors by name, not a "
            f"{type(tensors).__name__}"
        )
    values = list(
        tensors.values() if isinstance(tensors, Mapping) else tensors.parameters()
    )
    if not values or not all(isinstance(value, torch.Tensor) for value in values):
        raise ValueError("declare_replicas needs at least one tensor, and only tensors")
    if torch.distributed.get_rank(group) < 0:
        raise ValueError("declare_replicas was given a group that lacks this rank")
    interceptor = _current and _current.interceptor
    if interceptor and interceptor.is_recording and interceptor.replicas:
        interceptor.replicas.declare(tensors, group)


class Watcher:
    """Watches one process for `checks`, and tells the judge between `open` and `close`.

    It imports no torch, and stays out of torch's dispatcher until a default process
    group starts. Its patches last as long as the process, and only pass calls on while
    it is closed, as it is in a forked child.

    A harness that learns of a rank only when it joins a group overrides `on_join` and
    `on_leave`.
    """

    def __init__(self, checks: Collection[Check]) -> None:
        global _current
        _current = self
        self.reporter = Reporter()
        self.interceptor: Interceptor | None = None
        self.strike: Callable[[str], None] = lambda operation: None
        self._checks = checks
        self._files: FileWatcher | None = None
        self._errors = _UnreadErrors(self.reporter)
        os.register_at_fork(after_in_child=self.close)
        if set(checks) - {Check.ERRORS}:
            when_imported("torch.distributed.distributed_c10d", self._watch_groups)

    def open(self, send: Callable[[Timed], None]) -> None:
        self.reporter.send = send
        if Check.ERRORS in self._checks:
            logging.getLogger("rpcbackends").addHandler(self._errors)

    def watch_files(self, uses_rpc: Callable[[], bool]) -> None:
        """`uses_rpc` says whether calls may have ordered this rank with another."""
        if Check.FILES in self._checks and not self._files:
            self._files = FileWatcher(self.reporter, uses_rpc)
            watch_signals(self.reporter)

    def check_for_rpc(self) -> None:
        if self._files:
            self._files.check_for_rpc()

    def finish(self) -> None:
        """Tell what only the end can show."""
        self._end_replicas()
        if Check.ERRORS in self._checks and "rpcbackends.rpc" in sys.modules:
            gc.collect()  # an error is unread once its future has gone
        self.reporter.flush()

    def close(self) -> None:
        self.reporter.close()
        logging.getLogger("rpcbackends").removeHandler(self._errors)
        if self.interceptor:
            self.interceptor.forget()

    def intercept(self) -> Interceptor:
        if self.interceptor is None:
            from rpctest.watching.interception import Interceptor

            self.interceptor = Interceptor(
                self.reporter, self._checks, lambda operation: self.strike(operation)
            )
        return self.interceptor

    def on_join(self, group: torch.distributed.ProcessGroup, store: Any) -> None:
        """Called when this process has started a default group."""

    def on_leave(self) -> None:
        """Called when that group has been destroyed."""

    def _end_replicas(self) -> None:
        if self.interceptor and self.interceptor.replicas:
            self.interceptor.replicas.end_all()
        self.reporter.flush()

    def _watch_groups(self, c10d: Any) -> None:
        signature = inspect.signature(c10d._new_process_group_helper)

        def before_group(*args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs).arguments
            # A group with local synchronization has a hash for a name, not a number.
            is_numbered = str(c10d._world.group_count - 1) == given["group_name"]
            ranks, interceptor = given["global_ranks_in_group"], self.interceptor
            if ranks and is_numbered and interceptor and interceptor.is_recording:
                interceptor.tell_new_group(ranks, given.get("timeout"))
            self.reporter.tell(Released(STORES))

        def after_group(*_: object, **__: object) -> None:
            self.reporter.tell(Acquired(STORES))

        surround(c10d, "_new_process_group_helper", before_group, after_group)
        change = functools.partial(self._change_default_group, c10d)
        surround(c10d, "_update_default_pg", after=change)

    def _change_default_group(self, c10d: Any, group: Any) -> None:
        if self.interceptor and self.interceptor.is_recording:
            self._end_replicas()
            self.interceptor.forget()
            self.on_leave()
        backend, store = c10d._world.pg_map.get(group, ("fake", None))
        if backend not in ("fake", "threaded"):
            self.on_join(group, store)
            if self.reporter.is_open:
                self.intercept().is_recording = True
                self.reporter.tell(calls.Joined(group.rank(), group.size()))


class _UnreadErrors(logging.Handler):
    """Takes the records that rpcbackends logs for errors that nobody has read."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter = reporter

    def emit(self, record: logging.LogRecord) -> None:
        if kind := getattr(record, "unread_error", None):
            from rpcbackends.errors import RpcTimeoutError, WorkerLostError

            # These are the fate of a call, and no mistake in the function.
            is_fate = issubclass(kind, RpcTimeoutError | WorkerLostError)
            if not (is_fate or vars(record)["unread_function"].startswith(_UNREADABLE)):
                headline, _, rest = record.getMessage().partition("\n")
                text = f"lost an error: {headline}\n\n{rest}"
                self._reporter.tell_later(Finding(Check.ERRORS, text))
        elif not (self._has_company(record) or record.levelno < logging.WARNING):
            assert logging.lastResort is not None
            logging.lastResort.handle(record)

    def _has_company(self, record: logging.LogRecord) -> bool:
        """With no other handler, logging would have written to standard error."""
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger and all(handler is self for handler in logger.handlers):
            logger = logger.parent if logger.propagate else None
        return logger is not None
