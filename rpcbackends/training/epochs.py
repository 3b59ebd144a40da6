"""An epoch of a DataLoader, with the notes from which it can be made again.

torch's iterators cannot be saved. But an epoch's order follows from the state of a few
generators at two moments: at `iter`, and at the first batch. An `Epoch` notes both, and
counts its batches. To resume, it starts again from those states and drops as many
batches, and the program's generators are left as they were. torchdata's loader jumps to
its place instead, wherever that gives the same batches.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import multiprocessing
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from rpcbackends import _torch
from rpcbackends.training import loader_workers, randomness
from rpcbackends.training.errors import CheckpointError

Loader = DataLoader[Any]
Position = dict[str, Any]  # see `Record.position`

# For each generator on its way back to its epoch, what undoes its steps so far.
restarting: list[Callable[[], None]] = []
# Those of a resumed trial, from which reading an epoch again may draw.
restored_generators: list[randomness.Generator] = []


def is_torchdata(loader: Loader) -> bool:
    kind = _torch.loaded("torchdata.stateful_dataloader:StatefulDataLoader")
    return isinstance(loader, kind or ())


class Record:
    """What is known of one loader. It keeps neither the loader nor its epochs alive."""

    def __init__(self, loader: Loader) -> None:
        self.has_started = False
        self.pending: Position | None = None  # restored, and not yet iterated
        self.may_be_skipped = False  # by the trial, to the pending position
        self.is_sliced = False  # the trial does skip to it, with `islice`
        self.restored: tuple[str, Position] | None = None  # until the first batch
        self.batches_taken = 0  # by training, in the whole job
        self.seed = 0  # of the latest epoch of persistent workers
        self.shared: Any = loader_workers.Shared()
        if loader.num_workers:
            self.shared = multiprocessing.RawValue(loader_workers.Shared)
        self.epochs: list[weakref.ref[Epoch]] = []

    def epoch(self) -> Epoch | None:
        """Return the latest that is under way. A validation may have run another."""
        alive = filter(None, (ref() for ref in reversed(self.epochs)))
        return next((epoch for epoch in alive if not epoch.is_over), None)

    def position(self, loader: Loader) -> Position:
        epoch = self.epoch()
        position = self.pending or {"epoch": dict(epoch.notes) if epoch else None}
        if self.pending is None and self._can_jump(loader):
            position["own"] = loader.state_dict()  # type: ignore[attr-defined]
        return position | {
            "sources": sources_of(loader),
            "has_started": self.has_started,
            "may_be_skipped": True,  # in format 1, not if `stateful()` named it
            "batches_taken": self.batches_taken,
            "seed": self.seed,
            "workers_draw": self.shared.has_drawn,
            "size": size_of(loader),
        }

    def _can_jump(self, loader: Loader) -> bool:
        # Asked before its first epoch, torchdata would start one.
        if not is_torchdata(loader) or _torch.kept_iterator(loader) is None:
            return False
        if (epoch := self.epoch()) is not None and epoch.is_rereading:
            return False
        if hasattr(loader.dataset, "state_dict"):
            return True  # it may not start from the beginning again
        # torchdata saves neither what workers draw, nor what torch's samplers do.
        samplers = parts_of(loader)[1:4]
        draws = [s for s in samplers if hasattr(s, "generator")]
        is_own = all(type(s).__module__.startswith("torchdata.") for s in draws)
        return is_own and not self.shared.has_drawn


class Epoch:
    """Stands in for the loader's iterator, which `iterate` makes."""

    def __init__(
        self,
        loader: Loader,
        record: Record,
        iterate: Callable[[Loader], Any],
        validates: bool,
    ) -> None:
        self.loader = loader
        self.notes: dict[str, Any] = {}
        self.is_over = False
        self._record = record
        self._original = iterate
        self._validates = validates
        self._inner: Any = None
        self._is_stale = False  # it was started before its loader was restored
        self._to_reread = 0  # batches that were used before the checkpoint
        self._reread_state: Any = None  # of the generators, as of the next of those
        record.epochs = [*(ref for ref in record.epochs if ref()), weakref.ref(self)]

    @property
    def is_rereading(self) -> bool:
        return self._to_reread > 0

    def __iter__(self) -> Epoch:
        return self

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __next__(self) -> Any:
        inner = self._started()
        if self._to_reread and self._is_skipped_by_trial():
            return self._reread()
        while self._to_reread:
            self._reread()
        if not self.notes["taken"]:
            self.notes["at_first"] = _snapshot(self.loader)
        try:
            batch = next(inner)
        except StopIteration:
            self.is_over = True
            raise
        self.notes["taken"] += 1
        self._record.batches_taken += not self._validates
        return batch

    def start(self) -> None:
        """Go on with the loader's restored epoch, or else begin a new one."""
        loader, record = self.loader, self._record
        position = record.pending or {}
        notes = position.get("epoch")
        if self._validates and notes and not notes["validates"]:
            position, notes = {}, None  # that is for training to go on with
        else:
            record.pending = None
        if notes is not None:
            for undo in restarting:
                undo()
            set_sources(loader, position["sources"])
        if "own" in position:
            self._jump(position)
        elif notes is not None:
            return self._start_again(position)
        if record.has_started and loader.persistent_workers and not notes:
            record.seed = random.Random(record.seed).getrandbits(62)
        self.notes = dict(notes or {}) or {
            "has_started": record.has_started,
            "seed": record.seed if record.has_started else 0,
            "at_start": _snapshot(loader),
            "taken": 0,
            "validates": self._validates,
        }
        self._inner = self._iterate()
        record.has_started = True
        record.seed = record.seed or _torch.worker_seed(self._inner)

    def restart(self) -> None:
        """Start again at the next batch, when all else has been restored."""
        self._is_stale, self.is_over = True, False

    def _started(self) -> Any:
        if self._is_stale:
            self._is_stale, self._inner = False, None
            self.start()
        return self._inner

    def _iterate(self) -> Any:
        loader, shared = self.loader, self._record.shared
        if not loader.num_workers:
            return self._original(loader)
        with loader_workers.set_up(loader, shared):
            if loader.persistent_workers:
                shared.seed = self.notes.get("seed", 0)
                # Starting them draws a seed, which only the job's first epoch did.
                if self.notes["has_started"] and _torch.kept_iterator(loader) is None:
                    with _undisturbed(loader):
                        self._original(loader)
            return self._original(loader)

    def _start_again(self, position: Position) -> None:
        self.notes = dict(position["epoch"])
        _torch.drop_iterator(self.loader)
        with _undisturbed(self.loader):
            _rewind(self.loader, self.notes["at_start"])
            self._inner = self._iterate()
        self._to_reread = self.notes["taken"]
        self._reread_state = self.notes.get("at_first")

    def _is_skipped_by_trial(self) -> bool:
        """An `islice` counts from the start of the epoch, so it must be given that."""
        record = self._record
        if record.may_be_skipped:
            holders = map(type, gc.get_referrers(self))
            record.may_be_skipped, record.is_sliced = False, itertools.islice in holders
        return record.is_sliced

    def _reread(self) -> Any:
        with _undisturbed(self.loader):
            _rewind(self.loader, self._reread_state)
            if not (batches := [*itertools.islice(self._inner, 1)]):
                raise CheckpointError("A loader has fewer batches than it had given")
            self._reread_state = _snapshot(self.loader)
        self._to_reread -= 1
        return batches[0]

    def _jump(self, position: Position) -> None:
        """Have torchdata find its place, and undo what it draws as it does."""
        loader: Any = self.loader
        loader.load_state_dict(position["own"])
        if loader.next_iter_state is None:
            return
        before = _snapshot(loader)
        with contextlib.ExitStack() as stack:
            if loader.num_workers:
                stack.enter_context(loader_workers.set_up(loader, self._record.shared))
            # This builds the saved iterator, which the next iter() returns.
            is_finished = loader.state_dict()["_iterator_finished"]
            if "sources" not in position:  # then only torchdata knows their state
                before["sources"] = sources_of(loader)
            elif position["has_started"] and not (position["epoch"] or is_finished):
                self._original(loader)  # the trial had let go of that iterator
        _rewind(loader, before)


