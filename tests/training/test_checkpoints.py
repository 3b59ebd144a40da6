import errno
import hashlib
import json
import os
import random

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from rpcbackends import rpc, training
from rpcbackends.optim import DistributedOptimizer
from rpcbackends.training import CheckpointError, CheckpointStore, checkpoints
from rpctest import dist_init
from tests.formats.contents import Box, checkpoint_values
from tests.training.support import (
    Scripted,
    fails,
    outline,
    runner_for,
    saving,
    shared_folder,
    steps,
)

two_ranks = dist_init(world_size=2)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


def flip_last_digit(path):
    data = bytearray(path.read_bytes())
    data[max(data.rfind(digit) for digit in b"0123456789")] ^= 1
    path.write_bytes(data)


def check_every_kind_of_value(found):
    expected = checkpoint_values()
    for name in ("tensors", "module", "numpy"):
        torch.testing.assert_close(found[name], expected[name], rtol=0, atol=0)
    assert found["module"]._metadata == expected["module"]._metadata
    for name in ("numpy", "plain", "keys"):
        assert repr(found[name]) == repr(expected[name])


@two_ranks
def test_the_manifest_describes_what_the_answer_names(cluster, tmp_path):
    class CheckOnDisk(training.Callback):
        def on_checkpoint_end(self, result):
            assert training.Checkpoint.open(result.checkpoint.path) == result.checkpoint

    folder = shared_folder(tmp_path)
    runner = runner_for(checkpoints=folder, objective="loss", callbacks=[CheckOnDisk()])
    results = runner.run(saving(1))
    if cluster.rank:
        return
    path = results[2].checkpoint.path
    manifest = json.loads((path / "manifest.json").read_text())
    shards = {file.name: file.read_bytes() for file in path.glob("rank-*")}
    assert len(shards) == 4 and manifest["files"] == {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in shards.items()
    }
    assert (manifest["version"], manifest["format"]) == (2, "safetensors+json")
    assert manifest["framework"] == f"torch-{torch.__version__}"
    assert manifest["id"] == json.loads(results[2].to_json())["checkpoint"]["id"]
    assert manifest["progress"]["objective"] == 2


@two_ranks
def test_every_kind_of_value_comes_back(tmp_path):
    folder = shared_folder(tmp_path)
    for box in (Box(checkpoint_values()), Box()):
        runner_for(stateful=lambda _, b=box: {"box": b}, checkpoints=folder).run(
            saving(1)
        )
    check_every_kind_of_value(box.content)


@two_ranks
def test_random_state_and_what_is_behind_rrefs_are_restored(cluster, tmp_path):
    class Noisy(Scripted):
        def __init__(self):
            peer = 1 - cluster.rank
            self.weight = rpc.remote(peer, torch.zeros, (2,), {"requires_grad": True})
            self.norm = rpc.remote(peer, torch.nn.BatchNorm1d, (1,))
            self.optimizer = DistributedOptimizer(torch.optim.Adam, [self.weight])

        def train(self, batches):
            for _ in batches:
                noise = torch.rand(2) + random.random() + np.random.normal()
                self.norm.rpc_sync().forward(noise[:, None])
                with cluster.autograd.context() as context_id:
                    cluster.autograd.backward(
                        context_id, [self.weight.to_here() @ noise]
                    )
                    self.optimizer.step(context_id)
                yield {}

        def validate(self):
            mean = self.norm.to_here().running_mean
            return {f"of {cluster.rank}": [self.weight.to_here(), mean]}

        def stateful(self):
            return {"remote": [self.weight, self.norm], "optimizer": self.optimizer}

    def run(name, count, seed):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed + cluster.rank)
        return training.Runner(Noisy, checkpoints=folder / name).run(saving(count))

    folder = shared_folder(tmp_path)
    whole = run("whole", 3, seed=0)
    run("parts", 1, seed=0)
    resumed = run("parts", 3, seed=99)
    if cluster.rank == 0:
        assert outline(resumed)[0] == "train 2"
        assert resumed[-3].metrics == whole[-3].metrics and len(whole[-3].metrics) == 2


