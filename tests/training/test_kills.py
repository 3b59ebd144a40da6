"""Generated trials, killed at random moments, end as uninterrupted ones do.

Each start is a forked process, which sends itself SIGKILL at a seeded function call in
the trial or in the training package. TESTS_TRIALS and TESTS_SEED run more.
"""

import functools
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from rpcbackends import rpc, training
from tests.launching import run_python

TRIALS = int(os.environ.get("TESTS_TRIALS", 6))
SEED = int(os.environ.get("TESTS_SEED", 0))
STEPS, BATCHES, KILLS = 5, 3, 3
WATCHED = __file__, os.path.dirname(training.__file__)


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.rand(2) + index + self.generator.random()


class Learner:
    """An object of the program's own, with no `state_dict`."""

    def __init__(self, choose):
        self.model = nn.Sequential(
            nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)
        )
        self.model[0].requires_grad_(False)
        kind = choose(
            [torch.optim.Adam, functools.partial(torch.optim.SGD, momentum=0.9)]
        )
        self.optimizer = kind(self.model[1:].parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9)
        self.averages = [p.detach().clone() for p in self.model.parameters()]


class Generated(training.Trial):
    def __init__(self, seed):
        choose = random.Random(seed).choice
        self.learner = Learner(choose)
        self.projection = torch.randn(2, 2)
        self.noise = choose([random.Random(1), np.random.default_rng(2), random])
        self.accumulates, self.thaws_at = choose([1, 2, 4]), choose([1, 4, 8])
        self.loader = choose([DataLoader, StatefulDataLoader])(
            Rows(), choose([2, 5]), shuffle=choose([False, True])
        )
        self.stream = choose([None, self.forever()])
        self.epoch, self.losses = 0, []

    def forever(self):
        while True:
            yield from self.loader
            self.epoch += 1

    def next_rows(self):
        while self.stream is None or (rows := next(self.stream, None)) is None:
            self.stream = iter(self.loader)
            self.epoch += 1
        return rows

    def train(self, batches):
        learner, model = self.learner, self.learner.model
        for batch in batches:
            if batch == self.thaws_at:
                thawed = model[0].requires_grad_(True).parameters()
                learner.optimizer.add_param_group({"params": thawed})
                model[1].eval()
                model[2].p = 0.25
            rows = self.next_rows() @ self.projection
            loss = (model(rows) - self.noise.random() - self.epoch).square().mean()
            loss.backward()
            if (batch + 1) % self.accumulates == 0:
                learner.optimizer.step()
                learner.optimizer.zero_grad()
                learner.scheduler.step()
            for average, weight in zip(
                learner.averages, model.parameters(), strict=True
            ):
                average.data.lerp_(weight.data, 0.5)
            self.losses.append(loss.item())
            yield {}

    def validate(self):
        return {}


def start(seed, folder, fatal_call, counted):
    calls = itertools.count(1)

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(WATCHED):
            counted.value = next(calls)
            if counted.value == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)

    # A job that has a checkpoint must not depend on how its process is seeded.
    has_saved = training.CheckpointStore(folder).latest() is not None
    for set_seed in random.seed, torch.manual_seed:
        set_seed(fatal_call + 1 if has_saved else 0)
    options = rpc.RpcBackendOptions(init_method=f"file://{folder}-{os.getpid()}")
    with rpc.session("worker0", "tcp", 0, 1, options):
        threading.settrace(count)
        sys.settrace(count)
        runner = training.Runner(functools.partial(Generated, seed), checkpoints=folder)
        runner.run(training.schedule(STEPS, BATCHES))


def compare(root):
    context = multiprocessing.get_context("fork")
    counted = context.RawValue("q")
    Learner(random.choice)  # torch imports much for its first optimizer

    def run(seed, folder, fatal_call=0):
        process = context.Process(
            target=start, args=(seed, folder, fatal_call, counted)
        )
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL), seed
        return process.exitcode != 0

    def ending(folder):
        checkpoint = training.CheckpointStore(folder).latest()
        saved = checkpoint.load(0)["trial"]
        assert len(saved["losses"]) == STEPS * BATCHES
        return [saved[name] for name in ("losses", "learner.model", "learner.averages")]

    kills = 0
    for seed in range(SEED, SEED + TRIALS):
        whole, killed = f"{root}/whole-{seed}", f"{root}/killed-{seed}"
        run(seed, whole)
        for call in random.Random(seed).sample(range(1, counted.value * 2 // 3), KILLS):
            kills += run(seed, killed, call)
        run(seed, killed)
        torch.testing.assert_close(
            ending(killed), ending(whole), rtol=0, atol=0, msg=f"seed {seed}"
        )
    assert kills >= TRIALS


def test_generated_trials_resume_exactly(tmp_path):
    run_python("-c", f"import {__name__} as t; t.compare({str(tmp_path)!r})")
