"""What the stored files hold. Releases wrote these values, so none may change."""

import collections
import dataclasses
import math
import random

import numpy as np
import torch
from torch import nn

from rpcbackends import service, training

# The dtypes, beyond the usual ones, that every supported torch has.
RARE_DTYPES = [
    *(torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz),
    *(torch.float8_e5m2fnuz, torch.float8_e8m0fnu),
]
USUAL_DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def one_tensor_per_dtype():
    bits = torch.arange(32, dtype=torch.uint8).reshape(2, 16)
    return [bits > 7, *(bits.clone().view(d) for d in USUAL_DTYPES + RARE_DTYPES)]


def checkpoint_values():
    """One of each kind of value that a checkpoint of 7c07df6 can hold."""
    tied = torch.arange(6.0).reshape(2, 3)
    return {
        "tensors": [
            *(tied, tied.t(), tied.bfloat16(), tied.bool(), tied * 1j),
            *(tied.to_sparse(), torch.empty(0, 2), torch.tensor(7)),
        ],
        "module": nn.BatchNorm1d(2).state_dict(),
        "numpy": [np.arange(3, dtype=np.uint32), np.float32(1.5)],
        "plain": [None, True, 2**80, 0.1, -math.inf, "é", b"\xff", (1, [2]), {3}],
        "keys": [{0: "a", (1, 2): "b", "tensor": "c"}, collections.Counter([5, 5])],
    }


def later_checkpoint_values():
    """The kinds of value that 65990be added."""
    large = torch.arange(256.0)
    return {
        "equal tensors": [large, large.clone(), large],
        "numpy": [np.array(["é", "ab"]), np.arange(2, dtype=">i4"), np.str_("a")],
        "plain": [1 + 2j, torch.half, torch.device("cpu"), frozenset({1})],
        "deque": collections.deque([1, 2], 3),
    }


def layer(weight):
    module = nn.Linear(2, 1)
    module.load_state_dict({"weight": torch.tensor([weight]), "bias": torch.zeros(1)})
    return module


class Box:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return self.content

    def load_state_dict(self, content):
        self.content = content


def seed_global_generators():
    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)


class FirstTrial(training.Trial):
    """Each batch has the gradients (1, 2) and 1, so every figure is exact."""

    def __init__(self, content=None):
        self.model = layer([4.0, 8.0])
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.5, momentum=0.5)
        self.counts = [torch.zeros(())]
        self.box = Box(content)

    def train(self, batches):
        for _ in batches:
            self.optimizer.zero_grad()
            self.model(torch.tensor([1.0, 2.0])).sum().backward()
            self.optimizer.step()
            self.counts[0] += 1
            yield {}

    def validate(self):
        return {"loss": self.model.bias.sum()}

    def stateful(self):
        return {n: getattr(self, n) for n in ("model", "optimizer", "counts", "box")}


@dataclasses.dataclass
class Tally:
    best: float = math.inf


class LaterTrial(FirstTrial):
    """Also names what 65990be learnt to restore: plain values, generators, loaders."""

    def __init__(self, content=None):
        super().__init__(content)
        self.batches, self.seen, self.tally = 0, [], Tally()
        self.array, self.generator = np.zeros(2), np.random.default_rng(4)
        self.loader = torch.utils.data.DataLoader(range(10), batch_size=2)
        self.stream = (batch for _ in range(9) for batch in self.loader)

    def train(self, batches):
        for metrics in super().train(batches):
            self.batches += 1
            self.seen.append(next(self.stream))
            self.tally.best = 1 / self.batches
            self.array += self.generator.integers(100, size=2)
            yield metrics

    def stateful(self):
        names = "batches", "seen", "tally", "array", "generator", "loader"
        return super().stateful() | {name: getattr(self, name) for name in names}


def payload_value():
    return {
        "dtypes": one_tensor_per_dtype(),
        "shapes": (torch.tensor(7), torch.ones(0, 3)),
        "leaf": torch.tensor([1.5, -2.0], requires_grad=True),
        "plain": [None, True, -(2**63), 2**64 - 1, 0.1, "é", b"\xff", (), {3: [()]}],
    }


def later_payload_value():
    """Arrays and named fields, which 65990be added."""
    pair = collections.namedtuple("Pair", "left right")
    return [{}, pair(np.arange(3, dtype="i2"), [Tally(0.5)]), pair(1, 2)]


def served_handlers():
    """One handler for each part that a state file can have."""
    trained, outside = layer([4.0, 8.0]), nn.Parameter(torch.ones(1))
    trained.register_forward_hook(lambda _, __, output: output + outside)
    optimizer = torch.optim.SGD([*trained.parameters(), outside], 0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    return {
        "trained": service.ModuleHandler(trained, optimizer, scheduler=scheduler),
        "accumulating": service.ModuleHandler(
            layer([1.0, 2.0]), accumulate_gradients=True
        ),
        "buffers": service.ModuleHandler(nn.BatchNorm1d(2, momentum=0.5)),
    }
