"""The errors of a training run. Those of the trial's own code keep their type."""

import traceback
from collections.abc import Mapping
from typing import Any


class TrainingError(RuntimeError):
    """The base of this package's errors. Other ranks raise it when the chief raises."""


class SequenceError(TrainingError):
    """A workload cannot follow the one before it."""


class MetricError(TrainingError):
    """A trial's metrics break one of the rules that `Trial` lists."""


class CheckpointError(TrainingError):
    """A checkpoint could not be written or used."""


class WorkloadTimeoutError(TrainingError, TimeoutError):
    """A workload or the start-up took too long. The message names the late ranks."""


class InvalidHyperparameters(Exception):
    """Raise it in a trial, on any rank, to end the run at once and without an error.

    No checkpoint is saved, even if a stop was requested too.

    Attributes:
        metrics: The metrics for the last result. With None, it gets those of the
            batches that this rank has yielded in the step.
    """

    metrics: Mapping[str, Any] | None = None  # for a subclass with its own __init__

    def __init__(self, *args: Any, metrics: Mapping[str, Any] | None = None) -> None:
        super().__init__(*args)
        self.metrics = metrics


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).splitlines()[0]
