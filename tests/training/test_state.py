"""What `stateful()` can name, and that it comes back."""

import collections
import dataclasses
import io
import json
import random
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from rpcbackends import rpc, training
from rpcbackends.nn import RemoteModule
from rpcbackends.training import CheckpointError, encoding, tensor_file
from rpctest import dist_init
from tests.formats.contents import Box
from tests.training.support import (
    Scripted,
    fails,
    runner_for,
    saving,
    shared_folder,
    steps,
)

one_rank = dist_init(world_size=1)

DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
UNQUANTIZED = sorted((d for d in DTYPES if not str(d).startswith("torch.q")), key=str)


def load(data):
    return tensor_file.interpret(tensor_file.read(io.BytesIO(data), len(data), len))


def through_a_file(value):
    encoder = encoding.Encoder()
    tree = json.loads(json.dumps(encoder.encode(value, ""), allow_nan=False))
    pieces, size = tensor_file.serialize(encoder.tensors)
    assert len(data := b"".join(pieces)) == size
    return encoding.decode(tree, load(data))


def bits(seed, dtype):
    limit = 2 if dtype is torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(limit, (3, 32), generator=generator, dtype=torch.uint8)


@one_rank
def test_every_dtype_is_restored_bit_for_bit(tmp_path):
    warnings.simplefilter("ignore")  # some of them are experimental
    for seed in (0, 1):
        named = {str(dtype): bits(seed, dtype).view(dtype) for dtype in UNQUANTIZED}
        runner = runner_for(stateful=lambda _, n=named: n, checkpoints=tmp_path)
        runner.run(saving(1))
    for dtype in UNQUANTIZED:
        assert torch.equal(named[str(dtype)].view(torch.uint8), bits(0, dtype)), dtype
        tensor = named[str(dtype)]
        for odd in (tensor.t(), tensor[:0], tensor[1, 1]):
            found = through_a_file(odd)
            assert (found.dtype, found.shape) == (dtype, odd.shape)


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float4_e2m1fn_x2", "uint16"])
def test_dtypes_that_the_first_release_left_to_safetensors_load(name):
    if getattr(torch, name, None) not in safetensors.torch._SIZE:
        pytest.skip(f"this torch and safetensors could not write {name}")
    tensor = bits(0, None).view(getattr(torch, name))
    found = load(safetensors.torch.save({"t": tensor}))["t"]
    assert found.dtype == tensor.dtype
    assert torch.equal(found.view(torch.uint8), bits(0, None))


@pytest.mark.parametrize(
    "value",
    [
        *(np.array(["é", "bc"]), np.arange(3, dtype=">i4"), np.longdouble(1.5)),
        *(np.datetime64("2020-01-02"), np.ones(2, dtype=[("a", "u1"), ("b", "f4")])),
        *(1j, frozenset([1]), collections.deque([1], 3), torch.half),
        *(torch.device("cpu"), torch.ones(2, dtype=torch.cfloat).conj().imag),
    ],
    ids=repr,
)
def test_other_values_come_back(value):
    assert repr(through_a_file(value)) == repr(value)


def tied_model():
    model = nn.Sequential(nn.Embedding(500, 100), nn.Linear(100, 500, bias=False))
    model[1].weight = model[0].weight
    return model


@dist_init(world_size=2)
def test_tied_weights_are_stored_once_wherever_they_live(cluster, tmp_path):
    class Tied(Scripted):
        def __init__(self):
            super().__init__()
            self.models = {
                "local": tied_model(),
                "owned": rpc.remote(1 - cluster.rank, tied_model),
                "remote": RemoteModule(f"rank:{1 - cluster.rank}", tied_model),
            }

        def stateful(self):
            return self.models

    results = training.Runner(Tied, checkpoints=shared_folder(tmp_path)).run(saving(1))
    if cluster.rank == 0:
        checkpoint = results[2].checkpoint
        assert checkpoint.files["rank-0.safetensors"]["size"] // (500 * 100 * 4) == 3
        for state in map(checkpoint.load(0)["trial"].get, ["local", "owned", "remote"]):
            assert torch.equal(state["0.weight"], state["1.weight"])


def test_tensors_that_are_merely_equal_stay_apart():
    almost = torch.zeros(1000)
    almost[1] = -0.0
    first, second, third = through_a_file(
        [torch.zeros(1000), torch.zeros(1000), almost]
    )
    first += 1
    assert not second.any() and third[1].signbit()


@dataclasses.dataclass
class Tally:
    seen: int = 0


class Counting(Scripted):
    best = None  # until the first batch, the class has it

    def __init__(self):
        super().__init__()
        self.epoch = self.index = self.untouched = 0
        self.history, self.buffer = [], collections.deque(maxlen=3)
        self.alias = self.history
        self.groups = collections.defaultdict(lambda: collections.defaultdict(int))
        self.mixed = {"sum": torch.zeros(()), "count": 0}
        self.tally, self.array = Tally(), np.zeros(2)
        self.lazy = nn.LazyLinear(1)
        self.generators = [
            *(torch.Generator().manual_seed(1), random.Random(2)),
            *(np.random.default_rng(3), np.random.RandomState(4)),
        ]

    def train(self, batches):
        for batch in batches:
            first, *others = self.generators
            draw = torch.rand((), generator=first) + sum(g.random() for g in others)
            self.epoch, self.index, self.best = self.epoch + 1, self.index + 2, draw
            self.alias.append(float(draw))
            self.buffer.append(draw)
            self.groups["all"][batch] += 1
            self.mixed["sum"] += draw
            self.mixed["count"] += 1
            self.mixed[f"batch {batch}"] = True
            self.tally.seen += 1
            self.array += 1
            self.lazy(torch.ones(3))
            yield {}

    def validate(self):
        state = self.stateful()
        del state["generators"], state["lazy"]
        state["groups"] = dict(self.groups["all"])
        return {"state": repr([state, self.untouched])}

    def stateful(self):
        kept = ["history", "buffer", "groups", "mixed", "tally", "array"]
        names = [*kept, "generators", "lazy"]
        return {
            "position": (self.epoch, {"at": self.index}),
            "lowest": self.best,
            **{name: getattr(self, name) for name in names},
        }


@one_rank
def test_generators_and_plain_values_are_put_back(tmp_path):
    def run(name, count):
        runner = training.Runner(Counting, checkpoints=tmp_path / name)
        return runner.run(saving(count))[-3].metrics

    assert run("parts", 1) != run("whole", 3) == run("parts", 3)


@one_rank
def test_state_that_the_first_step_spoils_is_refused_then(tmp_path):
    box = Box()

    def train(trial, batches):
        box.content = object()
        return Scripted.train(trial, batches)

    runner = runner_for(
        None, train, stateful=lambda _: {"b": box}, checkpoints=tmp_path
    )
    fails(runner, steps(9, checkpoint_every=9), CheckpointError, "would need pickle")
    assert runner.progress.step == 1


@one_rank
def test_an_object_is_not_restored_as_its_state_dict(tmp_path):
    class Late(Scripted):
        average = None

        def validate(self):
            self.average = nn.Linear(1, 1)
            return {}

        def stateful(self):
            return {"average": self.average}

    training.Runner(Late, checkpoints=tmp_path).run(saving(1))
    runner = training.Runner(Late, checkpoints=tmp_path)
    fails(runner, saving(2), CheckpointError, "average'.*Build it in its constructor")
