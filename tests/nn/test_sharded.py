"""FSDP2, tensor-parallel and DDP stages, on gloo, against one process."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

from rpcbackends import autograd, rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.nn import RemoteModule, RemoteStage, named_remote_parameters
from rpcbackends.optim import DistributedOptimizer
from rpctest import current_cluster, dist_init
from tests.autograd.support import call

pytestmark = pytest.mark.filterwarnings("ignore:.*returned a view tensor")
MEMBERS = ["worker1", "worker2"]


def with_members(count=2, **options):
    """Rank 0 runs the test, and is not in the process group of the others."""

    def decorate(test):
        @functools.wraps(test)
        def on_every_rank(*args, **kwargs):
            cluster = current_cluster()
            address = cluster.init_method + "-members"
            if cluster.rank:
                dist.init_process_group("gloo", address, None, count, cluster.rank - 1)
            cluster.barrier()
            if cluster.rank == 0:
                test(*args, **kwargs)
            cluster.barrier()

        return dist_init(world_size=count + 1, timeout=180, **options)(on_every_rank)

    return decorate


class Block(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.up, self.down = (
            nn.LayerNorm(4),
            nn.Linear(4, 8),
            nn.Linear(8, 4),
        )
        self.reentrant = reentrant
        self.double()

    def forward(self, x):
        if self.reentrant is None:
            return self.inner(x)
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)

    def inner(self, x):
        return self.down(self.up(self.norm(x)).tanh())


def flat_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def fsdp(block=None, mesh=None, reentrant=None):
    block, mesh = block or Block(reentrant), mesh or flat_mesh()
    fully_shard(block.up, mesh=mesh)
    return fully_shard(block, mesh=mesh)


def tensor_parallel(mesh=None, local_output=True):
    plan = {
        "up": ColwiseParallel(),
        "down": RowwiseParallel(use_local_output=local_output),
    }
    return parallelize_module(Block(), mesh or flat_mesh(), plan)


def both():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    return fsdp(tensor_parallel(mesh["tensor"]), mesh["data"])


class Replicated(nn.parallel.DistributedDataParallel):
    def __init__(self):
        super().__init__(Block())


STAGES = {
    "fsdp": fsdp,
    "fsdp with a checkpoint": functools.partial(fsdp, reentrant=False),
    "tensor parallel": tensor_parallel,
    "with a DTensor output": functools.partial(tensor_parallel, local_output=False),
    "ddp": Replicated,
}


def microbatches(step):
    generator = torch.Generator().manual_seed(step)
    return torch.rand(9, 4, generator=generator, dtype=torch.float64).split([5, 3, 1])


def check_training(make, members):
    first = nn.Linear(4, 4).double()
    local = nn.Sequential(copy.deepcopy(first), Block())
    spread = nn.Sequential(first, RemoteStage(members, make))
    spread[1](microbatches(0)[0])  # leaves FSDP's root gathered
    alone = torch.optim.Adam(local.parameters(), lr=0.05, eps=1e-3)
    named = named_remote_parameters(spread)
    optimizer = DistributedOptimizer(torch.optim.Adam, named, lr=0.05, eps=1e-3)
    for step in range(3):
        alone.zero_grad()
        sum(local(x).square().sum() for x in microbatches(step)).backward()
        expected_norm = nn.utils.clip_grad_norm_(local.parameters(), 0.5)
        alone.step()
        with autograd.context() as context_id:
            futures = [spread[1].forward_async(first(x)) for x in microbatches(step)]
            loss = sum(future.wait().square().sum() for future in futures)
            autograd.backward(context_id, [loss])
            norm = optimizer.clip_grad_norm_(context_id, 0.5)
            optimizer.step(context_id)
        assert norm.item() == pytest.approx(expected_norm.item(), rel=1e-6)
        optimizer.load_state_dict(optimizer.state_dict())
    state = spread.state_dict()
    weights = {name.replace("module.", ""): value for name, value in state.items()}
    torch.testing.assert_close(weights, local.state_dict())
    local.load_state_dict({name: 2 * value for name, value in weights.items()})
    spread.load_state_dict({name: 2 * value for name, value in state.items()})
    with torch.no_grad():
        x = microbatches(0)[0]
        torch.testing.assert_close(spread(x), local(x))


@with_members()
def test_a_stage_trains_to_the_weights_of_one_process():
    for name, make in STAGES.items():
        try:
            check_training(make, MEMBERS)
        except Exception as error:
            error.add_note(f"The stage is: {name}")
            raise


@with_members(4)
def test_so_does_one_that_is_sharded_both_ways():
    check_training(both, ["worker3", "worker1", "worker4", "worker2"])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@with_members()
def test_fsdp_takes_a_reentrant_checkpoint_for_one_microbatch_in_a_pass():
    stage, local = RemoteStage(MEMBERS, fsdp, kwargs={"reentrant": True}), Block()
    optimizer = DistributedOptimizer(torch.optim.SGD, stage.remote_parameters(), lr=1)
    x = microbatches(0)[0].requires_grad_()
    local(x).sum().backward()
    torch.optim.SGD(local.parameters(), lr=1).step()
    with autograd.context() as context_id:
        autograd.backward(context_id, [stage(x).sum()])
        optimizer.step(context_id)
        torch.testing.assert_close(stage.state_dict(), local.state_dict())
        with pytest.raises(RuntimeError, match="FSDP left gradients unreduced"):
            autograd.backward(context_id, [stage(x).sum() + stage(x).sum()])


def whole_gradients(context_id, module):
    gradients = autograd.get_gradients(context_id)
    parameters = list(module.local_value().parameters())
    assert all(parameter.grad is None for parameter in parameters)
    found = [gradients[parameter] for parameter in parameters]
    return [g.full_tensor() if hasattr(g, "full_tensor") else g for g in found]


@with_members()
def test_members_that_are_separate_remote_modules_keep_their_order_too():
    local = Block()
    sum(local(x).square().sum() for x in microbatches(0)).backward()
    for make in fsdp, tensor_parallel:
        members = [RemoteModule(name, make) for name in MEMBERS]
        with autograd.context() as context_id:
            futures = [m.forward_async(x) for m in members for x in microbatches(0)]
            outputs = [future.wait() for future in futures]
            autograd.backward(context_id, [y.square().sum() for y in outputs])
            asked = [
                rpc.rpc_async(m.on, whole_gradients, (context_id, m.get_module_rref()))
                for m in members
            ]
            found = [future.wait() for future in asked][0]
        torch.testing.assert_close(outputs, [local(x) for x in microbatches(0)] * 2)
        torch.testing.assert_close(found, [p.grad for p in local.parameters()])


@with_members()
def test_contexts_and_plain_calls_of_many_threads_take_turns():
    local, stage = Block(), RemoteStage(MEMBERS, fsdp)

    def check(step):
        x = microbatches(step)[0].requires_grad_()
        if step % 3 == 0:
            with torch.no_grad():
                return torch.testing.assert_close(stage(x), local(x))
        with autograd.context() as context_id:
            autograd.backward(context_id, [stage(x).square().sum()])
            found = autograd.get_gradients(context_id)[x]
        expected = torch.autograd.grad(local(x).square().sum(), x)[0]
        torch.testing.assert_close(found, expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(12)))


@with_members(rpc_options={"num_worker_threads": 2, "max_worker_threads": 4})
def test_a_long_queue_needs_no_threads_and_a_stuck_one_times_out():
    stage, x = RemoteStage(MEMBERS, tensor_parallel), microbatches(0)[0]
    with autograd.context() as context_id, ThreadPoolExecutor() as pool:
        outputs = torch.futures.wait_all([stage.forward_async(x) for _ in range(20)])
        torch.testing.assert_close(outputs, [Block()(x)] * 20)
        options = current_agent().options
        usual, options.rpc_timeout = options.rpc_timeout, 0.2
        with pytest.raises(RpcTimeoutError, match="waiting for another context to end"):
            pool.submit(stage, x).result()
        options.rpc_timeout = usual
        autograd.backward(context_id, [outputs[0].sum()])
    torch.testing.assert_close(stage(x), outputs[0])


def shard_of_squares():
    whole = distribute_tensor(torch.arange(4.0), flat_mesh(), [Shard(0)])
    return whole.requires_grad_()


def local_gradient(context_id, weight):
    return autograd.get_gradients(context_id)[weight.local_value()].to_local().tolist()


@with_members()
def test_a_dtensor_keeps_its_gradient_but_cannot_communicate_away_from_home():
    weights = [rpc.remote(name, shard_of_squares) for name in MEMBERS]
    with autograd.context() as context_id:
        shards = [weight.remote().square().to_here() for weight in weights]
        autograd.backward(context_id, [shard.to_local().sum() for shard in shards])
        found = [call(w.owner(), local_gradient, context_id, w) for w in weights]
    assert found == [[0, 2], [4, 6]]
    with pytest.raises(RuntimeError, match="one worker's shard.*Send its full_tensor"):
        call(2, lambda shard: shard.full_tensor(), shards[0].detach())


class Misbehaving(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.block = make()

    def forward(self, x, after):
        return after(self.block(x))


def unseeded():
    block = tensor_parallel()
    nn.init.constant_(block.norm.weight, dist.get_rank())
    return block


def partly_sharded():
    block = Block()
    fully_shard(block.up, mesh=flat_mesh())
    return block


@with_members()
def test_what_would_differ_from_one_process_is_refused():
    for members, make, message in [
        (MEMBERS, Block, "is a plain one"),
        (MEMBERS, unseeded, "norm.weight is not sharded, yet differs"),
        (MEMBERS, partly_sharded, "norm.weight is not averaged"),
        (["worker1"], fsdp, r"also spread over ranks \[1\]"),
        (["worker1", "rank:1"], fsdp, "only once"),
    ]:
        with pytest.raises(ValueError, match=message):
            RemoteStage(members, make)
    x = microbatches(0)[0].requires_grad_()
    split = RemoteStage(MEMBERS, Misbehaving, (fsdp,))
    with pytest.raises(ValueError, match="Compute a loss outside the stage"):
        split(x, torch.sum)
    with pytest.raises(ValueError, match="batch in dimension 0 of every tensor"):
        split(x, torch.ones(4, 4))
    with pytest.raises(ZeroDivisionError):
        split(x, lambda y: 1 / 0)
    with pytest.raises(TypeError, match="cannot be copied or sent"):
        copy.deepcopy(split)
    with autograd.context() as context_id:
        y = checkpoint(lambda y: split(y, torch.sin).sin(), x, use_reentrant=False)
        with pytest.raises(RuntimeError, match="Put the checkpoint inside the module"):
            autograd.backward(context_id, [y.sum()])
    whole = RemoteStage(MEMBERS, Misbehaving, (tensor_parallel,))
    with pytest.raises(RuntimeError, match="returned different outputs"):
        whole(x, lambda y: y + dist.get_rank())


def fail_or_wait(y):
    if dist.get_rank() == 0:
        raise KeyError("only here")
    current_cluster().wait("go on")


@with_members()
def test_an_error_on_one_member_is_raised_though_the_others_are_stuck(cluster):
    stage = RemoteStage(MEMBERS, Misbehaving, (tensor_parallel,))
    with pytest.raises(KeyError, match="only here"):
        stage(microbatches(0)[0], fail_or_wait)
    with pytest.raises(RuntimeError, match="cannot be used any more.*only here"):
        stage.state_dict()
    cluster.post("go on")
