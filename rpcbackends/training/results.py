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
    USER_CANCELLED = "user_cancelled"
    INVALID_HYPERPARAMETERS = "invalid_hyperparameters"
    ERROR = "error"


@dataclass(frozen=True)
class Result:
    """The chief's answer to a workload."""

    workload: Workload | None  # None if the trial ended as it was being built
    start: datetime  # in UTC
    end: datetime
    metrics: dict[str, Any] = field(default_factory=dict)  # means over ranks, batches
    batch_metrics: list[dict[str, Any]] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    exit_reason: ExitReason | None = None  # None unless the job ends early
    detail: str | None = None  # of that reason

    def to_json(self) -> str:
        """Return one line of strict JSON."""
        return json.dumps(dataclasses.asdict(self), default=_as_text, allow_nan=False)


def _as_text(value: Any) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)
