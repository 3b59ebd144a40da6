"""Seeded models that mix dropout, checkpoints, autocast, ties and microbatches.

Each runs over workers and in one process. Noise layers note their masks in an
argument, so the local run can use the very masks that racing workers drew.
"""

import contextvars
import copy
import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rpcbackends import autograd, rpc
from rpcbackends.nn import RemoteModule, named_remote_parameters
from tests.autograd.support import call
from tests.ranks import on_rank_zero

MODELS = int(os.environ.get("TESTS_MODELS", 40))
WIDTH, WORKERS = 32, 3


class Dense(nn.Linear):
    def forward(self, x, masks):
        return super().forward(x).tanh()


class Noise(nn.Module):
    def __init__(self, tag):
        super().__init__()
        self.tag = tag

    def forward(self, x, masks):
        if masks.get("are given"):
            return x * masks[self.tag]
        mask = nn.functional.dropout(torch.ones_like(x), 0.3)
        masks.setdefault(self.tag, mask)
        return x * mask


class Chain(nn.ModuleList):
    how = "plain"

    def forward(self, x, masks):
        if self.how in ("checkpoint", "reentrant"):
            return checkpoint(self.run, x, masks, use_reentrant=self.how == "reentrant")
        return self.run(x, masks) + x if self.how == "residual" else self.run(x, masks)

    def run(self, x, masks):
        for layer in self:
            x = layer(x, masks)
        return x


def random_chain(rng, weights, depth=0, kinds=("checkpoint", "reentrant", "residual")):
    chain = Chain()
    chain.how = rng.choice(["plain", *kinds])
    if chain.how == "checkpoint":  # torch cannot put a reentrant one inside this
        kinds = "checkpoint", "residual"
    for _ in range(rng.randint(1, 3)):
        choice = rng.choice(
            ["dense", "tied", "noise", "noise", "chain"][: 5 - depth // 2]
        )
        if choice == "chain":
            chain.append(random_chain(rng, weights, depth + 1, kinds))
        elif choice == "noise":
            chain.append(Noise(rng.getrandbits(64)))
        else:
            chain.append(Dense(WIDTH, WIDTH))
            if choice == "tied" and weights:
                chain[-1].weight = rng.choice(weights)
            weights.append(chain[-1].weight)
    return chain


def forward(stages, x, masks, dtype, entering=lambda index: None):
    for index, stage in enumerate(stages):
        entering(index)
        with torch.autocast("cpu", dtype, dtype is not None, cache_enabled=False):
            x = stage(x, masks)
    return x


def seed_stage(stage, seed):
    if isinstance(stage, RemoteModule):
        call(stage.on, set_seed, seed)
    else:
        set_seed(seed)


def set_seed(seed):
    torch.default_generator.manual_seed(seed)


def gradients_in(context_id, rrefs):
    found = autograd.get_gradients(context_id)
    return [found.get(rref.local_value()) for rref in rrefs]


def check_step(local, spread, named, is_seeded, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = rng.choice([None, None, torch.bfloat16])
    inputs = [
        torch.rand(rng.randint(1, 48), WIDTH, generator=generator, requires_grad=True)
        for _ in range(rng.randint(1, 4))
    ]
    masks = [{} for _ in inputs]

    def seeded(stages, masks):
        return [
            forward(
                stages, x, own, dtype, lambda i, n=n: seed_stage(stages[i], 9 * n + i)
            )
            for n, (x, own) in enumerate(zip(inputs, masks, strict=True))
        ]

    with autograd.context() as context_id, ThreadPoolExecutor() as pool:
        if is_seeded:
            outputs = seeded(spread, masks)
        else:
            futures = [
                pool.submit(
                    contextvars.copy_context().run, forward, spread, x, own, dtype
                )
                for x, own in zip(inputs, masks, strict=True)
            ]
            outputs = [future.result() for future in futures]
        losses = [y.float().square().sum() for y in outputs]
        for roots in [[loss] for loss in losses] if rng.random() < 0.3 else [losses]:
            autograd.backward(context_id, roots)
        found = [call(p.owner(), gradients_in, context_id, [p])[0] for _, p in named]
        found += [autograd.get_gradients(context_id)[x] for x in inputs]

    local = copy.deepcopy(local)
    if is_seeded:
        expected = seeded(local, [{} for _ in inputs])
    else:
        given = [{**own, "are given": True} for own in masks]
        expected = [
            forward(local, *pair, dtype) for pair in zip(inputs, given, strict=True)
        ]
    sum(y.float().square().sum() for y in expected).backward()
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    for gradient, leaf in zip(found, [*local.parameters(), *inputs], strict=True):
        if leaf.grad is None:
            assert gradient is None
        else:
            assert gradient.dist(leaf.grad) <= 1e-5 * leaf.grad.norm()


def rrefs_to(chains):
    return {index: rpc.RRef(chain) for index, chain in chains.items()}


def check_model(seed):
    rng = random.Random(seed)
    set_seed(seed)
    homes = [rng.choice([None, *range(WORKERS)]) for _ in range(rng.randint(2, 5))]
    weights = {home: [] for home in homes}
    local = nn.ModuleList(random_chain(rng, weights[home]) for home in homes)
    spread = copy.deepcopy(local)
    for home in set(homes) - {None}:  # in one call, which keeps their ties
        chains = {i: local[i] for i, at in enumerate(homes) if at == home}
        for index, rref in call(home, rrefs_to, chains).items():
            spread[index] = RemoteModule.init_from_module_rref(f"rank:{home}", rref)
    is_seeded = rng.random() < 0.3
    named = named_remote_parameters(spread)
    step = functools.partial(check_step, local, spread, named, is_seeded)
    with ThreadPoolExecutor(1 if is_seeded else 3) as contexts:
        list(contexts.map(step, range(3 * seed, 3 * seed + 3)))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@on_rank_zero(world_size=WORKERS, timeout=120 + 3 * MODELS)
def test_random_models_get_the_outputs_and_gradients_of_one_process():
    for seed in range(MODELS):
        try:
            check_model(seed)
        except Exception as error:
            error.add_note(f"The model's seed is {seed}")
            raise
