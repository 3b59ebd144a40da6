"""The errors of a training run. Those of the trial's own code keep their type."""

import traceback
from collections.abc import Mapping
from typing import Any


class TrainingError(RuntimeError):
    """The base of the others, and what the other ranks raise when the chief does."""


class SequenceError(TrainingError):
    """A workload cannot follow the one before it."""


class MetricError(TrainingError):
    """A trial reported metrics that break a rule."""


class CheckpointError(TrainingError):
    """A checkpoint could not be written or used."""


class WorkloadTimeoutError(TrainingError, TimeoutError):
    """A rank did not finish a workload by its deadline."""


class InvalidHyperparameters(Exception):
    """Raise it in a trial, on any rank, to end the run without an error.

    The last result gets `metrics`, or else those of the batches yielded so far.
    """

    metrics: Mapping[str, Any] | None = None  # for a subclass with its own __init__

    def __init__(self, *args: Any, metrics: Mapping[str, Any] | None = None) -> None:
        super().__init__(*args)
        self.metrics = metrics


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).splitlines()[0]
