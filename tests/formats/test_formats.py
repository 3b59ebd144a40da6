"""Files that releases wrote open whole. README.md says how each was made."""

import hashlib
import json
import pickle
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch

from rpcbackends import service, training
from rpcbackends.training.randomness import capture_global
from rpctest import dist_init
from rpctest.conformance import formats, known, results
from tests.formats import contents
from tests.training.support import runner_for, shared_folder, steps

FIRST, LATER = (Path(__file__).with_name(name) for name in ("7c07df6", "65990be"))
SGD_SETTINGS = {
    "momentum": 0.5,
    **dict.fromkeys(["dampening", "weight_decay"], 0),
    **dict.fromkeys(["nesterov", "maximize", "differentiable"], False),
    **dict.fromkeys(["foreach", "fused"]),
}


def exactly(value):
    """Return plain data that is equal only for the same types, shapes and bits."""
    if isinstance(value, torch.Tensor):
        bits = value.detach().to_dense().contiguous().view(-1).view(torch.uint8)
        form = value.dtype, value.layout, value.shape, value.requires_grad
        return form, bits.tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        items = {key: exactly(item) for key, item in value.items()}
        return items, getattr(value, "_metadata", None)
    if isinstance(value, list | tuple):
        return isinstance(value, list), [exactly(item) for item in value]
    return repr(value)


def linear(weight, bias):
    state = contents.layer(weight).state_dict()
    state["bias"].fill_(bias)
    return state


def sgd(momenta, **settings):
    return {
        "state": {
            n: {"momentum_buffer": torch.tensor(m)} for n, m in enumerate(momenta)
        },
        "param_groups": [SGD_SETTINGS | settings | {"params": [*range(len(momenta))]}],
    }


def first_values():
    return contents.checkpoint_values() | {"dtypes": contents.one_tensor_per_dtype()}


def later_values():
    dtypes = contents.one_tensor_per_dtype()
    return contents.later_checkpoint_values() | {"dtypes": dtypes}


AFTER_TWO_BATCHES = {
    "model": linear([2.75, 5.5], -1.25),
    "optimizer": sgd([[[1.5, 3.0]], [1.5]], lr=0.5),
    "counts": {0: torch.tensor(2.0)},
}


@pytest.fixture
def no_pickle(monkeypatch):
    for name in "load", "loads", "Unpickler":
        monkeypatch.delattr(pickle, name)


def open_checkpoint(folder):
    [checkpoint] = training.CheckpointStore(folder).checkpoints()
    shards = {file.name: file.read_bytes() for file in checkpoint.path.glob("rank-*")}
    assert checkpoint.files == {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in shards.items()
    }
    assert checkpoint.framework == "torch-2.13.0+cpu"
    assert checkpoint.format == "safetensors+json"
    return checkpoint


def test_a_checkpoint_of_7c07df6_opens_without_pickle(no_pickle):
    checkpoint = open_checkpoint(FIRST / "checkpoints")
    assert checkpoint.id == "8cd76869-93fe-4458-8b8a-56ddfa7bf3f6"
    assert checkpoint.progress == training.Progress(
        1, 2, True, -1.25, "trial", "experiment"
    )
    expected = AFTER_TWO_BATCHES | {"box": first_values()}
    assert exactly(checkpoint.load(0)["trial"]) == exactly(expected)


def test_a_checkpoint_of_two_ranks_opens_without_pickle(no_pickle):
    checkpoint = open_checkpoint(FIRST / "checkpoints_of_two_ranks")
    assert checkpoint.progress == training.Progress(1, 2, True, 2.0, "", "")
    assert checkpoint.ranks == [0, 1]
    for rank in checkpoint.ranks:
        expected = {"total": torch.tensor(2.0), "box": contents.checkpoint_values()}
        assert exactly(checkpoint.load(rank)["trial"]) == exactly(expected)


def test_a_checkpoint_of_65990be_opens_without_pickle(no_pickle):
    checkpoint = open_checkpoint(LATER / "checkpoints")
    assert checkpoint.id == "2a5b4bd6-7040-4ceb-96aa-710ef71ce6b6"
    assert checkpoint.progress == open_checkpoint(FIRST / "checkpoints").progress
    generator = np.random.default_rng(4)
    draws = [generator.integers(100, size=2) for _ in range(2)]
    expected = AFTER_TWO_BATCHES | {
        "box": later_values(),
        "batches": 2,
        "seen": {0: torch.tensor([0, 1]), 1: torch.tensor([2, 3])},
        "tally": {"best": 0.5},
        "array": sum(draws, np.zeros(2)),
        "generator": generator.bit_generator.state,
    }
    saved = checkpoint.load(0)["trial"]
    del saved["loader"]  # Its form is private. Resuming, below, checks its effect.
    assert exactly(saved) == exactly(expected)


