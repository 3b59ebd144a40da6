"""A server that does not have a Forward repeats it, if that gives the same."""

import os

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service import (
    Handler,
    ModuleHandler,
    ReturnCode,
    ServiceError,
    deserialize,
    serialize,
)
from rpcbackends.service.serving.receipts import Sketch
from tests.service.support import Apply, code_of, leaf, sgd, wait_until


def network(seed=0, activation=nn.Tanh):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64, bias=False), activation())


def trained(module):
    return ModuleHandler(module, sgd(module))


def retouched():
    module = network()
    module[0].weight.data[5, 7] += 1
    return module


def scaled(factor):
    module = Apply(lambda x: x * module.factor)
    module.register_buffer("factor", torch.tensor(factor))
    return module


def times(factor):
    return Handler(lambda x: x * factor, lambda x, dy: dy * factor)


def noisy(x):
    return x * torch.from_numpy(numpy.random.rand(*x.shape)).float()


@pytest.fixture(params=["replaced", "restarted"])
def across(request, serve, connect):
    """Run Forward on one handler, and leave the Backward to another."""

    def run(first, second, x):
        server = serve({"f": first})
        client = connect(server)
        output = client.module("f")(x)
        if request.param == "restarted":
            server.stop()
            port = int(server.endpoint.address.rpartition(":")[2])
            serve({"f": second}, identity=server.identity, port=port)
            wait_until(client.is_serving)
        else:
            server.add("f", second)
        return output

    return run


def test_the_same_weights_give_the_gradient_and_learn(across):
    x, local, served = leaf(4, 64), network(), network()
    across(trained(network()), trained(served), x).sum().backward()
    expected, step = torch.autograd.grad(local(x).sum(), [x, local[0].weight])
    assert_close([x.grad, served[0].weight], [expected, local[0].weight - 0.1 * step])


@pytest.mark.parametrize("make", [nn.Dropout, lambda: times(2)])
def test_seeded_dropout_and_equal_callbacks_carry_on(make, across):
    x = torch.ones(200, requires_grad=True)
    output = across(make(), make(), x)
    output.sum().backward()
    assert torch.equal(x.grad, output)


def test_running_statistics_do_not_matter_and_count_once(across):
    x, dy, served = leaf(4, 3), torch.randn(4, 3), nn.BatchNorm1d(3)
    served(torch.randn(4, 3))
    across(nn.BatchNorm1d(3), served, x).backward(dy)
    assert_close(x.grad, torch.autograd.grad(nn.BatchNorm1d(3)(x), x, dy)[0])
    assert served.num_batches_tracked == 1


# An input of zeros gives equal outputs, so only the rest of the receipt can tell.
OTHERS = {
    "weights": lambda: (network(), network(1), 0),
    "one weight": lambda: (network(), retouched(), 0),
    "layers": lambda: (network(), network(activation=nn.ReLU), 0),
    "buffer": lambda: (scaled(2.0), scaled(3.0), 0),
    "unseeded": lambda: (*(Apply(nn.functional.dropout) for _ in range(2)), 0),
    "numpy": lambda: (Apply(noisy), Apply(noisy), 1),
    "code": lambda: (Apply(torch.sin), Apply(torch.cos), 1),
    "callbacks": lambda: (times(2), times(2.01), 1),
}


@pytest.mark.parametrize("difference", OTHERS)
def test_anything_else_is_refused(difference, across):
    first, second, value = OTHERS[difference]()
    x = torch.full((4, 64), float(value), requires_grad=True)
    assert code_of(across(first, second, x).sum().backward) is ReturnCode.STALE


def call(client, method, value, **fields):
    number = getattr(pb, f"METHOD_{method.upper()}")
    frame = client.frame(serialize(value), method=number, **fields)
    [reply] = map(pb.Frame.FromString, client.start([frame], method))
    code = pb.ReplyHeader.FromString(reply.header).code
    return code, deserialize(reply.data).value if code == pb.SUCCESS else None


@pytest.mark.parametrize("wrap", [lambda module: module, trained])
def test_a_caller_may_ask_for_gradients_only_in_backward(wrap, serve, raw):
    client = raw(serve({"f": wrap(nn.Sequential(nn.PReLU(), nn.Dropout()))}))
    nonce, x = os.urandom(16), torch.ones(200)
    _, output = call(client, "Forward", [[x], {}], nonce=nonce)
    value = [[x.clone().requires_grad_()], {}, [x]]
    code, gradients = call(client, "Backward", value, forward_nonce=nonce)
    assert code == pb.SUCCESS and torch.equal(gradients[0], output)


@pytest.mark.parametrize("make", [scaled, times])
def test_the_server_keeps_receipts_for_callers_that_do_not(make, serve, raw):
    server = serve({"f": make(2.0)})
    client, nonce, x = raw(server), os.urandom(16), leaf(3)
    call(client, "Forward", [[x], {}], nonce=nonce)
    for factor, code in (2.0, pb.SUCCESS), (3.0, pb.STALE):
        server.add("f", make(factor))
        assert call(client, "Backward", [[x], {}, [x]], forward_nonce=nonce)[0] == code
    altered = call(client, "Backward", [[x], {}, [x]], receipt=b"\x01")
    assert altered[0] == pb.INVALID_REQUEST


def test_a_server_answers_in_the_version_of_the_request(serve, raw):
    client = raw(serve({"f": times(2)}))
    assert [client.send(client.frame(version=n)).version for n in (1, 2)] == [1, 2]


def test_a_client_says_that_an_old_server_needs_upgrading(rogue, connect):
    old = rogue(lambda reply, request, context: reply(version=1))
    with pytest.raises(ServiceError, match="speaks protocol 1.*upgrade rpcbackends"):
        connect(old).module("f")(leaf(3))


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64],
)
@pytest.mark.parametrize("size", [1, 100, 4096, 100_000])
def test_a_sketch_allows_rounding_and_no_more(dtype, size):
    x = torch.randn(size, dtype=dtype, generator=torch.Generator().manual_seed(size))
    sketch = Sketch.of([x])
    assert sketch.fits([x * (1 + torch.finfo(dtype).eps)])
    assert not sketch.fits([-x]) and not sketch.fits([x[None]])
    assert size == 1 or not sketch.fits([x.roll(1)])
