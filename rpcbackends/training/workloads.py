"""What a job is asked to do, and in what order it may be asked."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

from rpcbackends._arguments import check_count
from rpcbackends.training.errors import SequenceError

DEFAULT_TIMEOUT = 3600.0


class WorkloadKind(enum.StrEnum):
    """What a workload asks for.

    Attributes:
        TRAIN: Call `Trial.train` for one step.
        VALIDATE: Call `Trial.validate`.
        CHECKPOINT: Save a checkpoint.
        TERMINATE: End the run. It is implied when the workloads run out.
    """

    TRAIN = "train"
    VALIDATE = "validate"
    CHECKPOINT = "checkpoint"
    TERMINATE = "terminate"


@dataclass(frozen=True)
class Workload:
    """One unit of work for every rank. `schedule` makes those of a whole job.

    A workload that does not follow from the one before it, or from the checkpoint that
    the job resumed from, raises `SequenceError`. So does a checkpoint as the first
    workload of a job.

    Attributes:
        kind: What to do, as a `WorkloadKind` or its string.
        step: For training, the previous step plus one, starting at 1. Every other kind
            repeats the previous step.
        batches_done: The total of batches trained before this workload.
        batches: How many batches to train on. Other kinds have none.
        timeout: The seconds after which the run raises `WorkloadTimeoutError`.
        trial_id: A label of your choice, which must never change within a job.
        experiment_id: A second such label.
    """

    kind: WorkloadKind
    step: int
    batches_done: int
    batches: int = 0
    timeout: float = DEFAULT_TIMEOUT
    trial_id: str = ""
    experiment_id: str = ""

    def __post_init__(self) -> None:
        if self.kind not in tuple(WorkloadKind):
            known = ", ".join(WorkloadKind)
            raise ValueError(f"Unknown kind of workload {self.kind!r}: use {known}")
        object.__setattr__(self, "kind", WorkloadKind(self.kind))
        trains = self.kind is WorkloadKind.TRAIN
        check_count("step", self.step, int(trains))
        check_count("batches_done", self.batches_done, 0)
        check_count("batches", self.batches, int(trains))
        if self.batches and not trains:
            raise ValueError(f"A {self.kind} workload has no batches")
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be positive and finite, not {self.timeout}")

    def __str__(self) -> str:
        return f"{self.kind} (step {self.step})"


@dataclass(frozen=True)
class Progress:
    """Where a job stands. A checkpoint records it.

    Attributes:
        step: The last step that was trained, or 0.
        batches_done: The total of batches trained.
        validated: Whether that step has been validated.
        objective: The objective's value in that validation, or None.
        trial_id: The workloads' `trial_id`, or None before the first workload.
        experiment_id: The same for their `experiment_id`.
    """

    step: int = 0
    batches_done: int = 0
    validated: bool = False
    objective: float | None = None
    trial_id: str | None = None
    experiment_id: str | None = None

    def after(self, workload: Workload) -> Progress:
        """Return the progress once a workload is done, or raise SequenceError."""
        trains = workload.kind is WorkloadKind.TRAIN
        expected = {
            "experiment_id": self.experiment_id,
            "trial_id": self.trial_id,
            "step": self.step + trains,
            "batches_done": self.batches_done,
        }
        for name, value in expected.items():
            if value is not None and getattr(workload, name) != value:
                raise SequenceError(
                    f"The workload {workload} has {name} "
                    f"{getattr(workload, name)!r}, but {value!r} was expected. A "
                    "resumed job's workloads must follow those of its checkpoint"
                )
        if self.trial_id is None and workload.kind is WorkloadKind.CHECKPOINT:
            raise SequenceError("The first workload cannot be a checkpoint")
        return Progress(
            workload.step,
            workload.batches_done + workload.batches,
            workload.kind is WorkloadKind.VALIDATE or (self.validated and not trains),
            None if trains else self.objective,
            workload.trial_id,
            workload.experiment_id,
        )

    def includes(self, workload: Workload) -> bool:
        """Whether a checkpoint taken here makes a workload unnecessary."""
        ids = workload.trial_id, workload.experiment_id
        if ids != (self.trial_id, self.experiment_id):
            return False
        if workload.step != self.step:
            return workload.step < self.step
        if workload.kind is WorkloadKind.VALIDATE:
            return self.validated
        return workload.kind is not WorkloadKind.TERMINATE

    def next_workload(self, kind: WorkloadKind, timeout: float) -> Workload:
        """Return a workload that may come next, of any kind but training."""
        ids = self.trial_id or "", self.experiment_id or ""
        return Workload(kind, self.step, self.batches_done, 0, timeout, *ids)


def schedule(
    steps: int,
    batches_per_step: int,
    *,
    validate_every: int | None = 1,
    checkpoint_every: int | None = 1,
    timeout: float = DEFAULT_TIMEOUT,
    trial_id: str = "",
    experiment_id: str = "",
) -> list[Workload]:
    """Return the workloads of a whole job, for `Runner.run`.

    Args:
        steps: How many steps to train. A job can validate, checkpoint and stop only
            between steps.
        batches_per_step: How many batches each step has.
        validate_every: Validate every so many steps, and after the last. None means
            never.
        checkpoint_every: The same for checkpoints.
        timeout: The seconds that each workload may take.
        trial_id: A label for every workload. A resumed job must give the same.
        experiment_id: A second such label.
    """
    check_count("steps", steps, 1)
    periods = {}
    for kind, period in (
        (WorkloadKind.VALIDATE, validate_every),
        (WorkloadKind.CHECKPOINT, checkpoint_every),
    ):
        if period is not None:
            check_count(f"{kind}_every", period, 1)
            periods[kind] = period
    common = timeout, trial_id, experiment_id

    def of_step(step: int) -> Iterator[Workload]:
        done = (step - 1) * batches_per_step
        yield Workload(WorkloadKind.TRAIN, step, done, batches_per_step, *common)
        kinds = [k for k, every in periods.items() if step == steps or not step % every]
        for kind in kinds + [WorkloadKind.TERMINATE] * (step == steps):
            yield Workload(kind, step, done + batches_per_step, 0, *common)

    return [workload for step in range(1, steps + 1) for workload in of_step(step)]
