"""Programs for the checks, which `test_checks.py` runs.

A test that takes `wrong` runs twice, and must fail just when that is true. Every other
test is a right program that could be taken for a wrong one.
"""

import copy
import fcntl
import gc
import os
import socket
import threading
import time

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from filelock import FileLock
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.model_averaging import averagers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP

from rpcbackends.transports import Kind
from rpctest import assert_matches_one_process, declare_replicas, dist_init

twins = pytest.mark.parametrize("wrong", [False, True], ids=["right", "wrong"])
pair = dist_init(world_size=2, setup_rpc=False, setup_process_group=True)
trio = dist_init(world_size=3, setup_rpc=False, setup_process_group=True)
four = dist_init(world_size=4, setup_rpc=False, setup_process_group=True)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def rows(seed=None):
    seed = dist.get_rank() + 1 if seed is None else seed
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, optimizer=None, steps=3):
    optimizer = optimizer or sgd(model)
    for _ in range(steps):
        optimizer.zero_grad()
        model(rows()).square().mean().backward()
        optimizer.step()


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def split_by_tensor(model, mesh):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


# Replicas


@twins
@trio
def test_one_rank_changes_a_weight(cluster, wrong):
    model = DDP(network())
    optimizer = sgd(model)
    train(model, optimizer, steps=2)
    if cluster.rank == 2 or not wrong:
        model.module[2].bias.data[0] += 1
    train(model, optimizer)


@twins
@pair
def test_updates_by_hand(wrong):
    model = DDP(network())
    (model.module if wrong else model)(rows()).sum().backward()
    for parameter in model.parameters():
        parameter.data -= parameter.grad


@twins
@pair
def test_replicated_dtensors(wrong):
    mesh = line()
    model = distribute_module(network(), mesh)
    optimizer = sgd(model)
    model(DTensor.from_local(rows(0), mesh)).sum().backward()
    if wrong:
        model[2].weight.grad.to_local().mul_(dist.get_rank())
    optimizer.step()


@twins
@pair
def test_from_local(wrong):
    DTensor.from_local(rows(), line(), [Replicate() if wrong else Partial()])


@twins
@pair
def test_tensor_ranks_share_their_batch(wrong):
    split_by_tensor(network(), line())(rows() if wrong else rows(0)).sum().backward()


@twins
@pair
def test_every_member_declares(cluster, wrong):
    if cluster.rank == 0 or not wrong:
        declare_replicas(network())


@twins
@pair
def test_declared_names_agree(cluster, wrong):
    declare_replicas({"head" if wrong and cluster.rank else "embedding": torch.ones(2)})


@pair
def test_local_sgd_of_torch():
    model = DDP(network())
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 1)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    averager = averagers.PeriodicModelAverager(period=4, warmup_steps=5)
    train(model, PostLocalSGDOptimizer(sgd(model), averager))


@pair
def test_local_sgd_by_hand_that_ends_between_averagings():
    model = DDP(network())
    optimizer = sgd(model)
    with model.no_sync():
        for step in range(1, 4):
            train(model, optimizer, steps=1)
            for parameter in model.parameters() if step == 2 else ():
                dist.all_reduce(parameter.data.div_(2))


@pair
def test_local_sgd_by_hand_that_averages_after_each_step_but_the_last():
    model = DDP(network())
    optimizer = sgd(model)
    with model.no_sync():
        train(model, optimizer, steps=1)
        for parameter in model.parameters():
            dist.all_reduce(parameter.data.div_(2))
        train(model, optimizer, steps=1)


@twins
@pair
def test_one_rank_loads_the_best_weights(cluster, wrong):
    model = DDP(network())
    train(model)
    if cluster.rank == 0:
        model.module.load_state_dict(network().state_dict())
    with torch.no_grad():
        if wrong:
            model(rows())
        elif cluster.rank == 0:
            model.module(rows())


@pair
def test_one_rank_casts_the_model_for_export(cluster):
    model = DDP(network())
    train(model)
    if cluster.rank == 0:
        model.module.half()


