"""A job that is resumed at any step sees the data and the noise of one that is not."""

import functools
import itertools
import multiprocessing
import os
import signal
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from rpcbackends import rpc, training
from rpctest import dist_init
from tests.launching import run_python
from tests.training.support import Scripted, outline, saving, steps

one_rank = dist_init(world_size=1, timeout=240)

ROWS, STEPS = 12, 6  # an epoch has 4 batches and a step 2, so some end together


class Rows(torch.utils.data.Dataset):
    def __init__(self, noisy):
        self.noisy = noisy

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index + (torch.rand(()) if self.noisy else torch.zeros(()))


ORDERS = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": torch.Generator()},
    "weighted": lambda: {"sampler": WeightedRandomSampler([1] * ROWS, ROWS)},
    "distributed": lambda: {"sampler": DistributedSampler(range(ROWS), 1, 0)},
}


class Lazily(Scripted):
    """Names its loader, and starts an epoch when it needs one."""

    def __init__(self, make_loader):
        self.loader, self.epoch, self.dropout = make_loader(), 0, torch.nn.Dropout()
        self.batches = self.forever()

    def forever(self):
        while True:
            if hasattr(self.loader.sampler, "set_epoch"):
                self.loader.sampler.set_epoch(self.epoch)
            yield from self.start_epoch()
            self.epoch += 1

    def start_epoch(self):
        return self.loader

    def train(self, batches):
        for _ in batches:
            yield {"seen": self.dropout(next(self.batches) + 1), "r": torch.rand(())}

    def validate(self):
        return {}

    def stateful(self):
        return {"loader": self.loader, "epoch": self.epoch}


class InTheConstructor(Lazily):
    def __init__(self, make_loader):
        super().__init__(make_loader)
        self.first = iter(self.loader)

    def start_epoch(self):
        first, self.first = self.first, None
        return first or self.loader


class AnewEachStep(Lazily):
    def train(self, batches):
        self.batches = iter(self.loader)
        yield from super().train(batches)
        self.batches = None


class Skipping(Lazily):
    """Counts its batches, and does not name its loader."""

    taken = 0

    def start_epoch(self):
        for batch in itertools.islice(self.loader, self.taken, None):
            self.taken += 1
            yield batch
        self.taken = 0

    def stateful(self):
        own = {"generator": self.loader.generator} if self.loader.generator else {}
        return {"taken": self.taken, "epoch": self.epoch, **own}


class NotSkipping(Skipping):
    """Its last iterator is alive at a checkpoint, but it never goes back to it."""

    def train(self, batches):
        self.batches = iter(self.loader)
        return list(super().train(batches))


def check_exact(folder, trial, make_loader, legs=range(1, STEPS + 1)):
    def run(name, count, seed):
        torch.manual_seed(seed)
        built = []
        runner = training.Runner(
            lambda: built.append(trial(make_loader)) or built[0],
            checkpoints=folder / name,
        )
        results = runner.run(saving(count))
        vars(built[0]).clear()  # workers are slow to end if the collector does it
        return [entry for result in results for entry in result.batch_metrics]

    warnings.simplefilter("ignore")  # of more workers than cores
    whole = run("whole", STEPS, seed=0)
    parts = [run("parts", count, seed) for seed, count in enumerate(legs)]
    assert len(whole) == 2 * STEPS and sum(parts, []) == whole, folder.name


@pytest.mark.parametrize(
    ("cls", "trials"),
    [
        (DataLoader, [Lazily, InTheConstructor, AnewEachStep, Skipping, NotSkipping]),
        (StatefulDataLoader, [Lazily, InTheConstructor, AnewEachStep]),
    ],
    ids=["torch", "torchdata"],
)
@one_rank
def test_each_way_to_iterate_in_each_order(tmp_path, cls, trials):
    for trial, (order, options) in itertools.product(trials, ORDERS.items()):
        check_exact(
            tmp_path / f"{trial.__name__} {order}",
            trial,
            lambda o=options: cls(Rows(noisy=True), batch_size=3, **o()),
        )


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("cls", [DataLoader, StatefulDataLoader])
@one_rank
def test_with_workers(tmp_path, cls, persistent):
    rows = Rows(noisy=True)
    options = {"num_workers": 2, "persistent_workers": persistent, "shuffle": True}
    make = functools.partial(cls, rows, 3, multiprocessing_context="fork", **options)
    for trial in [Lazily, AnewEachStep] + [Skipping] * (cls is DataLoader):
        check_exact(tmp_path / trial.__name__, trial, make, legs=(1, 2, 3, STEPS))


@pytest.mark.parametrize("trial", [Lazily, Skipping])
@one_rank
def test_validation_may_go_through_the_same_loader(tmp_path, trial):
    class Validating(trial):
        def validate(self):
            return {"all": list(self.loader)}

    def run(name, workloads):
        torch.manual_seed(0)
        make = functools.partial(DataLoader, Rows(noisy=True), 3, shuffle=True)
        build = functools.partial(Validating, make)
        results = training.Runner(build, checkpoints=tmp_path / name).run(workloads)
        return [result.metrics for result in results if result.metrics]

    # As after SIGTERM, the second run starts with a validation.
    parts = run("parts", steps(1, checkpoint_every=1, validate_every=None))
    parts += run("parts", saving(3)) + run("parts", saving(4))
    assert parts == run("whole", saving(4))


@one_rank
def test_a_run_changes_nothing_that_a_loader_gives_or_draws(tmp_path):
    make = functools.partial(DataLoader, Rows(noisy=True), 3, shuffle=True)
    original = DataLoader.__iter__
    torch.manual_seed(0)
    alone = [entry["seen"].tolist() for entry in Lazily(make).train(range(6))]
    torch.manual_seed(0)
    runner = training.Runner(functools.partial(Lazily, make), checkpoints=tmp_path)
    entries = [e for result in runner.run(saving(3)) for e in result.batch_metrics]
    assert [entry["seen"] for entry in entries] == alone
    assert DataLoader.__iter__ is original


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_sigterm_to_every_process_ends_in_a_checkpoint(tmp_path, method):
    program = (
        f"import {__name__} as t; t.signal_own_group({str(tmp_path)!r}, {method!r})"
    )
    assert "checkpoint 2" in run_python("-c", program)


def signal_own_group(folder, method):
    """As torchrun does. `run_python` has given this process a group of its own."""

    class Signalled(Lazily):
        def train(self, batches):
            if batches.start:
                os.killpg(os.getpid(), signal.SIGTERM)
            return super().train(batches)

    loader = DataLoader(
        torch.ones(10**4), num_workers=1, multiprocessing_context=method
    )
    kept = Signalled(lambda: loader)
    options = rpc.RpcBackendOptions(init_method=f"file://{folder}/meeting")
    with rpc.session("worker0", None, 0, 1, options):
        runner = training.Runner(lambda: kept, checkpoints=f"{folder}/job")
        print(outline(runner.run(training.schedule(9, 50, checkpoint_every=9))))
    (worker,) = multiprocessing.active_children()
    worker.terminate()  # after the run, it works again
    worker.join(60)
    assert worker.exitcode == 0