@pytest.mark.parametrize(
    ("name", "maximize", "kept"),
    [
        ("score", False, [2]),
        ("loss", True, [3]),
        ("val/Loss", None, [2]),
        ("spearman", None, [2, 3]),
        ("neg_log_loss", None, [2, 3]),
    ],
)
@two_ranks
def test_the_last_and_the_best_are_kept(cluster, tmp_path, name, maximize, kept):
    scores, folder = iter([5, 1, 9, 4, 6, 7]), shared_folder(tmp_path)
    for count in (4, 6):  # a resumed run knows the earlier scores
        runner_for(
            validate=lambda _: {name: next(scores)},
            checkpoints=CheckpointStore(folder, keep_last=2, keep_best=1),
            objective=training.Objective(name, maximize),
        ).run(saving(count))
    assert names_in(folder) == [f"00000{n}-step-{n}" for n in (*kept, 5, 6)]
    best = CheckpointStore(folder).best(maximize=bool(maximize))
    assert best.progress.step == (3 if maximize else 2)


@dist_init(world_size=2, timeout=120)
def test_a_damaged_checkpoint_is_named_passed_over_and_kept(cluster, tmp_path, caplog):
    damages = {
        "rank-1.safetensors": flip_last_digit,
        "rank-0.safetensors": lambda path: os.truncate(path, 10),
        "rank-1.json": os.remove,
        "manifest.json": lambda path: path.write_text(
            path.read_text().replace('"batches_done": 4', '"batches_done": 5')
        ),
    }
    for name, damage in damages.items():
        folder = shared_folder(tmp_path) / name
        runner_for(checkpoints=folder).run(saving(2))
        if cluster.rank == 0:
            damage(folder / "000002-step-2" / name)
        caplog.clear()
        results = runner_for(checkpoints=folder).run(saving(4))
        if cluster.rank == 0:
            (warning,) = caplog.messages
            assert "000002-step-2 is damaged" in warning and name in warning
            assert outline(results)[0] == "train 2" and results[-3].metrics == {
                "loss": 8
            }
            assert names_in(folder) == [
                "000002-step-2",
                "000004-step-3",
                "000005-step-4",
            ]


@dist_init(world_size=1)
def test_tensors_that_are_damaged_after_the_opening_do_not_load(cluster, tmp_path):
    weights = torch.rand(3, 100_000)
    runner_for(stateful=lambda _: {"w": weights}, checkpoints=tmp_path).run(saving(1))
    checkpoint = CheckpointStore(tmp_path).latest()
    data = (path := checkpoint.path / "rank-0.safetensors").read_bytes()
    middle = len(data) // 2
    for damaged in (
        data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :],
        data[:-1],
        data + b"\0",
        b"\x7f" * 8 + data[8:],
        data.replace(b"F32", b"F99", 1),
        data.replace(b"1200000", b"9999999", 1),
        b"",
    ):
        assert damaged != data
        path.write_bytes(damaged)
        with pytest.raises(training.CheckpointError, match="is damaged"):
            checkpoint.load(0)
    path.write_bytes(data)
    assert torch.equal(checkpoint.load(0)["trial"]["w"], weights)


@dist_init(world_size=1)
def test_a_store_is_not_taken_for_a_damaged_checkpoint(cluster, tmp_path):
    runner_for(checkpoints=tmp_path).run(saving(1))
    with pytest.raises(training.CheckpointError, match="holds some.*CheckpointStore"):
        training.Checkpoint.open(tmp_path)