@pair
def test_a_compiled_wrapper():
    train(torch.compile(DDP(network()), backend="eager"))


@pair
def test_zero_redundancy():
    model = DDP(network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


@pair
def test_uneven_inputs_under_join(cluster):
    model = DDP(network())
    optimizer = sgd(model)
    for _ in range(2):
        with model.join():
            train(model, optimizer, steps=1 + 2 * cluster.rank)


@pair
def test_ignored_parameters_and_statistics():
    inner = nn.Sequential(*network(), nn.BatchNorm1d(4))
    DDP._set_params_and_buffers_to_ignore_for_model(inner, ["0.weight"])
    train(DDP(inner))


@pair
def test_copies_and_unwrapped_models_are_the_ranks_own():
    model = DDP(network())
    train(model)
    train(copy.deepcopy(model.module))
    model = model.module
    train(model)


@pair
def test_a_wrapper_is_collected_at_different_moments(cluster):
    inner = network()
    gc.disable()
    cycle = [DDP(inner)]
    cycle.append(cycle)
    del cycle
    for rank in range(2):
        if cluster.rank == rank:
            gc.collect()
        nn.init.constant_(inner[0].bias, rank)


@pair
def test_replicated_room_is_filled_later():
    room = DTensor.from_local(rows(), line(), [Replicate()])
    room.to_local().zero_()


@four
def test_torchs_parallel_loss_calls_its_own_count_a_replica():
    mesh = init_device_mesh("cpu", (2, 2))
    logits = distribute_tensor(rows(0).requires_grad_(), mesh, [Shard(0), Shard(1)])
    labels = torch.tensor([-100, 1, 2, 3, 0, 1, 2, 3])
    labels = distribute_tensor(labels, mesh, [Shard(0), Replicate()])
    with loss_parallel():
        nn.functional.cross_entropy(logits, labels, reduction="sum").backward()


@four
def test_two_data_parallel_stages(cluster):
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    train(DDP(network(), process_group=groups[cluster.rank // 2]))


@dist_init(check_replicas=False)
@pair
def test_replicas_opted_out():
    model = DDP(network())
    train(model.module)


# Buffers


@twins
@pair
def test_a_step_before_the_hooks_reductions_end(wrong):
    model, works = network(), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p: works.append(dist.all_reduce(p.grad.data, async_op=True))
        )
    model(rows()).sum().backward()
    if wrong:
        sgd(model).step()
    for work in works:
        work.wait()


@twins
@pair
def test_an_input_is_changed_through_numpy(wrong):
    mine = torch.ones(4)
    array = mine.numpy()
    work = dist.all_gather([torch.empty(4), torch.empty(4)], mine, async_op=True)
    array[0] += wrong
    work.wait()


@twins
@pair
def test_nobody_waits(wrong):
    work = dist.all_reduce(torch.ones(4), async_op=True)
    if not wrong:
        work.wait()
    dist.barrier()


@twins
@pair
def test_a_result_is_reduced_again(wrong):
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    dist.all_reduce(total if wrong else torch.ones(4))
    work.wait()


@twins
@pair
def test_a_column(wrong):
    table = torch.ones(4, 4)
    dist.all_gather([torch.empty(4), torch.empty(4)], table[:, 0])
    dist.all_reduce(table[:, 0] if wrong else table.T)


@pair
def test_other_work_goes_on_meanwhile(cluster):
    flat = torch.ones(2, 4)
    work = dist.all_reduce(flat[0], async_op=True)
    flat[1] += flat[1].sum()
    torch.zeros_like(flat), flat.view(8).detach(), flat.shape, flat[0].numpy()
    model = network()
    train(copy.deepcopy(model), steps=1)
    torch.compile(torch.sin, backend="eager")(rows())
    work.wait()
    assert flat.tolist() == [[2] * 4, [5] * 4]

    gathered = torch.zeros(2, 4)
    mine = gathered[cluster.rank].fill_(1)
    work = dist.all_gather_into_tensor(gathered.view(8), mine, async_op=True)
    assert mine.sum() == 4
    work.wait()

    work = dist.broadcast(mine, 0, async_op=True)
    assert cluster.rank or mine.sum() == 4
    work.wait()


@pair
def test_other_ways_to_wait(cluster):
    total = torch.ones(1)
    dist.all_reduce(total, async_op=True).get_future().wait()
    work = dist.all_reduce(total, async_op=True)
    cluster.wait_until(work.is_completed, "the reduction")
    waiter = threading.Thread(target=dist.all_reduce(total, async_op=True).wait)
    waiter.start()
    waiter.join()
    assert total == 8
    peer, theirs = 1 - cluster.rank, torch.empty(1)
    batch = [dist.P2POp(dist.isend, total, peer), dist.P2POp(dist.irecv, theirs, peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert theirs == 8


@pytest.mark.rpc_no_check("buffers")
@pair
def test_buffers_opted_out():
    dist.all_reduce(torch.ones(4), async_op=True)
    dist.barrier()


# Files


def hand_over(path, between, writer=0):
    """The reader is late enough to find the file, whatever `between` does."""
    if dist.get_rank() == writer:
        path.write_text("weights")
    between()
    if dist.get_rank() != writer:
        while not os.path.lexists(path):  # which the check does not see
            time.sleep(0.01)
        path.read_text()


@twins
@pair
def test_every_rank_saves(cluster, tmp_path, wrong):
    torch.save(rows(), tmp_path / ("last.pt" if wrong else f"{cluster.rank}.pt"))


@twins
@pair
def test_a_broadcast_orders_one_way(tmp_path, wrong):
    hand_over(tmp_path / "f", lambda: dist.broadcast(torch.ones(1), int(wrong)))


@twins
@trio
def test_order_passes_along_a_chain(cluster, tmp_path, wrong):
    def pass_on():
        if cluster.rank > 0 and not (wrong and cluster.rank == 2):
            dist.recv(torch.ones(1), cluster.rank - 1)
        if cluster.rank < 2 - wrong:
            dist.send(torch.ones(1), cluster.rank + 1)

    hand_over(tmp_path / "f", pass_on)


@twins
@trio
def test_a_subgroup_orders_only_its_members(cluster, tmp_path, wrong):
    group = dist.new_group([0, 1] if wrong else None)
    is_member = dist.get_rank(group) >= 0
    hand_over(tmp_path / "f", lambda: is_member and dist.barrier(group))


@twins
@pair
def test_an_asynchronous_barrier_orders_at_its_wait(tmp_path, wrong):
    works = []

    def start():
        works.append(dist.barrier(async_op=True))
        if not wrong:
            works[0].wait()

    hand_over(tmp_path / "f", start)
    works[0].wait()


@twins
@dist_init(world_size=2)
def test_the_clusters_barrier_orders(cluster, tmp_path, wrong):
    cluster.barrier()
    if cluster.rank == 0:
        (tmp_path / "f").write_text("weights")
    if not wrong:
        cluster.barrier()
    cluster.wait_until((tmp_path / "f").exists, "the file")
    (tmp_path / "f").read_text()


@twins
@pair
def test_a_lock_orders(tmp_path, wrong):
    with FileLock(tmp_path / f"{dist.get_rank() * wrong}.lock"):
        (tmp_path / "cache").write_text("weights")


@pytest.mark.parametrize("way", ["barrier", "look", "make"])
@pair
def test_a_folder_is_there_first(cluster, tmp_path, way):
    folder = tmp_path / "step"
    if cluster.rank == 0 or way == "make":
        folder.mkdir(exist_ok=True)
    if way == "barrier":
        dist.barrier()
    elif way == "look":
        cluster.wait_until(folder.is_dir, "the folder")
    torch.save(rows(), folder / f"{cluster.rank}.pt")


@pair
def test_safe_uses_of_files(cluster, tmp_path):
    with FileLock(tmp_path / "lock"):
        if not (tmp_path / "download").exists():
            (tmp_path / "download").write_text("data")
    assert (tmp_path / "download").read_text() == "data"
    with open(tmp_path / "locked", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
    with open(tmp_path / "log", "a") as file:
        file.write("line\n")
    (tmp_path / "log").read_text()
    (tmp_path / f"draft{cluster.rank}").write_text("whole")
    (tmp_path / f"draft{cluster.rank}").replace(tmp_path / "final")
    assert (tmp_path / "final").read_text() == "whole"
    safetensors.torch.save_file({"x": rows()}, tmp_path / "all.safetensors")
    (tmp_path / "folder").mkdir(exist_ok=True)
    (tmp_path / "touched").touch()
    with open(os.devnull, "w"):
        pass


@pytest.mark.parametrize("way", ["flag", "listing", "link", "store", "any", "socket"])
@pair
def test_other_signals_order(cluster, tmp_path, way):
    flag, store = tmp_path / "done", dist.distributed_c10d._get_default_store()

    def signal():
        if way == "link":
            flag.symlink_to(tmp_path / "f")
        elif way == "store":
            store.set("done", "1")
        elif way == "any":
            dist.send(torch.ones(1), 1)
        elif way == "socket":
            socket.create_connection(address[0]).close()
        else:
            flag.write_text("done")

    def wait():
        if way == "store":
            store.wait(["done"])
        elif way == "any":
            dist.recv(torch.ones(1))
        elif way == "socket":
            listener.accept()[0].close()
        elif way == "listing":
            cluster.wait_until(lambda: "done" in os.listdir(tmp_path), "the flag")
        else:
            cluster.wait_until(flag.exists, "the flag")
            flag.unlink()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = [listener.getsockname()]
        dist.broadcast_object_list(address, 1)
        hand_over(tmp_path / "f", wait if cluster.rank else signal)


@dist_init(world_size=2)
def test_a_remote_call_orders(cluster, tmp_path):
    if cluster.rank == 0:
        cluster.rpc.rpc_sync(1, (tmp_path / "f").write_text, ("weights",))
        assert (tmp_path / "f").read_text() == "weights"


@dist_init(check_files=False)
@pair
def test_files_opted_out(tmp_path):
    (tmp_path / "f").write_text("weights")


# The meaning of a collective


@twins
@pair
def test_fsdp_layers(cluster, wrong):
    class Routed(nn.ModuleDict):
        def forward(self, x, choice):
            return self[choice](x) + 0

    model, mesh = Routed({"left": nn.Linear(4, 4), "right": nn.Linear(4, 4)}), line()
    for module in (*model.values(), model):
        fully_shard(module, mesh=mesh)
    model(rows(), "right" if wrong and cluster.rank else "left")


@pair
def test_all_ranks_leave_one_part_of_an_fsdp_layer_frozen():
    model = network()
    model[0].requires_grad_(False)
    train(fully_shard(model, mesh=line()))


@twins
@pair
def test_fsdp_roots(cluster, wrong):
    mesh = line()
    models = [fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(2)]
    models[cluster.rank * wrong](rows())


@twins
@pair
def test_ddp_buckets(cluster, wrong):
    model = DDP(network())
    loss = model(rows()).sum()
    if wrong and cluster.rank:
        dist.all_reduce(torch.ones(1))
    loss.backward()


@twins
@trio
def test_new_groups(cluster, wrong):
    dist.new_group([cluster.rank if wrong else 0])


@trio
def test_groups_that_only_members_make(cluster):
    if cluster.rank:
        dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))


@pair
def test_a_flat_buffer_takes_a_matrix(cluster):
    dist.broadcast(torch.zeros(6) if cluster.rank else torch.ones(2, 3), 0)


# Distributed equals single


def gpipe(model, stages=2, group=None, shard=lambda layers: layers):
    index = dist.get_rank(group)
    layers = shard(model[:2] if index == 0 else model[2:])
    stage = pipelining.PipelineStage(layers, index, stages, "cpu", group=group)
    return pipelining.ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)


def doubling(layer, wrong):
    if wrong:
        layer.register_forward_hook(lambda _, __, output: output * 2)


@twins
@pytest.mark.parametrize("way", ["ddp", "fsdp", "tensor", "pipeline"])
@pair
def test_one_process(way, wrong):
    def parallelize(model):
        doubling(model[2], wrong)
        return {
            "ddp": DDP,
            "fsdp": lambda model: fully_shard(model, mesh=line()),
            "tensor": lambda model: split_by_tensor(model, line()),
            "pipeline": gpipe,
        }[way](model)

    assert_matches_one_process(network, parallelize, rows(0), rows(1))


@pytest.mark.parametrize("inner", ["replicas", "tensor", "pipeline"])
@four
def test_one_process_in_two_dimensions(inner):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

    def shard(model):
        return fully_shard(model, mesh=mesh["outer"])

    parallelize = {
        "replicas": lambda model: fully_shard(model, mesh=mesh),
        "tensor": lambda model: shard(split_by_tensor(model, mesh["inner"])),
        "pipeline": lambda model: gpipe(model, 2, mesh.get_group("inner"), shard),
    }[inner]
    assert_matches_one_process(
        network,
        parallelize,
        rows(0),
        rows(1),
        optimizer=torch.optim.AdamW,
        before_step=lambda m: inner == "pipeline"
        or nn.utils.clip_grad_norm_(m.parameters(), 0.1),
    )


@pair
def test_one_process_under_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    assert_matches_one_process(
        network, lambda m: fully_shard(m, mesh=line(), mp_policy=policy), rows(0)
    )


@pair
def test_one_process_refuses_what_it_cannot_compare():
    with pytest.raises(ValueError, match="the ranks gave different batches"):
        assert_matches_one_process(network, DDP, rows())
    with pytest.raises(ValueError, match="3 rows cannot be split evenly among 2"):
        assert_matches_one_process(network, DDP, rows(0)[:3])
    with pytest.raises(TypeError, match="a module or a pipeline schedule, not None"):
        assert_matches_one_process(network, lambda model: None, rows(0))
    with pytest.raises(AssertionError, match="has the parameter 2.bias"):
        assert_matches_one_process(network, lambda model: model[:2], rows(0))


# Green means tested


def verify(is_wrong, *_):
    assert not is_wrong, "the remote check"


@twins
@pytest.mark.parametrize("way", ["async", "remote", "then", "callback"])
@dist_init(world_size=2)
def test_unread_errors(cluster, way, wrong):
    rpc = cluster.rpc
    if cluster.rank == 0 and way in ("async", "remote"):
        (rpc.rpc_async if way == "async" else rpc.remote)(1, verify, (wrong,))
    elif cluster.rank == 0:
        future = rpc.rpc_async(1, int)
        (future.then if way == "then" else future.add_done_callback)(
            lambda _: verify(wrong)
        )


@dist_init(world_size=2)
def test_errors_that_are_read_or_are_only_timeouts(cluster):
    with pytest.raises(AssertionError):
        cluster.rpc.rpc_sync(1 - cluster.rank, verify, (True,))
    cluster.rpc.rpc_async(1 - cluster.rank, time.sleep, (0.1,), timeout=0.01)


@dist_init(world_size=2, check_errors=False)
def test_errors_opted_out(cluster):
    cluster.rpc.rpc_async(1 - cluster.rank, verify, (True,))


@twins
@pair
def test_exits(cluster, wrong):
    if wrong or cluster.rank:
        raise SystemExit(0)


@pair
def test_an_exit_that_skips_nothing():
    dist.barrier()
    raise SystemExit(0)


@twins
@pair
def test_a_rule_on_collectives(cluster, wrong):
    cluster.collective_faults.kill("all_gather", optional=not wrong)
    dist.barrier()


@twins
@dist_init(world_size=2)
def test_a_rule_on_frames(cluster, wrong):
    with cluster.faults.duplicate(Kind.CALL, skip=100 * wrong):
        if cluster.rank == 0:
            cluster.rpc.rpc_sync(1, int)
