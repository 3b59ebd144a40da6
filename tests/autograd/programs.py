"""Random programs over several workers, and their interpreter.

One interpreter runs a program both ways: through RPC, and in one thread with every
call replaced by a copy of its arguments and results.
"""

import collections
import random
import time
from typing import NamedTuple

import torch

from rpcbackends import rpc

LEAVES_PER_WORKER = 3
MAX_DEPTH = 3


class Block(NamedTuple):
    worker: int
    steps: list  # (operation, its tag, indexes of its inputs, detail)
    outputs: list


def random_block(rng, worker, world_size, inputs=0, depth=0):
    steps, count = [], inputs
    for _ in range(rng.randint(5, 10) if depth == 0 else rng.randint(0, 4)):
        operations = ["leaf", *["weigh"] * 6, *_LOCAL] + ["call"] * (14 - 4 * depth)
        operation = rng.choice(operations) if count else "leaf"
        picked = [rng.randrange(max(count - 6, 0), count or 1) for _ in range(3)]
        if rng.random() < 0.7:  # so that most of a program matters to its result
            picked[0] = count - 1
        detail, made = rng.randrange(LEAVES_PER_WORKER), 1
        if operation == "call" and depth < MAX_DEPTH:
            picked = picked[: rng.choice([0, 1, 1, 2, 2, 3])]
            callee = rng.randrange(world_size)
            block = random_block(rng, callee, world_size, len(picked), depth + 1)
            how = rng.choice(["sync", "async", "remote"] * 3 + ["no_grad"])
            detail, made = (how, block), len(block.outputs)
        elif operation in ("leaf", "call"):
            operation, picked = "leaf", []
        steps.append((operation, rng.getrandbits(32), picked, detail))
        count += made
    if not count:
        steps, count = [("leaf", 0, [], 0)], 1
    outputs = [rng.randrange(count) for _ in range(rng.randint(0, 2))] + [count - 1]
    return Block(worker, steps, outputs)


class State:
    """One worker's leaves for one program, and the hook calls that it has seen."""

    def __init__(self, seed, worker):
        rng = random.Random(f"{seed} {worker}")
        self.hook_calls = []
        self.leaves = []
        for index in range(LEAVES_PER_WORKER):
            values = [rng.uniform(-1, 1) for _ in range(4)]
            self.leaves.append(torch.tensor(values, dtype=torch.float64))
            self.leaves[-1].requires_grad_(index == 0 or rng.random() < 0.8)
            if self.leaves[-1].requires_grad and rng.random() < 0.3:
                self.hook(self.leaves[-1], f"leaf {index}")

    def hook(self, tensor, tag):
        def bend(gradient):  # not linear, so it must see the whole sum at once
            self.hook_calls.append((tag, gradient is None))
            return None if gradient is None else gradient.tanh()

        tensor.register_hook(bend)
        return tensor

    def outcome(self, gradients):
        return gradients, collections.Counter(self.hook_calls)


class DropSecond(torch.autograd.Function):
    """Reaches its second input in the graph, but gives it no gradient."""

    @staticmethod
    def forward(ctx, first, second):
        return first + second

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def _hooked(state, tag, a, b, c):
    return state.hook(a * 2, tag) if a.requires_grad and torch.is_grad_enabled() else a


def _slow(state, tag, a, b, c):
    result = a + 1
    if result.requires_grad:  # so that gradients arrive in many orders
        result.register_hook(lambda _: time.sleep(tag % 3 / 1000))
    return result


_LOCAL = {
    "add": lambda state, tag, a, b, c: a + b,
    "multiply": lambda state, tag, a, b, c: (a * b).sin(),
    "mix": lambda state, tag, a, b, c: torch.addcmul(a, b, c).cos(),
    "unbind": lambda state, tag, a, b, c: torch.stack([a, b, c]).unbind()[tag % 3],
    "detach": lambda state, tag, a, b, c: a.detach() * b,
    "drop": lambda state, tag, a, b, c: DropSecond.apply(a, b),
    "hook": _hooked,
    "slow": _slow,
}


def interpret(block, state, arguments, start_call):
    """`start_call(how, block, arguments)` returns a function that gives the results."""
    values = [lambda argument=argument: argument for argument in arguments]
    for operation, tag, picked, detail in block.steps:
        inputs = [values[index]() for index in picked]
        if operation == "call":
            how, callee = detail
            with torch.set_grad_enabled(torch.is_grad_enabled() and how != "no_grad"):
                results = start_call(how, callee, inputs)
            for index in range(len(callee.outputs)):
                values.append(lambda results=results, index=index: results()[index])
            continue
        if operation == "leaf":
            value = state.leaves[detail]
        elif operation == "weigh":
            value = inputs[0] * state.leaves[detail]
        else:
            value = _LOCAL[operation](state, tag, *inputs)
        values.append(lambda value=value: value)
    everything = [value() for value in values]  # no call outlasts its block
    return [everything[index] for index in block.outputs]


def run_locally(block, states, arguments=()):
    def start_call(how, callee, inputs):
        outputs = run_locally(callee, states, [tensor.clone() for tensor in inputs])
        results = [tensor.clone() for tensor in outputs]
        return lambda: results

    return interpret(block, states[block.worker], arguments, start_call)


states_here = {}  # by seed


def run_over_rpc(seed, block, arguments=()):
    def start_call(how, callee, inputs):
        request = callee.worker, run_over_rpc, (seed, callee, inputs)
        if how == "async" and torch.is_grad_enabled():
            return rpc.rpc_async(*request).wait
        results = (
            rpc.remote(*request).to_here()
            if how == "remote"
            else rpc.rpc_sync(*request)
        )
        if not torch.is_grad_enabled():  # an unlinked tensor keeps its requires_grad
            results = [tensor.detach() for tensor in results]
        return lambda: results

    return interpret(block, states_here[seed], arguments, start_call)
