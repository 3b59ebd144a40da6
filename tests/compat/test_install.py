import sys

import pytest

from tests.compat.conftest import execute

HIDE = """
import importlib.machinery, sys, types

GONE = (
    "torch.distributed.rpc",
    "torch.distributed.autograd",
    "torch.distributed.optim.optimizer",
    "torch.distributed.nn.api",
    "torch._C._distributed_rpc",
    "torch._C._distributed_autograd",
)

def is_gone(name):
    return any(f"{name}.".startswith(f"{gone}.") for gone in GONE)

class Hider:
    def find_spec(self, name, path, target=None):
        if is_gone(name):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

# Today's torch cannot be imported without asking whether RPC is available.
class Unavailable:
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if is_gone(name) else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.is_available = lambda: False

sys.meta_path.insert(0, Unavailable())
import torch, torch.distributed.nn

del torch._C._rpc_init, torch._C._dist_autograd_init
sys.meta_path[0] = Hider()
for name in sorted(filter(is_gone, sys.modules), reverse=True):
    parent, _, child = name.rpartition(".")
    vars(sys.modules[parent]).pop(child, None)
    del sys.modules[name]
try:
    import torch.distributed.rpc
except ImportError:
    print("hidden")
"""

TRAIN = """
import pathlib, torch
import rpcbackends.compat

rpcbackends.compat.install()

import torch.distributed.autograd as dist_autograd
from torch._C._distributed_rpc import PyRRef
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer
from torch.distributed.rpc.api import _all_gather

@torch.jit.script
def double(x: torch.Tensor, factors: list[int]) -> torch.Tensor:
    return torch.jit.wait(torch.jit.fork(torch.mul, x, factors[0]))

store = pathlib.Path("store").absolute().as_uri()
options = rpc.TensorPipeRpcBackendOptions(init_method=store)
rpc.init_rpc("solo", rank=0, world_size=1, rpc_backend_options=options)
module = RemoteModule("solo/cpu", torch.nn.Linear, (1, 1, False))
(weight,) = module.remote_parameters()
before = weight.to_here().item()
optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=1)
with dist_autograd.context() as context_id:
    dist_autograd.backward(context_id, [double(module(torch.ones(1)), [2]).sum()])
    optimizer.step(context_id)
print(round(before - weight.to_here().item()), isinstance(weight, PyRRef))
print(_all_gather(1), rpcbackends.rpc.is_initialized())
rpc.shutdown()
"""
TRAINED = "2 True\n{'solo': 1} True\n"
IMPORT_FIRST = """
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer
"""


@pytest.mark.parametrize(
    ("prelude", "output"),
    [(HIDE, f"hidden\n{TRAINED}"), (IMPORT_FIRST, TRAINED)],
    ids=["torch without RPC", "everything imported first"],
)
def test_training_step(script, prelude, output):
    assert execute(sys.executable, script(prelude + TRAIN)).stdout == output


def test_install_checks_the_backend_and_leaves_a_process_fit_to_fork(script):
    source = """
        import os, pytest, torch
        from rpcbackends.compat import install

        def resources():
            return [len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")]

        original = id(torch.distributed.rpc.init_rpc)
        with pytest.raises(ValueError, match="unknown backend 'tensorpipe'.*grpc"):
            install(backend="tensorpipe")
        assert id(torch.distributed.rpc.init_rpc) == original
        before = resources()
        install(backend="grpc")
        install()
        assert resources() == before
        assert id(torch.distributed.rpc.init_rpc) != original
    """
    assert execute(sys.executable, script(source)).stderr == ""