def size_of(loader: Loader) -> dict[str, int | None]:
    """Return what must stay the same for a count of batches to mean the same rows."""
    size = {"batch size": getattr(loader.batch_sampler, "batch_size", None)}
    with contextlib.suppress(TypeError, NotImplementedError):
        size["number of rows"] = len(loader.sampler)  # type: ignore[arg-type]
    return size


def parts_of(loader: Loader) -> list[Any]:
    inner = getattr(loader.batch_sampler, "sampler", None)
    samplers = loader.sampler, loader.batch_sampler, inner
    return [loader, *samplers, *randomness.datasets_in(loader.dataset)]


def sources_of(loader: Loader) -> list[dict[str, Any]]:
    """What decides an epoch's order and noise, besides the global generators."""
    sources: list[dict[str, Any]] = []
    for part in parts_of(loader):
        generators = randomness.generators_of(part).items()
        sources.append(source := {n: randomness.state_of(g) for n, g in generators})
        if hasattr(part, "set_epoch") and type(getattr(part, "epoch", None)) is int:
            source["epoch"] = part.epoch
    return sources


def set_sources(loader: Loader, sources: list[dict[str, Any]]) -> None:
    for part, source in zip(parts_of(loader), sources, strict=False):
        for name, generator in randomness.generators_of(part).items():
            if name in source:
                randomness.set_state(generator, source[name])
        if "epoch" in source and getattr(part, "epoch", None) != source["epoch"]:
            part.set_epoch(source["epoch"])


def _snapshot(loader: Loader) -> dict[str, Any]:
    """The counters of a dataset or sampler are included, as reading may change them."""
    return {
        "global": randomness.capture_global(),
        "sources": sources_of(loader),
        "numbers": [_numbers_of(part) for part in parts_of(loader)[1:]],
    }


def _numbers_of(part: Any) -> dict[str, Any]:
    own = {} if hasattr(part, "state_dict") else getattr(part, "__dict__", {})
    return {name: v for name, v in own.items() if type(v) in (bool, int, float)}


def _rewind(loader: Loader, snapshot: dict[str, Any]) -> None:
    randomness.restore_global(snapshot["global"])
    set_sources(loader, snapshot["sources"])
    saved = snapshot.get("numbers", ())
    for part, numbers in zip(parts_of(loader)[1:], saved, strict=False):
        if numbers:
            vars(part).update(numbers)


@contextlib.contextmanager
def _undisturbed(loader: Loader) -> Iterator[None]:
    before = _snapshot(loader)
    states = list(map(randomness.state_of, restored_generators))
    try:
        yield
    finally:
        for generator, state in zip(restored_generators, states, strict=True):
            randomness.set_state(generator, state)
        _rewind(loader, before)