@two_ranks
def test_a_checkpoint_that_cannot_be_used_stops_the_job(cluster, tmp_path):
    folder = shared_folder(tmp_path)
    runner_for(checkpoints=folder).run(saving(1))
    for stateful, text in [
        (lambda trial: {"sum": trial.total}, r"has \['total'\] in .* has \['sum'\]"),
        (lambda trial: {"total": torch.zeros(2)}, r"no tensor of shape \(2,\)"),
    ]:
        runner = runner_for(1, stateful=stateful, checkpoints=folder)
        fails(runner, saving(2), CheckpointError, text)
    runner = runner_for(checkpoints=folder)
    fails(runner, steps(2, trial_id="other"), training.SequenceError, "trial_id")

    path = folder / "000001-step-1" / "manifest.json"
    original = json.loads(path.read_text())
    del original["sha256"]
    for change, text in [
        ({"version": 3}, "format version 3.*Upgrade"),
        ({"ranks": [0, 1, 2]}, r"of ranks \[0, 1, 2\], but this job has \[0, 1\]"),
        ({"files": {"absent": {}}}, "Every checkpoint .* is damaged: 000001-step-1"),
    ]:
        cluster.barrier()
        if cluster.rank == 0:
            manifest = {**original, **change}
            signed = {**manifest, "sha256": checkpoints._manifest_hash(manifest)}
            path.write_text(json.dumps(signed))
        fails(runner_for(checkpoints=folder), saving(2), CheckpointError, text)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@two_ranks
def test_what_cannot_be_saved_is_named_before_the_first_batch(tmp_path):
    for thing, text in [
        (Box({"f": [object()]}), "thing/f/0'.* would need pickle"),
        (3, "Cannot restore .*thing' in place"),
        ([iter([])], "thing/0' in place.*Name its DataLoader"),
        (rpc.remote(0, int, (3,)), "int is not an attribute"),
        (rpc.remote(0, Box, (range(3),)), "a range would need pickle"),
        (torch.ones(1, device="meta"), "a meta tensor"),
        (Box(torch.eye(2).to_sparse_csr()), "sparse_csr"),
        (TwoTensor(torch.ones(1), torch.ones(1)), "a TwoTensor"),
        (torch.sparse_coo_tensor([[5]], [1], [2], check_invariants=False), "not load"),
        (np.array([None]), "would need pickle"),
    ]:
        runner = runner_for(
            1,
            train=lambda *_: pytest.fail("it trained"),
            stateful=lambda _, t=thing: {"thing": t},
            checkpoints=shared_folder(tmp_path),
        )
        fails(runner, saving(1), CheckpointError, text)
    fails(runner_for(), saving(1), CheckpointError, "nowhere to write")


@pytest.mark.parametrize(("rank", "writes_that_fit"), [(1, 1), (0, 2), (0, 3)])
@two_ranks
def test_a_full_disk_loses_nothing_earlier(
    cluster, tmp_path, monkeypatch, rank, writes_that_fit
):
    store = CheckpointStore(shared_folder(tmp_path), keep_last=1)
    runner_for(checkpoints=store).run(saving(1))
    room = [os.fsync] * writes_that_fit  # a shard has two files; then the manifest

    def fsync(descriptor):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room.pop()(descriptor)

    with monkeypatch.context() as patch:
        if cluster.rank == rank:
            patch.setattr(os, "fsync", fsync)
        text = "No space left on device. Earlier checkpoints are intact"
        fails(runner_for(checkpoints=store), saving(2), CheckpointError, text)
    assert names_in(store.path) == ["000001-step-1"]
    cluster.barrier()
    results = runner_for(checkpoints=store).run(saving(2))
    assert cluster.rank or results[1].metrics == {"loss": 4}


@dist_init(world_size=1)
def test_the_last_checkpoint_from_before_nan_outlasts_pruning_and_a_resume(tmp_path):
    def train(trial, batches):
        trial.total += 1 if batches.start < 4 else torch.nan
        return [{}, {}]

    for count in 5, 7:
        runner_for(train=train, checkpoints=tmp_path).run(saving(count))
    kept = training.CheckpointStore(tmp_path).checkpoints()
    assert [checkpoint.progress.step for checkpoint in kept] == [2, 6, 7]


@dist_init(world_size=1)
def test_nowhere_to_save_is_refused_before_the_first_batch():
    runner = runner_for(train=lambda *_: pytest.fail("trained"))
    fails(runner, saving(1), CheckpointError, "nowhere to write")
