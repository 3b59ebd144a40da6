"""Twenty more silent bugs from public reports, retold after the checks were built.

They were chosen by the report, and not by what a check could see, so some are missed.
`test_checks.py` runs them, and says which.
"""

import os
import shutil
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_module
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from rpctest import assert_matches_one_process, declare_replicas, dist_init

pytestmark = pytest.mark.parametrize("wrong", [False, True], ids=["right", "wrong"])
pair = dist_init(world_size=2, setup_rpc=False, setup_process_group=True)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def rows(seed, count=4):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))


def own_rows(step=0):
    return rows(10 * step + dist.get_rank())


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := model(batch).square().mean()).backward()
    optimizer.step()
    return loss.detach()


def line():
    return init_device_mesh("cpu", (2,))


def let_rank_zero_go_first():
    """The timing that hides a race."""
    time.sleep(0.2 * dist.get_rank())


# Training loops


@pair
def test_the_plateau_is_judged_by_each_ranks_own_loss(cluster, wrong):
    """lucidrains/DALLE-pytorch#268"""
    model = DDP(network())
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for number in range(4):
        loss = step(model, optimizer, rows(0) * (1 + number * cluster.rank))
        if not wrong:
            dist.all_reduce(loss)
        scheduler.step(loss)


@pair
def test_only_the_first_rank_resumes(cluster, tmp_path, wrong):
    """vllm-project/speculators#926"""
    if cluster.rank == 0:
        torch.save(network(1).state_dict(), tmp_path / "last.pt")
    dist.barrier()
    model = DDP(network())
    if cluster.rank == 0 or not wrong:
        model.module.load_state_dict(torch.load(tmp_path / "last.pt"))
    step(model, sgd(model), own_rows())


@pair
def test_the_prepared_model_is_unwrapped_before_training(wrong):
    """kohya-ss/sd-scripts#604"""
    prepared = [DDP(network()), DDP(network(1))]
    model = nn.Sequential(*(each.module if wrong else each for each in prepared))
    optimizer = sgd(model)
    for number in range(2):
        step(model, optimizer, own_rows(number))


@pair
def test_a_static_graphs_backward_skips_the_wrappers_output(wrong):
    """Lightning-AI/pytorch-lightning#18086"""

    class KeepsItsLoss(nn.Linear):
        def forward(self, x):
            self.loss = super().forward(x).square().mean()
            return self.loss

    model = DDP(KeepsItsLoss(4, 4), static_graph=True)
    returned = model(own_rows())
    (model.module.loss if wrong else returned).backward()
    sgd(model).step()


@pair
def test_the_last_microbatch_is_accumulated_after_the_reduction(wrong):
    """deepspeedai/DeepSpeed#7985"""
    model = network()
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    totals = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for number in range(2):
        loss = model(own_rows(number)).square().mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for total, gradient in zip(totals, gradients, strict=True):
            if number == 1 and wrong:
                dist.all_reduce(total)
            total += gradient
            if number == 1 and not wrong:
                dist.all_reduce(total)
    for parameter, total in zip(model.parameters(), totals, strict=True):
        parameter.grad = total
    sgd(model).step()


@pair
def test_ranks_log_different_metrics(cluster, wrong):
    """Lightning-AI/pytorch-lightning#21409"""
    logged = {"loss": 1.0, ("even", "odd")[cluster.rank]: 0.5}
    for name in logged if wrong else ("loss", "even", "odd"):
        dist.all_reduce(torch.tensor(logged.get(name, 0.0)))


# Data


@pair
def test_ranks_take_turns_at_differently_shuffled_data(cluster, wrong):
    """huggingface/accelerate#2268"""
    model, data = DDP(network()), rows(0, 8)
    optimizer = sgd(model)
    generator = torch.Generator().manual_seed(cluster.rank if wrong else 0)
    batches = list(DataLoader(data, 2, shuffle=True, generator=generator))
    for batch in batches[cluster.rank :: 2]:
        step(model, optimizer, batch)


@pair
def test_every_rank_draws_the_same_batches(wrong):
    """RogerQi/human-policy#3"""
    model, data = DDP(network()), rows(0, 8)
    optimizer = sgd(model)
    sampler = None if wrong else DistributedSampler(data)
    for batch in DataLoader(data, 2, shuffle=wrong, sampler=sampler):
        step(model, optimizer, batch)


# Model parallelism


@pair
def test_the_routers_local_gradient_is_taken_for_the_whole(cluster, wrong):
    """pytorch/torchtitan#2388"""
    mesh = line()
    router = distribute_module(network(), mesh)
    scores = router(DTensor.from_local(rows(0), mesh))
    local = scores.to_local(grad_placements=[Replicate() if wrong else Partial()])
    local.chunk(2)[cluster.rank].square().sum().backward()
    sgd(router).step()


@pair
def test_the_router_is_not_marked_for_the_sequences_reduction(cluster, wrong):
    """NVIDIA/Megatron-LM#619"""
    block = nn.Sequential(nn.LayerNorm(4), network()[0])
    declare_replicas(block)
    marked = block[0] if wrong else block
    block(rows(0).chunk(2)[cluster.rank]).square().sum().backward()
    for parameter in marked.parameters():
        dist.all_reduce(parameter.grad)
    sgd(block).step()


