"""Times a `Runner` and its checkpoints, beside a plain loop and `torch.save`."""

import functools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rpcbackends import training
from rpcbackends._bench import workers
from rpcbackends._bench.comparing import Row, compare, row_of, timer
from rpcbackends._bench.tables import Rows, Tables
from rpcbackends._bench.workloads import Runtime

PARTS = "loop", "checkpoints"
_STEPS, _BATCHES = 10, 100
# The number and the width of the layers that a checkpoint holds.
_MODELS = {"2,000 small tensors": (1000, 16), "384 MiB": (24, 2048)}


class _Regression(training.Trial):
    def __init__(self, layers: int = 1, width: int = 64) -> None:
        self.model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def train(self, batches: range) -> Iterator[dict[str, Any]]:
        for _ in batches:
            self.optimizer.zero_grad()
            (loss := self.model(torch.rand(32, 64)).square().mean()).backward()
            self.optimizer.step()
            yield {"loss": loss}

    def validate(self) -> dict[str, float]:
        return {}


class _Idle(_Regression):
    def train(self, batches: range) -> Iterator[dict[str, Any]]:
        return ({} for _ in batches)


def run(only: Sequence[str] = PARTS, rounds: int = 5) -> Tables:
    workers.require_known(only, PARTS)
    yield "results", workers.run_caller("hybrid", 1, _measure, only, rounds)


def _measure(_runtime: Runtime, only: Sequence[str], rounds: int) -> Rows:
    rows = [_compare_loops(rounds)] if "loop" in only else []
    for name, shape in _MODELS.items() if "checkpoints" in only else ():
        with tempfile.TemporaryDirectory() as folder:
            rows += _compare_checkpoints(name, _Idle(*shape), Path(folder), rounds)
    return rows


def _compare_loops(rounds: int) -> Row:
    def by_runner() -> None:
        steps = training.schedule(_STEPS, _BATCHES, checkpoint_every=None)
        training.Runner(_Regression, default_callbacks=False).run(steps)

    def by_hand() -> None:
        for metrics in _Regression().train(range(_STEPS * _BATCHES)):
            metrics["loss"].item()

    name = f"{_STEPS * _BATCHES:,} tiny batches in a Runner"
    return compare(name, timer(by_runner), "a plain loop", timer(by_hand), rounds)


class _SavesInTurn(training.Callback):
    """Saves the trial with `torch.save` before each of the runner's checkpoints."""

    def __init__(self, trial: _Regression, file: Path) -> None:
        self.pairs: list[tuple[float, float]] = []
        self._save = timer(functools.partial(_save, trial, file))

    def on_checkpoint_begin(self, workload: training.Workload) -> None:
        self._plain_seconds = self._save()
        self._started = time.perf_counter()

    def on_checkpoint_end(self, result: training.Result) -> None:
        self.pairs.append((time.perf_counter() - self._started, self._plain_seconds))


def _compare_checkpoints(
    name: str, trial: _Regression, folder: Path, rounds: int
) -> Rows:
    def run_job(*callbacks: training.Callback) -> list[training.Result]:
        store = training.CheckpointStore(folder / "job", 1)
        runner = training.Runner(
            lambda: trial,
            checkpoints=store,
            callbacks=callbacks,
            default_callbacks=False,
        )
        return runner.run(training.schedule(rounds + 1, 1))

    run_job(saves := _SavesInTurn(trial, file := folder / "trial.pt"))
    resume = timer(lambda: len(run_job()), 1)  # nothing is left to do but to end
    load = timer(functools.partial(_load, trial, file))
    return [
        row_of(f"Saving {name}", "torch.save and fsync", saves.pairs[1:]),
        compare(f"Resuming from {name}", resume, "torch.load", load, rounds),
    ]


def _save(trial: _Regression, path: Path) -> None:
    with open(path.with_suffix(".new"), "wb") as file:
        torch.save([trial.model.state_dict(), trial.optimizer.state_dict()], file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)  # like the runner, it drops an old copy


def _load(trial: _Regression, path: Path) -> None:
    model, optimizer = torch.load(path)
    trial.model.load_state_dict(model)
    trial.optimizer.load_state_dict(optimizer)
