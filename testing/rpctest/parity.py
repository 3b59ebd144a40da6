"""Asserts that a model trains across the ranks as it does in one process.

Every rank trains a plain copy on the whole batch, beside its part of the parallel one.
A rank compares what it holds, and all ranks then share their verdicts, so they fail
together and none is left waiting in a collective.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

Loss = Callable[[Any, Any], torch.Tensor]
NewOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
# How early in the comparison it is, and what to say.
_Difference = tuple[int, str]

# A sum in another order differs by more than `assert_close` allows by default.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2}
_COARSEST_TOLERANCE = 5e-2


def _mean_square(output: torch.Tensor, target: torch.Tensor | None) -> torch.Tensor:
    return (output if target is None else output - target).square().mean()


def _sgd(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.1)


def assert_matches_one_process(
    build: Callable[[], nn.Module],
    parallelize: Callable[[nn.Module], Any],
    inputs: Any,
    target: Any = None,
    *,
    loss: Loss = _mean_square,
    optimizer: NewOptimizer = _sgd,
    before_step: Callable[[nn.Module], object] = lambda model: None,
    steps: int = 2,
    data_group: dist.ProcessGroup | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Train `parallelize(build())` and `build()`, and fail at the first difference.

    Every rank calls it, with the same batch. It compares the first weights, and then,
    for each step, the loss, the gradients and the new weights. A failure names the
    first layer whose output differs, or else the last parameter whose gradient does.

    Args:
        build: Makes the plain model. It runs under one seed on all ranks. Leave out
            dropout, and under data parallelism leave out batch norm too.
        parallelize: Takes the model, and returns it under DDP, `fully_shard` or tensor
            parallelism, or returns a schedule of `torch.distributed.pipelining` that
            has the same loss.
        inputs: The whole batch: a tensor, or a tuple or dict of the model's arguments.
        target: The second argument of `loss`.
        loss: Gives the mean over a batch, from the model's output and the target. The
            default is the mean squared error.
        optimizer: Makes an optimizer from parameters. The default is SGD at 0.1.
        before_step: Runs on each model after its backward, as to clip gradients.
        steps: How many optimizer steps to take.
        data_group: The ranks among which the batch's rows are split evenly. By
            default, those that DDP or `fully_shard` spans.
        rtol: The error allowed, relative to a tensor's largest value. The default is
            1e-4 in float32, 0.01 if a layer runs in float16, and 0.05 in bfloat16.
        atol: The error allowed besides: by default a hundredth of `rtol`.
    """
    __tracebackhide__ = True
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    _check_same_batch((inputs, target))
    single, parallel = _Side(_seeded(build)), _Side(_seeded(build))
    parallel.parallelize(parallelize)
    rows = _rows_of((inputs, target), *parallel.data_share(data_group))
    comparison = _Comparison(single, parallel, rows, rtol, atol)
    comparison.parameters("before the first step", "the weight", lambda p: p)
    optimizers = [optimizer(list(s.parameters().values())) for s in (single, parallel)]
    for step in range(1, steps + 1):
        expected = single.run(inputs, target, loss)
        own = pytree.tree_map_only(torch.Tensor, rows, (inputs, target))
        actual = parallel.run(own[0], own[1], loss)
        comparison.losses(f"in step {step}", actual, expected)
        for module in (*single.modules, *parallel.modules):
            before_step(module)
        comparison.parameters(f"in step {step}", "the gradient", lambda p: p.grad)
        for each in optimizers:
            each.step()
            each.zero_grad()
        comparison.parameters(f"after step {step}", "the weight", lambda p: p)


