"""The errors of a training run. Those of the trial's own code keep their type."""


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
    """Raise it in a trial, on any rank, to end the run without an error."""
