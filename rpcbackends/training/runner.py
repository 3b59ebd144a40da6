"""The entry point, which every rank calls."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from rpcbackends import rpc
from rpcbackends._arguments import check_choice
from rpcbackends._process import handling_signal
from rpcbackends.errors import WorkerLostError
from rpcbackends.rpc.pools.worker import is_pool_worker
from rpcbackends.training import loader_workers, loaders, worker
from rpcbackends.training.callbacks import (
    Callback,
    JsonLinesLog,
    Observers,
    ProgressBar,
)
from rpcbackends.training.chief import Chief, Settings
from rpcbackends.training.errors import TrainingError, WorkloadTimeoutError
from rpcbackends.training.folders import Location
from rpcbackends.training.metrics import Objective
from rpcbackends.training.results import Result
from rpcbackends.training.store import CheckpointStore
from rpcbackends.training.trial import Trial
from rpcbackends.training.workloads import Progress, Workload

CHIEF_RANK = 0
LOG_NAME = "results.jsonl"
_PING_SECONDS = 0.5


class Runner:
    """Drives a job: it builds a trial on every rank, and has them do each workload.

    Every rank of the RPC group makes a runner and calls `run`. Rank 0, the chief, hands
    out the workloads and gets the results. A group of one will do.

    On the driver of a pool, the job has one rank, and the workers only serve it. Make
    the trial's actors and remote modules in its constructor. A checkpoint then has each
    actor that has a `state_dict`, and the workers' random state. When the pool replaces
    a worker, the job builds its trial again, goes back to its last checkpoint, and
    repeats the workloads since. Callbacks see those twice, and `results` has them once.

    Args:
        make_trial: The class of the trial, or any function that builds one.
        checkpoints: A folder, an fsspec URL or a `CheckpointStore`. The job saves
            there, and resumes from there. A schedule with checkpoints needs it, which
            is checked before the first batch.
        objective: The validation metric that decides which checkpoint is the best. For
            any but a loss, give an `Objective` that says which way is better.
        non_finite: What becomes of NaN and infinity in any other metric. `"null"` makes
            them None, with one warning, and `"raise"` raises `MetricError`.
        callbacks: Observers of the run. An error in one of them ends the run.
        default_callbacks: Whether to add a `ProgressBar`, and a `JsonLinesLog` named
            `results.jsonl` beside the checkpoints. If one of those fails, it is
            switched off with a warning, and training goes on.
        start_timeout: The seconds that each stage of start-up may take.

    Attributes:
        results: On the chief, the results of the latest run so far. After an error, the
            last of them records it.
    """

    def __init__(
        self,
        make_trial: Callable[[], Trial],
        *,
        checkpoints: CheckpointStore | Location | None = None,
        objective: Objective | str | None = None,
        non_finite: Literal["null", "raise"] = "null",
        callbacks: Iterable[Callback] = (),
        default_callbacks: bool = True,
        start_timeout: float = 1800.0,
    ) -> None:
        if not callable(make_trial):
            raise TypeError("Give the Runner the trial's class, not a trial")
        check_choice("non_finite", non_finite, ("null", "raise"))
        if not 0 < start_timeout < math.inf:
            raise ValueError("start_timeout must be positive and finite")
        self._callbacks = list(callbacks)
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"Expected a Callback, not {callback!r:.80}")
        if not (checkpoints is None or isinstance(checkpoints, CheckpointStore)):
            checkpoints = CheckpointStore(checkpoints)
        if isinstance(objective, str):
            objective = Objective(objective)
        self._settings = Settings(checkpoints, objective, non_finite, start_timeout)
        self._make_trial = make_trial
        self._wants_defaults = default_callbacks
        self._chief: Chief | None = None
        self.results: list[Result] = []

    @property
    def progress(self) -> Progress:
        """Where the job stands, on the chief. A generator of workloads can read it."""
        return self._chief.progress if self._chief else Progress()

    def run(self, workloads: Iterable[Workload]) -> list[Result]:
        """Do the workloads that the last good checkpoint does not cover.

        Call it on every rank. A resumed job ends with exactly the weights of an
        uninterrupted one if the trial is deterministic, within the limits that
        `Trial.stateful` lists.

        If this is the main thread, SIGTERM on any rank acts as `Trial.request_stop`. A
        loader's worker processes outlive that signal until the run ends. Keep a step
        shorter than the launcher's grace period, which is 30 seconds for torchrun.
        Ctrl-C raises `KeyboardInterrupt`, and saves nothing. It does not interrupt the
        trial's current batch, which a later run in this process waits for.

        Args:
            workloads: The list from `schedule`, or any iterable of `Workload`. Only the
                chief reads it, one workload at a time, so a generator can decide what
                comes next from `results` and `progress`.

        Returns:
            On the chief, a result for each workload that was done. The other ranks get
            an empty list.

        Raises:
            Exception: On the chief, the error of any rank's trial, with its own type.
            TrainingError: On the other ranks, when the chief raises.
            WorkerLostError: On the other ranks, when the chief dies.
        """
        self.results = []
        if is_pool_worker():
            raise TrainingError(
                "In a pool, only the driver calls run(): workers serve it"
            )
        is_chief = rpc.get_worker_info().id == CHIEF_RANK
        local = [c for c in self._callbacks if c.every_rank and not is_chief]
        observers = Observers(local, default=())
        with contextlib.ExitStack() as stack:
            stack.callback(observers.trial_ends, None)
            stack.callback(loaders.stop_following)
            stack.enter_context(loader_workers.during_run())
            own = stack.enter_context(
                contextlib.closing(worker.TrialWorker(self._make_trial, observers))
            )
            if threading.current_thread() is threading.main_thread():
                stack.enter_context(handling_signal(signal.SIGTERM, own.on_sigterm))
            worker.offer(own)
            if is_chief:
                everyone = Observers(self._callbacks, self._defaults(workloads))
                self._chief = Chief(self._settings, everyone, self.results)
                self._chief.run(workloads)
            else:
                _follow_chief(own, self._settings.start_timeout)
        return self.results

    def _defaults(self, workloads: Iterable[Workload]) -> list[Callback]:
        if not self._wants_defaults:
            return []
        defaults: list[Callback] = []
        if not any(isinstance(callback, ProgressBar) for callback in self._callbacks):
            known = workloads if isinstance(workloads, Sequence) else ()
            ends = (
                w.batches_done + w.batches for w in known if isinstance(w, Workload)
            )
            defaults.append(ProgressBar(max(ends, default=None)))
        if (store := self._settings.store) is not None:
            log = store._root / LOG_NAME
            options = log.storage_options
            defaults.append(JsonLinesLog(log.location, storage_options=options))
        return defaults


def _follow_chief(own: worker.TrialWorker, start_timeout: float) -> None:
    deadline = time.monotonic() + start_timeout
    while not own.over.wait(_PING_SECONDS):
        if not own.is_claimed and time.monotonic() > deadline:
            raise WorkloadTimeoutError(
                f"The chief did not call run() within {start_timeout:g} s"
            )
        try:
            rpc.rpc_sync(CHIEF_RANK, worker.ping, timeout=0)
        except WorkerLostError:
            if not own.over.is_set():
                raise
    if own.failure is not None:
        raise TrainingError(f"The chief ended the run: {own.failure}")
