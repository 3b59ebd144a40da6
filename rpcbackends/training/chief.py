"""The chief's side of a run: it checks each workload, hands it out and answers it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from rpcbackends.errors import WorkerLostError
from rpcbackends.rpc.pools.pool import current_pool
from rpcbackends.training import metrics, resizing
from rpcbackends.training.callbacks import Observers
from rpcbackends.training.checkpoints import Checkpoint
from rpcbackends.training.errors import (
    CheckpointError,
    InvalidHyperparameters,
    MetricError,
    SequenceError,
    summary,
)
from rpcbackends.training.metrics import Metrics, Objective
from rpcbackends.training.ranks import FoundInvalid, RankGroup
from rpcbackends.training.results import ExitReason, Result
from rpcbackends.training.store import CheckpointStore
from rpcbackends.training.workloads import (
    DEFAULT_TIMEOUT,
    Progress,
    Workload,
    WorkloadKind,
)

logger = logging.getLogger(__name__)

_NOWHERE = (
    "run() was given a checkpoint, and has nowhere to write it. Give the Runner "
    "checkpoints=, or schedule with checkpoint_every=None"
)


class Settings(NamedTuple):
    store: CheckpointStore | None
    objective: Objective | None
    non_finite: str
    start_timeout: float


class Chief:
    """Leads one run, on the thread that called `Runner.run` on rank 0."""

    def __init__(
        self, settings: Settings, observers: Observers, results: list[Result]
    ) -> None:
        self.progress = Progress()
        self._settings = settings
        self._observers = observers
        self._results = results
        self._ranks = RankGroup()
        self._saved = self.progress  # as of the last checkpoint
        self._warned: set[str] = set()
        self._workload: Workload | None = None
        self._start = _now()
        self._findings: dict[str, Any] = {}  # of that workload, even if it fails
        self._steps_here = 0  # trained in this run
        self._unsaved: list[Workload] = []  # done since the last checkpoint
        self._cleanup = contextlib.ExitStack()

    def run(self, workloads: Iterable[Workload]) -> None:
        failure = None
        try:
            self._begin(workloads)
            self._work_through(workloads)
        except FoundInvalid as found:
            detail, given, batches = found.answer
            mean = metrics.weighted_mean(batches) if batches else {}
            self._note(mean if given is None else given, batches)
            self._record(ExitReason.INVALID_HYPERPARAMETERS, detail)
        except InvalidHyperparameters as error:
            self._record(ExitReason.INVALID_HYPERPARAMETERS, summary(error))
        except BaseException as error:
            failure = summary(error)
            cancelled = isinstance(error, KeyboardInterrupt)
            self._record(
                ExitReason.USER_CANCELLED if cancelled else ExitReason.ERROR, failure
            )
            raise
        finally:
            with self._cleanup:  # the log's last upload is still under the claim
                self._ranks.dismiss(failure)
                self._observers.trial_ends(self._results[-1] if self._results else None)

    def _begin(self, workloads: Iterable[Workload]) -> None:
        store = self._settings.store
        self._ranks.assemble(self._settings.start_timeout)
        if store is not None:
            self._cleanup.enter_context(store._owned())
        elif isinstance(workloads, Sequence) and _would_save(workloads):
            raise CheckpointError(_NOWHERE)
        self._load()
        self._observers.trial_begins(self.progress)
        self._start_trials()

    def _load(self) -> None:
        """Build every rank's trial, as of the last checkpoint."""
        store, timeout = self._settings.store, self._settings.start_timeout
        checkpoint = None if store is None else store.latest()
        order = self._ranks.order
        order("building the trial", timeout, "build", checkpoint, store is not None)
        if checkpoint is not None:
            logger.info("Resuming from %s", checkpoint.path)
        if checkpoint is None or checkpoint.ranks == self._ranks.ranks:
            order("restoring the trial", timeout, "restore")
        else:
            self._resize(checkpoint)
        self.progress = self._saved = checkpoint.progress if checkpoint else Progress()

    def _start_trials(self) -> None:
        timeout = self._settings.start_timeout
        self._ranks.order("starting", timeout, "begin", self.progress)

    def _resize(self, checkpoint: Checkpoint) -> None:
        ranks, timeout = self._ranks.ranks, self._settings.start_timeout
        order = functools.partial(self._ranks.order, "restoring the trial", timeout)
        try:
            reports = order("report", checkpoint, ranks)
            order("resize", checkpoint, resizing.find_sources([*reports.values()]))
        except CheckpointError as error:
            raise CheckpointError(
                f"The checkpoint {checkpoint.path} is of ranks {checkpoint.ranks}, "
                f"but this job has {ranks}. {error}"
            ) from error

    def _work_through(self, workloads: Iterable[Workload]) -> None:
        remaining = itertools.dropwhile(self.progress.includes, _checked(workloads))
        timeout = DEFAULT_TIMEOUT
        while not self._ranks.wants_to_stop and (workload := next(remaining, None)):
            timeout = workload.timeout
            self._complete(workload)
            if workload.kind is WorkloadKind.TERMINATE:
                return
        if (
            self._ranks.wants_to_stop
            and self._settings.store
            and self.progress != self._saved
        ):
            self._complete(
                self.progress.next_workload(WorkloadKind.CHECKPOINT, timeout)
            )
        self._complete(self.progress.next_workload(WorkloadKind.TERMINATE, timeout))

    def _complete(self, workload: Workload) -> None:
        """If a pool's worker is replaced, catch up from the last checkpoint."""
        self._unsaved.append(workload)
        done = len(self._unsaved) - 1
        while done < len(self._unsaved):
            try:
                self._execute(self._unsaved[done])
                done += 1
            except WorkerLostError as error:
                if not self._can_recover():
                    raise
                logger.warning("Going back to the last checkpoint: %s", summary(error))
                del self._results[len(self._results) - done :]
                done = 0
                self._load()
                self._start_trials()
        if workload.kind is WorkloadKind.CHECKPOINT or self._settings.store is None:
            self._unsaved.clear()

    def _can_recover(self) -> bool:
        if self._settings.store is None or current_pool() is None:
            return False
        timeout = self._settings.start_timeout
        return any(self._ranks.order("waiting", timeout, "has_lost_a_worker").values())

    def _execute(self, workload: Workload) -> None:
        self._workload, self._start = workload, _now()
        progress = self.progress.after(workload)
        if workload.kind is WorkloadKind.TRAIN:
            self._check_can_save()
        self._observers.begins(workload)
        if workload.kind is WorkloadKind.TRAIN:
            self._train(workload)
        elif workload.kind is WorkloadKind.VALIDATE:
            progress = dataclasses.replace(progress, objective=self._validate(workload))
        elif workload.kind is WorkloadKind.CHECKPOINT:
            self._findings["checkpoint"] = self._checkpoint(workload, progress)
        self.progress = progress
        reason = ExitReason.USER_CANCELLED if self._ranks.wants_to_stop else None
        self._observers.ends(workload, self._record(reason))
        self._workload, self._start = None, _now()

    def _record(self, reason: ExitReason | None, detail: str | None = None) -> Result:
        findings, self._findings = self._findings, {}
        result = Result(
            self._workload,
            self._start,
            _now(),
            exit_reason=reason,
            detail=detail,
            **findings,
        )
        self._results.append(result)
        return result

    def _check_can_save(self) -> None:
        """Before the first step, and after it, when an optimizer has its state."""
        store, timeout = self._settings.store, self._settings.start_timeout
        if store is None or self._steps_here > 1:
            return
        order = functools.partial(self._ranks.order, "checking its state", timeout)
        order("check_state")
        if not self._steps_here:
            store._check_shared(functools.partial(order, "touch"))

    def _train(self, workload: Workload) -> None:
        reports = self._reports(workload)
        self._steps_here += 1
        batches = [metrics.weighted_mean(same) for same in zip(*reports, strict=True)]
        mean = metrics.weighted_mean([entry for report in reports for entry in report])
        self._judge(self._note(mean, batches), workload)

    def _validate(self, workload: Workload) -> float | None:
        reports = self._reports(workload)
        non_finite = self._note(metrics.weighted_mean(reports), [])
        objective = self._settings.objective
        value = metrics.check_objective(objective, reports) if objective else None
        self._judge(non_finite, workload)
        return value

    def _checkpoint(self, workload: Workload, progress: Progress) -> Checkpoint:
        store, objective = self._settings.store, self._settings.objective
        if store is None:
            raise CheckpointError(_NOWHERE)
        checkpoint = store._add(progress, functools.partial(self._order, workload))
        self._saved = progress
        store._prune(metrics.directions_of(objective))
        return checkpoint

    def _order(self, workload: Workload, *arguments: Any) -> dict[int, Any]:
        what, method = str(workload), workload.kind.value
        return self._ranks.order(what, workload.timeout, method, workload, *arguments)

    def _reports(self, workload: Workload) -> list[Any]:
        reports = [r for r in self._order(workload).values() if r is not None]
        if not reports:
            raise MetricError(f"No rank reported metrics for {workload}")
        self._warn_once("These metrics are bytes, and are dropped", self._ranks.dropped)
        return reports

    def _note(self, mean: Metrics, batches: list[Metrics]) -> dict[str, float]:
        """Keep metrics for the result, and return those that are not finite."""
        found: dict[str, float] = {}
        *batches, mean = [
            metrics.without_non_finite(m, found) for m in [*batches, mean]
        ]
        self._findings = {"metrics": mean, "batch_metrics": batches}
        return found

    def _judge(self, non_finite: dict[str, float], workload: Workload) -> None:
        if non_finite and self._settings.non_finite == "raise":
            raise MetricError(f"Metrics of {workload} are not finite: {non_finite}")
        self._warn_once("These metrics are not finite, and become null", non_finite)

    def _warn_once(self, problem: str, names: Iterable[str]) -> None:
        if new := sorted(name for name in names if problem + name not in self._warned):
            self._warned.update(problem + name for name in new)
            logger.warning("%s: %s", problem, ", ".join(new))


def _checked(workloads: Iterable[Any]) -> Iterator[Workload]:
    for workload in workloads:
        if not isinstance(workload, Workload):
            raise SequenceError(f"Expected a Workload, not {workload!r:.80}")
        yield workload


def _would_save(workloads: Sequence[Any]) -> bool:
    """Whether they would train, only to find that they cannot save."""
    kinds = [w.kind for w in workloads if isinstance(w, Workload)]
    return WorkloadKind.CHECKPOINT in kinds and kinds[0] is not WorkloadKind.CHECKPOINT


def _now() -> datetime:
    return datetime.now(UTC)
