from tests.autograd.test_examples import save_tiny_gpt2
from tests.launching import ROOT, run_python

# One pool for all three, since each new worker imports transformers.
PROGRAM = """
import sys
from examples.grpo import rpc, train

with rpc.spawn(2, restarts=1) as pool:
    runs = (1, False), (2, False), (2, True)
    first, calm, disturbed = (train(pool, sys.argv[1], *run, "[a-z]") for run in runs)
assert first != calm == disturbed
"""


def test_a_killed_generator_leaves_the_weights_of_an_undisturbed_run(tmp_path):
    save_tiny_gpt2(tmp_path)
    assert "replacing worker1" in run_python("-c", PROGRAM, tmp_path, timeout=600)
    assert len((ROOT / "examples/grpo.py").read_text().splitlines()) < 120
