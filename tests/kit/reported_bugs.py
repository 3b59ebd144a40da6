"""Silent bugs of distributed training, each retold from a public report.

Every test runs twice: [right] must pass, and [wrong] must fail. `test_checks.py`
runs them, and says what each report must name.
"""

import json
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from rpctest import assert_matches_one_process, declare_replicas, dist_init

pytestmark = pytest.mark.parametrize("wrong", [False, True], ids=["right", "wrong"])
pair = dist_init(world_size=2, setup_rpc=False, setup_process_group=True)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def own_rows(step=0):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    return torch.randn(3, 4, generator=generator)


def all_rows():
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, before_step=lambda: None, rows=own_rows):
    optimizer = sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        model(rows(step)).square().mean().backward()
        before_step()
        optimizer.step()


# Replicas


@pair
def test_only_the_first_tensor_rank_clips_the_norms(cluster, wrong):
    """bigscience-workshop/Megatron-DeepSpeed#271"""
    norm = nn.LayerNorm(4)
    declare_replicas(norm)

    def clip():
        if cluster.rank == 0 or not wrong:
            nn.utils.clip_grad_norm_(norm.parameters(), 0.01)

    train(norm, clip, rows=lambda step: all_rows())


@pair
def test_norms_over_a_split_sequence_keep_their_own_gradients(wrong):
    """NVIDIA/TransformerEngine#441"""
    norm = nn.LayerNorm(4)
    declare_replicas(norm)

    def add_up():
        for parameter in [norm.bias] if wrong else norm.parameters():
            dist.all_reduce(parameter.grad)

    train(norm, add_up)


@pair
def test_the_head_comes_untied_from_the_embedding(cluster, wrong):
    """NVIDIA/Megatron-LM#656"""
    stage = network()
    tied = stage[0].weight
    declare_replicas({"embedding": tied})
    train(stage, lambda: dist.all_reduce(tied.grad.clone() if wrong else tied.grad))


@pair
def test_a_deferred_gradient_is_added_after_the_reduction(wrong):
    """NVIDIA/Megatron-LM#1012"""
    model = DDP(network())

    def add_deferred():
        deferred = own_rows().T @ own_rows()
        if not wrong:
            dist.all_reduce(deferred)
        model.module[0].weight.grad += deferred

    train(model, add_deferred)


@pair
def test_the_trainer_leaves_the_reducer_switched_off(wrong):
    """Lightning-AI/pytorch-lightning#9237"""
    model = DDP(network())
    model.require_backward_grad_sync = not wrong
    train(model)


@pair
def test_the_first_microbatch_is_reduced_and_not_the_last(wrong):
    """modelscope/FunASR#3472"""
    model = DDP(network())
    optimizer = sgd(model)
    for index in range(4):
        if (index if wrong else index + 1) % 2:
            with model.no_sync():
                model(own_rows(index)).sum().backward()
        else:
            model(own_rows(index)).sum().backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@pair
def test_no_sync_covers_the_forward_of_the_last_microbatch(wrong):
    """huggingface/accelerate#1726"""
    model = DDP(network())
    with model.no_sync():
        model(own_rows(0)).sum().backward()
        if wrong:
            loss = model(own_rows(1)).sum()
    if not wrong:
        loss = model(own_rows(1)).sum()
    loss.backward()
    sgd(model).step()


@pair
def test_the_backbone_is_unfrozen_after_wrapping(wrong):
    """Lightning-AI/pytorch-lightning#20340"""
    inner = network()
    inner[0].requires_grad_(False)
    model = DDP(inner)
    train(model)
    inner[0].requires_grad_(True)
    if not wrong:
        model = DDP(inner)
    train(model)


@pair
def test_each_hsdp_replica_starts_from_its_own_seed(cluster, wrong):
    """allenai/OLMo-core#319"""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    train(fully_shard(network(cluster.rank if wrong else 0), mesh=mesh))


# Buffers


@pair
def test_an_activation_is_freed_while_it_is_being_sent(cluster, wrong):
    """NVIDIA/Megatron-LM#4047"""
    activation = torch.ones(64)
    if cluster.rank == 1:
        dist.recv(activation, 0)
        return
    kept = activation.detach()  # or gloo would read freed memory
    sending = dist.isend(activation, 1)
    if not wrong:
        sending.wait()
    activation.data = torch.empty(1)
    if wrong:
        sending.wait()
    del kept


