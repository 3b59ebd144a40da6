"""Follows the DataLoaders that a trial holds, so that a job can resume inside an epoch.

While a run lasts, each such loader is an instance of a subclass whose iterator is an
`Epoch`. No class of torch's, and no other loader, is changed. A loader is followed from
the moment that it is assigned to the trial, or else from when it is found there.

A *bare* iterator is one of a loader that was not followed, such as a local variable. It
has no notes, so only its count of batches is saved.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import inspect
import itertools
import math
import sys
import threading
from collections.abc import Generator, Iterator
from types import CellType, FrameType, GeneratorType
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from rpcbackends import _torch
from rpcbackends.training import epochs, randomness
from rpcbackends.training.epochs import Epoch, Loader, Position, Record
from rpcbackends.training.errors import CheckpointError

_records = WeakIdKeyDictionary()  # a `Record` for each followed loader
_validating = threading.Event()
# By attribute, the positions of loaders that the resumed trial has yet to build.
_awaited: dict[tuple[str, int], Position] = {}
_awaited_generators: set[str] = set()  # attributes that had one inside an epoch
_NUMBERS = bool, int, float
_COUNTING: Any = enumerate, type(iter([])), type(iter(()))


def is_loader(thing: Any) -> bool:
    """Any other loader with a state of its own is saved as any such object is."""
    return isinstance(thing, DataLoader) and (
        epochs.is_torchdata(thing) or not hasattr(thing, "state_dict")
    )


def follow(loader: Loader) -> Record:
    if loader not in _records:
        _records[loader] = Record(loader)
        loader.__class__ = _followed(type(loader))  # type: ignore[arg-type]
    return _records[loader]


def stop_following() -> None:
    for loader in list(_records):
        loader.__class__ = type(loader).__bases__[0]
    _records.clear()
    _awaited.clear()
    _awaited_generators.clear()
    epochs.restored_generators.clear()


@functools.cache
def _followed(cls: Any) -> type:
    def iterate(loader: Loader) -> Any:
        if (record := _records.get(loader)) is None:  # made from a followed one's type
            return cls.__iter__(loader)
        epoch = Epoch(loader, record, cls.__iter__, _validating.is_set())
        epoch.start()
        return epoch

    def reduce(loader: Loader, protocol: int) -> Any:
        return object.__new__, (cls,), vars(loader)  # a copy is not followed

    members = {"__iter__": iterate, "__reduce_ex__": reduce, "__slots__": ()}
    return type(cls)(cls.__name__, (cls,), members | {"__module__": cls.__module__})


@contextlib.contextmanager
def validating() -> Iterator[None]:
    _validating.set()
    try:
        yield
    finally:
        _validating.clear()


def inside(thing: Any) -> list[Any]:
    """Return the iterators, loaders and other values that an iterator is reading.

    Only the garbage collector can see into `zip`, `islice` or a generator's frame.
    """
    found, seen = [thing], {id(thing)}
    for item in found:
        if isinstance(item, Epoch):
            parts = [item.loader]
        elif isinstance(item, _torch.LoaderIterator):
            continue
        elif isinstance(item, Iterator | CellType) or _is_small_tuple(item):
            parts = gc.get_referents(item)
        else:
            continue
        found += {id(part): part for part in parts if id(part) not in seen}.values()
        seen.update(map(id, parts))
    return found


def _is_small_tuple(thing: Any) -> bool:
    return type(thing) is tuple and len(thing) <= 32


def loaders_in(thing: Any) -> list[Loader]:
    return list(filter(is_loader, inside(thing)))


def on_assignment(trial: Any, name: str, new: Any) -> Any:
    """Follow the loaders in a trial's attribute, and return what to assign."""
    old = vars(trial).get(name)
    if _is_restored_and_unread(old):
        raise CheckpointError(
            f"The generator {name!r} is replaced before it has gone on with its epoch, "
            "which the new one would then take for its own. Keep the iterator of a "
            "loader in its place, or exclude the loader in stateful()"
        )
    for index, loader in enumerate(loaders_in(old)):
        if loader in _records and (position := _records[loader].pending):
            _awaited[name, index] = position  # the trial builds one for each epoch
    for index, loader in enumerate(loaders_in(new)):
        is_new = loader not in _records
        follow(loader)
        if (position := _awaited.pop((name, index), None)) and is_new:
            restore(loader, position, name)
    if name not in _awaited_generators or not isinstance(new, GeneratorType):
        return new
    _awaited_generators.remove(name)
    if (name, 0) in _awaited:
        raise _cannot_go_on(name, "has not built the loader that it")
    return new if new.gi_suspended else restarted(new, trial)


