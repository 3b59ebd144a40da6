import pytest
import torch

from rpcbackends import autograd, rpc
from rpcbackends.errors import WorkerLostError
from rpcbackends.nn import RemoteModule
from rpcbackends.optim import DistributedOptimizer
from rpctest import dist_init
from tests.autograd.support import call


@dist_init(world_size=2, setup_rpc=False, clean_shutdown=False)
def test_a_module_and_an_optimizer_do_not_reach_their_workers_successor(cluster):
    address = cluster.init_method
    cluster.init_rpc(world_size=None, init_method=address)
    cluster.barrier()
    if cluster.rank == 1:
        cluster.wait("made")
        rpc.shutdown(graceful=False)
        cluster.init_rpc(world_size=None, init_method=address)
        cluster.post("restarted")
        return cluster.barrier()
    module = RemoteModule("worker1", torch.nn.Linear, (1, 1))
    parameters = module.remote_parameters()
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=1)
    cluster.post("made")
    cluster.wait("restarted")
    successors = call(1, rpc.RRef, torch.ones(1, requires_grad=True))
    with autograd.context() as context_id:
        for attempt in (
            lambda: module(torch.ones(1)),
            lambda: module.forward_async(torch.ones(1)).wait(),
            module.state_dict,
            lambda: optimizer.step(context_id),
            lambda: DistributedOptimizer(torch.optim.SGD, [*parameters, successors]),
        ):
            with pytest.raises(WorkerLostError, match="worker1"):
                attempt()
    cluster.barrier()