@pair
def test_the_next_gradients_go_into_a_bucket_that_is_being_reduced(wrong):
    """deepspeedai/DeepSpeed#5545"""
    buckets, works = torch.zeros(2, 12), [None, None]
    for step in range(4):
        slot = step % 2
        if works[slot] and not wrong:
            works[slot].wait()
        time.sleep(0.05)
        buckets[slot].copy_(own_rows(step).flatten())
        if works[slot] and wrong:
            works[slot].wait()
        works[slot] = dist.all_reduce(buckets[slot], async_op=True)
    for work in works:
        work.wait()


@pair
def test_a_staged_receive_is_copied_back_at_once(cluster, wrong):
    """deepspeedai/DeepSpeed#8303"""
    on_device, staged = torch.zeros(4), torch.ones(4)
    if cluster.rank == 0:
        dist.send(staged, 1)
        return
    receiving = dist.irecv(staged, 0)
    if wrong:
        on_device.copy_(staged)
    receiving.wait()
    if not wrong:
        on_device.copy_(staged)


@pair
def test_columns_are_scattered(cluster, wrong):
    """pytorch/pytorch#192920"""
    columns = [c if wrong else c.contiguous() for c in all_rows().unbind(1)[:2]]
    dist.scatter(torch.empty(4), columns if cluster.rank == 0 else None, 0)


# Files


@pair
def test_the_checkpoint_is_deleted_under_its_readers(cluster, tmp_path, wrong):
    """pytorch/pytorch#84881"""
    path = tmp_path / "model.pt"
    if cluster.rank == 0:
        torch.save(network().state_dict(), path)
    dist.barrier()
    network().load_state_dict(torch.load(path))
    if not wrong:
        dist.barrier()
    if cluster.rank == 0:
        time.sleep(0.5)
        path.unlink()


@pair
def test_saving_returns_before_the_metadata_is_written(cluster, tmp_path, wrong):
    """KempnerInstitute/KempnerForge#49"""
    torch.save(own_rows(), tmp_path / f"shard{cluster.rank}.pt")
    dist.barrier()
    if cluster.rank == 0:
        (tmp_path / "metadata.json").write_text(json.dumps({"step": 1}))
    if not wrong:
        dist.barrier()
    time.sleep(0.5 * cluster.rank)
    assert json.loads((tmp_path / "metadata.json").read_text()) == {"step": 1}


@pair
def test_the_version_file_is_seen_while_it_is_empty(cluster, tmp_path, wrong):
    """facebookresearch/PyTorch-BigGraph#58"""
    version = tmp_path / "version"
    if cluster.rank == 0:
        draft = version if wrong else tmp_path / "version.new"
        draft.write_text("0")
        if not wrong:
            draft.replace(version)
    cluster.wait_until(version.exists, "the version file")
    version.read_text()


# Every rank agrees, and all are wrong


@pair
def test_the_loss_is_a_mean_of_each_ranks_own_tokens(wrong):
    """radixark/miles#3231"""
    mask = torch.tensor([[1.0], [0], [1], [1]])

    def token_mean(output, mask):
        tokens = mask.sum()
        if len(mask) < 4 and not wrong:
            dist.all_reduce(tokens)
            tokens /= 2
        return (output.square() * mask).sum() / tokens

    assert_matches_one_process(network, DDP, all_rows(), mask, loss=token_mean)


@pair
def test_a_loss_that_is_already_global_is_averaged_again(wrong):
    """verl-project/verl-SpeCo#29"""

    def global_mean(output, _):
        total = output.square().sum()
        if len(output) < 4 and wrong:
            dist.all_reduce(total.data)
            return total / 4
        return total / len(output)

    assert_matches_one_process(network, DDP, all_rows(), loss=global_mean)


@pair
def test_a_shard_group_of_one_reduces_nothing(wrong):
    """verl-project/verl#7493"""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    assert_matches_one_process(
        network,
        lambda model: fully_shard(model, mesh=mesh["shard"] if wrong else mesh),
        all_rows(),
        data_group=dist.group.WORLD,
    )


@pair
def test_a_contiguous_copy_is_reduced_and_dropped(cluster, wrong):
    """NovaSky-AI/SkyRL#1886"""

    class EnterParallelRegion(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            gradient = gradient.T.contiguous().T
            dist.all_reduce(reduced := gradient.contiguous())
            return gradient if wrong else reduced

    def halve_the_last_layers_share(model):
        model[2].register_forward_pre_hook(lambda _, x: EnterParallelRegion.apply(*x))
        model[2].register_full_backward_hook(lambda _, inputs, __: (inputs[0] / 2,))
        return model

    assert_matches_one_process(network, halve_the_last_layers_share, all_rows())
