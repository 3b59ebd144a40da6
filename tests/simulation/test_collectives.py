"""Right programs pass on simulated process groups, and get what real gloo gives."""

import datetime
import fcntl
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from rpctest import dist_init
from rpctest.simulation.rank.takeover import can_simulate_groups
from tests.kit.reports import run_module

pytestmark = pytest.mark.skipif(
    not can_simulate_groups(torch), reason="this torch is too old to simulate groups"
)

SOON = datetime.timedelta(seconds=5)
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES += [torch.int8, torch.uint8, torch.int32, torch.int64]
PROGRAMS = int(os.environ.get("TESTS_COLLECTIVES", 150))


def ranks(count, backend="gloo", **options):
    return dist_init(
        world_size=count, setup_rpc=False, process_group_backend=backend, **options
    )


def generated_calls(rank):
    """Make seeded collectives in seeded groups. Yield each one's name and result."""
    chance = random.Random(0)
    teams = [[0, 1, 2, 3], [0, 2], [1, 2, 3], [3]]
    groups = [dist.new_group(team) for team in teams]
    for number in range(PROGRAMS):
        team, group = chance.choice(list(zip(teams, groups, strict=True)))
        name = COLLECTIVES[number % len(COLLECTIVES)]
        dtype, root = chance.choice(DTYPES), chance.choice(team)
        shape = [chance.randint(1, 4) for _ in range(chance.randint(1, 3))]
        reductions = ["SUM", "MIN", "MAX", "PRODUCT"]
        reductions += [] if dtype.is_floating_point else ["BAND", "BOR", "BXOR"]
        op = getattr(dist.ReduceOp, chance.choice(reductions))
        if rank in team:
            # Small whole numbers, whose sums do not depend on their order.
            draws = torch.Generator().manual_seed(number * 4 + rank)
            mine = torch.randint(4, [len(team), *shape], generator=draws).to(dtype)
            yield name, call(name, mine, rank, team, group, root, op)


COLLECTIVES = [
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor"),
    *("gather", "scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all"),
    *("uneven", "ring", "sparse", "objects", "barrier"),
]


def call(name, mine, rank, team, group, root, op):
    """`mine` has a row for each member."""
    out, own, place = torch.zeros_like(mine), mine[0].clone(), team.index(rank)
    match name:
        case "all_reduce":
            dist.all_reduce(own, op, group)
        case "reduce":
            dist.reduce(own, root, op, group)
            own = own if rank == root else None  # elsewhere it is left in any state
        case "broadcast":
            dist.broadcast(own, root, group)
        case "all_gather":
            dist.all_gather(list(out), own, group)
        case "all_gather_into_tensor":
            dist.all_gather_into_tensor(out.flatten(0, 1), own, group)
        case "gather":
            dist.gather(own, list(out) if rank == root else None, root, group)
        case "scatter":
            dist.scatter(own, list(mine) if rank == root else None, root, group)
        case "reduce_scatter":
            dist.reduce_scatter(own, list(mine), op, group)
        case "reduce_scatter_tensor":
            dist.reduce_scatter_tensor(own, mine.flatten(0, 1), op, group)
        case "all_to_all":
            dist.all_to_all_single(out, mine, group=group)
        case "uneven":  # each member gets as many rows from everyone as its place
            sends, takes = list(range(len(team))), [place] * len(team)
            out = mine.new_zeros(sum(takes), *own.shape)
            rows = mine.repeat_interleave(torch.tensor(sends), 0)
            dist.all_to_all_single(out, rows, takes, sends, group)
        case "ring" if len(team) > 1:
            after, before = team[(place + 1) % len(team)], team[place - 1]
            sending = dist.isend(own, after, group, tag=7)
            own = dist.recv(out[0], group=group, tag=7), before
            sending.wait()
        case "sparse":
            own = own.float().to_sparse()
            dist.all_reduce(own, group=group)
            own = own.to_dense()
        case "objects":
            out = [None] * len(team)
            dist.all_gather_object(out, own.tolist(), group)
        case "barrier":
            dist.barrier(group)
    return [each.tolist() if torch.is_tensor(each) else each for each in (own, out)]


def profiled_calls(rank):
    """Yield what the profiler says of some calls, and DDP's log of its backend."""
    for name in ("all_reduce", "broadcast", "all_gather", "all_to_all", "barrier"):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            call(name, torch.ones(2, 3), rank, [0, 1], None, 0, dist.ReduceOp.SUM)
        events = [e for e in profile.function_events if e.name.startswith("gloo:")]
        assert events
        yield [(e.name, e.is_async, e.input_shapes) for e in events]
    logged = DistributedDataParallel(layers())._get_ddp_logging_data()
    yield sorted(item for item in logged.items() if "gloo" in str(item))


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def train(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.full((2, 4), rank + step / 3)).square().sum().backward()
        optimizer.step()
    return model


def trained_weights(rank, folder):
    """Yield what each kind of parallelism comes to, on two ranks."""
    for options in ({}, {"static_graph": True}, {"find_unused_parameters": True}):
        model = DistributedDataParallel(layers(), bucket_cap_mb=1e-5, **options)
        yield f"DDP {options}", train(model, rank).module[0].weight.tolist()
    mesh = init_device_mesh("cpu", (2,))
    sharded = train(fully_shard(layers(), mesh=mesh), rank)
    yield "FSDP2", sharded[0].weight.full_tensor().tolist()
    matrix = distribute_tensor(torch.arange(16.0).view(4, 4), mesh, [Shard(1)])
    yield "DTensor", (matrix @ matrix.T).full_tensor().tolist()
    checkpoint.save(sharded.state_dict(), checkpoint_id=folder)
    checkpoint.load(loaded := layers().state_dict(), checkpoint_id=folder)
    yield "checkpoint", loaded["2.weight"].tolist()
    part = layers()[2 * rank]
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
    schedule.step(*[torch.ones(4, 4)][rank:], target=torch.zeros(4, 4))
    yield "pipeline", part.weight.grad.tolist()


