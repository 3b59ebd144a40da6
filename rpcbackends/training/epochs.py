"""An epoch of a DataLoader, with the notes from which it can be made again."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from rpcbackends import _torch
from rpcbackends.training import loader_workers, randomness
from rpcbackends.training.skips import Watch

Loader = DataLoader[Any]
Position = dict[str, Any]  # see `Record.position`


@functools.cache
def torchdata_classes() -> tuple[type, ...]:
    try:
        from torchdata.stateful_dataloader import StatefulDataLoader
    except ImportError:  # it is optional
        return ()
    return (StatefulDataLoader,)


class Record:
    """What is known of one loader. It keeps neither it nor its epoch alive."""

    def __init__(self) -> None:
        self.is_named = False  # in stateful()
        self.has_started = False
        self.pending: Position | None = None  # restored, and not yet iterated
        self._epochs: list[weakref.ref[Epoch]] = []

    def add(self, epoch: Epoch) -> None:
        self._epochs = [*(ref for ref in self._epochs if ref()), weakref.ref(epoch)]

    def epoch(self) -> Epoch | None:
        """Return the latest that is under way. A validation may have run another."""
        alive = filter(None, (ref() for ref in reversed(self._epochs)))
        return next((epoch for epoch in alive if not epoch.is_over), None)

    def position(self, loader: Loader) -> Position:
        if self.pending is not None:
            return {**self.pending, "sources": _sources(loader)}
        epoch = self.epoch()
        return {
            "sources": _sources(loader),
            "has_started": self.has_started,
            "epoch": dict(epoch.notes) if epoch else None,
        }


class Epoch:
    """Stands in for the loader's iterator, which `iterate` makes."""

    def __init__(
        self,
        loader: Loader,
        record: Record,
        iterate: Callable[[Loader], Any],
        validates: bool,
    ) -> None:
        self.notes: dict[str, Any] = {}
        self.is_over = False
        self._loader = loader
        self._record = record
        self._original = iterate
        self._validates = validates
        self._inner: Any = None
        self._skip_to: Position | None = None
        self._watch: Callable[[], Watch] | None = None

    def __iter__(self) -> Epoch:
        return self

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._started())

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in vars(self):
            raise AttributeError(name)
        return getattr(self._started(), name)

    def __next__(self) -> Any:
        self._started()
        with self._follow_skip():
            if not self.notes["taken"]:
                self.notes["at_first"] = _snapshot(self._loader)
            try:
                batch = next(self._inner)
            except StopIteration:
                self.is_over = True
                raise
        self.notes["taken"] += 1
        return batch

    def start(self) -> None:
        position = self._record.pending
        if position is not None and self.may_continue(position):
            self._record.pending = None
        else:
            position = None
        if isinstance(self._loader, torchdata_classes()):
            self._prepare_torchdata(position or {})
        elif position is not None and position["epoch"] is not None:
            return self._replay({**position, "sources": _sources(self._loader)})
        elif position is not None:
            self.start_lasting_workers(position)
        self.notes = {
            "has_started": self._record.has_started,
            "at_start": _snapshot(self._loader),
            "taken": 0,
            "validates": self._validates,
        }
        self._record.has_started = True
        self._inner = self._iterate()

    def may_continue(self, position: Position) -> bool:
        """A validation that shares training's loader must not take its place."""
        notes = position.get("epoch")
        return not (self._validates and notes and not notes["validates"])

    def restart(self) -> None:
        """Start again at the next batch, when all else has been restored."""
        self._inner, self.is_over = None, False

    def expect_skip(self, position: Position, watch: Callable[[], Watch]) -> None:
        self._skip_to, self._watch = position, functools.cache(watch)

    def start_lasting_workers(self, position: Position) -> None:
        """Persistent workers draw a seed only for their first epoch."""
        if self._loader.persistent_workers and position["has_started"]:
            before = _snapshot(self._loader)
            self._iterate()
            _rewind(self._loader, before)
            self._record.has_started = True

    def _started(self) -> Any:
        if self._inner is None:
            self.start()
        return self._inner

    def _iterate(self) -> Any:
        with loader_workers.shielded(self._loader):
            return self._original(self._loader)

    def _follow_skip(self) -> contextlib.AbstractContextManager[None]:
        if self._skip_to is not None and self._watch is not None:
            watch = self._watch()
            if not watch.is_over:
                if self.notes["taken"] != self._skip_to["epoch"]["taken"]:
                    return watch.loading()
                self._replay(self._skip_to)
                watch.undo_draws()
            self._skip_to = None
        return contextlib.nullcontext()

    def _replay(self, position: Position) -> None:
        notes = position["epoch"]
        self._inner = None
        _torch.drop_iterator(self._loader)
        with randomness.undisturbed():
            self.start_lasting_workers(notes)
            _rewind(self._loader, notes["at_start"])
            self._inner = self._iterate()
            if notes["taken"]:
                _rewind(self._loader, notes["at_first"])
            collections.deque(itertools.islice(self._inner, notes["taken"]), maxlen=0)
        set_sources(self._loader, position["sources"])
        self.notes, self._record.has_started = dict(notes), True

    def _prepare_torchdata(self, position: Position) -> None:
        """It finds its own place, but draws as it does."""
        loader: Any = self._loader
        if position:
            loader.load_state_dict(position.get("own", {}))
        if loader.next_iter_state is None:
            return
        before = _snapshot(loader)
        # This builds the saved iterator, which the next iter() returns.
        is_finished = loader.state_dict()["_iterator_finished"]
        if "sources" not in position:  # then only torchdata knows their state
            before["sources"] = _sources(loader)
        elif position["has_started"] and not (position["epoch"] or is_finished):
            self._iterate()  # the trial had let go of that one
        _rewind(loader, before)


def _parts(loader: Loader) -> list[Any]:
    inner = getattr(loader.batch_sampler, "sampler", None)
    return [loader, loader.sampler, loader.batch_sampler, inner]


def _sources(loader: Loader) -> list[dict[str, Any]]:
    """What decides an epoch's order, besides the global generators."""
    sources: list[dict[str, Any]] = []
    for part in _parts(loader):
        sources.append(source := {})
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            source["generator"] = randomness.state_of(generator)
        if hasattr(part, "set_epoch") and type(getattr(part, "epoch", None)) is int:
            source["epoch"] = part.epoch
    return sources


def set_sources(loader: Loader, sources: list[dict[str, Any]]) -> None:
    for part, source in zip(_parts(loader), sources, strict=True):
        if "generator" in source and getattr(part, "generator", None) is not None:
            part.generator.set_state(source["generator"])
        if "epoch" in source and hasattr(part, "set_epoch"):
            part.set_epoch(source["epoch"])


def _snapshot(loader: Loader) -> dict[str, Any]:
    return {"global": randomness.capture_global(), "sources": _sources(loader)}


def _rewind(loader: Loader, snapshot: dict[str, Any]) -> None:
    randomness.restore_global(snapshot["global"])
    set_sources(loader, snapshot["sources"])
