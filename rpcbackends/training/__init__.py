"""Train, validate, checkpoint, stop and resume a job.

Describe the job in a subclass of `Trial`, list its work with `schedule`, and give both
to a `Runner`. Warnings go to the logger `rpcbackends.training`, and to standard error
if the program has not set up logging.
"""

from rpcbackends.training.callbacks import (
    Callback,
    JsonLinesLog,
    ProgressBar,
    TensorBoard,
)
from rpcbackends.training.checkpoints import Checkpoint
from rpcbackends.training.errors import (
    CheckpointError,
    InvalidHyperparameters,
    MetricError,
    SequenceError,
    TrainingError,
    WorkloadTimeoutError,
)
from rpcbackends.training.metrics import Objective
from rpcbackends.training.results import ExitReason, Result
from rpcbackends.training.runner import Runner
from rpcbackends.training.store import CheckpointStore
from rpcbackends.training.trial import EXCLUDE, Trial
from rpcbackends.training.workloads import (
    Progress,
    Workload,
    WorkloadKind,
    schedule,
)

__all__ = [
    "EXCLUDE",
    "Callback",
    "Checkpoint",
    "CheckpointError",
    "CheckpointStore",
    "ExitReason",
    "InvalidHyperparameters",
    "JsonLinesLog",
    "MetricError",
    "Objective",
    "Progress",
    "ProgressBar",
    "Result",
    "Runner",
    "SequenceError",
    "TensorBoard",
    "TrainingError",
    "Trial",
    "Workload",
    "WorkloadKind",
    "WorkloadTimeoutError",
    "schedule",
]
