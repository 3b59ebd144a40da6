"""However a trial is written, it resumes exactly or says why not. It names nothing."""

import collections
import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from rpcbackends import training
from rpctest import dist_init

ROWS = torch.arange(20.0)[:, None]  # five batches, so each resume is inside an epoch


def shuffled(rows=ROWS, size=4):
    return DataLoader(rows, size, shuffle=True)


class Plain(training.Trial):
    refusal = None

    def __init__(self):
        self.model, self.epoch = nn.Sequential(nn.Linear(1, 1)), 0
        self.loader = self.make_loader()
        self.stream = self.make_stream()

    def make_loader(self):
        return shuffled()

    def make_stream(self):
        while True:
            yield from self.loader

    def rows(self, batch):
        return next(self.stream)

    def train(self, batches):
        for batch in batches:
            yield {"seen": self.model(self.rows(batch)) + torch.rand(())}

    def validate(self):
        return {}


class CountsBeforeEachEpoch(Plain):
    def make_loader(self):
        return DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 1, 0))

    def make_stream(self):
        while True:
            self.epoch += 1
            self.loader.sampler.set_epoch(self.epoch)
            torch.rand(())
            yield from self.loader


class StartsAgainAtEachStep(Plain):
    refusal = "'stream' is replaced"

    def train(self, batches):
        self.stream = self.make_stream()
        yield from super().train(batches)


class StartsLate(CountsBeforeEachEpoch):
    def __init__(self):
        super().__init__()
        self.stream = None

    def rows(self, batch):
        if self.stream is None:
            self.stream = self.make_stream()
        return next(self.stream)


class CopiesItsCount(Plain):
    def make_stream(self):
        for epoch in itertools.count(self.epoch):
            self.epoch = epoch
            for rows in self.loader:
                yield rows + epoch


class NewLoaderEachEpoch(Plain):
    def make_stream(self):
        while True:
            self.loader = shuffled()
            yield from self.loader


class SlicesItsSteps(Plain):
    def make_stream(self):
        return iter(self.loader)

    def make_loader(self):
        return shuffled(size=1)

    def rows(self, batch):
        return next(itertools.islice(self.stream, 1))


class BuildsLateAndSkips(Plain):
    def __init__(self):
        self.model, self.taken, self.stream = nn.Identity(), 0, None

    def rows(self, batch):
        if self.stream is None:
            self.stream = itertools.islice(self.late_loader(), self.taken, None)
        self.taken += 1
        return next(self.stream)

    def late_loader(self):
        self.loader = shuffled(size=1)
        return self.loader


class SkipsInALocalLoader(BuildsLateAndSkips):
    def late_loader(self):
        return DataLoader(ROWS)


class Levels(Dataset):
    level = 0

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + self.level

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Curriculum(Plain):
    def make_loader(self):
        return shuffled(Levels())

    def rows(self, batch):
        self.loader.dataset.level += 1
        return next(self.stream)


class Endless(IterableDataset, Levels):
    def __iter__(self):
        while True:
            self.level += 1
            yield ROWS[:1] + self.level


class Streams(Plain):
    def make_loader(self):
        return StatefulDataLoader(Endless(), None)


class KeepsItsBest(Plain):
    best = None

    def rows(self, batch):
        self.model[0].bias.data += 1
        if batch % 3 == 0:
            self.best = copy.deepcopy(self.model.state_dict())
        return self.best["0.bias"]


class CollatesWithItsGenerator(Plain):
    def make_loader(self):
        self.noise = random.Random(0)
        return DataLoader(ROWS, 4, collate_fn=lambda r: r[0] + self.noise.random())


class CollatesWithAHiddenOne(Plain):
    refusal = "'loader.collate_fn'.*function changes"

    def make_loader(self):
        noise = random.Random(0)
        return DataLoader(ROWS, 4, collate_fn=lambda r: r[0] + noise.random())


class MinesHardRows(Plain):
    refusal = "'loader.sampler.weights'.*order"

    def make_loader(self):
        return DataLoader(ROWS, 4, sampler=WeightedRandomSampler([1] * 20, 20))

    def rows(self, batch):
        self.loader.sampler.weights[batch] *= 9
        return next(self.stream)


class ReplacesItsSchedule(Plain):
    refusal = "'stream'.*another function"

    def make_stream(self, factor=1):
        optimizer = torch.optim.SGD(self.model.parameters())
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: factor)

    def rows(self, batch):
        if batch == 1:
            self.stream = self.make_stream(0.1)
        return ROWS


