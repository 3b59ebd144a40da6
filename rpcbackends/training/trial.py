"""The class that the user writes."""

import abc
import enum
from collections.abc import Iterable, Mapping
from typing import Any

from rpcbackends.training import loader_workers, loaders
from rpcbackends.training.errors import CheckpointError


class _Exclude(enum.Enum):
    EXCLUDE = enum.auto()


# In `stateful()`, keeps the trial's attribute of that name out of checkpoints.
EXCLUDE = _Exclude.EXCLUDE


class Trial(abc.ABC):
    """One rank's part in a job. It is built, and called, on one thread of its own.

    A rank that only serves calls returns None from `train` and `validate`. In
    metrics, the key "examples" is the weight of an entry in every mean.
    """

    stop_requested = False

    @abc.abstractmethod
    def train(self, batches: range) -> Iterable[Mapping[str, Any]] | None:
        """Train on these batches, and return or yield the metrics of each.

        They are numbered from the start of the job, so choosing the data by number
        makes a resumed job see what an uninterrupted one would.
        """

    @abc.abstractmethod
    def validate(self) -> Mapping[str, Any] | None:
        """Evaluate the model, and return metrics."""

    def stateful(self) -> Mapping[str, Any]:
        """Add to what a checkpoint finds among the trial's attributes, or exclude.

        A value is `EXCLUDE`, a tensor or array, anything with `state_dict` and
        `load_state_dict`, a DataLoader, a random generator, a plain value that the
        trial holds, an RRef to any of these, or a list or dict of them.
        """
        return {}

    def reshard(self, name: str, saved: Mapping[int, Any]) -> Any:
        """Return this rank's state for `name`, or None to leave it as it was built.

        It is called when a job resumes on another number of ranks, for each entry that
        differed between the old ones, and for a generator or loader that one rank had
        and several have now. `saved` has each old rank's state.
        """
        why = f"differs between ranks {[*saved]}, so it is not replicated"
        if len(saved) == 1:
            why = "was one rank's, and copies of it would all give the same data"
        raise CheckpointError(
            f"{name!r} {why}. Resume on as many ranks as before, override "
            "Trial.reshard, or exclude it in stateful()"
        )

    def request_stop(self) -> None:
        """Have the job checkpoint and end after the current workload."""
        self.stop_requested = True

    def __setattr__(self, name: str, value: Any) -> None:
        if loader_workers.this_thread.runs_a_trial:
            value = loaders.on_assignment(self, name, value)
        super().__setattr__(name, value)
