"""Data-parallel jobs, and resuming on another number of ranks."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from rpcbackends import autograd, rpc, training
from rpcbackends.optim import DistributedOptimizer
from rpcbackends.training import CheckpointError
from rpctest import dist_init
from tests.training.support import Scripted, fails, saving, shared_folder


@contextlib.contextmanager
def group(cluster, folder, size, number=0):
    """The first ranks of the test make a group. The others get False."""
    cluster.barrier()
    if cluster.rank >= size:
        yield False
        return
    options = rpc.RpcBackendOptions(
        init_method=f"file://{folder}/meeting-{size}-{number}"
    )
    with rpc.session(f"worker{cluster.rank}", None, cluster.rank, size, options):
        yield True


def rank_and_size():
    return rpc.get_worker_info().id, len(rpc.get_worker_infos())


class Spread(Scripted):
    """Every rank has `total`. The first also has weights, spread over them all."""

    def __init__(self):
        super().__init__()
        rank, size = rank_and_size()
        self.named = {"total": self.total}
        if rank == 0:
            leaf = (2,), {"requires_grad": True}
            self.weights = [rpc.remote(i % size, torch.ones, *leaf) for i in range(4)]
            self.optimizer = DistributedOptimizer(torch.optim.Adam, self.weights)
            self.named |= {"weights": self.weights, "optimizer": self.optimizer}

    def train(self, batches):
        for entry in super().train(batches):
            if "weights" in self.named:
                with autograd.context() as context_id:
                    parts = [w.to_here() ** i for i, w in enumerate(self.weights, 1)]
                    autograd.backward(context_id, [sum(parts).sum() * self.total])
                    self.optimizer.step(context_id)
            yield entry

    def validate(self):
        weights = [w.to_here() for w in self.named.get("weights", [])]
        return {"total": self.total, **({"weights": weights} if weights else {})}

    def stateful(self):
        return self.named


@dist_init(world_size=3, setup_rpc=False, timeout=240)
def test_replicated_and_remote_state_moves_to_more_ranks_and_to_fewer(
    cluster, tmp_path
):
    folder = shared_folder(tmp_path)
    for count, size in enumerate((2, 3, 1), 1):
        with group(cluster, folder, size) as is_member:
            if is_member:
                results = training.Runner(Spread, checkpoints=folder / "parts").run(
                    saving(count)
                )
            if is_member and size == 1:
                whole = training.Runner(Spread, checkpoints=folder / "whole").run(
                    saving(3)
                )
                assert results[0].workload.step == 3
                assert results[-3].metrics == whole[-3].metrics
                assert whole[-3].metrics["total"] == 6


class Own(Scripted):
    def __init__(self, name="total"):
        super().__init__()
        self.total += 100 * rank_and_size()[0]
        self.name = name

    def stateful(self):
        return {self.name: self.total}


class Summing(Own):
    def reshard(self, name, saved):
        return sum(saved.values())


@dist_init(world_size=2, setup_rpc=False, timeout=240)
def test_what_differs_between_ranks_is_refused_or_resharded(cluster, tmp_path):
    folder = shared_folder(tmp_path)
    runner = functools.partial(training.Runner, checkpoints=folder / "job")
    with group(cluster, folder, 2):
        runner(Own).run(saving(1))
    with group(cluster, folder, 1) as is_member:
        if is_member:
            text = r"has \[0\]. 'total' differs between ranks \[0, 1\]"
            fails(runner(Own), saving(2), CheckpointError, text)
            renamed = functools.partial(Own, "sum")
            fails(runner(renamed), saving(2), CheckpointError, "would be lost")
            assert runner(Summing).run(saving(2))[-3].metrics == {"loss": 106}


class Drawing(Scripted):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(rank_and_size()[0])


@dist_init(world_size=2, setup_rpc=False, timeout=240)
def test_one_ranks_generator_is_not_copied_to_several(cluster, tmp_path):
    folder = shared_folder(tmp_path)
    runner = training.Runner(Drawing, checkpoints=folder / "job")
    with group(cluster, folder, 1) as is_member:
        if is_member:
            runner.run(saving(1))
    with group(cluster, folder, 2):
        fails(runner, saving(2), CheckpointError, "'generator' was one rank's")


class Sharded(training.Trial):
    """Every rank has the same rows, and a checkpoint falls between optimizer steps."""

    def __init__(self):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.model = fully_shard(nn.Linear(3, 5), mesh=mesh)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)

    def train(self, batches):
        for batch in batches:
            self.model(torch.arange(3.0) + batch).square().sum().backward()
            if batch % 3 == 2:
                self.optimizer.step()
                self.optimizer.zero_grad()
            yield {}

    def validate(self):
        return {"weight": self.model.weight.full_tensor()}


@dist_init(world_size=2, setup_rpc=False, timeout=240)
def test_dtensors_resume_exactly_and_on_other_ranks(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    folder, ends = shared_folder(tmp_path), {}
    legs = [("parts", 2, 2), ("parts", 3, 2), ("parts", 4, 1), ("parts", 6, 2)]
    for index, (name, count, size) in enumerate([*legs, ("whole", 6, 2)]):
        with group(cluster, folder, size, index) as is_member:
            if is_member:
                url = f"file://{folder}/gloo-{index}"
                dist.init_process_group("gloo", url, rank=cluster.rank, world_size=size)
                torch.manual_seed(0)
                runner = training.Runner(Sharded, checkpoints=folder / name)
                ends[name] = runner.run(saving(count))[-3:-2]
                dist.destroy_process_group()
    assert [r.metrics for r in ends["parts"]] == [r.metrics for r in ends["whole"]]


class Parallel(Scripted):
    """As the manual advises."""

    def __init__(self):
        rank, size = rank_and_size()
        rows = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
        self.sampler = DistributedSampler(rows, size, rank)
        self.loader = DataLoader(rows, batch_size=4, sampler=self.sampler)
        model = nn.Sequential(
            nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 1)
        )
        self.model = DistributedDataParallel(model, find_unused_parameters=True)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.batches = self.forever()

    def forever(self):
        while True:
            yield from self.loader
            self.sampler.set_epoch(self.sampler.epoch + 1)

    def train(self, batches):
        for _ in batches:
            self.optimizer.zero_grad()
            self.model(next(self.batches)).square().mean().backward()
            self.optimizer.step()
            yield {}

    def validate(self):
        state = self.optimizer.state_dict()["state"]
        return {"weights": [*self.model.parameters()], "adam": [*state.values()]}

    def stateful(self):
        return {"model": self.model, "optimizer": self.optimizer, "data": self.loader}

    def reshard(self, name, saved):
        return None if name == "data" else super().reshard(name, saved)


@dist_init(world_size=3, setup_rpc=False, timeout=240)
def test_ddp_resumes_exactly_and_on_fewer_ranks(cluster, tmp_path, monkeypatch):
    def run(name, count):
        torch.manual_seed(cluster.rank)
        runner = training.Runner(Parallel, checkpoints=folder / name)
        results = runner.run(saving(count))
        return results and results[-3].metrics

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    folder = shared_folder(tmp_path)
    for size in (3, 2):
        with group(cluster, folder, size) as is_member:
            if not is_member:
                continue
            meeting = f"file://{folder}/gloo-{size}"
            dist.init_process_group("gloo", meeting, rank=cluster.rank, world_size=size)
            if size == 3:
                run("parts", 2)
                assert run("parts", 4) == run("whole", 4)
            else:
                metrics = run("parts", 5)
                assert cluster.rank or metrics["adam"][0]["step"] == 10
            dist.destroy_process_group()