BOTH_WAYS = """
from tests.simulation.test_collectives import (
    generated_calls, profiled_calls, ranks, trained_weights
)

def keep(cluster, title, results):
    with open(f"{title}-{cluster.rank}.{cluster.backend}", "w") as file:
        file.writelines(f"{result}\\n" for result in list(results))

@ranks(4)
def test_calls(cluster):
    keep(cluster, "calls", generated_calls(cluster.rank))

@ranks(2)
def test_training(cluster, tmp_path):
    keep(cluster, "training", trained_weights(cluster.rank, tmp_path))
    keep(cluster, "profile", profiled_calls(cluster.rank))
"""


def test_results_equal_real_gloos_and_replay_exactly(tmp_path, pytestconfig):
    backends = "--rpc-backend=hybrid", "--rpc-backend=simulated"
    search = (
        "--rpc-seeds=2",
        "--rpc-check-replay",
        f"-opythonpath={pytestconfig.rootpath}",
    )
    session = run_module(tmp_path, BOTH_WAYS, *backends, *search)
    for name in ("test_calls", "test_training"):
        session.assert_passed(name)
        session.assert_passed(f"{name}[simulated]")
    real = sorted(tmp_path.glob("*.hybrid"))
    assert len(real) == 8
    for path in real:
        simulated = path.with_suffix(".simulated").read_text().splitlines()
        assert simulated == path.read_text().splitlines() != []


@pytest.mark.simulated(seeds=4)
@ranks(2, "nccl")
def test_a_group_of_nccl_works_on_the_cpu(cluster, tmp_path):
    assert dist.get_backend() == "nccl" and cluster.device.type == "cpu"
    mine, theirs = torch.tensor([cluster.rank]), torch.tensor([9])
    peer = 1 - cluster.rank
    batch = [dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, theirs, peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert theirs == peer
    model = train(DistributedDataParallel(layers()), cluster.rank)
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)


@pytest.mark.simulated
@ranks(3)
def test_gloo_times_out_naming_who_is_missing(cluster):
    group, watched = dist.new_group(timeout=SOON), dist.new_group()
    if cluster.rank == 0:
        started = time.monotonic()
        with pytest.raises(RuntimeError, match="5000ms .* ranks 1 and 2 never called"):
            dist.all_reduce(torch.ones(1), group=group)
        assert time.monotonic() - started == pytest.approx(5, abs=0.5)
        with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass"):
            dist.monitored_barrier(watched, SOON, wait_all_ranks=True)
    dist.barrier()


@pytest.mark.simulated(seeds=2)
@ranks(2)
def test_gloo_notices_a_lost_rank_at_once(cluster):
    if cluster.rank == 1:
        cluster.kill(1)
    started = time.monotonic()
    with pytest.raises(RuntimeError, match="Connection closed by peer: rank 1"):
        dist.barrier()
    assert time.monotonic() - started < 1


@pytest.mark.simulated(seeds=2)
@dist_init(world_size=2, setup_rpc=False)
def test_a_tcp_store_serves_until_its_master_is_lost(cluster):
    store = dist.TCPStore("localhost", 29500, 2, cluster.rank == 0, SOON)
    prefixed = dist.PrefixStore("job", store)
    prefixed.set(f"name{cluster.rank}", "x")
    assert prefixed.multi_get(["name0", "name1"]) == [b"x", b"x"]
    assert store.add("count", 2) in (2, 4)
    assert store.compare_set("first", "", "taken") == b"taken"
    assert store.compare_set("first", "other", "new") == b"taken"
    cluster.barrier()
    assert prefixed.num_keys() == 5
    with pytest.raises(dist.DistStoreError, match="wait timeout after 5000ms"):
        store.get("missing")
    cluster.barrier()
    if cluster.rank == 0:
        assert prefixed.delete_key("name0") and not prefixed.check(["name0"])
        cluster.kill(0)
    with pytest.raises(dist.DistNetworkError):
        store.wait(["never"])


@pytest.mark.simulated(seeds=2)
@dist_init(world_size=2, setup_rpc=False)
def test_a_loader_has_its_workers(cluster):
    dist.init_process_group("gloo")
    with ThreadPoolExecutor(1) as pool:  # whose idle thread a worker's exit wakes
        pool.submit(int).result()
        time.sleep(1)
        loader = torch.utils.data.DataLoader(range(6), batch_size=2, num_workers=2)
        batches = iter(loader)
        total = sum(batches)
    assert [worker.exitcode for worker in batches._workers] == [0, 0]
    dist.all_reduce(total)
    assert total.tolist() == [12, 18]


@pytest.mark.simulated(seeds=2)
@dist_init(world_size=2, setup_rpc=False)
def test_a_file_lock_is_awaited(cluster, tmp_path):
    with open(tmp_path / "log", "a", buffering=1) as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        print("in", file=log)
        time.sleep(1)
        print("out", file=log)
    cluster.barrier()
    assert (tmp_path / "log").read_text().split() == ["in", "out"] * 2
