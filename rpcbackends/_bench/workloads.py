"""What is measured. Each workload runs unchanged on torch's runtime and on ours.

A workload is a context manager. It checks that its operation gives the right
result, then yields that operation to be timed.
"""

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

PEER = "callee"
HELPERS = PEER, "second", "third"
CALLS_IN_FLIGHT = 2000
_KIB, _MIB = 1 << 10, 1 << 20

Operation = Callable[[], Any]


class Runtime(NamedTuple):
    rpc: ModuleType
    autograd: ModuleType
    optim: ModuleType


WORKLOADS: dict[str, Callable[[Runtime], contextlib.AbstractContextManager[Operation]]]
WORKLOADS = {}
SIZES: dict[str, int] = {}  # how many workers each needs


def workload(
    name: str, size: int = 2
) -> Callable[[Callable[[Runtime], Iterator[Operation]]], None]:
    def register(generator: Callable[[Runtime], Iterator[Operation]]) -> None:
        WORKLOADS[name] = contextlib.contextmanager(generator)
        SIZES[name] = size

    return register


def nothing() -> None:
    return None


def echo(value: Any) -> Any:
    return value


def checked(operation: Operation, expected: Any) -> Iterator[Operation]:
    require(operation(), expected)
    yield operation
    require(operation(), expected)


def require(found: Any, expected: Any) -> None:
    is_dense = isinstance(expected, torch.Tensor) and not expected.is_sparse
    if is_dense and torch.equal(found, expected):
        return  # without the temporaries of a closer look, which would count as memory
    torch.testing.assert_close(found, expected)


def round_trip(runtime: Runtime, value: Any) -> Iterator[Operation]:
    yield from checked(lambda: runtime.rpc.rpc_sync(PEER, echo, (value,)), value)


def _empty_call(runtime: Runtime) -> Iterator[Operation]:
    return checked(lambda: runtime.rpc.rpc_sync(PEER, nothing), None)