def _is_restored_and_unread(thing: Any) -> bool:
    is_restored = getattr(thing, "gi_code", None) is restarted.__code__
    return (
        is_restored
        and inspect.getgeneratorstate(thing) == inspect.GEN_CREATED
        and any((record.pending or {}).get("epoch") for record in _records.values())
    )


def await_assignment(name: str, index: int, position: Position) -> None:
    _awaited[name, index] = position


def await_generator(name: str) -> None:
    _awaited_generators.add(name)


def awaited() -> dict[tuple[str, int], Position]:
    return dict(_awaited)


def capture(loader: Loader) -> Position:
    return follow(loader).position(loader)


def restore(loader: Loader, position: Position, name: str) -> None:
    """Have its next iterator go on from `position`, or the one that it has."""
    record = follow(loader)
    size = epochs.size_of(loader)
    sizes = position.get("size", {}) if position.get("epoch") else {}
    for what, saved in sizes.items():
        if size.get(what) != saved:
            raise CheckpointError(
                f"The loader {name!r} cannot go on with its epoch: its {what} was "
                f"{saved}, and is {size.get(what)}. To start a new epoch, exclude it "
                "in stateful() for one run"
            )
    record.pending, record.restored = position, (name, position)
    record.may_be_skipped = position.get("may_be_skipped", False)
    record.has_started = position.get("has_started", False)
    record.batches_taken = position.get("batches_taken", taken_at(position))
    record.seed = position.get("seed", 0)
    record.shared.has_drawn = position.get("workers_draw", False)
    epochs.set_sources(loader, position.get("sources", []))
    _torch.drop_iterator(loader)
    if epoch := record.epoch():  # the trial's constructor has started one
        record.may_be_skipped = False
        epoch.restart()


def taken_at(position: Position) -> int:
    return (position.get("epoch") or {}).get("taken", 0)


def why_inexact(loader: Loader) -> str | None:
    """Say what a resumed job could not repeat of this loader, if anything."""
    if not follow(loader).shared.has_drawn:
        return None
    datasets = randomness.datasets_in(loader.dataset)
    if loader.persistent_workers and any(map(randomness.generators_of, datasets)):
        return "its dataset has a random generator, which persistent workers keep"
    if epochs.is_torchdata(loader) and hasattr(loader.dataset, "state_dict"):
        return "its workers draw random numbers, which torchdata does not save"
    return None


def why_unsavable(iterator: Any, trial: Any) -> str | None:
    """An iterator is made afresh, so all its state must be in loaders or the trial."""
    parts = inside(iterator)
    if any(isinstance(part, itertools.cycle) for part in parts):
        return (
            "itertools.cycle repeats its own copy of the first round. For a loader, "
            "write `while True: yield from loader`"
        )
    is_generator = isinstance(iterator, GeneratorType)
    if is_generator and iterator.gi_frame and not iterator.gi_suspended:
        return None  # it has not begun
    # In a generator, a count that matters shows as a local number.
    kinds = _COUNTING if is_generator else (*_COUNTING, itertools.count)
    if counting := [type(part).__name__ for part in parts if type(part) in kinds]:
        return f"the {counting[0]} in it would start again. Count in an attribute"
    for part in parts:
        if isinstance(part, GeneratorType) and (why := _own_state_of(part, trial)):
            return why
    if any(
        is_loader(part) or isinstance(part, _torch.LoaderIterator) for part in parts
    ):
        return None
    sources = Iterator | randomness.Generator
    if is_generator and iterator.gi_suspended:
        parts = parts[1:]  # it may just draw from the global generators
    if any(isinstance(part, sources) for part in parts):
        return "it is an iterator that reads from no DataLoader"
    return None


