"""Synchronous training with a parameter server, checked against one process.

    python examples/parameter_server.py [--backend NAME] [--trainers N] [--steps N]
    torchrun --standalone --nproc-per-node 3 examples/parameter_server.py

Rank 0 owns the parameters. In each step every trainer fetches them, and runs forward
and backward on its share of the batch. The gradients add up in one context on rank 0.
"""

import argparse
import logging
import os
import tempfile

import torch
from torch import nn

from rpcbackends import autograd, rpc
from rpcbackends.optim import DistributedOptimizer

BATCH_SIZE = 64
OPTIONS = {"lr": 0.05, "momentum": 0.9}


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)).double()


def batch_loss(parameters: dict, step: int, share: slice) -> torch.Tensor:
    """Return what some rows add to the mean squared error of a step's batch."""
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(BATCH_SIZE, 4, generator=generator, dtype=torch.float64)[share]
    target = x[:, :1].sin() + x[:, 1:2] - x[:, 2:3] / 2
    prediction = torch.func.functional_call(make_model(), parameters, x)
    return (prediction - target).square().sum() / BATCH_SIZE


def train_share(context_id: int, rrefs: dict, step: int, share: slice) -> float:
    """Runs on a trainer, in the context of its caller."""
    parameters = {name: rref.to_here() for name, rref in rrefs.items()}
    loss = batch_loss(parameters, step, share)
    autograd.backward(context_id, [loss])
    return loss.item()


def train_with(trainers: list[str], steps: int) -> nn.Module:
    model = make_model()
    rrefs = {name: rpc.RRef(value) for name, value in model.named_parameters()}
    optimizer = DistributedOptimizer(torch.optim.SGD, rrefs.values(), **OPTIONS)
    shares = [slice(index, None, len(trainers)) for index in range(len(trainers))]
    for step in range(steps):
        with autograd.context() as context_id:
            losses = [
                rpc.rpc_async(trainer, train_share, (context_id, rrefs, step, share))
                for trainer, share in zip(trainers, shares, strict=True)
            ]
            loss = sum(future.wait() for future in losses)
            optimizer.step(context_id)
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step:2}: loss {loss:.4f}")
    return model


def train_alone(steps: int) -> nn.Module:
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), **OPTIONS)
    for step in range(steps):
        optimizer.zero_grad()
        batch_loss(dict(model.named_parameters()), step, slice(None)).backward()
        optimizer.step()
    return model


def work(
    rank: int, world_size: int, init_method: str, arguments: argparse.Namespace
) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rpcbackends").setLevel(arguments.log_level)
    names = ["server", *(f"trainer{index}" for index in range(1, world_size))]
    options = rpc.RpcBackendOptions(init_method=init_method)
    with rpc.session(names[rank], arguments.backend, rank, world_size, options):
        if rank == 0:
            weights = train_with(names[1:], arguments.steps).state_dict()
            expected = train_alone(arguments.steps).state_dict()
            torch.testing.assert_close(weights, expected)
            print(f"{world_size - 1} trainers reached the same weights as one process")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", help="the default backend, if left out")
    parser.add_argument("--trainers", type=int, default=2, help="without torchrun")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--log-level", default="WARNING", choices=("INFO", "WARNING"))
    arguments = parser.parse_args()
    world_size = int(os.environ.get("WORLD_SIZE", arguments.trainers + 1))
    if world_size < 2:
        parser.error("there must be at least one trainer besides the server")
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]), world_size, "env://", arguments)
        return
    with tempfile.TemporaryDirectory() as folder:
        shared = world_size, f"file://{folder}/rendezvous", arguments
        torch.multiprocessing.spawn(work, shared, nprocs=world_size)


if __name__ == "__main__":
    main()
