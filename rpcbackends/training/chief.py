"""The chief's side of a run: it checks each workload, hands it out and answers it."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import traceback
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from rpcbackends.training import metrics
from rpcbackends.training.callbacks import Observers
from rpcbackends.training.checkpoints import Checkpoint, CheckpointStore
from rpcbackends.training.crew import Crew
from rpcbackends.training.errors import (
    CheckpointError,
    InvalidHyperparameters,
    MetricError,
    SequenceError,
)
from rpcbackends.training.metrics import Metrics, Objective
from rpcbackends.training.workloads import (
    DEFAULT_TIMEOUT,
    ExitReason,
    Progress,
    Result,
    Workload,
    WorkloadKind,
)

logger = logging.getLogger(__name__)


class Settings(NamedTuple):
    store: CheckpointStore | None
    objective: Objective | None
    non_finite: str
    start_timeout: float


class Chief:
    def __init__(
        self, settings: Settings, observers: Observers, results: list[Result]
    ) -> None:
        self.progress = Progress()
        self._settings = settings
        self._observers = observers
        self._results = results
        self._crew = Crew()
        self._saved = self.progress  # as of the last checkpoint
        self._warned: set[str] = set()
        self._workload: Workload | None = None
        self._start = _now()

    def run(self, workloads: Iterable[Workload]) -> None:
        failure = None
        try:
            self._begin()
            self._work_through(workloads)
        except InvalidHyperparameters as error:
            self._record(ExitReason.INVALID_HYPERPARAMETERS, _summary(error))
        except BaseException as error:
            failure = _summary(error)
            cancelled = isinstance(error, KeyboardInterrupt)
            self._record(
                ExitReason.USER_CANCELLED if cancelled else ExitReason.ERROR, failure
            )
            raise
        finally:
            self._crew.dismiss(failure)
            self._observers.trial_ends(self._results[-1] if self._results else None)

    def _begin(self) -> None:
        store, timeout = self._settings.store, self._settings.start_timeout
        self._crew.assemble(timeout)
        checkpoint = None
        if store is not None:
            store._prepare()
            checkpoint = store.latest()
        if checkpoint is not None and checkpoint.ranks != self._crew.ranks:
            raise CheckpointError(
                f"The checkpoint {checkpoint.path} is of ranks {checkpoint.ranks}, "
                f"but this job has {self._crew.ranks}"
            )
        self._crew.order("building the trial", timeout, "build")
        if checkpoint is not None:
            logger.info("Resuming from %s", checkpoint.path)
            self._crew.order("restoring the trial", timeout, "restore", checkpoint)
            self.progress = self._saved = checkpoint.progress
        self._observers.trial_begins(self.progress)
        self._crew.order("starting", timeout, "begin", self.progress, bool(checkpoint))

    def _work_through(self, workloads: Iterable[Workload]) -> None:
        remaining = itertools.dropwhile(self.progress.includes, _checked(workloads))
        timeout = DEFAULT_TIMEOUT
        while not self._crew.wants_to_stop and (workload := next(remaining, None)):
            timeout = workload.timeout
            self._execute(workload)
            if workload.kind is WorkloadKind.TERMINATE:
                return
        if (
            self._crew.wants_to_stop
            and self._settings.store
            and self.progress != self._saved
        ):
            self._execute(self.progress.next_workload(WorkloadKind.CHECKPOINT, timeout))
        self._execute(self.progress.next_workload(WorkloadKind.TERMINATE, timeout))

    def _execute(self, workload: Workload) -> None:
        self._workload, self._start = workload, _now()
        progress = self.progress.after(workload)
        self._observers.begins(workload)
        findings: dict[str, Any] = {}
        if workload.kind is WorkloadKind.TRAIN:
            findings = self._train(workload)
        elif workload.kind is WorkloadKind.VALIDATE:
            findings["metrics"], objective = self._validate(workload)
            progress = dataclasses.replace(progress, objective=objective)
        elif workload.kind is WorkloadKind.CHECKPOINT:
            findings["checkpoint"] = self._checkpoint(workload, progress)
        self.progress = progress
        reason = ExitReason.USER_CANCELLED if self._crew.wants_to_stop else None
        self._observers.ends(workload, self._record(reason, **findings))
        self._workload, self._start = None, _now()

    def _record(
        self, reason: ExitReason | None, detail: str | None = None, **findings: Any
    ) -> Result:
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

    def _train(self, workload: Workload) -> dict[str, Any]:
        reports = self._reports(workload)
        batches = [metrics.weighted_mean(same) for same in zip(*reports, strict=True)]
        mean = metrics.weighted_mean([entry for report in reports for entry in report])
        *batches, mean = self._finite([*batches, mean], workload)
        return {"metrics": mean, "batch_metrics": batches}

    def _validate(self, workload: Workload) -> tuple[Metrics, float | None]:
        reports = self._reports(workload)
        objective = self._settings.objective
        value = metrics.check_objective(objective, reports) if objective else None
        return self._finite([metrics.weighted_mean(reports)], workload)[0], value

    def _checkpoint(self, workload: Workload, progress: Progress) -> Checkpoint:
        store, objective = self._settings.store, self._settings.objective
        if store is None:
            raise CheckpointError(
                "There is nowhere to write a checkpoint. Give the Runner checkpoints=, "
                "or schedule with checkpoint_every=None"
            )
        with store._staging() as folder:
            shards = self._order(workload, folder)
            checkpoint = store._commit(folder, progress, shards)
        self._saved = progress
        store._prune(maximize=objective is not None and objective.maximize)
        return checkpoint

    def _order(self, workload: Workload, *arguments: Any) -> dict[int, Any]:
        what, method = str(workload), workload.kind.value
        return self._crew.order(what, workload.timeout, method, workload, *arguments)

    def _reports(self, workload: Workload) -> list[Any]:
        reports = [r for r in self._order(workload).values() if r is not None]
        if not reports:
            raise MetricError(f"No rank reported metrics for {workload}")
        self._warn_once("These metrics are bytes, and are dropped", self._crew.dropped)
        return reports

    def _finite(self, entries: list[Metrics], workload: Workload) -> list[Metrics]:
        found: dict[str, float] = {}
        entries = [metrics.without_non_finite(entry, found) for entry in entries]
        if found and self._settings.non_finite == "raise":
            raise MetricError(f"Metrics of {workload} are not finite: {found}")
        self._warn_once("These metrics are not finite, and become null", found)
        return entries

    def _warn_once(self, problem: str, names: Iterable[str]) -> None:
        if new := sorted(name for name in names if problem + name not in self._warned):
            self._warned.update(problem + name for name in new)
            logger.warning("%s: %s", problem, ", ".join(new))


def _checked(workloads: Iterable[Any]) -> Iterator[Workload]:
    for workload in workloads:
        if not isinstance(workload, Workload):
            raise SequenceError(f"Expected a Workload, not {workload!r:.80}")
        yield workload


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).splitlines()[0]


def _now() -> datetime:
    return datetime.now(UTC)