def _tensor_of(nbytes: int) -> Callable[[Runtime], Iterator[Operation]]:
    return lambda runtime: round_trip(runtime, torch.rand(nbytes // 4))


workload("empty")(_empty_call)
workload("4KiB")(_tensor_of(4 * _KIB))
workload("1MiB")(_tensor_of(_MIB))
workload("64MiB")(_tensor_of(64 * _MIB))


@workload("2000-async")
def _pipelined(runtime: Runtime) -> Iterator[Operation]:
    numbers = list(range(CALLS_IN_FLIGHT))

    def operation() -> list[int]:
        futures = [runtime.rpc.rpc_async(PEER, echo, (number,)) for number in numbers]
        return [future.wait() for future in futures]

    yield from checked(operation, numbers)


@workload("remote-to-here")
def _remote(runtime: Runtime) -> Iterator[Operation]:
    value = torch.rand(4 * _KIB // 4)
    yield from checked(
        lambda: runtime.rpc.remote(PEER, echo, (value,)).to_here(), value
    )


def double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor * 2


@workload("backward")
def _backward(runtime: Runtime) -> Iterator[Operation]:
    x = torch.rand(4 * _KIB // 4, requires_grad=True)

    def operation() -> torch.Tensor:
        with runtime.autograd.context() as context:
            loss = runtime.rpc.rpc_sync(PEER, double, (x,)).sum()
            runtime.autograd.backward(context, [loss])
            return runtime.autograd.get_gradients(context)[x]

    yield from checked(operation, torch.full_like(x, 2))


@workload("200-tensors")
def _dictionary(runtime: Runtime) -> Iterator[Operation]:
    yield from round_trip(runtime, _many_tensors())


def _many_tensors() -> dict[str, torch.Tensor]:
    return {f"t{i}": torch.rand(64) for i in range(200)}


def make_stage(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))


def run_stage(stage: Any, x: torch.Tensor) -> torch.Tensor:
    return stage.local_value()(x)


def parameters_of(stage: Any) -> list[Any]:
    return [type(stage)(p) for p in stage.local_value().parameters()]


def values_of(stage: Any) -> dict[str, torch.Tensor]:
    # torch links a Parameter into the graph only once it has been operated on.
    return {name: p.view_as(p) for name, p in stage.local_value().named_parameters()}


def train(
    runtime: Runtime,
    remote: list[Any],
    here: nn.Module,
    loss: Operation,
    alone: nn.Module,
    loss_alone: Operation,
    make_optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
) -> Iterator[Operation]:
    """Yield a training step, whose first losses are those of one process."""
    rpc = runtime.rpc
    rrefs = list(map(rpc.RRef, here.parameters()))
    for module in remote:
        rrefs += rpc.rpc_sync(module.owner(), parameters_of, (module,))
    optimizer = runtime.optim.DistributedOptimizer(make_optimizer, rrefs, lr=0.01)

    def step() -> torch.Tensor:
        with runtime.autograd.context() as context:
            value = loss()
            runtime.autograd.backward(context, [value])
            optimizer.step(context)
        return value.detach()

    local = make_optimizer(alone.parameters(), lr=0.01)
    for _ in range(3):
        local.zero_grad()
        (expected := loss_alone()).backward()
        local.step()
        require(step(), expected.detach())
    yield step


def _training(
    runtime: Runtime,
    first: nn.Module,
    rest: Callable[[Any, torch.Tensor], torch.Tensor],
) -> Iterator[Operation]:
    """Train `first`, which is here, and a stage on the peer, which `rest` applies."""
    stage, x = runtime.rpc.remote(PEER, make_stage, (1,)), torch.rand(64, 256)
    alone = nn.Sequential(copy.deepcopy(first), make_stage(1))

    def loss() -> torch.Tensor:
        return rest(stage, first(x)).square().mean()

    return train(runtime, [stage], first, loss, alone, lambda: alone(x).square().mean())


@workload("parameter-server")
def _parameter_server(runtime: Runtime) -> Iterator[Operation]:
    skeleton = make_stage(1)

    def apply_fetched(stage: Any, x: torch.Tensor) -> torch.Tensor:
        values = runtime.rpc.rpc_sync(PEER, values_of, (stage,))
        return torch.func.functional_call(skeleton, values, x)

    yield from _training(runtime, nn.Identity(), apply_fetched)


@workload("pipeline")
def _pipeline(runtime: Runtime) -> Iterator[Operation]:
    def apply_there(stage: Any, x: torch.Tensor) -> torch.Tensor:
        return runtime.rpc.rpc_sync(PEER, run_stage, (stage, x))

    yield from _training(runtime, make_stage(0), apply_there)


def _beside(
    runtime: Runtime, timed: Iterator[Operation], function: Any, *args: Any
) -> Iterator[Operation]:
    """Yield what is timed, while another thread keeps calling `function`."""
    stop, running = threading.Event(), threading.Event()
    errors: list[Exception] = []

    def load() -> None:
        try:
            while not stop.is_set():
                future = runtime.rpc.rpc_async(PEER, function, args)
                running.set()
                future.wait()
        except Exception as error:
            errors.append(error)
            running.set()

    thread = threading.Thread(target=load)
    thread.start()
    running.wait()
    try:
        yield from timed
    finally:
        stop.set()
        thread.join()
    if errors:
        raise errors[0]


@workload("empty-beside-bulk")
def _beside_bulk(runtime: Runtime) -> Iterator[Operation]:
    yield from _beside(runtime, _empty_call(runtime), echo, torch.rand(64 * _MIB // 4))


def compute_in_python(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        sum(range(100))


@workload("empty-beside-python")
def _beside_python(runtime: Runtime) -> Iterator[Operation]:
    yield from _beside(runtime, _empty_call(runtime), compute_in_python, 0.2)


@workload("1KiB-beside-python")
def _small_beside_python(runtime: Runtime) -> Iterator[Operation]:
    timed = round_trip(runtime, torch.rand(_KIB // 4))
    yield from _beside(runtime, timed, compute_in_python, 0.2)


@workload("200-tensors-beside-python")
def _many_beside_python(runtime: Runtime) -> Iterator[Operation]:
    timed = round_trip(runtime, _many_tensors())
    yield from _beside(runtime, timed, compute_in_python, 0.2)
