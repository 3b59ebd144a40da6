"""The side of a run that every rank has: its trial, which does as the chief says."""

from __future__ import annotations

import functools
import itertools
import os
import queue
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.futures import Future

from rpcbackends import rpc
from rpcbackends.training import loader_workers, loaders, randomness, resizing, state
from rpcbackends.training.callbacks import Observers
from rpcbackends.training.checkpoints import Checkpoint, Files, write_shard, writing
from rpcbackends.training.errors import (
    InvalidHyperparameters,
    MetricError,
    TrainingError,
    summary,
)
from rpcbackends.training.folders import Folder
from rpcbackends.training.metrics import Metrics, Normalizer, check_batches
from rpcbackends.training.trial import Trial
from rpcbackends.training.workloads import Progress, Workload

_GRACE_SECONDS = 5.0  # for a trial that is still busy when its run ends


class Answer(NamedTuple):
    value: Any
    wants_to_stop: bool
    dropped: set[str]  # metrics that were bytes


class Invalid(NamedTuple):
    """The answer of a trial that raised InvalidHyperparameters."""

    detail: str
    metrics: Metrics | None
    batch_metrics: list[Metrics]


class TrialWorker:
    """Runs a trial on a thread of its own, so that a deadline can end any run."""

    def __init__(self, make_trial: Callable[[], Trial], observers: Observers) -> None:
        self.is_claimed = False
        self.over = threading.Event()
        self.failure: str | None = None  # why the chief ended the run
        self._was_signalled = False
        self._pid = os.getpid()
        self._make_trial = make_trial
        self._observers = observers
        self._me = rpc.get_worker_info()
        self._normalizer = Normalizer()
        self._closing = threading.Lock()  # no order may be queued behind the last
        self._trial: Trial | None = None
        self._random_state: dict[str, Any] | None = None  # from the checkpoint
        self._entries: list[Metrics] = []  # of the training under way
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._serve, name="rpcbackends-trial", daemon=True
        )
        self._thread.start()

    def submit(self, order: str, arguments: tuple[Any, ...]) -> Future[Any]:
        """Queue a call of one of the methods below. Its future gives an Answer."""
        outcome: Future[Any] = Future()
        with self._closing:
            self._check_in_run()
            self._orders.put(
                functools.partial(self._perform, order, arguments, outcome)
            )
        return outcome

    def on_sigterm(self, *_: Any) -> None:
        if os.getpid() != self._pid:  # a forked child has inherited the handler
            return loader_workers.on_sigterm_in_child()
        self._was_signalled = True  # there may be no trial yet
        loader_workers.spare()
        if (trial := self._trial) is not None:
            trial.request_stop()

    def end(self, failure: str | None) -> None:
        self.failure = failure
        self.over.set()

    def close(self) -> None:
        with self._closing:
            self.over.set()
            self._orders.put(None)
        self._thread.join(_GRACE_SECONDS)

    def _check_in_run(self) -> None:
        if self.over.is_set():
            raise TrainingError(f"{self._me.name} has left the run")

    def _serve(self) -> None:
        while order := self._orders.get():
            order()
        self._trial = None  # lets go of its RRefs
        del self._make_trial

    def _perform(self, order: str, arguments: Any, outcome: Future[Any]) -> None:
        self._entries = []
        try:
            try:
                value = getattr(self, order)(*arguments)
            except InvalidHyperparameters as error:
                outcome.set_result(self._invalid(error))
                return
        except Exception as error:
            # The collector cannot free an error in a Future, nor what its frames hold.
            traceback.clear_frames(error.__traceback__)
            outcome.set_exception(error)
        except BaseException as error:  # sys.exit() would end only this thread
            outcome.set_exception(TrainingError(f"The trial raised {error!r}"))
        else:
            stop = self._was_signalled or self.trial.stop_requested
            outcome.set_result(Answer(value, stop, self._normalizer.dropped))

    def _invalid(self, error: InvalidHyperparameters) -> Invalid:
        given = error.metrics
        if given is not None:
            given = self._normalizer.entry(given, f"The metrics of {self._me.name}")
        return Invalid(summary(error), given, self._entries)

    @property
    def trial(self) -> Trial:
        assert self._trial is not None, "the first order builds it"
        return self._trial

    def build(self) -> None:
        trial = self._make_trial()
        if not isinstance(trial, Trial):
            raise TypeError(f"Expected a Trial, not a {type(trial).__name__}")
        self._trial = trial

    def restore(self, checkpoint: Checkpoint) -> None:
        shard = checkpoint.load(self._me.id)
        self._random_state = shard["random"]
        state.restore(self.trial, shard["trial"], shard.get("kinds", {}))
        loaders.restore_unnamed(shard.get("loaders", []))

    def survey(self, checkpoint: Checkpoint, ranks: list[int]) -> resizing.Survey:
        share = checkpoint.ranks[ranks.index(self._me.id) :: len(ranks)]
        return resizing.survey(self.trial, checkpoint, share)

    def resize(self, checkpoint: Checkpoint, holders: resizing.Holders) -> None:
        if self._me.id in checkpoint.ranks:
            self._random_state = checkpoint.load(self._me.id)["random"]
        resizing.restore(self.trial, checkpoint, holders)

    def begin(self, progress: Progress) -> None:
        # Only now: while restoring, another rank may have built a module here.
        if self._random_state is not None:
            randomness.restore_global(self._random_state)
        self._observers.trial_begins(progress)

    def check_state(self) -> None:
        state.check(self.trial)

    def touch(self, folder: Folder, prefix: str) -> str:
        with writing(folder):
            folder.write(name := f"{prefix}-rank-{self._me.id}", b"", durable=False)
        return name

    def train(self, workload: Workload) -> list[Metrics] | None:
        self._observers.begins(workload)
        first = workload.batches_done
        batches = range(first, first + workload.batches)
        reported = self.trial.train(batches)
        if reported is None:
            loaders.batch_is_done()
            return None
        name = self._me.name
        if isinstance(reported, Mapping) or not isinstance(reported, Iterable):
            raise MetricError(f"{name} must return or yield one dict for each batch")
        entries = self._entries
        # One more than is due: a generator runs to its end, and an excess shows.
        for batch, entry in enumerate(
            itertools.islice(reported, len(batches) + 1), first
        ):
            self._check_in_run()
            loaders.batch_is_done()
            source = f"The metrics of {name} for batch {batch}"
            entries.append(self._normalizer.entry(entry, source))
        # A generator that yields nothing is that of a rank which only serves.
        if not entries and isinstance(reported, Iterator):
            return None
        check_batches(entries, batches, name)
        return entries

    def validate(self, workload: Workload) -> Metrics | None:
        self._observers.begins(workload)
        with loaders.validating():
            reported = self.trial.validate()
        source = f"The validation metrics of {self._me.name}"
        return None if reported is None else self._normalizer.entry(reported, source)

    def checkpoint(self, workload: Workload, folder: Folder) -> Files:
        self._observers.begins(workload)
        saved, kinds = state.capture(self.trial)
        shard = {
            "trial": saved,
            "kinds": kinds,
            "loaders": loaders.capture_unnamed(),
            "random": randomness.capture_global(),
        }
        return write_shard(folder, self._me.id, shard)


# A worker waits here until the chief, which may start sooner or later, claims it.
_unclaimed: list[TrialWorker] = []
_arrival = threading.Condition()


def offer(worker: TrialWorker) -> None:
    with _arrival:
        _unclaimed[:] = [worker]
        _arrival.notify_all()


def claim(timeout: float) -> rpc.RRef[TrialWorker] | None:
    with _arrival:
        if _arrival.wait_for(
            lambda: _unclaimed and not _unclaimed[0].over.is_set(), timeout
        ):
            _unclaimed[0].is_claimed = True
            return rpc.RRef(_unclaimed.pop())
    return None


@rpc.functions.async_execution
def perform(worker: rpc.RRef[TrialWorker], order: str, arguments: Any) -> Future[Any]:
    return worker.local_value().submit(order, arguments)


def end(worker: rpc.RRef[TrialWorker], failure: str | None) -> None:
    worker.local_value().end(failure)


def ping() -> None:
    """The other ranks call this on the chief, to learn of its death."""
