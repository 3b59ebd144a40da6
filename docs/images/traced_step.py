"""Writes the trace that trace.png shows: a step of a two-stage model."""

import sys

import torch

from rpcbackends import autograd, rpc
from rpcbackends.nn import RemoteModule
from rpcbackends.optim import DistributedOptimizer

if __name__ == "__main__":
    torch.set_num_threads(1)
    with rpc.spawn(2) as pool:
        first, second = (
            RemoteModule(worker, torch.nn.Linear, (1024, 1024))
            for worker in pool.workers
        )
        parameters = first.remote_parameters() + second.remote_parameters()
        optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.01)
        for _ in range(5):  # The last trace is kept, which is of warm workers.
            with rpc.trace(sys.argv[1]), autograd.context() as context:
                loss = second(first(torch.randn(256, 1024))).square().mean()
                autograd.backward(context, [loss])
                optimizer.step(context)
