"""Follows a process's DataLoaders, so that a resumed job can go on inside an epoch.

Starting an epoch draws seeds from the random generators, and a resumed job starts one
that an uninterrupted job does not. torch has no hook there, so `__iter__` is wrapped
while a run lasts. Until a job resumes, the wrapper only takes notes.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader

from rpcbackends._torch import kept_iterator
from rpcbackends.training import loader_workers
from rpcbackends.training.epochs import (
    Epoch,
    Loader,
    Position,
    Record,
    set_sources,
    torchdata_classes,
)
from rpcbackends.training.skips import Watch

_records: weakref.WeakKeyDictionary[Loader, Record] = weakref.WeakKeyDictionary()
_unclaimed: list[tuple[str, Position]] = []  # of loaders that the trial did not name
_watches: list[Watch] = []
_validating = threading.Event()


@contextlib.contextmanager
def following() -> Iterator[None]:
    wrappers = [(DataLoader, "__iter__", _start_epoch)]
    for cls in torchdata_classes():
        wrappers += [(cls, "__iter__", _start_epoch), (cls, "state_dict", _shield)]  # type: ignore[list-item]
    with contextlib.ExitStack() as stack:
        for cls, name, wrapper in wrappers:
            original = getattr(cls, name)
            stack.callback(setattr, cls, name, original)
            setattr(cls, name, functools.partialmethod(wrapper, original))
        stack.callback(_records.clear)
        stack.callback(_unclaimed.clear)
        stack.callback(batch_is_done)
        stack.enter_context(loader_workers.during_run())
        yield


@contextlib.contextmanager
def validating() -> Iterator[None]:
    _validating.set()
    try:
        yield
    finally:
        _validating.clear()


def _start_epoch(loader: Loader, iterate: Callable[[Loader], Any]) -> Any:
    if not isinstance(loader, Hashable):
        return _shield(loader, iterate)
    record = _record_of(loader)
    epoch = Epoch(loader, record, iterate, _validating.is_set())
    position = None if record.is_named else _claim(loader, epoch)
    if position is not None:
        epoch.start_lasting_workers(position)
    if position is not None and position["epoch"] is not None:
        with _watch().loading():
            epoch.start()
        epoch.expect_skip(position, _watch)
    else:
        epoch.start()
    record.add(epoch)
    return epoch


def _shield(loader: Loader, method: Callable[[Loader], Any]) -> Any:
    with loader_workers.shielded(loader):
        return method(loader)


def _record_of(loader: Loader) -> Record:
    return _records.setdefault(loader, Record())


def can_follow(loader: Loader) -> bool:
    """Any other loader with a state of its own is saved as any such object is."""
    has_state = hasattr(loader, "state_dict")
    is_known = isinstance(loader, torchdata_classes()) or not has_state
    return is_known and isinstance(loader, Hashable)


def capture(loader: Loader) -> Position:
    record = _record_of(loader)
    record.is_named = True
    position = record.position(loader)
    if record.pending is not None:
        return position
    # Asked before its first epoch, torchdata would start one.
    if isinstance(loader, torchdata_classes()) and kept_iterator(loader) is not None:
        position["own"] = loader.state_dict()  # type: ignore[attr-defined]
    return position


def restore(loader: Loader, position: Position) -> None:
    record = _record_of(loader)
    record.is_named, record.pending = True, position
    if "sources" in position:
        set_sources(loader, position["sources"])
    if epoch := record.epoch():  # the trial's constructor has started one
        epoch.restart()


def capture_unnamed() -> list[tuple[str, Position]]:
    """Call it after the named ones are captured."""
    found = []
    for loader, record in list(_records.items()):
        if not record.is_named and not isinstance(loader, torchdata_classes()):
            position = record.position(loader)
            if position["epoch"] or loader.persistent_workers:
                found.append((_signature(loader), position))
    return found + _unclaimed


def restore_unnamed(saved: list[tuple[str, Position]]) -> None:
    _unclaimed[:] = saved
    for loader, record in list(_records.items()):
        epoch = None if record.is_named else record.epoch()
        if epoch and (position := _claim(loader, epoch)) and position["epoch"]:
            epoch.expect_skip(position, _watch)


def batch_is_done() -> None:
    while _watches:
        _watches.pop().end()


def _watch() -> Watch:
    if not _watches or _watches[-1].is_over:
        _watches.append(Watch())
    return _watches[-1]


def _signature(loader: Loader) -> str:
    """Stands for a loader that has no name."""
    kinds = [type(part).__name__ for part in (loader.dataset, loader.sampler)]
    is_sized = isinstance(loader.sampler, Sized)
    size = len(loader.sampler) if is_sized else None  # type: ignore[arg-type]
    return repr([*kinds, size, loader.batch_size, loader.num_workers])


def _claim(loader: Loader, epoch: Epoch) -> Position | None:
    for index, (signature, position) in enumerate(_unclaimed):
        if signature == _signature(loader) and epoch.may_continue(position):
            del _unclaimed[index]
            return position
    return None
