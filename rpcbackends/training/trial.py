"""The class that the user writes."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

from rpcbackends.training.errors import CheckpointError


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

    @abc.abstractmethod
    def stateful(self) -> Mapping[str, Any]:
        """Name what a checkpoint saves and restores, besides random state.

        A value is a tensor or array, anything with `state_dict` and `load_state_dict`,
        a DataLoader, a random generator, a plain value that the trial holds, an RRef
        to any of these, or a list or dict of them.
        """

    def reshard(self, name: str, saved: Mapping[int, Any]) -> Any:
        """Return this rank's state for `name`, or None to leave it as it was built.

        It is called when a job resumes on another number of ranks, for each entry of
        `stateful()` that differed between the old ones. `saved` has each one's state.
        """
        raise CheckpointError(
            f"{name!r} differs between ranks {[*saved]}, so it is not replicated. "
            "Resume on as many ranks as before, or override Trial.reshard"
        )

    def request_stop(self) -> None:
        """Have the job checkpoint and end after the current workload."""
        self.stop_requested = True
