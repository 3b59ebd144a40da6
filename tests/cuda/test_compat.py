import sys

from tests.compat.conftest import execute
from tests.cuda.support import needs_gpu

pytestmark = needs_gpu

PROGRAM = """
import sys, torch, rpcbackends.compat

rpcbackends.compat.install()

from torch.autograd import profiler_legacy
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule

def square(x):
    assert x.is_cuda
    return x @ x

def work(rank):
    options = rpc.TensorPipeRpcBackendOptions(init_method=sys.argv[1])
    options.set_device_map(f"worker{1 - rank}", {0: 0})
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        x = torch.randn(256, 256, device="cuda")
        with profiler_legacy.profile(use_cuda=True) as profile:
            torch.testing.assert_close(rpc.rpc_sync(1, square, (x,)), x @ x)
        remote = [e for e in profile.function_events if e.is_remote]
        assert any("aten::mm" in e.name and e.device_time_total for e in remote)
        layer = RemoteModule("worker1/cuda:0", torch.nn.Linear, args=(256, 2))
        assert layer.forward(x.cpu()).is_cuda
        print("done")
    rpc.shutdown()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""


def test_a_program_for_torchs_rpc_maps_and_profiles_devices(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    assert "done" in execute(sys.executable, program, f"file://{tmp_path}/store").stdout