def _own_state_of(generator: Any, trial: Any) -> str | None:
    code = generator.gi_code
    if not generator.gi_suspended or code is restarted.__code__:
        return None
    steps = list(dis.get_instructions(code))
    if sum(step.opname == "YIELD_VALUE" for step in steps) > 1:
        return f"{code.co_name} yields in several places, and would start at the first"
    loads = (s.argval for s in steps if "LOAD_FAST" in s.opname or "DEREF" in s.opname)
    read = {name for v in loads for name in (v if isinstance(v, tuple) else [v])}
    given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for name, value in generator.gi_frame.f_locals.items():
        is_own = name in read and name not in given + code.co_freevars
        if is_own and type(value) in _NUMBERS and value != _numbers(trial).get(name, 0):
            return f"{code.co_name} has a local number. Keep it in `self.{name}`"
    return None


def _numbers(trial: Any) -> dict[str, Any]:
    return {name: v for name, v in vars(trial).items() if type(v) in _NUMBERS}


def restarted(generator: Generator[Any, Any, Any], trial: Any) -> Iterator[Any]:
    """Run a new generator in the place of one that was inside an epoch.

    What it does before it gets there, such as `self.epoch += 1`, had been done before
    the checkpoint. So the trial's numbers and the random state are put back then.
    """
    numbers, random_state = _numbers(trial), randomness.capture_global()

    def undo() -> None:
        vars(trial).update(numbers)
        randomness.restore_global(random_state)

    epochs.restarting.append(undo)
    try:
        first = [*itertools.islice(generator, 1)]
    finally:
        epochs.restarting.remove(undo)
    if first:
        yield first.pop()
        yield from generator


def adopt(loader: Loader) -> Any:
    """Return an `Epoch` to replace a bare iterator that has given no batch yet."""
    _torch.drop_iterator(loader)
    with randomness.undisturbed():
        return iter(loader)


def signature(dataset: Any, sampler: Any, batch_size: Any, workers: int) -> str:
    """How checkpoints know a loader that has no name. Format 1 has this form."""
    size = len(sampler) if hasattr(sampler, "__len__") else None
    kinds = type(dataset).__name__, type(sampler).__name__
    return repr([*kinds, size, batch_size, workers])


def signature_of(loader: Loader) -> str:
    parts = loader.dataset, loader.sampler, loader.batch_size, loader.num_workers
    return signature(*parts)


