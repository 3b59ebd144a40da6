"""How a job answers a workload."""

import dataclasses
import enum
import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from rpcbackends.training.checkpoints import Checkpoint
from rpcbackends.training.workloads import Workload


class ExitReason(enum.StrEnum):
    """Why a job ended early.

    Attributes:
        USER_CANCELLED: A rank called `Trial.request_stop`, or got SIGTERM.
        INVALID_HYPERPARAMETERS: A rank raised `InvalidHyperparameters`, or the
            `Objective` declared them invalid.
        ERROR: Something raised any other exception.
    """

    USER_CANCELLED = "user_cancelled"
    INVALID_HYPERPARAMETERS = "invalid_hyperparameters"
    ERROR = "error"


@dataclass(frozen=True)
class Result:
    """What came of one workload.

    Attributes:
        workload: The workload, or None if the trial ended as it was being built.
        start: When the workload began, in UTC.
        end: When it ended, in UTC.
        metrics: The weighted mean of each metric, over ranks and batches.
        batch_metrics: For training, the means over ranks of each batch.
        checkpoint: The checkpoint that this workload saved, if any.
        exit_reason: Why the job ends early, or None if it does not.
        detail: The text that goes with `exit_reason`.
    """

    workload: Workload | None
    start: datetime
    end: datetime
    metrics: dict[str, Any] = field(default_factory=dict)
    batch_metrics: list[dict[str, Any]] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    exit_reason: ExitReason | None = None
    detail: str | None = None

    def to_json(self) -> str:
        """Return one line of strict JSON."""
        return json.dumps(dataclasses.asdict(self), default=_as_text, allow_nan=False)


def _as_text(value: Any) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)