@pytest.mark.parametrize(
    "release, kind, values",
    [
        (FIRST, contents.FirstTrial, first_values),
        (LATER, contents.LaterTrial, later_values),
    ],
    ids=["7c07df6", "65990be"],
)
@dist_init(world_size=1)
def test_a_resumed_job_ends_as_an_uninterrupted_one(release, kind, values, tmp_path):
    def run(content, **options):
        trials = []

        def make_trial():
            trials.append(kind(content))
            return trials[0]

        workloads = steps(2, trial_id="trial", experiment_id="experiment")
        first = training.Runner(make_trial, **options).run(workloads)[0].workload
        state = {
            name: thing.state_dict() if hasattr(thing, "state_dict") else thing
            for name, thing in trials[0].stateful().items()
            if name not in ("loader", "generator")  # "seen" and "array" show these
        }
        return first.step, exactly([state, capture_global()])

    resumed = run(
        None, checkpoints=shutil.copytree(release / "checkpoints", tmp_path / "job")
    )
    contents.seed_global_generators()
    assert resumed == (2, run(values())[1])


@dist_init(world_size=2)
def test_a_job_of_two_ranks_resumes(cluster, tmp_path):
    folder = shared_folder(tmp_path) / "job"
    if cluster.rank == 0:
        shutil.copytree(FIRST / "checkpoints_of_two_ranks", folder)
    box = contents.Box()
    runner = runner_for(
        stateful=lambda trial: {"total": trial.total, "box": box}, checkpoints=folder
    )
    found = runner.run(steps(2))
    assert exactly(box.content) == exactly(contents.checkpoint_values())
    assert cluster.rank or found[1].metrics == {"loss": 4}


def test_a_key_file_opens_and_is_what_save_writes(tmp_path):
    stored = (FIRST / "throwaway.key").read_text()
    identity = service.Identity.load(FIRST / "throwaway.key")
    identity.save(tmp_path / "copy")
    assert identity.public_key == json.loads(stored)["public_key"]
    assert (tmp_path / "copy").read_text() == stored


def test_a_payload_of_7c07df6_opens_and_is_what_serialize_writes():
    stored = (FIRST / "payload.bin").read_bytes()
    value, modality = service.deserialize(stored)
    assert exactly(value) == exactly(contents.payload_value())
    assert modality is service.Modality.IMAGE
    assert service.serialize(value, modality=modality) == stored


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_compressed_payload_opens(name):
    value, _ = service.deserialize((FIRST / f"payload_{name}.bin").read_bytes())
    expected = torch.tensor([0.1, 3.0]).to(getattr(torch, name)).float()
    assert exactly(value) == exactly(expected)


def test_a_payload_of_65990be_opens_with_its_arrays_and_names():
    stored = (LATER / "payload.bin").read_bytes()
    value, _ = service.deserialize(stored)
    expected = [{}, (np.arange(3, dtype="i2"), [{"best": 0.5}]), (1, 2)]
    assert exactly(value) == exactly(expected)
    assert (value[1].right[0].best, value[2].left) == (0.5, 1)
    assert service.serialize(value) == stored


def test_a_service_resumes_from_a_state_file(tmp_path):
    handlers = contents.served_handlers()
    with service.StateFile(shutil.copy(LATER / "service_state.pt", tmp_path), handlers):
        states = {name: handler.state_dict() for name, handler in handlers.items()}
    scheduler = states["trained"].pop("scheduler")
    progress = {"last_epoch": 1, "_last_lr": [0.25], "base_lrs": [0.5], "gamma": 0.5}
    assert progress.items() <= scheduler.items()
    norm = torch.nn.BatchNorm1d(2)
    norm.running_mean, norm.running_var = torch.tensor([[1, 2], [1.5, 4.5]])
    norm.num_batches_tracked += 1
    momenta = [[[4.0, 8.0]], [2.0], [2.0]]
    assert exactly(states) == exactly(
        {
            "trained": {
                "module": linear([2.0, 4.0], -1),
                "optimizer": sgd(momenta, lr=0.25, initial_lr=0.5),
                "outside": [torch.zeros(1)],
            },
            "accumulating": {
                "module": linear([1.0, 2.0], 0),
                "gradients": [torch.tensor([[4.0, 8.0]]), torch.tensor([2.0])],
            },
            "buffers": {"module": norm.state_dict()},
        }
    )


def test_a_known_failures_file_opens():
    found = [
        (f.pattern, f.reason, f.modes, f.backends, f.timeout)
        for f in known.load(FIRST / "known_failures.toml")
    ]
    limited = "Frames are limited to 1 MiB.", ["sync", "remote"], ["tiny"], 10
    assert found == [
        ("faults/large_tensor_*", *limited),
        ("calls/lambd?", *limited),
        ("calls/lambda", "Functions travel by name.", [], ["tensorpipe"], None),
    ]


def test_a_conformance_report_is_what_the_same_results_give_today():
    """Only users' scripts read a report, so it is the writer that must not drift."""
    stored = json.loads((FIRST / "conformance_report.json").read_text())
    report = results.Report(["grpc", "tensorpipe"], chaos_seed=None)
    outcomes = results.Outcome.PASSED, results.Outcome.KNOWN_FAILURE
    for row, outcome in zip(stored["results"], outcomes, strict=True):
        case = results.Case(row["backend"], "calls", "lambda", None)
        texts = row["reason"], row["detail"]
        report.results.append(results.Result(case, outcome, row["seconds"], *texts))
    assert json.loads(formats.as_json(report)) == stored
