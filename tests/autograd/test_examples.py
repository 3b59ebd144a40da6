import pytest
import torch

from rpcbackends.nn import place
from tests.launching import python_in, run_python, torchrun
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


@on_rank_zero()
def test_the_manual():
    exec(python_in("autograd.md"), {})


def save_tiny_gpt2(folder):
    """A random model of distilgpt2's kind, with a tokenizer of single bytes."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id for id, token in enumerate(["<|endoftext|>", *alphabet])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary),
        n_embd=32,
        n_layer=4,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.3,  # so that the next token depends on the earlier ones
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def test_finetuning_a_language_model(tmp_path):
    save_tiny_gpt2(tmp_path)
    output = run_python(
        "examples/finetune_gpt2.py", "--model", tmp_path, "--steps", "2"
    )
    assert output.count("worst gradient error") == 2
    text = output.partition("the same text as one process: 'A remote gradient")[2]
    assert len(set(text)) > 6, output


@on_rank_zero(world_size=3)
def test_the_manual_of_modules():
    exec(python_in("modules.md"), {})


@on_rank_zero(timeout=240)
def test_a_placed_language_model_never_reports_only_some_of_its_layers():
    import transformers

    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.tensor([[1, 2]])
    place(model, {"transformer.wpe": "worker1"})
    assert len(model(tokens, output_hidden_states=True).hidden_states) == 3
    model = place(transformers.GPT2LMHeadModel(config), {"transformer.h.0": "worker1"})
    assert model(tokens).logits.shape == (1, 2, 9)
    for flag in "output_hidden_states", "output_attentions":
        with pytest.raises(RuntimeError, match=f"{flag} would leave out .*h.0"):
            model(tokens, **{flag: True})
