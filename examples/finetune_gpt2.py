"""Fine-tunes a language model over three workers, and checks it against one process.

    pip install transformers
    python examples/finetune_gpt2.py [--model NAME] [--backend NAME] [--steps N]

Rank 0 keeps the tied embeddings, and the other two hold half of the blocks each. The
blocks use activation checkpoints and dropout, and microbatches overlap. One process
with no checkpoints repeats every step with the same dropout masks, and must get the
same gradients. At the end both generate text, with a KV cache.
"""

import argparse
import contextvars
import copy
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from unittest import mock

import torch
import transformers
from torch import nn

from rpcbackends import autograd, rpc
from rpcbackends.nn import named_remote_parameters, place
from rpcbackends.optim import DistributedOptimizer

WORKERS = ["driver", "stage1", "stage2"]
PROMPT = "A remote gradient"
TEXTS = [
    "A remote gradient is equal to a local one, or the call says why not.",
    "Each worker holds a few blocks, and the driver holds the embeddings.",
    "A checkpoint draws the same random numbers when it is computed again.",
    "Microbatches overlap, so that no worker waits long for its next input.",
]
OPTIONS = {"lr": 2e-3, "momentum": 0.5}

Mask = tuple[torch.Tensor, torch.Tensor]  # an input of dropout, and its factors
masks: list[Mask] = []
ordinary_dropout = nn.functional.dropout


def noted_dropout(
    x: torch.Tensor, p: float, training: bool, inplace: bool = False
) -> torch.Tensor:
    """Ordinary dropout, which notes its masks for the check."""
    if not training:
        return x
    mask = ordinary_dropout(torch.ones_like(x), p)
    masks.append((x.detach(), mask))
    return x * mask


def take_masks() -> list[Mask]:
    taken, masks[:] = list(masks), []
    return taken


def repeating(drawn: list[Mask]) -> AbstractContextManager:
    """Have dropout use the mask that the workers drew for the same input."""

    def dropout(x: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        alike = [(seen, mask) for seen, mask in drawn if seen.shape == x.shape]
        return x * min(alike, key=lambda pair: pair[0].dist(x).item())[1]

    return mock.patch.object(nn.functional, "dropout", dropout)


def gradient_of(context_id: int, parameter: rpc.RRef) -> torch.Tensor:
    return autograd.get_gradients(context_id)[parameter.local_value()]


def loss_of(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss / len(TEXTS)


def train(spread: nn.Module, alone: nn.Module, batches: list, steps: int) -> None:
    named = named_remote_parameters(spread)
    optimizer = DistributedOptimizer(torch.optim.SGD, named, **OPTIONS)
    reference = torch.optim.SGD(alone.parameters(), **OPTIONS)
    for step in range(steps):
        with autograd.context() as context_id, ThreadPoolExecutor() as pool:
            # A thread records its calls only with a copy of this one's variables.
            futures = [
                pool.submit(contextvars.copy_context().run, loss_of, spread, tokens)
                for tokens in batches
            ]
            loss = sum(future.result() for future in futures)
            # Before the backward, whose recomputations note theirs too.
            drawn = [mask for w in WORKERS for mask in rpc.rpc_sync(w, take_masks)]
            autograd.backward(context_id, [loss])
            found = {
                name: rpc.rpc_sync(rref.owner(), gradient_of, (context_id, rref))
                for name, rref in named
            }
            optimizer.step(context_id)

        reference.zero_grad()
        with repeating(drawn):
            sum(loss_of(alone, tokens) for tokens in batches).backward()
        error = max(
            (found[name].dist(parameter.grad) / parameter.grad.norm()).item()
            for name, parameter in alone.named_parameters()
        )
        reference.step()
        for worker in WORKERS:
            rpc.rpc_sync(worker, take_masks)
        print(f"step {step}: loss {loss.item():.3f}, worst gradient error {error:.1e}")
        assert error < 1e-3, "the gradients differ from those of one process"


def drive(arguments: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, attn_implementation="eager"
    )
    alone = copy.deepcopy(model.train())
    model.activation_checkpointing_enable()
    count = model.config.n_layer
    place(
        model, {f"transformer.h.{i}": WORKERS[1 + 2 * i // count] for i in range(count)}
    )

    rows = tokenizer(TEXTS).input_ids
    length = min(map(len, rows))
    train(model, alone, [torch.tensor([row[:length]]) for row in rows], arguments.steps)

    prompt = tokenizer(PROMPT, return_tensors="pt")
    settings = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": 0}
    text, expected = (
        tokenizer.decode(each.eval().generate(**prompt, **settings)[0])
        for each in (model, alone)
    )
    assert text == expected, f"{text!r} differs from {expected!r}"
    print(f"Three workers generate the same text as one process: {text!r}")


def work(rank: int, init_method: str, arguments: argparse.Namespace) -> None:
    torch.manual_seed(rank)
    nn.functional.dropout = noted_dropout
    options = rpc.RpcBackendOptions(init_method=init_method, rpc_timeout=300)
    with rpc.session(WORKERS[rank], arguments.backend, rank, len(WORKERS), options):
        if rank == 0:
            drive(arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
    parser.add_argument("--backend", help="the default backend, if left out")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]), "env://", arguments)
        return
    with tempfile.TemporaryDirectory() as folder:
        shared = f"file://{folder}/rendezvous", arguments
        torch.multiprocessing.spawn(work, shared, nprocs=len(WORKERS))


if __name__ == "__main__":
    main()
