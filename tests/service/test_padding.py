"""Requests of different lengths, and Hugging Face models as they come."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rpcbackends.service import Handler, ModuleHandler, Padding, current_requests
from tests.service.support import PATIENCE, in_thread, leaf, wait_until

# For tests that count runs: the check of a batch would add its own.
COUNTED = {"max_batch_size": 9, "check_batches": False}


def test_each_length_waits_at_the_same_time(serve, connect):
    server = serve({"f": Handler(torch.neg, max_batch_size=2, batch_wait=PATIENCE)})
    module = connect(server).module("f")
    lonely = [in_thread(module, torch.ones(1, length)) for length in (1, 2, 3)]
    wait_until(lambda: server.queue_depth == 3)
    for length, depth in (3, 2), (1, 1), (2, 0):
        module(torch.ones(1, length))
        assert lonely[length - 1].result(PATIENCE).shape == (1, length)
        assert server.queue_depth == depth


def test_the_wait_leaves_time_to_run(serve, connect):
    server = serve({"f": Handler(torch.neg, max_batch_size=2, batch_wait=PATIENCE)})
    client = connect(server)
    client.describe()
    assert client.module("f", timeout=4).call(torch.ones(1)).ok


def test_only_dimensions_that_follow_the_length_are_cut(together):
    padding = Padding(mask=None)
    seen = []

    def forward(x):
        seen.append(tuple(x.shape))
        return x.sum(1), x @ x.mT, x * 2

    # The longest has as many positions as features.
    inputs = [torch.randn(rows, n, 5) for rows, n in [(1, 2), (1, 3), (2, 4), (1, 5)]]
    outputs = together(Handler(forward, **COUNTED, padding=padding), inputs)
    assert seen == [(1, 2, 5), (1, 3, 5), (3, 5, 5)]
    assert_close(outputs, list(map(forward, inputs)))


@pytest.mark.parametrize(
    "forward, padding, lengths",
    [
        (torch.neg, Padding(mask=None, bucket=4), [1, 2, 4, 6]),
        (torch.neg, Padding(mask="mask"), [1, 2, 3, 4, 5, 6]),
        (lambda x: x[:, ::2], Padding(mask=None), [1, 2, 3, 4, 5, 6]),
    ],
)
def test_what_is_not_padded(forward, padding, lengths, together):
    seen = []
    handler = Handler(
        lambda x: seen.append(x.shape[1]) or forward(x),
        **COUNTED,
        padding=padding,
    )
    inputs = [torch.randn(1, length) for length in range(1, 7)]
    assert_close(together(handler, inputs), list(map(forward, inputs)))
    assert set(seen) == set(lengths)


def test_padded_requests_get_their_own_gradients(together):
    served = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    local = copy.deepcopy(served)
    handler = ModuleHandler(
        served, accumulate_gradients=True, max_batch_size=9, padding=Padding(mask=None)
    )
    sizes = []
    served.register_forward_hook(lambda *_: sizes.append(len(current_requests())))

    def prepare(model, x):
        return lambda: torch.autograd.grad(model(x).square().sum(), x)[0]

    inputs = [leaf(2, length, 3) for length in range(1, 5)]
    found = together(handler, inputs, prepare)
    sum(local(x).square().sum() for x in inputs).backward()
    assert sizes[:2] == [1, 1] and sizes[-1] == 2
    assert_close(found, [x.grad for x in inputs])
    assert_close(served[0].weight.grad, local[0].weight.grad)


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def test_an_encoder_batches_sentences_of_any_length(transformers, together):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    model, runs = transformers.BertModel(config).eval(), []
    batches = [
        transformers.BatchEncoding(
            {"input_ids": torch.randint(9, (1, n)), "attention_mask": torch.ones(1, n)}
        )
        for n in (3, 4, 5, 8)
    ]
    expected = [model(**batch) for batch in batches]
    model.register_forward_hook(lambda *_: runs.append(len(current_requests())))
    padding = Padding(mask="attention_mask")
    handler = ModuleHandler(model, max_batch_size=9, padding=padding)
    outputs = together(handler, batches, lambda module, batch: lambda: module(**batch))
    assert runs[:2] == [1, 1] and runs[-1] == 2
    for output, local in zip(outputs, expected, strict=True):
        assert_close(output.last_hidden_state, local.last_hidden_state)
        assert_close([output[1], output["pooler_output"]], [local.pooler_output] * 2)
        assert output.attentions is None and not hasattr(output, "logits")


def test_a_decoder_trains_on_its_own_loss(transformers, serve, connect):
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    local, tokens = copy.deepcopy(model), torch.randint(9, (2, 5))
    server = serve({"f": ModuleHandler(model, accumulate_gradients=True)})
    output = connect(server).module("f")(tokens, labels=tokens)
    output.loss.backward()
    local(tokens, labels=tokens).loss.backward()
    assert list(output) == ["loss", "logits"] and output.logits.shape == (2, 5, 9)
    assert_close(model.lm_head.weight.grad, local.lm_head.weight.grad)


def test_a_call_that_may_count_from_the_end_is_not_padded(serve, connect):
    options = {
        "max_batch_size": 2,
        "batch_wait": PATIENCE,
        "padding": Padding(mask=None),
    }
    server = serve({"f": Handler(lambda x, keep: x[:, -keep:], **options)})
    module = connect(server).module("f")
    for length in 2, 3:  # full batches, from which it learns the output's shape
        module(torch.ones(2, length), keep=1)
    short = in_thread(lambda: module(torch.ones(1, 2), keep=1))
    wait_until(lambda: server.queue_depth == 1)
    long = in_thread(lambda: module(torch.ones(1, 3), keep=1))
    wait_until(lambda: server.queue_depth == 2 or short.done())
    assert not short.done()
    for length in 2, 3:
        module(torch.ones(1, length), keep=1)
    assert short.result(PATIENCE) == long.result(PATIENCE) == 1
