"""Programs that use torch's names as TorchRL, PyTorch Geometric and TorchOpt do.

`install` cannot be undone, so they run outside pytest: one process imports this file
and, on request, forks two workers for a program.
"""

import atexit
import copyreg
import faulthandler
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.autograd import profiler_legacy
from torch.distributed import autograd, rpc
from torch.distributed.rpc import RRef, rpc_sync  # bound before install
from torch.utils.data import DataLoader, IterableDataset

import rpcbackends.rpc as native
from rpcbackends import compat
from rpcbackends._runtime.current import current_agent
from rpcbackends.errors import RpcTimeoutError, WorkerLostError

PROGRAMS = {}


def on_every_worker(program):
    PROGRAMS[program.__name__] = program
    return program


def on_worker0(program):
    def whole(rank, address):
        join(rank, address)
        if rank == 0:
            program()
        rpc.shutdown(graceful=True, timeout=0)

    PROGRAMS[program.__name__] = whole
    return program


def join(rank, address, **options):
    options = rpc.TensorPipeRpcBackendOptions(init_method=address, **options)
    rpc.init_rpc(f"worker{rank}", rpc.BackendType.TENSORPIPE, rank, 2, options)


def own_name():
    return rpc.get_worker_info().name


def echo(value):
    return value


def fail():
    raise KeyError("absent")


@on_worker0
def names_imported_earlier_and_keywords():
    assert rpc_sync(to="worker1", func=own_name) == "worker1"
    assert rpc.get_worker_info(worker_name="worker1") == rpc.WorkerInfo("worker1", 1)
    assert rpc.is_available() and autograd.is_available()
    assert RRef[int].__origin__ is rpc.RRef
    assert rpc.api.UNSET_RPC_TIMEOUT == -1 and rpc.get_rpc_timeout() == 60
    assert torch._C._distributed_rpc._is_current_rpc_agent_set()
    infos = rpc._get_current_rpc_agent().get_worker_infos()
    assert [info.id for info in infos] == [0, 1]
    for rref in RRef(1), rpc.remote(1, own_name), rpc_sync(1, RRef, (2,)):
        assert isinstance(rref, torch._C._distributed_rpc.PyRRef)
        assert isinstance(rref, RRef)
    with pytest.raises(RuntimeError, match="before init_rpc"):
        compat.install()


@on_every_worker
def serving_during_interpreter_exit(rank, address):
    join(rank, address)
    atexit.register(rpc.shutdown, graceful=True)
    if rank == 0:
        assert rpc_sync("worker1", wait_for_the_main_thread_to_end)
        futures = [rpc.rpc_async("worker1", echo, (n,)) for n in range(50)]
        assert torch.futures.wait_all(futures) == list(range(50))


def wait_for_the_main_thread_to_end():
    threading.main_thread().join()
    return True


@on_worker0
def collect_all_raises_early_with_the_error_type():
    never = torch.futures.Future()
    with pytest.raises(KeyError, match="absent"):
        torch.futures.collect_all([never, rpc.rpc_async("worker1", fail)]).wait()
    local = torch.futures.Future()
    both = torch.futures.collect_all([local, rpc.rpc_async("worker1", echo, (2,))])
    total = both.then(lambda done: sum(future.wait() for future in done.wait()))
    local.set_result(1)
    assert total.wait() == 3
    assert torch.jit.wait(rpc.rpc_async("worker1", own_name)) == "worker1"


class AsksWorker1(IterableDataset):
    def __init__(self, address):
        self.address = address

    def __iter__(self):
        join(0, self.address)
        yield rpc_sync("worker1", own_name)
        rpc.shutdown()


