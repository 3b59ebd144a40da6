"""One caller's rows and mode never reach another's output."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends.service import (
    Handler,
    ModuleHandler,
    Padding,
    ReturnCode,
    ServiceError,
    current_requests,
)
from tests.service.support import PATIENCE, Apply, code_of, in_thread, leaf


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(count=3):
    return [torch.randn(2, 4) + 3 * n for n in range(count)]


def attention():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0)  # Dimension 0 is a sequence.


MIXING = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "batch norm in eval": lambda: nn.BatchNorm1d(4, track_running_stats=False).eval(),
    "attention": attention,
    "earlier rows": lambda: Apply(lambda x: x.cumsum(0)),
    "largest": lambda: Apply(lambda x: x / x.abs().max()),
    "slightly": lambda: Apply(lambda x: x + x.mean(0) / 500),
    "size": lambda: Apply(lambda x: x / len(x)),
    "integers": lambda: Apply(lambda x: x.argsort(0)),
    "beside masked logits": lambda: Apply(
        lambda x: x.softmax(0).index_fill(1, torch.tensor([0]), -1e9)
    ),
}


@pytest.mark.parametrize("kind", [ModuleHandler, Handler])
@pytest.mark.parametrize("name", MIXING)
def test_a_handler_that_mixes_rows_runs_requests_alone(name, kind, together, caplog):
    served, inputs = MIXING[name](), rows()
    local = copy.deepcopy(served)
    outputs = together(kind(served, max_batch_size=9), inputs)
    assert_close(outputs, list(map(local, inputs)))
    assert caplog.text.count("run one by one") == 1
    if kind is ModuleHandler:
        assert_close(served.state_dict(), local.state_dict())


@pytest.mark.parametrize("mixes", [False, True])
def test_mixing_is_told_from_dropout(mixes, together):
    served = nn.Sequential(nn.BatchNorm1d(4) if mixes else nn.Tanh(), nn.Dropout())
    sizes = []
    served.register_forward_hook(lambda *_: sizes.append(len(current_requests())))
    together(ModuleHandler(served, max_batch_size=9), rows())
    assert sizes[-1] == (1 if mixes else 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_rounding_does_not_stop_batching(dtype, autocast, together, caplog):
    layers = [layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.ReLU())]
    model = nn.Sequential(*layers).to(dtype)

    def forward(x):
        with torch.autocast("cpu", enabled=autocast):
            return model(x).to(dtype)

    inputs = [torch.randn(1, 256, dtype=dtype) for _ in range(8)]
    outputs = together(Handler(forward, max_batch_size=8), inputs)
    assert_close(outputs, list(map(forward, inputs)), atol=0.01, rtol=0.05)
    assert "one by one" not in caplog.text


def test_a_pass_vouches_only_for_batches_of_its_kind(serve, connect):
    served = nn.BatchNorm1d(4).eval()
    handler = ModuleHandler(served, max_batch_size=4, batch_wait=PATIENCE)
    module = connect(serve({"f": handler})).module("f")

    def check(first, second):
        local = copy.deepcopy(served)
        other = in_thread(module, second)
        found = module(first), other.result(PATIENCE)
        assert_close(found, (local(first), local(second)))

    a, b = rows(2)
    check(a, b)
    served.train()
    check(a, a)
    check(a, b)


@pytest.mark.parametrize("dropout", [0, 1e-9])
def test_padding_that_would_be_read_is_not_added(dropout, together):
    served = nn.Sequential(Apply(lambda x: x[:, -1]), nn.Dropout(dropout))
    inputs = [torch.randn(1, length, 4) for length in range(1, 6)]
    handler = ModuleHandler(served, max_batch_size=9, padding=Padding(mask=None))
    assert_close(together(handler, inputs), [x[:, -1] for x in inputs])


def test_callbacks_that_mix_rows_go_backward_alone_and_once(together):
    seen = []

    def backward(x, gradient):
        seen.append(len(x))
        return gradient - gradient.mean(0)

    def prepare(module, gradient):
        return lambda: module.backward(gradient * 2, gradient).output[0]

    handler = Handler(lambda x: x - x.mean(0), backward, max_batch_size=9)
    gradients = rows()
    assert_close(
        together(handler, gradients, prepare), [g - g.mean(0) for g in gradients]
    )
    assert seen == [2, 2, 2]


def noisy():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Dropout().eval())


def test_eval_applies_to_its_own_calls_alone(serve, connect, make_pool):
    served, x = noisy(), leaf(8, 4)
    local, server = copy.deepcopy(served).eval(), serve({"f": served})
    module = copy.deepcopy(nn.Sequential(connect(server).module("f")).eval())
    output = module(x)
    [pooled] = make_pool().forward([server.endpoint], "f", x, evaluation=True).outputs
    assert_close([output, pooled], [local(x)] * 2)
    assert_close(served.state_dict(), local.state_dict())
    assert [layer.training for layer in served] == [True, True, False]
    expected = torch.autograd.grad(local(x).sum(), x)
    assert_close(module[0].backward(x, torch.ones(8, 4)).output, expected)
    assert not module.train()(x).all() and served[0].num_batches_tracked == 1
    assert_close(torch.autograd.grad(output.sum(), x), expected)


def test_a_backward_repeats_its_forward_in_evaluation_mode(serve, connect):
    server, x = serve({"f": nn.Dropout()}), leaf(99)
    output = connect(server).module("f").eval()(x)
    server.add("f", nn.Dropout())
    assert torch.autograd.grad(output.sum(), x)[0].eq(1).all()


def test_a_batch_has_one_mode(together):
    def prepare(module, is_training):
        return lambda: module.train(is_training)(torch.ones(1, 99))

    handler = ModuleHandler(nn.Dropout(), max_batch_size=9)
    outputs = together(handler, [True, False, True, False], prepare)
    assert [bool(output.all()) for output in outputs] == [False, True, False, True]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        nn.BatchNorm1d(4),
        nn.MultiheadAttention(4, 2, dropout=0.5),
        nn.LSTM(4, 4, 2, dropout=0.5),
    ],
    ids=["dropout", "batch norm", "attention", "lstm"],
)
def test_a_callback_that_ignores_eval_fails(layer, serve, connect):
    def forward(x):
        return layer(*[x] * (3 if isinstance(layer, nn.MultiheadAttention) else 1))

    module = connect(serve({"f": forward})).module("f").eval()
    with pytest.raises(ServiceError, match="the caller is in eval mode"):
        module(torch.randn(2, 4))
    layer.eval()
    assert code_of(module, torch.randn(2, 4)) is ReturnCode.SUCCESS


def test_a_callback_can_follow_its_callers_mode(serve, connect):
    harmless = nn.Sequential(
        nn.Dropout(0), nn.BatchNorm1d(4, track_running_stats=False)
    )

    def forward(x):
        harmless(x)
        return nn.functional.dropout(x, training=not current_requests()[0].evaluation)

    module, x = connect(serve({"f": forward})).module("f"), torch.ones(9, 4)
    assert not module(x).all() and module.eval()(x).equal(x)