class StreamsWithoutTorchdata(Plain):
    refusal = "'loader.dataset'.*StatefulDataLoader"

    def make_loader(self):
        return DataLoader(Endless(), None)


class CountsLocally(Plain):
    refusal = "'stream'.*self.epoch"

    def make_stream(self):
        for epoch in range(1, 9):
            for rows in self.loader:
                yield rows + epoch


class Enumerates(Plain):
    refusal = "'stream'.*enumerate"

    def make_stream(self):
        while True:
            for index, rows in enumerate(self.loader):
                yield rows + index


class YieldsTwice(Plain):
    refusal = "'stream'.*several places"

    def make_stream(self):
        for rows in self.loader:
            yield rows
            yield -rows


class Cycles(Plain):
    refusal = "'stream'.*cycle"

    def make_stream(self):
        return itertools.cycle(self.loader)


class CutsEpochsShort(Plain):
    refusal = "'loader'.*did not skip"

    def make_stream(self):
        while True:
            yield from itertools.islice(self.loader, 4)


class ShufflesALocalLoader(Plain):
    refusal = "'stream'.*(not an attribute|not built)"

    def make_stream(self):
        loader = shuffled()
        while True:
            yield from loader


class ChangesItsData(Plain):
    refusal = "'loader'.*another dataset"

    def rows(self, batch):
        if batch == 1:
            self.loader = shuffled(2 * ROWS)
            self.stream = self.make_stream()
        return next(self.stream)


class AddsALayer(Plain):
    refusal = "'model.1'.*Tanh"

    def rows(self, batch):
        if batch == 1:
            self.model.append(nn.Tanh())
        return ROWS


class AddsAHook(Plain):
    refusal = "'model'.*1 hook"

    def rows(self, batch):
        if batch == 1:
            self.model[0].register_forward_hook(lambda *arguments: -arguments[-1])
        return ROWS


class CastsItsModel(Plain):
    refusal = "'model'.*in float64"

    def rows(self, batch):
        self.model.double()
        return ROWS.double()


class RemovesAnAttribute(Plain):
    refusal = "'epoch'.*removed"

    def rows(self, batch):
        return ROWS + vars(self).pop("epoch", 1)


class CountsInAClosure(Plain):
    refusal = "'stream'.*function changes"

    def make_stream(self):
        count = 0

        def add():
            nonlocal count
            return (count := count + 1)

        return add

    def rows(self, batch):
        return ROWS + self.stream()


class BuffersObjects(Plain):
    refusal = "'stream'.*deque of . objects"
    Entry = collections.namedtuple("Entry", "rows")

    def make_stream(self):
        return collections.deque()

    def rows(self, batch):
        self.stream.append(self.Entry(torch.rand(1)))
        return self.stream[0].rows


class MovesAnAlias(Plain):
    refusal = "same object as 'model'"

    def make_stream(self):
        return [self.model, copy.deepcopy(self.model)]

    def rows(self, batch):
        self.model = self.stream[1]
        return ROWS


TRIALS = [
    c for c in [*globals().values()] if isinstance(c, type) and issubclass(c, Plain)
]


@dist_init(world_size=1, timeout=240)
def test_each_resumes_exactly_or_is_refused_with_its_cause(tmp_path):
    def run(trial, name, steps, seed):
        torch.manual_seed(seed)
        runner = training.Runner(trial, checkpoints=tmp_path / trial.__name__ / name)
        results = runner.run(training.schedule(steps, 3, validate_every=None))
        return [entry for result in results for entry in result.batch_metrics]

    for trial in TRIALS:
        if trial.refusal is None:
            parts = [run(trial, "parts", n, seed) for seed, n in enumerate([1, 2, 4])]
            assert sum(parts, []) == run(trial, "whole", 4, 0), trial
            continue
        for steps in 1, 2:
            run(trial, str(steps), steps, 0)
            with pytest.raises(training.CheckpointError, match=trial.refusal):
                run(trial, str(steps), 3, 1)


@dist_init(world_size=1)
def test_an_epoch_does_not_go_on_in_batches_of_another_size(tmp_path):
    class Larger(Plain):
        def make_loader(self):
            return shuffled(size=5)

    training.Runner(Plain, checkpoints=tmp_path).run(training.schedule(1, 3))
    with pytest.raises(training.CheckpointError, match="batch size was 4, and is 5"):
        training.Runner(Larger, checkpoints=tmp_path).run(training.schedule(2, 3))
