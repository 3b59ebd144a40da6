"""A model that is placed on two workers, beside the same model in one process."""

import copy
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from rpcbackends import rpc
from rpcbackends._bench import workers
from rpcbackends._bench.comparing import Row, compare, timer
from rpcbackends._bench.tables import Rows
from rpcbackends.nn import place

_LAYERS, _TOKENS, _NEW_TOKENS, _MICROBATCHES = 8, 128, 32, 4
_WIDTHS = 32, 512

Work = Callable[[], torch.Tensor]


def compare_with_one_process(rounds: int, language_model: str) -> Rows:
    """Time transformers of two widths, or the named Hugging Face model."""
    if language_model and importlib.util.find_spec("transformers") is None:
        raise workers.MeasurementError("--model needs the package transformers")
    torch.set_num_threads(1)
    with rpc.spawn(2, env={"OMP_NUM_THREADS": "1"}) as pool:
        if language_model:
            return list(_compare_language_model(language_model, pool.workers, rounds))
        return [_compare_encoder(width, pool.workers, rounds) for width in _WIDTHS]


def _compare_encoder(width: int, pair: Any, rounds: int) -> Row:
    options: dict[str, Any] = {"dropout": 0, "batch_first": True}
    layer = nn.TransformerEncoderLayer(width, 2, 4 * width, **options)
    alone = nn.Sequential(*(copy.deepcopy(layer) for _ in range(_LAYERS)))
    placed = place(copy.deepcopy(alone), {"*": pair})
    batches = torch.rand(_MICROBATCHES, _TOKENS, width).split(1)

    def step_of(model: nn.Module) -> Work:
        return _training(model, lambda x: model(x)[..., 0].mean(), batches)

    name = f"A placed step, {width} wide"
    return _compare(name, step_of(placed), step_of(alone), rounds)


def _compare_language_model(name: str, pair: Any, rounds: int) -> Iterator[Row]:
    transformers = importlib.import_module("transformers")
    alone = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    # Tied embeddings weigh as much as several layers, and go with the first ones.
    placement = {"": pair[0], "model.layers.*": pair[1], "model.layers.[0-9]": pair[0]}
    placed = place(copy.deepcopy(alone), placement)
    batches = torch.randint(alone.config.vocab_size, (_MICROBATCHES, _TOKENS)).split(1)

    def generation_of(model: Any) -> Work:
        count = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        return lambda: model.generate(batches[0], do_sample=False, **count).cpu()

    def step_of(model: Any, count: int) -> Work:
        return _training(model, lambda x: model(x, labels=x).loss, batches[:count])

    ways = generation_of(placed), generation_of(alone)
    yield _compare("A placed language model generates", *ways, rounds)
    for count, what in (1, "one batch"), (_MICROBATCHES, "microbatches"):
        ways = step_of(placed, count), step_of(alone, count)
        yield _compare(f"A placed language model's step, {what}", *ways, rounds)


def _training(model: nn.Module, loss_of: Callable[[Any], Any], batches: Any) -> Work:
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)

    def step() -> torch.Tensor:
        for batch in batches:
            (loss := loss_of(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().cpu()

    return step


def _compare(name: str, placed: Work, alone: Work, rounds: int) -> Row:
    for _ in range(2):  # the second has the weights that the first has changed
        torch.testing.assert_close(placed(), alone(), rtol=1e-3, atol=1e-5)
    return compare(name, timer(placed), "one process", timer(alone), rounds)
