"""Trains a classifier that is split over workers, and survives their deaths.

    torchrun --standalone --nproc-per-node 3 --max-restarts 3 \\
        examples/digits.py CHECKPOINT_FOLDER [--backend NAME]

Needs scikit-learn, for its handwritten digits. Kill any rank: torchrun restarts the
group, which resumes from its last checkpoint and ends with the same weights.
"""

import argparse
import os

import torch
from torch import nn

from rpcbackends import autograd, rpc, training
from rpcbackends.nn import RemoteModule
from rpcbackends.optim import DistributedOptimizer

BATCH_SIZE = 64
WIDTH = 128


def hidden_layer(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Dropout(0.1))


class Driver(training.Trial):
    """Rank 0 has the data and the last layer. Each other rank has a hidden layer."""

    def __init__(self) -> None:
        from sklearn.datasets import load_digits  # slow, and only this rank needs it

        images, labels = map(torch.tensor, load_digits(return_X_y=True))
        images = images.float() / 16
        held_out = torch.arange(len(labels)) % 5 == 0
        self.training_set = images[~held_out], labels[~held_out]
        self.validation_set = images[held_out], labels[held_out]

        layers = [
            RemoteModule(f"rank:{rank}", hidden_layer, (64 if rank == 1 else WIDTH,))
            for rank in range(1, len(rpc.get_worker_infos()))
        ]
        head = nn.Linear(WIDTH if layers else 64, 10)
        self.model = nn.Sequential(*layers, head)
        parameters = [rref for layer in layers for rref in layer.remote_parameters()]
        parameters += map(rpc.RRef, head.parameters())
        self.optimizer = DistributedOptimizer(torch.optim.AdamW, parameters, lr=0.01)
        self.scheduler = self.optimizer.add_scheduler(
            torch.optim.lr_scheduler.ExponentialLR, gamma=0.8
        )

    def train(self, batches: range):
        images, labels = self.training_set
        self.model.train()
        for _ in batches:
            rows = torch.randint(len(labels), (BATCH_SIZE,))
            with autograd.context() as context_id:
                loss = nn.functional.cross_entropy(
                    self.model(images[rows]), labels[rows]
                )
                autograd.backward(context_id, [loss])
                norm = self.optimizer.clip_grad_norm_(context_id, 1.0)
                self.optimizer.step(context_id)
            yield {"loss": loss, "gradient_norm": norm}
        self.scheduler.step()

    def validate(self):
        images, labels = self.validation_set
        correct = self.model.eval()(images).argmax(dim=1) == labels
        return {"accuracy": correct.double().mean(), "examples": len(labels)}

    def stateful(self):
        return {"model": self.model, "optimizer": self.optimizer}


class Stage(training.Trial):
    """The other ranks only serve. Their random state is saved all the same."""

    def train(self, batches: range):
        return None

    def validate(self):
        return None

    def stateful(self):
        return {}


def train(folder: str, steps: int = 10, batches_per_step: int = 25) -> float | None:
    """Call on every rank. Rank 0 gets the accuracy of the last validation."""
    rank = rpc.get_worker_info().id
    torch.manual_seed(rank)
    runner = training.Runner(
        Driver if rank == 0 else Stage,
        checkpoints=folder,
        objective=training.Objective("accuracy", maximize=True),
    )
    runner.run(training.schedule(steps, batches_per_step))
    return runner.progress.objective


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="for checkpoints and the log")
    parser.add_argument("--backend", help="the default backend, if left out")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batches-per-step", type=int, default=25)
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun, as in torchrun --nproc-per-node 3 ...")
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with rpc.session(f"worker{rank}", arguments.backend, rank, world_size):
        accuracy = train(arguments.folder, arguments.steps, arguments.batches_per_step)
    if accuracy is not None:
        print(f"validation accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
