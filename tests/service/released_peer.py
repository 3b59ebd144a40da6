"""Runs on a released version: serves, or calls the endpoint that it is given."""

import sys

import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends.service import (
    TENSOR,
    Handler,
    Identity,
    ModuleHandler,
    TensorClient,
    TensorServer,
)


def layer():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double()


def handlers(schema=TENSOR):
    trained = layer()
    return {
        "trained": ModuleHandler(trained, torch.optim.SGD(trained.parameters(), 0.1)),
        "frozen": layer(),
        "dropout": nn.Dropout(),
        "double": Handler(lambda x: x * 2, lambda x, dy: dy * 2, schema=schema),
        "max": lambda x: {"best": x.max(0), "array": x.numpy()},
    }


def exercise(client):
    local, x = layer(), torch.randn(2, 3, dtype=torch.double, requires_grad=True)
    for _ in range(4):
        found = torch.autograd.grad(client.module("trained")(x).sum(), x)[0]
        expected, *steps = torch.autograd.grad(local(x).sum(), [x, *local.parameters()])
        assert_close(found, expected)
        for parameter, step in zip(local.parameters(), steps, strict=True):
            parameter.data -= 0.1 * step
    assert torch.autograd.gradcheck(client.module("frozen"), x[:1])
    for name in "dropout", "double":
        ones = torch.ones(1, 1000, 600, requires_grad=True)
        output = client.module(name)(ones)
        output.sum().backward()
        assert_close(ones.grad, output)


if __name__ == "__main__":
    identity = Identity.load(sys.argv[1])
    with TensorClient(sys.argv[2], identity=identity) as client:
        exercise(client)
        output = client.module("max")(torch.eye(2))
        assert output["best"][1].tolist() == [0, 1] and torch.is_tensor(output["array"])
    port = 0
    for _ in range(2):
        with TensorServer(handlers(), identity=identity, port=port) as server:
            port = int(server.endpoint.address.rpartition(":")[2])
            print(server.endpoint, flush=True)
            sys.stdin.readline()