@pair
def test_the_norms_hooks_are_on_parameters_that_get_replaced(cluster, wrong):
    """EleutherAI/gpt-neox#1259"""
    norm = nn.LayerNorm(4)

    def add_hooks():
        for parameter in norm.parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda parameter: dist.all_reduce(parameter.grad)
            )

    declare_replicas(norm)
    if wrong:
        add_hooks()
    norm.load_state_dict(nn.LayerNorm(4).state_dict(), assign=True)
    if not wrong:
        add_hooks()
    step(norm, sgd(norm), rows(0).chunk(2)[cluster.rank])


@pair
def test_a_plain_gather_cuts_off_the_router(cluster, wrong):
    """NVIDIA-NeMo/Automodel#2995"""

    def gather_and_take_own(_, __, scores):
        gathered = [torch.empty_like(scores) for _ in range(2)]
        if wrong:
            dist.all_gather(gathered, scores)
        else:
            gathered = differentiable.all_gather(scores)
        return torch.stack(list(gathered))[cluster.rank]

    def parallelize(model):
        model[0].register_forward_hook(gather_and_take_own)
        return DDP(model, find_unused_parameters=True)

    assert_matches_one_process(network, parallelize, rows(0))


def clip(model, square_norm_of):
    gradients = [parameter.grad for parameter in model.parameters()]
    if not any(isinstance(gradient, DTensor) for gradient in gradients):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return
    scale = (0.1 / (square_norm_of(gradients).sqrt() + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.to_local().mul_(scale)


@pair
def test_shards_are_clipped_by_their_own_norm(wrong):
    """sgl-project/SpecForge#663"""

    def square_norm(gradients):
        total = sum(gradient.to_local().square().sum() for gradient in gradients)
        if not wrong:
            dist.all_reduce(total)
        return total

    assert_matches_one_process(
        network,
        lambda model: fully_shard(model, mesh=line()),
        rows(0),
        before_step=lambda model: clip(model, square_norm),
    )


@pair
def test_only_the_first_tensor_rank_counts_in_the_norm(cluster, wrong):
    """deepspeedai/DeepSpeed#5411"""

    def square_norm(gradients):
        total = torch.zeros(())
        for gradient in gradients:
            is_shared = wrong or gradient.placements[0].is_replicate()
            if cluster.rank == 0 or not is_shared:
                total += gradient.to_local().square().sum()
        dist.all_reduce(total)
        return total

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    assert_matches_one_process(
        network,
        lambda model: parallelize_module(model, line(), plan),
        rows(0),
        before_step=lambda model: clip(model, square_norm),
    )


@pair
def test_ranks_have_gradients_for_different_parts_of_one_shard(cluster, wrong):
    """pytorch/pytorch#174862"""

    class Routed(nn.ModuleList):
        def forward(self, x):
            if wrong:
                return self[cluster.rank](x)
            return sum(layer(x) * (n == cluster.rank) for n, layer in enumerate(self))

    model = fully_shard(Routed(network()[::2]), mesh=line())
    step(model, sgd(model), own_rows())


@pair
def test_clearing_a_bucket_resets_the_turn_of_the_buffers(wrong):
    """deepspeedai/DeepSpeed#7805"""
    buffers, works, turn = torch.zeros(2, 16), [], 0
    for number in range(4):
        if number >= 2:
            works[number - 2].wait()
        time.sleep(0.02)
        buffers[turn] = own_rows(number).flatten()
        works.append(dist.all_reduce(buffers[turn], async_op=True))
        turn = 0 if wrong else 1 - turn
    for work in works[2:]:
        work.wait()


# Checkpoints


@pair
def test_every_rank_clears_the_old_run(cluster, tmp_path, wrong):
    """Physical-Intelligence/openpi#908"""
    run = tmp_path / "run"
    if cluster.rank == 0:
        run.mkdir()
        (run / "old.pt").write_text("weights")
    dist.barrier()
    let_rank_zero_go_first()
    if cluster.rank == 0 or wrong:
        shutil.rmtree(run)
        run.mkdir()
    dist.barrier()


@pair
def test_shards_are_saved_into_a_folder_that_another_rank_makes(
    cluster, tmp_path, wrong
):
    """karpathy/nanochat#336"""
    let_rank_zero_go_first()
    if cluster.rank == 0 or not wrong:
        os.makedirs(tmp_path / "step", exist_ok=True)
    torch.save(own_rows(), tmp_path / "step" / f"{cluster.rank}.pt")


@pair
def test_every_rank_removes_the_worse_checkpoint(cluster, tmp_path, wrong):
    """Lightning-AI/pytorch-lightning#1366"""
    path = tmp_path / "worse.pt"
    if cluster.rank == 0:
        torch.save(own_rows(), path)
    dist.barrier()
    let_rank_zero_go_first()
    if (cluster.rank == 0 or wrong) and path.is_file():
        path.unlink()


@pair
def test_the_last_rank_uploads_a_folder_that_is_being_filled(cluster, tmp_path, wrong):
    """NVIDIA-NeMo/Megatron-Bridge#591"""
    if cluster.rank == 0:
        (tmp_path / "config.tmp").write_text("layers: 2")
        (tmp_path / "config.tmp").rename(tmp_path / "config.yaml")
    if not wrong:
        dist.barrier()
    let_rank_zero_go_first()
    if cluster.rank == 1:
        for path in tmp_path.iterdir():
            path.read_bytes()
