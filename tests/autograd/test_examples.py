import pytest
import torch

from rpcbackends.nn import RemoteModule
from tests.launching import run_python, torchrun
from tests.ranks import on_rank_zero

EXAMPLE = "examples/parameter_server.py"


def check_output(output, trainers):
    assert f"{trainers} trainers reached the same weights as one process" in output
    losses = [float(line.split()[-1]) for line in output.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 5


def test_parameter_server():
    check_output(run_python(EXAMPLE, "--backend", "tcp"), trainers=2)


def test_parameter_server_under_torchrun(tmp_path):
    check_output(torchrun(tmp_path, EXAMPLE, ranks=4), trainers=3)


@on_rank_zero(timeout=240)
def test_a_language_model_never_reports_only_some_of_its_layers():
    import transformers

    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.tensor([[1, 2]])
    model.transformer.h[0] = RemoteModule("worker1", model.transformer.h[0])
    assert model(tokens).logits.shape == (1, 2, 9)
    for flag in "output_hidden_states", "output_attentions":
        with pytest.raises(ValueError, match="RemoteModule are on its worker"):
            model(tokens, **{flag: True})