@on_every_worker
def init_rpc_in_a_forked_loader_worker(rank, address):
    if rank == 1:
        join(rank, address)
        rpc.shutdown()
        return
    data = AsksWorker1(address)
    loader = DataLoader(data, None, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == ["worker1"]


class ByLength(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return len, (self.tolist(),)


def are_one(first, second):
    return first is second


@on_worker0
def own_pickling_and_aliasing():
    assert rpc_sync("worker1", echo, (torch.ones(3).as_subclass(ByLength),)) == 3
    tensor = torch.ones(2)
    assert rpc_sync("worker1", are_one, (tensor, tensor))


@on_worker0
def parameter_argument_stays_in_the_graph():
    weight = torch.nn.Parameter(torch.ones(2))
    with autograd.context() as context_id:
        loss = rpc_sync("worker1", torch.mul, (weight, 3)).sum()
        autograd.backward(context_id=context_id, roots=[loss])
        assert autograd.get_gradients(context_id)[weight].tolist() == [3, 3]
        assert isinstance(autograd._current_context(), autograd.DistAutogradContext)


def receive_over_gloo():
    tensor = torch.zeros(2)
    dist.recv(tensor, 0)
    return tensor.tolist()


@on_every_worker
def own_process_group_on_the_same_port(rank, address):
    # Served here first, or torch would listen on every interface.
    port = int(address.rpartition(":")[2])
    store = None
    if rank == 0:
        fd = socket.create_server(("127.0.0.1", port)).detach()
        options = {"multi_tenant": True, "master_listen_fd": fd, "use_libuv": False}
        store = dist.TCPStore("127.0.0.1", port, None, True, **options)
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    join(rank, address)
    if rank == 0:
        future = rpc.rpc_async("worker1", receive_over_gloo)
        dist.send(torch.ones(2), 1)
        assert future.wait() == [1, 1]
    rpc.shutdown()
    dist.barrier()
    dist.destroy_process_group()
    del store


@on_worker0
def callback_has_the_grad_mode_that_attached_it():
    for mode in False, True:
        with torch.set_grad_enabled(mode):
            future = rpc.rpc_async("worker1", own_name)
            seen = future.then(lambda _: torch.is_grad_enabled())
        assert seen.wait() is mode


@on_every_worker
def options_reach_the_runtime(rank, address):
    os.environ["TP_SOCKET_IFNAME"] = "absent0"
    with pytest.raises((ValueError, RuntimeError), match="absent0"):
        rpc.init_rpc("alone", None, 0, 1, lone_options(rank))
    del os.environ["TP_SOCKET_IFNAME"]
    join(
        rank,
        address,
        num_worker_threads=3,
        rpc_timeout=200,
        devices=[],
        _transports=["ibv", "uv"],
        _channels=["mpt_uv", "basic"],
    )
    options = current_agent().options
    assert (options.num_worker_threads, options.rpc_timeout) == (3, 200)
    assert options.if_unprotected == "refuse"
    rpc.shutdown()


def lone_options(rank):
    return rpc.TensorPipeRpcBackendOptions(
        init_method=Path(f"{rank}").absolute().as_uri()
    )


def device_of(tensor):
    return tensor.device.type


@on_every_worker
def device_maps(rank, address):
    options = lone_options(rank)
    options.set_device_map("peer", {0: 1})
    options.set_device_map("peer", {"cuda:1": 0, 0: 1})
    assert len(options.device_maps["peer"]) == 2
    for clash in {0: 2}, {2: 1}:
        with pytest.raises(ValueError, match="1-to-1"):
            options.set_device_map("peer", clash)
    with pytest.raises(ValueError, match="CUDA"):
        options.set_devices(["cpu"])
    options.set_device_map("peer", {99: 99})
    with pytest.raises(ValueError, match="invalid source devices"):
        rpc.init_rpc("alone", None, 0, 1, options)
    join(rank, address, device_maps={"worker1": {"cpu": "meta"}})
    if rank == 0:
        assert rpc_sync("worker1", device_of, (torch.ones(2),)) == "meta"
        assert rpc_sync("worker0", device_of, (torch.ones(2),)) == "cpu"
    rpc.shutdown()


@on_every_worker
def gathers_in_a_dynamic_group(rank, address):
    gather = rpc.api._require_initialized(rpc.api._all_gather)
    with pytest.raises(RuntimeError, match="RPC has not been initialized"):
        gather(None)
    options = native.RpcBackendOptions(init_method=address)
    rpc.init_rpc(f"worker{rank}", rank=rank, rpc_backend_options=options)
    while len(rpc._get_current_rpc_agent().get_worker_infos()) < 2:
        time.sleep(0.01)
    assert gather(rank * 10) == {"worker0": 0, "worker1": 10}
    rpc.api._barrier({})
    rpc.shutdown()


@on_every_worker
def gather_ends_with_its_timeout_or_a_death(rank, address):
    join(rank, address)
    if rank == 1:
        threading.Event().wait()
    with pytest.raises(RpcTimeoutError, match="worker1"):
        rpc.api._all_gather(None, timeout=0.1)
    rpc.rpc_async("worker1", os._exit, (0,))
    with pytest.raises(WorkerLostError, match="worker1"):
        rpc.api._barrier(["worker0", "worker1"])
    rpc.shutdown()


class Token:
    pass


def make_token():
    return Token()


def describe(value, rref):
    return value, rref.to_here()


@on_worker0
def custom_pickler_and_reducers():
    custom = rpc.internal._InternalRPCPickler()
    custom._dispatch_table[torch.Tensor] = lambda tensor: (list, (tensor.tolist(),))
    arguments = torch.ones(1), RRef("kept")
    with rpc.api._use_rpc_pickler(custom):
        assert rpc_sync("worker1", describe, arguments) == ([1], "kept")
    assert torch.is_tensor(rpc_sync("worker1", describe, arguments)[0])
    rpc_sync("worker1", register_token_reducer)
    assert rpc_sync("worker1", make_token) == "reduced"


def register_token_reducer():
    pickler = rpc.internal._internal_rpc_pickler
    pickler._register_reducer(Token, lambda token: (str, ("reduced",)))
    assert Token not in copyreg.dispatch_table


@on_worker0
def profile_shows_a_failed_call_and_stops():
    with profiler_legacy.profile() as profile, pytest.raises(KeyError):
        rpc_sync("worker1", fail)
    names = [event.name for event in profile.function_events]
    assert names == ["rpc_sync#fail(worker0 -> worker1)"]
    assert not rpc_sync("worker1", lambda: torch.autograd._profiler_enabled())


class Doubling(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 2 * x


@on_worker0
def gradients_pass_through_a_scripted_remote_module():
    from torch.distributed.nn.api.remote_module import _RemoteModule

    remote = _RemoteModule("worker1", Doubling, _module_interface_cls=Doubling)
    scripted, x = torch.jit.script(remote), torch.ones(2, requires_grad=True)
    with autograd.context() as context_id:
        loss = (scripted(x) + scripted.forward_async(x).wait()).sum()
        autograd.backward(context_id, [loss])
        assert autograd.get_gradients(context_id)[x].tolist() == [4, 4]


def serve_requests():
    """Read program names. Answer each with the exit statuses of its two workers."""
    compat.install()
    for line in sys.stdin:
        name, folder = line.rstrip("\n").split(" ", 1)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        workers = set()
        for rank in range(2):
            if (pid := os.fork()) == 0:
                return be_worker(name, rank, address, folder)  # and exit as scripts do
            workers.add(pid)
        statuses = []
        while workers:
            pid, status = os.wait()
            workers.remove(pid)
            statuses.append(os.waitstatus_to_exitcode(status))
            if status:
                for other in workers:
                    os.kill(other, signal.SIGKILL)
        print(*statuses, flush=True)


def be_worker(name, rank, address, folder):
    os.chdir(folder)
    with open("output", "a") as output:
        for stream in 1, 2:
            os.dup2(output.fileno(), stream)
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(240)
    try:
        PROGRAMS[name](rank, address)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    serve_requests()