class _Side:
    """The plain model, or this rank's part of the parallel one."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [model]
        self.outputs: dict[str, list[Any]] = defaultdict(list)  # in the order of ending
        self.dtypes: set[torch.dtype] = set()  # of those outputs
        self._runner: Any = model
        self._stages: list[Any] = []
        self._names = {module: name for name, module in model.named_modules()}

    def parallelize(self, parallelize: Callable[[nn.Module], Any]) -> None:
        self._runner = runner = parallelize(self.modules[0])
        if isinstance(runner, nn.Module):
            self.modules = [runner]
        elif hasattr(runner, "_stages") or hasattr(runner, "_stage"):
            self._stages = getattr(runner, "_stages", None) or [runner._stage]
            self.modules = [stage.submod for stage in self._stages]
        else:
            raise TypeError(
                "parallelize must return a module or a pipeline schedule, "
                f"not {runner!r}"
            )

    def layers(self) -> Iterator[tuple[str, nn.Module]]:
        """Name layers as the plain model does, whatever has been wrapped round them."""
        for root in self.modules:
            while isinstance(root, DistributedDataParallel):
                root = root.module
            for name, module in getattr(root, "_orig_mod", root).named_modules():
                yield self._names.get(module, name), module

    def parameters(self) -> dict[str, nn.Parameter]:
        """A parameter that layers share has the first of its names."""
        names: dict[nn.Parameter, str] = {}
        for prefix, layer in self.layers():
            for name, parameter in layer.named_parameters(prefix, recurse=False):
                names.setdefault(parameter, name)
        return {name: parameter for parameter, name in names.items()}

    def data_share(self, group: dist.ProcessGroup | None) -> tuple[int, int]:
        """Return which share of the batch this rank takes, and of how many."""
        groups = [group] if group else self._data_groups()
        index, count = 0, 1
        for each in groups:
            index, count = index * each.size() + each.rank(), count * each.size()
        return index, count

    def _data_groups(self) -> list[dist.ProcessGroup]:
        for module in (module for root in self.modules for module in root.modules()):
            if isinstance(module, DistributedDataParallel):
                return [module.process_group]
            state = getattr(module, "_get_fsdp_state", lambda: None)()
            if layer := getattr(state, "_fsdp_param_group", None):
                names = "replicate_process_group", "shard_process_group"
                return [g for n in names if (g := getattr(layer.mesh_info, n, None))]
        return []

    def run(self, inputs: Any, target: Any, loss: Loss) -> float | None:
        """Run forward and backward, and return the loss if it is on this rank."""
        kwargs = inputs if isinstance(inputs, dict) else {}
        args = () if kwargs else inputs if isinstance(inputs, tuple) else (inputs,)
        with self._recording_outputs():
            if not self._stages:
                value = loss(self._runner(*args, **kwargs), target)
                value.backward()
                return _whole(value).item()
            losses: list[torch.Tensor] = []
            if not any(stage.is_first for stage in self._stages):
                args, kwargs = (), {}
            if any(stage.is_last for stage in self._stages):
                kwargs = {**kwargs, "target": target, "losses": losses}
            self._runner.step(*args, **kwargs)
        return sum(_whole(x).item() for x in losses) / len(losses) if losses else None

    @contextlib.contextmanager
    def _recording_outputs(self) -> Iterator[None]:
        def record(name: str, _: object, __: object, output: object) -> None:
            if isinstance(output, torch.Tensor) and not output.is_meta:
                self.outputs[name].append(output.detach().clone())
                if output.is_floating_point():
                    self.dtypes.add(output.dtype)

        self.outputs.clear()
        with contextlib.ExitStack() as hooks:
            for name, layer in self.layers():
                if layer in self._names and not hasattr(self._runner, "_orig_mod"):
                    hook = layer.register_forward_hook(functools.partial(record, name))
                    hooks.enter_context(hook)
            yield


class _Comparison:
    """Every rank calls each method, which raises on all of them or on none."""

    def __init__(
        self,
        single: _Side,
        parallel: _Side,
        rows: Callable[[torch.Tensor], torch.Tensor],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self._single = single
        self._parallel = parallel
        self._rows = rows
        self._rtol = rtol
        self._atol = atol

    def parameters(
        self, when: str, what: str, value_of: Callable[[nn.Parameter], Any]
    ) -> None:
        __tracebackhide__ = True
        own = self._parallel.parameters()
        expected = {
            name: parameter
            for prefix, layer in self._single.layers()
            for name, parameter in layer.named_parameters(prefix, recurse=False)
        }
        held = set().union(*_from_all_ranks(set(own)))
        if odd := (held - expected.keys()) | (self._single.parameters().keys() - held):
            raise AssertionError(
                f"only one of the plain and the parallel model has the parameter "
                f"{min(odd)}: parallelize must keep the model's layers, or their names"
            )
        # A wrong gradient spoils those of the layers before it, so start from the last.
        order = list(expected)[:: -1 if what == "the gradient" else 1]
        differences = [
            (order.index(name), f"{what} of {name} {how}")
            for name, parameter in own.items()
            if (how := self._how(_whole(value_of(parameter)), value_of(expected[name])))
        ]
        _fail_at_the_first(when, differences)

    def losses(self, when: str, own: float | None, expected: float | None) -> None:
        __tracebackhide__ = True
        found = [loss for loss in _from_all_ranks(own) if loss is not None]
        if not found:
            raise ValueError("the schedule gave no loss: make it with loss_fn")
        dtype = next(iter(self._single.parameters().values())).dtype
        losses = torch.tensor([sum(found) / len(found), expected], dtype=dtype)
        how = self._how(*losses)
        if any(_from_all_ranks(bool(how))):
            # Only now, as a layer's output may rightly be a partial sum.
            _fail_at_the_first(when, self._outputs(), f"\nThe loss {how}.")
            raise AssertionError(
                f"{when}, the loss {how}\nNo layer's output was seen to differ. A mean "
                "of the ranks' means is wrong if they have unequal numbers of tokens."
            )

    def _outputs(self) -> list[_Difference]:
        order, differences = list(self._single.outputs), []
        for name, pieces in self._parallel.outputs.items():
            wholes, expected = list(map(_whole, pieces)), self._single.outputs.get(name)
            if not expected or len(expected) > 1 or not expected[0].dim():
                continue
            # A pipeline runs microbatches, and may first run one to learn its shapes.
            wanted = self._rows(expected[0])
            if any(whole.shape[1:] != wanted.shape[1:] for whole in wholes):
                continue
            actual = torch.cat(wholes)[-len(wanted) :]
            if actual.shape == wanted.shape and (how := self._how(actual, wanted)):
                layer = f"the layer {name}" if name else "the model"
                differences.append((order.index(name), f"the output of {layer} {how}"))
        return differences

    def _how(self, actual: torch.Tensor | None, expected: torch.Tensor | None) -> str:
        """Say how two tensors differ, or nothing if they do not."""
        if actual is None or expected is None:  # DDP and FSDP fill in zeros
            other = expected if actual is None else actual
            if other is None or not other.any():
                return ""
            return "is missing" if actual is None else "exists, unlike in one process"
        if actual.shape != expected.shape:
            return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        if not expected.numel():
            return ""
        rtol = self._rtol
        if rtol is None:
            # Under mixed precision, the layers run more coarsely than the weights.
            dtypes = actual.dtype, expected.dtype, *self._parallel.dtypes
            rtol = max(_TOLERANCES.get(dtype, _COARSEST_TOLERANCE) for dtype in dtypes)
        atol = rtol / 100 if self._atol is None else self._atol
        one, other = (t.detach().to_dense().cpu().double() for t in (actual, expected))
        error, size = (one - other).abs().max(), other.abs().max()
        if error <= atol + rtol * size:  # never, for a NaN
            return ""
        if not other.dim():
            return f"is {one:.6g}, but {other:.6g} in one process"
        factor = (one * other).sum() / other.square().sum()
        if (one - factor * other).abs().max() <= atol + rtol * size:
            return f"is {factor:.4g} times what it is in one process"
        return f"is off by up to {error:.3g}, where one process has up to {size:.3g}"


def _fail_at_the_first(when: str, own: list[_Difference], note: str = "") -> None:
    __tracebackhide__ = True
    found = [
        (position, rank, text)
        for rank, differences in enumerate(_from_all_ranks(own))
        for position, text in differences
    ]
    if found:
        _, rank, text = min(found)
        raise AssertionError(f"{when}, on rank {rank}, {text}{note}")


def _from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor


def _seeded(build: Callable[[], nn.Module]) -> nn.Module:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def _check_same_batch(batch: Any) -> None:
    tensors = [t for t in pytree.tree_leaves(batch) if isinstance(t, torch.Tensor)]
    summary = repr([(t.shape, t.detach().double().sum().item()) for t in tensors])
    if len(set(_from_all_ranks(summary))) > 1:
        raise ValueError(
            "the ranks gave different batches: each must give the whole batch, so "
            "make it after torch.manual_seed(0)"
        )


def _rows_of(
    batch: Any, index: int, count: int
) -> Callable[[torch.Tensor], torch.Tensor]:
    for tensor in pytree.tree_leaves(batch):
        if isinstance(tensor, torch.Tensor) and tensor.dim() and len(tensor) % count:
            raise ValueError(
                f"a batch of {len(tensor)} rows cannot be split evenly among {count} "
                "data-parallel ranks"
            )
    return lambda tensor: tensor.tensor_split(count)[index] if tensor.dim() else tensor