class FirstBatch:
    """Sees a resumed trial through its first batch, which must not skip twice.

    A trial may count its batches, and skip them itself. A loader that it holds goes on
    by itself, so unless the skip is an `islice`, that is an error.

    For a bare iterator, skipping is the only way. But making the iterator and skipping
    draw random numbers that an uninterrupted job does not. So until the skip has ended,
    a profile function on the trial's thread notes the generators, and puts them back.
    """

    def __init__(self) -> None:
        self._bare: list[tuple[str, dict[str, Any]]] = []  # not yet made again
        self._skipping: dict[Any, tuple[str, dict[str, Any]]] = {}  # by iterator
        self._starting: tuple[str, dict[str, Any]] | None = None
        self._random_state: dict[str, Any] | None = None
        self._outer_profile: Any = None

    def expect_skip(self, name: str, notes: dict[str, Any]) -> None:
        """For a bare iterator, which the trial will make again."""
        self._bare.append((name, notes))

    def begin(self) -> None:
        if self._bare:
            self._outer_profile = sys.getprofile()
            sys.setprofile(self._on_event)

    def end(self, batches: int, batches_done: int) -> None:
        """Call on the trial's thread, when it has reported its first `batches`."""
        if sys.getprofile() == self._on_event:
            sys.setprofile(self._outer_profile)
        unfinished, self._skipping, self._bare = [*self._skipping.values()], {}, []
        for name, notes in unfinished:
            taken = notes["taken"]
            raise _cannot_go_on(name, f"did not skip the {taken} batches that it")
        for record in list(_records.values()):
            _check_continued(record, batches, batches_done)

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        code = frame.f_code
        if code is DataLoader.__iter__.__code__ and event == "call":
            self._on_iter(frame.f_locals["self"])
        elif code is _torch.LoaderIterator.__init__.__code__ and event == "return":
            if self._starting is not None:
                iterator, notes = frame.f_locals["self"], self._starting[1]
                self._skipping[iterator], self._starting = self._starting, None
                if "worker_seed" in notes:
                    _torch.set_worker_seed(iterator, notes["worker_seed"])
        elif code is _torch.LoaderIterator.__next__.__code__ and event == "call":
            self._on_next(frame.f_locals["self"])

    def _on_iter(self, loader: Loader) -> None:
        known = loader not in _records and signature_of(loader)
        for index, (_, notes) in enumerate(self._bare):
            if notes["signature"] == known:
                self._starting = self._bare.pop(index)
                if not self._skipping:
                    self._random_state = randomness.capture_global()
                if "at_start" in notes:  # format 1 has the notes of an `Epoch`
                    randomness.restore_global(notes["at_start"]["global"])
                return

    def _on_next(self, iterator: Any) -> None:
        if iterator not in self._skipping:
            return
        notes, given = self._skipping[iterator][1], _torch.batches_given(iterator)
        if given == notes["taken"]:
            del self._skipping[iterator]
            assert self._random_state is not None
            randomness.restore_global(self._random_state)
        elif not given and "at_first" in notes:
            randomness.restore_global(notes["at_first"]["global"])


def _check_continued(record: Record, batches: int, batches_done: int) -> None:
    if record.restored is None:
        return
    (name, position), record.restored = record.restored, None
    taken, epoch = taken_at(position), record.epoch()
    if record.is_sliced and epoch and epoch.is_rereading:
        raise _cannot_go_on(name, f"did not skip the {taken} batches that it")
    before = position.get("batches_taken", taken)
    usual = math.ceil(before / max(batches_done, 1)) * batches
    has_skipped = taken and record.batches_taken - before >= taken + usual
    if has_skipped and position.get("may_be_skipped") and not record.is_sliced:
        raise _cannot_go_on(name, f"skipped {taken} more batches than it")


def _cannot_go_on(name: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"The loader in {name!r} cannot go on exactly: the resumed trial {what} had "
        "used. Keep the loader in an attribute of the trial, and iterate it with no "
        "islice or skip. Or exclude it in stateful(), to accept other batches"
    )


def bare_notes(iterator: Any) -> dict[str, Any]:
    """Return what is saved of a bare iterator, or raise if that would not do."""
    dataset, sampler, batch_size, workers = _torch.loader_parts(iterator)
    if getattr(sampler, "generator", True) is None:
        raise CheckpointError(
            "it shuffles, and its loader was not an attribute of the trial when it "
            "was made"
        )
    return {
        "signature": signature(dataset, sampler, batch_size, workers),
        "taken": _torch.batches_given(iterator),
        "worker_seed": _torch.worker_seed(iterator),
    }


def fast_forward(iterator: Any, notes: dict[str, Any]) -> None:
    """Move a bare iterator, which the constructor has made again, to its place."""
    count = max(notes["taken"] - _torch.batches_given(iterator), 0)
    with randomness.undisturbed():
        next(itertools.islice(iterator, count, count), None)
