import copy

import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends.service import ModuleHandler, TensorClient, TensorServer
from tests.cuda.support import GPU, needs_gpu

pytestmark = needs_gpu


def test_a_served_module_learns_as_a_local_one_does():
    layer = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(GPU)
    alone = copy.deepcopy(layer)
    local = torch.optim.SGD(alone.parameters(), lr=0.1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    handlers = {"f": ModuleHandler(layer, optimizer, max_batch_size=8)}
    with TensorServer(handlers) as server, TensorClient(server.endpoint) as client:
        for device in GPU, "cpu", GPU:
            x = torch.randn(4, 8, device=device, requires_grad=True)
            output = client.module("f")(x)
            assert output.device == x.device
            [found] = torch.autograd.grad(output.square().sum(), x)
            local.zero_grad()
            alone(x.to(GPU)).square().sum().backward()
            local.step()
            assert_close(found, x.grad)
    assert_close(layer.state_dict(), alone.state_dict())


def test_dropout_draws_the_same_numbers_in_backward():
    dropout = nn.Sequential(nn.PReLU(), nn.Dropout()).to(GPU)
    x = torch.ones(1000, device=GPU, requires_grad=True)
    with (
        TensorServer({"f": dropout}) as server,
        TensorClient(server.endpoint) as client,
    ):
        output = client.module("f", compression="float16")(x)
        output.sum().backward()
    assert 0 < output.count_nonzero() < 1000
    assert_close(x.grad, output)
