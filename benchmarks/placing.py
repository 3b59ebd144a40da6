"""A language model on two workers, beside the same model in one process.

python benchmarks/placing.py {step,microbatches,generate,memory} [--model NAME]
"""

import argparse
import copy
import os
import resource
import statistics
import time
from collections.abc import Callable

import huggingface_hub
import psutil
import torch
import transformers

from rpcbackends import rpc
from rpcbackends.nn import place

LENGTH, NEW_TOKENS, MICROBATCHES = 128, 32, 4
Model = transformers.PreTrainedModel
Work = Callable[[], torch.Tensor]


def tokens_for(model: Model, rows: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (rows, LENGTH), generator=generator)


def training(model: Model, microbatches: int) -> Work:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)
    batches = tokens_for(model, microbatches).split(1)

    def step() -> torch.Tensor:
        for tokens in batches:
            (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().cpu()

    return step


def generating(model: Model, count: int = NEW_TOKENS) -> Work:
    settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    return lambda: model.generate(tokens_for(model, 1), **settings).cpu()


def compare(alone: Work, placed: Work, rounds: int) -> None:
    """Alternate the two, which must agree. The first round meets each shape."""
    times = []
    for _ in range(1 + rounds):
        start, expected = time.perf_counter(), alone()
        middle, found = time.perf_counter(), placed()
        times.append((middle - start, time.perf_counter() - middle))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    ratios = sorted(spread / one for one, spread in times[1:])
    one, spread = map(statistics.median, zip(*times[1:], strict=True))
    print(
        f"one process {one:.2f} s, placed {spread:.2f} s: "
        f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f}), "
        f"and {times[0][1] / one:.2f} in the first round"
    )


def traffic_of_this_process() -> int:
    return sum(peer.bytes_sent for peer in rpc.metrics().peers)


def traffic_during(work: Work) -> int:
    def total() -> int:
        everyone = "driver", "worker0", "worker1"
        return sum(rpc.rpc_sync(name, traffic_of_this_process) for name in everyone)

    before = total()
    work()
    return total() - before


def measure_memory(name: str, placement: dict) -> None:
    folder = name
    if not os.path.isdir(name):
        folder = huggingface_hub.snapshot_download(name, allow_patterns="*.safetensors")
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="float32")
    before = psutil.Process().memory_info().rss
    generating(place(model, placement, weights=folder).eval(), 2)()
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"the driver's peak grew by {growth / 1e6:.0f} MB, for {size / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=["step", "microbatches", "generate", "memory"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1, help="for each process")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    with rpc.spawn(2) as pool:
        first, second = pool.workers
        # The tied embeddings weigh as much as eight layers, and go with the first ones.
        placement = {"": first, "model.layers.*": second, "model.layers.[0-9]": first}
        if options.case == "memory":
            return measure_memory(options.model, placement)
        load = transformers.AutoModelForCausalLM.from_pretrained
        alone = load(options.model, dtype="float32")
        placed = place(copy.deepcopy(alone), placement)
        if options.case == "generate":
            compare(generating(alone), generating(placed), options.rounds)
            whole, prompt = (traffic_during(generating(placed, n)) for n in (33, 1))
            print(f"all processes send {(whole - prompt) / 32e3:.0f} kB for each token")
        else:
            count = MICROBATCHES if options.case == "microbatches" else 1
            compare(training(alone, count), training(placed, count), options.rounds)


if __name__ == "__main__":
    main()
