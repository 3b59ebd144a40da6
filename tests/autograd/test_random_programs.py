"""Random programs on real ranks give the gradients and hook calls of local autograd."""

import os
import random

import torch

from rpcbackends import autograd
from rpctest import dist_init
from tests.autograd import programs
from tests.autograd.support import call

WORLD_SIZE = 4
PROGRAMS = int(os.environ.get("TESTS_PROGRAMS", 200))


def set_up(seed, worker):
    programs.states_here[seed] = programs.State(seed, worker)


def take_outcome(seed, context_id):
    state = programs.states_here.pop(seed)
    gradients = autograd.get_gradients(context_id)
    assert all(leaf.grad is None for leaf in state.leaves)
    assert gradients.keys() <= set(state.leaves)
    return state.outcome([gradients.get(leaf) for leaf in state.leaves])


def passes_over(outputs, seed):
    """One pass from all the outputs, or one from each: (roots, retain_graph)."""
    roots = [output.sum() for output in outputs if output.requires_grad]
    if seed % 3:
        return [(roots, False)] if roots else []
    return [([root], root is not roots[-1]) for root in roots]


def check_program(seed, root):
    block = programs.random_block(random.Random(seed), root, WORLD_SIZE)
    states = [programs.State(seed, worker) for worker in range(WORLD_SIZE)]
    expected_outputs = programs.run_locally(block, states)
    for roots, retain_graph in passes_over(expected_outputs, seed):
        torch.autograd.backward(roots, retain_graph=retain_graph)
    expected = [s.outcome([leaf.grad for leaf in s.leaves]) for s in states]

    for worker in range(WORLD_SIZE):
        call(worker, set_up, seed, worker)
    with autograd.context() as context_id:
        outputs = programs.run_over_rpc(seed, block)
        for roots, retain_graph in passes_over(outputs, seed):
            autograd.backward(context_id, roots, retain_graph)
        found = [call(w, take_outcome, seed, context_id) for w in range(WORLD_SIZE)]

    torch.testing.assert_close(outputs, expected_outputs)
    for (gradients, hook_calls), (wanted, wanted_calls) in zip(
        found, expected, strict=True
    ):
        torch.testing.assert_close(gradients, wanted)
        assert hook_calls == wanted_calls
    return sum(any(g is not None for g in gradients) for gradients, _ in found)


@dist_init(
    world_size=WORLD_SIZE, timeout=60 + PROGRAMS, rpc_options={"num_worker_threads": 1}
)
def test_random_programs_match_local_autograd(cluster):
    workers_with_gradients = []
    for seed in range(cluster.rank, PROGRAMS, WORLD_SIZE):
        try:
            workers_with_gradients.append(check_program(seed, cluster.rank))
        except Exception as error:
            error.add_note(f"The program's seed is {seed}")
            raise
    spread = sum(count > 1 for count in workers_with_gradients)
    assert spread > len(workers_with_gradients) / 3, "the programs are too local"
    cluster.barrier()
