import functools

import pytest
import torch

from rpcbackends import training
from rpctest import current_cluster


class Scripted(training.Trial):
    """A trial whose methods a test replaces by keyword. Each gets the trial first."""

    def __init__(self, **methods):
        self.total = torch.zeros(())
        for name, method in methods.items():
            setattr(self, name, functools.partial(method, self))

    def train(self, batches):
        for batch in batches:
            self.total += 1
            yield {"loss": float(batch)}

    def validate(self):
        return {"loss": self.total}

    def stateful(self):
        return {"total": self.total}


def runner_for(on_rank=None, train=None, validate=None, stateful=None, **options):
    """Return a Runner of `Scripted`, with methods replaced on one rank or on all."""
    methods = {"train": train, "validate": validate, "stateful": stateful}
    applies = on_rank in (None, current_cluster().rank)
    methods = {name: method for name, method in methods.items() if method and applies}
    return training.Runner(functools.partial(Scripted, **methods), **options)


def steps(count, **options):
    """Steps of two batches, by default with a validation each and no checkpoint."""
    return training.schedule(count, 2, **{"checkpoint_every": None, **options})


def saving(count):
    return steps(count, checkpoint_every=1)


def fails(runner, workloads, error, text):
    """Check that the chief raises `error`, and that the others hear of it."""
    is_chief = current_cluster().rank == 0
    with pytest.raises(error if is_chief else training.TrainingError, match=text):
        runner.run(workloads)
    if is_chief:
        assert runner.results[-1].exit_reason is training.ExitReason.ERROR


def outline(results):
    return [f"{result.workload.kind} {result.workload.step}" for result in results]


def shared_folder(tmp_path):
    cluster = current_cluster()
    if cluster.rank == 0:
        cluster.post("folder", tmp_path)
    return cluster.wait("folder")


class Recorder(training.Callback):
    def __init__(self):
        self.events = []
        for name in vars(training.Callback):
            if name.startswith("on_"):
                setattr(self, name, lambda _, name=name: self.events.append(name[3:]))
