"""The class that the user writes."""

import abc
import enum
from collections.abc import Iterable, Mapping
from typing import Any

from rpcbackends.training import loader_workers, loaders
from rpcbackends.training.errors import CheckpointError


class _Exclude(enum.Enum):
    EXCLUDE = enum.auto()


#: In `Trial.stateful`, keeps what the trial holds under that name out of checkpoints.
EXCLUDE = _Exclude.EXCLUDE


class Trial(abc.ABC):
    """One rank's part in a job. Subclass it, and write `train` and `validate`.

    Build the model, the optimizer and the data loaders in the constructor, and keep
    them in attributes, where a checkpoint finds them. A trial is built and called on
    one thread of its own, so set per-thread state, such as the CUDA device, in the
    constructor too. A rank that only serves calls returns None from `train` and
    `validate`, but at least one rank must report metrics.

    Metrics are copied and checked before any callback sees them, and a broken rule
    raises `MetricError`:

    - Metrics are a dict with strings as keys. Tensors and NumPy values become numbers
      and lists, at any depth.
    - None, sets and other objects are refused. Bytes are dropped, with one warning.
    - The key `"examples"` gives the weight of its dict, which is otherwise 1. The
      weights are summed.
    - Every other metric becomes a weighted mean over the ranks and batches that report
      it, item by item in lists and dicts. Strings that differ give None.

    To use `DistributedDataParallel`, start the process group before `Runner.run`, build
    the module in the constructor, and call `sampler.set_epoch` as usual. From three
    ranks on, a resume is exact to the last bit only with `find_unused_parameters=True`.
    Without it, DDP regroups its gradient buckets after the first batch of each process,
    so a resumed job rounds that batch's sums in another order.

    Attributes:
        stop_requested: Whether `request_stop` has been called.
    """

    stop_requested = False

    @abc.abstractmethod
    def train(self, batches: range) -> Iterable[Mapping[str, Any]] | None:
        """Train on these batches, and return or yield a dict of metrics for each.

        Every dict must have the same keys.

        Args:
            batches: The batches' numbers, counted from the start of the job. Choosing
                the data by number makes a resumed job see what an uninterrupted one
                would.
        """

    @abc.abstractmethod
    def validate(self) -> Mapping[str, Any] | None:
        """Evaluate the model, and return one dict of metrics."""

    def stateful(self) -> Mapping[str, Any]:
        """Override this to add something to checkpoints, or to keep something out.

        It is called several times, and must only name things.

        **What is saved without being named.** A checkpoint has the global random state
        of Python, NumPy and torch, and what it finds in the trial's attributes,
        containers, submodules, and objects of your own classes. It does not find
        globals or class attributes. A resumed job builds its trial from the random
        numbers that the first build had, and then restores these:

        - A module or a parameter gets its state, which parameters are frozen, its
          accumulated gradients, and each submodule's mode. `torch.compile` or DDP may
          be put around it, or taken off, between runs.
        - An optimizer gets its state, with the groups that training added. A saved
          learning rate replaces the one in the program.
        - Anything else with `state_dict` and `load_state_dict`, such as a scheduler, a
          gradient scaler or an actor, gets that state. So does a random generator of
          torch, NumPy or Python.
        - A `DataLoader`, or torchdata's `StatefulDataLoader`, gets its place in the
          epoch.
        - A DTensor, as in an FSDP2 module and its optimizer, gets this rank's shard.
        - A placed model and its optimizer are restored like local ones, wherever they
          are placed now. Their state passes through the driver.
        - Any of these behind an RRef is restored on its owner.
        - A number, string, tensor or array, or a container of those, gets its value if
          training has changed it. So data stays out of checkpoints, and a setting can
          be edited between runs. Each checkpoint hashes the value to see whether it has
          changed, so keep large data in a `Dataset`, or exclude it.

        **What is missed without a warning.** A library's object that has no
        `state_dict`, such as `model.config`, counts as a setting. A change to a mere
        number in it is not seen, since loggers and progress bars make such changes all
        the time. Keep the number in the trial, and copy it over at each step.

        **What cannot be restored.** A warning names each of the following after the
        first step, or at the first checkpoint that meets it. The job goes on, and saves
        the rest. A resume then raises `CheckpointError`, until the name is excluded.

        - A library's object in which a tensor, array or generator changes, such as a
          Gymnasium environment, or a closure that changes. Wrap it in a class with
          `state_dict` and `load_state_dict`.
        - An object, function or submodule that training added, removed, or replaced by
          another kind, or a module that it cast or gave a hook. Do that in the
          constructor, which also lets the resume go on.
        - A buffer that training fills with dataclasses or named tuples. Fill it with
          plain tuples or dicts.
        - An iterator that reads from no loader. Choose the data by the batch's number,
          or use a loader.

        **Data loaders.** Keep the loader in an attribute, and its iterator between
        steps. A resumed job then sees the same batches and random numbers, with
        shuffling and with workers. A `DataLoader` reads its epoch again, and drops the
        batches that were used. A `StatefulDataLoader` jumps to its place, unless its
        workers or a sampler of torch's draw random numbers. A generator that loops over
        the loader starts afresh, and its first iterator goes on with the epoch. These
        cannot be restored:

        - `itertools.cycle(loader)`, which repeats its own copy of the first epoch.
          Write `while True: yield from loader`.
        - `enumerate`, or a generator that uses a local number, goes through a list, or
          yields in several places. Count in attributes of the trial.
        - A generator that is made anew inside an epoch. If the constructor makes none,
          the first after a resume is taken for the old one. Keep `iter(loader)` in an
          attribute instead.
        - A loader that shuffles and is a local variable or a global. Assign it to the
          trial before you iterate it.
        - A sampler whose weights or indices change. Build a loader for each epoch, from
          weights that the trial holds.
        - A loader that training has given another dataset. Set the attribute to None in
          the constructor, and build the loader when it is needed.
        - A sampler or an iterable dataset with a `state_dict`, in a `DataLoader`. Use a
          `StatefulDataLoader`.
        - Persistent workers that draw from the dataset's own generator, or a
          `StatefulDataLoader` whose dataset has a `state_dict` and whose workers draw.
          Draw from the global generators, or seed by the row.

        A trial may count its batches, and skip them with
        `islice(loader, self.position, None)`. Any other skip, an `islice` that cuts an
        epoch short, and another batch size or number of rows make a resume inside an
        epoch raise.

        While a run lasts, each loader of the trial is an instance of a subclass of its
        class. Its persistent workers are seeded again for each epoch after their first,
        so that a resumed job can repeat their numbers. Workers that would come from a
        fork server are spawned, since SIGTERM would end that server, and them with it.

        Returns:
            A dict by name. The value `EXCLUDE` means that what the trial holds under
            that name, such as `"agent.memory"`, is neither saved nor restored. Any
            other value is always saved, and is restored in place. It may be anything in
            the first list above, or a list, tuple, dict, dataclass or namespace of
            those. A number, as in `{"epoch": self.epoch}`, goes back to where it came
            from. A computed value such as `self.epoch + 1`, or one that would need
            pickle, is refused before the first batch, or after the first step if it
            appears then.
        """
        return {}

    def reshard(self, name: str, saved: Mapping[int, Any]) -> Any:
        """Override this to adapt saved state to another number of ranks.

        When the number of ranks has changed, most entries need no help. One that was
        the same on all ranks that saved it goes to every rank that has it now, and what
        is behind an RRef goes to wherever that now points. A DTensor is cut into new
        shards. A `DistributedDataParallel` module gets the first rank's state, whose
        buffers DDP would broadcast. Ranks that existed get their random state back, and
        new ones keep their own. An entry that no rank has any more, or a named one that
        none saved, is an error.

        This method is called for the rest: an entry that differed between the old
        ranks, as a loader does, and a generator or loader that one rank had and several
        have now. By default it raises `CheckpointError`.

        Args:
            name: The entry's name, such as `"loader"`.
            saved: The entry's state on each old rank, by rank.

        Returns:
            This rank's state, or None to leave the entry as it was built.
        """
        why = f"differs between ranks {[*saved]}, so it is not replicated"
        if len(saved) == 1:
            why = "was one rank's, and copies of it would all give the same data"
        raise CheckpointError(
            f"{name!r} {why}. Resume on as many ranks as before, override "
            "Trial.reshard, or exclude it in stateful()"
        )

    def request_stop(self) -> None:
        """Have the job checkpoint and end after the current workload. Any rank may."""
        self.stop_requested = True

    def __setattr__(self, name: str, value: Any) -> None:
        if loader_workers.this_thread.runs_a_trial:
            value = loaders.on_assignment(self, name, value)
        super().__setattr__(name, value)
