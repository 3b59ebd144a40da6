"""The side of a run that every rank has: its trial, which does as the chief says."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.futures import Future

from rpcbackends import rpc
from rpcbackends._thread_count import follow_thread_count
from rpcbackends.errors import WorkerLostError
from rpcbackends.nn.placing.channel import forget_lost_transfers
from rpcbackends.rpc.pools.pool import current_pool
from rpcbackends.training import encoding, loader_workers, loaders, randomness, resizing
from rpcbackends.training.callbacks import Observers
from rpcbackends.training.checkpoints import (
    Checkpoint,
    WrittenShard,
    write_shard,
    writing,
)
from rpcbackends.training.errors import (
    InvalidHyperparameters,
    MetricError,
    TrainingError,
    summary,
)
from rpcbackends.training.folders import Folder
from rpcbackends.training.metrics import Metrics, Normalizer, check_batches
from rpcbackends.training.shards import Shard, TrialState
from rpcbackends.training.trial import Trial
from rpcbackends.training.workloads import Progress, Workload

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 5.0  # for a trial that is still busy when its run ends


# Those whose threads have not ended.
_serving: set[TrialWorker] = set()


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
    """Runs a trial on a thread of its own, so that a deadline can end any run.

    Pool threads queue the chief's orders with `submit`, and the trial's thread performs
    them one at a time. The main thread calls `on_sigterm` and `close`.
    """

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
        self._state: TrialState | None = None
        self._shard: Shard = {}  # to be restored
        self._first_shard: Shard = {}  # of a pool's actors, until a checkpoint has them
        self._random_at_build: dict[str, Any] | None = None
        self._pool = current_pool()
        self._has_actors = False  # with state, in that pool
        self._pids: dict[str, int] = {}  # of the pool's workers that hold its state
        self._entries: list[Metrics] = []  # of the training under way
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._has_ended = threading.Event()  # its thread, which may outlast the run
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
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            return signal.raise_signal(signal.SIGTERM)
        self._was_signalled = True  # there may be no trial yet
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
        loader_workers.this_thread.runs_a_trial = True
        follow_thread_count()
        _serving.add(self)
        try:
            self._outwait_earlier_trials()
            while order := self._orders.get():
                order()
            self._trial = self._state = None  # lets go of the trial's RRefs
            del self._make_trial
        finally:
            _serving.discard(self)
            self._has_ended.set()

    def _outwait_earlier_trials(self) -> None:
        """One that is still in a batch would disturb the random state of a resume."""
        for other in _serving.copy() - {self}:
            if other.over.is_set() and other._pid == self._pid:
                logger.warning(
                    "The trial of an earlier run is still busy in this process, so "
                    "this run waits for it. If it is stuck, restart the process"
                )
                other._has_ended.wait()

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

    @property
    def state(self) -> TrialState:
        assert self._state is not None, "the first order builds it"
        return self._state

    def build(self, checkpoint: Checkpoint | None, will_save: bool) -> None:
        """Build the trial from the random numbers that the job's first build had."""
        self._trial = self._state = None
        loaders.stop_following()  # those of an earlier build
        self._shard = self._first_shard
        if checkpoint is not None and self._me.id in checkpoint.ranks:
            self._shard = checkpoint.load(self._me.id)
        if first := self._shard.get("random_at_build", self._random_at_build):
            randomness.restore_global(first)
        self._random_at_build = randomness.capture_global()
        if self._pool is not None:
            self._pool.wait()
            self._pids = self._pool.pids
        trial = self._make_trial()
        if not isinstance(trial, Trial):
            raise TypeError(f"Expected a Trial, not a {type(trial).__name__}")
        self._trial, self._state = trial, TrialState(trial, will_save)
        self._has_actors = (
            will_save and self._pool is not None and self.state.has_actors()
        )

    def restore(self) -> None:
        if self._shard:
            self.state.restore(self._shard)
        elif self._has_actors:
            tree, tensors = encoding.encode(self._capture(), "")
            copies = {name: tensor.clone() for name, tensor in tensors.items()}
            self._first_shard = encoding.decode(tree, copies)

    def report(self, checkpoint: Checkpoint, ranks: list[int]) -> resizing.Report:
        share = checkpoint.ranks[ranks.index(self._me.id) :: len(ranks)]
        return resizing.report(self.state, checkpoint, share)

    def resize(self, checkpoint: Checkpoint, sources: resizing.Sources) -> None:
        self._shard = resizing.new_shard(self.state, checkpoint, sources, self._me.id)
        self.state.restore(self._shard, only_saved=True)

    def begin(self, progress: Progress) -> None:
        # Only now: while restoring, another rank may have built a module here.
        shard, self._shard = self._shard, {}
        for name, saved in shard.get("random_of_pool", {}).items():
            if name in self._pids:
                rpc.rpc_sync(name, randomness.restore_global, (saved,))
        if "random" in shard:
            randomness.restore_global(shard["random"])
        self._observers.trial_begins(progress)

    def check_state(self) -> None:
        self.state.check()

    def has_lost_a_worker(self) -> bool:
        """Wait for a pool's workers. Say whether one was replaced since the build."""
        if self._pool is None:
            return False
        self._pool.wait()
        pids = self._pool.pids
        if lost := any(pids.get(name, pid) != pid for name, pid in self._pids.items()):
            forget_lost_transfers()  # or they would fail the trial that is built next
        return lost

    def _check_actors(self) -> None:
        if self._has_actors and self.has_lost_a_worker():
            raise WorkerLostError(
                "a worker was replaced, and its actors lost their state"
            )

    def touch(self, folder: Folder, prefix: str) -> str:
        with writing(folder):
            folder.write(name := f"{prefix}-rank-{self._me.id}", b"")
        return name

    def train(self, workload: Workload) -> list[Metrics] | None:
        self._observers.begins(workload)
        first = workload.batches_done
        batches = range(first, first + workload.batches)
        self.state.first_batch.begin()
        entries = self._train(batches)
        self.state.first_batch.end(len(batches), first)
        self._check_actors()
        return entries

    def _train(self, batches: range) -> list[Metrics] | None:
        first = batches.start
        reported = self.trial.train(batches)
        if reported is None:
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
            if batch == first and isinstance(reported, Iterator):
                self.state.first_batch.end(1, first)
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
        self._check_actors()
        source = f"The validation metrics of {self._me.name}"
        return None if reported is None else self._normalizer.entry(reported, source)

    def checkpoint(self, workload: Workload, folder: Folder) -> WrittenShard:
        self._observers.begins(workload)
        shard = self._capture()
        self._check_actors()
        return write_shard(folder, self._me.id, shard)

    def _capture(self) -> Shard:
        shard = self.state.capture()
        if self._pool is not None:
            self._pool.wait()
            shard["random_of_pool"] = {
                name: rpc.rpc_sync(name, randomness.capture_global)
                for name in self._pool.workers
            }
        shard["random"] = randomness.capture_global()
        return shard | {"random_at_build": self._random_at_build}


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
