import torch

from tests.launching import ROOT, run_python
from tests.tiny_models import save_byte_tokenizer

# One pool for all three, since each new worker imports transformers.
PROGRAM = """
import sys
from examples.grpo import rpc, train

with rpc.spawn(2, restarts=1) as pool:
    runs = (1, False), (2, False), (2, True)
    first, calm, disturbed = (train(pool, sys.argv[1], *run, "[a-z]") for run in runs)
assert first != calm == disturbed
"""


def save_tiny_gpt2(folder):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=save_byte_tokenizer(folder),
        n_embd=32,
        n_layer=4,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.3,  # so that the next token depends on the earlier ones
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def test_a_killed_generator_leaves_the_weights_of_an_undisturbed_run(tmp_path):
    save_tiny_gpt2(tmp_path)
    assert "replacing worker1" in run_python("-c", PROGRAM, tmp_path, timeout=600)
    assert len((ROOT / "examples/grpo.py").read_text().splitlines()) < 120
