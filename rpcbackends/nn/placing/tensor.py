"""A tensor whose data is on a worker. Autograd and autocast see an ordinary one.

Each operator that reaches `__torch_dispatch__` becomes an instruction. The first call
with given forms of operands waits to hear what the worker's own kernel made. That is
kept as a plan, and later calls return at once.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from rpcbackends import _torch
from rpcbackends.nn.placing.channel import Channel, Entry, Value, current_site
from rpcbackends.nn.placing.instructions import (
    ASK,
    UNPACK,
    Call,
    Kept,
    Operand,
    is_dense,
)
from rpcbackends.nn.placing.mirror import Mirror
from rpcbackends.nn.placing.operators import Operator

Home = Channel | None  # None is the driver
Kwargs = dict[str, Any]

_MOST_PLANS = 8192  # for each channel
_CPU = torch.device("cpu")
_Tensor = torch.Tensor
_data: Any = _Tensor.data
_operator_of = functools.cache(Operator)


def _of_a_copy(method: str) -> Any:
    return lambda tensor: getattr(_copy_to(tensor, None), method)()


class PlacedTensor(torch.Tensor):
    """Its device is "cpu" wherever it is, since the driver may have no other."""

    _placed: Value

    __torch_function__ = _torch.no_torch_function

    @classmethod
    @_torch.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, overload: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        return _dispatch(_operator_of(overload), args, kwargs or {})

    # torch would read the driver's memory for each of the rest.

    def cpu(self, memory_format: Any = torch.preserve_format) -> torch.Tensor:
        """Return an ordinary tensor on the driver. Gradients flow back through it."""
        return move(self, None).to(memory_format=memory_format)

    tolist = _of_a_copy("tolist")
    # `torch.tensor([loss])` calls these with dispatch turned off.
    __bool__, __complex__ = _of_a_copy("__bool__"), _of_a_copy("__complex__")
    __float__, __int__ = _of_a_copy("__float__"), _of_a_copy("__int__")
    __index__ = _of_a_copy("__index__")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.cpu().numpy(force=force)
        array.flags.writeable = False  # a write would never reach the worker
        return array

    def untyped_storage(self) -> Any:
        return Mirror.of(self._placed)

    def data_ptr(self) -> int:
        value, lease = self._placed, vars(self).get("_lease")
        if lease is None or not lease.is_current(value):
            lease = self._lease = Mirror.of(value).fill(value)
        return lease.address

    @property
    def data(self) -> torch.Tensor:
        return _data.__get__(self)

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        """The tensor stays on its worker, wherever its new data was."""
        with torch.no_grad():
            alias: Any = move(new, self._placed.channel).detach()
        _rebind(self, alias._placed)

    def _refuse_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"This tensor is placed on {self._placed.channel}, so its memory cannot be "
            "shared here. Use tensor.cpu(), which is a copy"
        )

    __dlpack__ = share_memory_ = storage = apply_ = map_ = map2_ = _refuse_memory

    def is_shared(self) -> bool:
        return False

    def __repr__(self) -> str:  # type: ignore[override]
        shown = repr(_copy_to(self, None).requires_grad_(self.requires_grad))
        return f"{shown[:-1]}, placed='{self._placed.channel}')"

    def __format__(self, specification: str) -> str:
        if self.dim() == 0:
            return format(self.item(), specification)
        return object.__format__(self, specification)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only the leaves of a graph support deepcopy")
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        if not isinstance(self, torch.nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(attributes_of(self), memo))
        return twin

    def __copy__(self) -> torch.Tensor:
        twin = self.detach().requires_grad_(self.requires_grad)
        vars(twin).update(attributes_of(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved or sent is an ordinary tensor."""
        plain = _copy_to(self, None).requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        vars(plain).update(attributes_of(self))
        vars(plain).pop(_torch.PARAMETER_FLAG, None)
        return plain.__reduce_ex__(protocol)


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    return {k: v for k, v in vars(tensor).items() if k not in ("_placed", "_lease")}


def home_of(tensor: Any) -> Home:
    return tensor._placed.channel if type(tensor) is PlacedTensor else None


def wrap(value: Value) -> PlacedTensor:
    shape, strides, offset, dtype, is_conj, is_neg = value.form
    tensor = _torch.make_wrapper(
        PlacedTensor, shape, strides, offset, None, dtype, torch.strided, _CPU
    )
    tensor._placed = value
    if is_conj or is_neg:
        _torch.set_lazy_bits(tensor, is_conj, is_neg)
    return tensor


def _rebind(tensor: PlacedTensor, value: Value) -> None:
    with _torch.without_dispatch(), torch.inference_mode(tensor.is_inference()):
        _torch.assign_data(tensor, wrap(value))
    tensor._placed = value


def can_take_data(original: Callable[..., bool], tensor: Any, new: Any) -> bool:
    """Wraps the check before `tensor.data = new`, after which torch would crash."""
    if type(new) is PlacedTensor and type(tensor) is not PlacedTensor:
        raise RuntimeError(
            f"A tensor on the driver cannot take the .data of one placed on "
            f"{home_of(new)}. Assign its .cpu()"
        )
    return original(tensor, new)


# Moves


def move(tensor: torch.Tensor, home: Home) -> torch.Tensor:
    """Return the tensor if it is at `home`, or else a differentiable copy there."""
    if home_of(tensor) is home:
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Move.apply(tensor, home)
    return _copy_to(tensor, home)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, home: Home) -> torch.Tensor:
        ctx.origin, ctx.device = home_of(tensor), tensor.device
        return _copy_to(tensor, home)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if is_dense(gradient):
            gradient = move(gradient, ctx.origin)
        return gradient.to(ctx.device), None


def _copy_to(tensor: Any, home: Home) -> torch.Tensor:
    if home is None:
        return tensor._placed.channel.fetch([tensor._placed])[0]
    return _dispatch(_operator_of(torch.ops.aten.clone.default), (tensor,), {}, home)


# Dispatch


class _Plan(NamedTuple):
    entry: Entry
    result: Any  # as the worker described it
    written: tuple[int, ...]
    only_views: bool


@_torch.never_compiled
def _dispatch(
    operator: Operator, args: Any, kwargs: Kwargs, channel: Home = None
) -> Any:
    if operator.is_composite and not any(getattr(a, "is_nested", 0) for a in args):
        return _torch.decompose(operator.overload, args, kwargs)
    arguments = (*args, *kwargs.values()) if kwargs else args
    key, operands, homes = _take_apart(operator, arguments)
    if channel is None and len(homes) == 1:
        (channel,) = homes
    elif channel is None:
        if operator.is_on_lists and len(set(map(home_of, args[0]))) > 1:
            return _run_by_home(operator, args, kwargs)
        written = _call_of(operator, args, kwargs, False).written
        channel = _choose_home(operands, written)
        if any(home_of(operands[index]) is not channel for index in written):
            return _run_on_copies(operator, args, kwargs, channel, written, operands)
    if channel is None or (kwargs and kwargs.get("device", _CPU) not in (_CPU, None)):
        return _run_here(operator, args, kwargs, operands)

    seed = operator.draw_seed(args, kwargs) if operator.may_draw else None
    signature = *key, *kwargs, torch.get_default_dtype()
    if (plan := channel.plans.get(signature)) is not None and plan.only_views:
        return _build(plan.result, channel, operands, None)
    if len(homes) == 1 and channel in homes:
        ids = [o._placed.id if type(o) is PlacedTensor else o for o in operands]
    else:
        entries = _gather(operands, channel)  # which must live until they are used
        ids = [e.id if isinstance(e, Entry | Value) else e for e in entries]
    if seed is not None:
        ids.append(seed)
    if plan is None:
        call = _call_of(operator, args, kwargs, seed is not None)
        predictable = operator.is_predictable(args, kwargs)
        return _ask(channel, call, operands, ids, signature if predictable else None)
    for index in plan.written:
        operands[index]._placed.memory.writes += 1
    made: list[int] = []
    result = _build(plan.result, channel, operands, made)
    channel.submit((plan.entry.id, current_site(), made, ids))
    return result


def _is_operand(operator: Operator, argument: Any) -> bool:
    """Whether an argument goes with each instruction, rather than in the plan."""
    if type(argument) is list or type(argument) is tuple:
        if any(isinstance(item, _Tensor) for item in argument):
            return True
        return operator.floats_vary and {*map(type, argument)} == {float}
    return isinstance(argument, _Tensor) or (
        operator.floats_vary and type(argument) is float
    )


def _take_apart(
    operator: Operator, arguments: Sequence[Any]
) -> tuple[list[Any], list[Any], set[Home]]:
    """Return what a plan depends on, the operands, and the homes of the tensors."""
    key: list[Any] = [operator]
    operands: list[Any] = []
    homes: set[Home] = set()
    for argument in arguments:
        kind = type(argument)
        if kind is PlacedTensor:
            operands.append(argument)
            key.append(argument._placed.form)
            homes.add(argument._placed.channel)
        elif kind is int:
            key.append(argument)
        elif kind is list and argument and type(argument[0]) is int:
            key.append(repr(argument))
        elif not _is_operand(operator, argument):
            # By its text, since 1, 1.0 and True are equal and give different dtypes.
            key.append(kind if kind is torch.Generator else repr(argument))
        else:
            items = argument if kind is list or kind is tuple else (argument,)
            operands += items
            key.append(tuple(map(_key_of, items)))
            homes.update(home_of(item) for item in items if isinstance(item, _Tensor))
    return key, operands, homes


def _key_of(operand: Any) -> Any:
    if type(operand) is PlacedTensor:
        return operand._placed.form
    if not isinstance(operand, _Tensor):
        return type(operand)
    if not is_dense(operand):
        return object()  # which matches no plan
    return operand.shape, operand.stride(), operand.dtype


def _call_of(operator: Operator, args: Any, kwargs: Kwargs, is_seeded: bool) -> Call:
    arguments, gaps, count = [], [], 0
    written: list[int] = []
    named = *zip(operator.names, args, strict=False), *kwargs.items()
    for position, (name, argument) in enumerate(named):
        if not _is_operand(operator, argument):
            arguments.append(None if name == "generator" else argument)
            continue
        length = len(argument) if isinstance(argument, list | tuple) else None
        arguments.append(None)
        gaps.append((position, length))
        first, count = count, count + (length or 1)
        if name in operator.written:
            written += range(first, count)
    details = tuple(kwargs), gaps, tuple(written), is_seeded, torch.get_default_dtype()
    return Call(operator.name, operator.module, arguments, *details)


def _ask(
    channel: Channel, call: Call, operands: list[Any], ids: list[Any], signature: Any
) -> Any:
    """Run a call for which there is no plan, and keep one if `signature` is given."""
    if call.operator.startswith("aten.set_.") and (
        "Storage" in call.operator or len(set(map(home_of, operands))) > 1
    ):
        raise RuntimeError("A placed tensor can share memory only on its own worker")
    for index in call.written:
        operands[index]._placed.memory.writes += 1
    entry, results = Entry(channel), Entry(channel)
    described, changed = channel.ask(ASK, (entry.id, results.id), ids, call)
    made: list[int] = []
    result = _build(described, channel, operands, made)
    for index, kept in changed.items():
        _rebind(operands[index], _build(kept, channel, operands, made)._placed)
    channel.submit((UNPACK, 0, made, (results.id,)))
    # Without a result or a write it is a check, whose error the caller may catch.
    has_effect = made or call.written
    if signature and has_effect and not changed and _is_repeatable(described):
        if len(channel.plans) >= _MOST_PLANS:
            channel.plans.clear()
        only_views = not call.written and _only_views(call, described, operands)
        channel.plans[signature] = _Plan(entry, described, call.written, only_views)
    if call.operator == "aten._pack_padded_sequence.default":
        return result[0], _copy_to(result[1], None)  # torch reads the sizes directly
    return result


def _is_repeatable(described: Any) -> bool:
    if type(described) is list or type(described) is tuple:
        return all(map(_is_repeatable, described))
    return described is None or isinstance(described, Kept | Operand)


def _only_views(call: Call, described: Any, operands: list[Any]) -> bool:
    """Whether `as_strided` on the one operand gives every result."""
    if len(operands) != 1 or not call.operator.startswith("aten."):
        return False
    if type(described) is list:
        return all(_only_views(call, item, operands) for item in described)
    if type(described) is not Kept or described.view_of is None:
        return False
    plain = operands[0].dtype, False, False
    return described.form[3:] == plain == operands[0]._placed.form[3:]


def _build(
    described: Any, channel: Channel, operands: list[Any], made: list[int] | None
) -> Any:
    """Return the result that the worker described, and add its new ids to `made`.

    Without `made`, it consists of views of which the worker will not be told.
    """
    kind = type(described)
    if kind is Kept:
        form, view_of = described
        base: Any = None if view_of is None else operands[view_of]
        is_view = type(base) is PlacedTensor
        if made is None:
            value = Value(channel, form, base._placed.memory, base._placed)
        else:
            value = Value(channel, form, base._placed.memory if is_view else None)
            made.append(value.id)
        if is_view and base.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(base.is_inference()):  # a view is as its base is
                return wrap(value)
        return wrap(value)
    if kind is Operand:
        return operands[described.number]
    if kind is list or kind is tuple:
        return kind([_build(item, channel, operands, made) for item in described])
    return described


# Operands in several places


def _choose_home(operands: list[Any], written: tuple[int, ...]) -> Home:
    """Run where the write is, or else beside the largest operand that has a home."""
    if written:
        return home_of(operands[written[0]])
    settled = [o for o in operands if type(o) is PlacedTensor or _is_weight(o)]
    return home_of(max(settled, key=_Tensor.numel))


def _is_weight(operand: Any) -> bool:
    if not isinstance(operand, _Tensor):
        return False
    base = _torch.view_base(operand)
    return isinstance(operand if base is None else base, torch.nn.Parameter)


def _gather(operands: list[Any], channel: Channel) -> list[Any]:
    """Return the operands, with an entry on `channel` for each tensor."""
    values = [o._placed if type(o) is PlacedTensor else o for o in operands]
    foreign = (v for v in values if type(v) is Value and v.channel is not channel)
    copies = channel.receive(foreign)
    return [
        (
            channel.upload(value)
            if isinstance(value, _Tensor)
            else copies.get(value, value)
        )
        for value in values
    ]


def _substitute(tree: Any, stand_ins: dict[int, torch.Tensor]) -> Any:
    return _torch.map_only(_Tensor, lambda t: stand_ins.get(id(t), t), tree)


def _run_here(
    operator: Operator, args: Any, kwargs: Kwargs, operands: list[Any]
) -> Any:
    if operator.name.startswith("aten.set_."):
        raise RuntimeError("A tensor on the driver cannot share a placed one's memory")
    placed = [operand for operand in operands if type(operand) is PlacedTensor]
    fetched: dict[int, torch.Tensor] = {}
    for channel in dict.fromkeys(tensor._placed.channel for tensor in placed):
        group = [tensor for tensor in placed if home_of(tensor) is channel]
        copies = channel.fetch([tensor._placed for tensor in group])
        fetched.update(zip(map(id, group), copies, strict=True))
    args, kwargs = _substitute((args, kwargs), fetched)
    return operator.overload(*args, **kwargs)


def _run_on_copies(
    operator: Operator,
    args: Any,
    kwargs: Kwargs,
    home: Home,
    written: tuple[int, ...],
    operands: list[Any],
) -> Any:
    """Run an operator that writes in several places, and write its changes back."""
    away = [operands[i] for i in written if home_of(operands[i]) is not home]
    copies = {id(tensor): _copy_to(tensor, home) for tensor in away}
    args, kwargs = _substitute((args, kwargs), copies)
    result = operator.overload(*args, **kwargs)
    for tensor in away:
        if tensor.shape != copies[id(tensor)].shape:
            tensor.resize_(copies[id(tensor)].shape)
        tensor.copy_(copies[id(tensor)])
    return _substitute(result, {id(copies[id(tensor)]): tensor for tensor in away})


def _run_by_home(operator: Operator, args: Any, kwargs: Kwargs) -> Any:
    """Split the lists of a foreach or fused operator by the homes of the first."""
    count = len(args[0])
    results: dict[int, torch.Tensor] = {}
    for home in dict.fromkeys(map(home_of, args[0])):
        chosen = [i for i in range(count) if home_of(args[0][i]) is home]

        def part(name: str, argument: Any, chosen: list[int] = chosen) -> Any:
            if isinstance(argument, list | tuple) and len(argument) == count:
                return [argument[index] for index in chosen]
            is_scalars = name == "scalars" and isinstance(argument, _Tensor)
            return argument[chosen] if is_scalars else argument

        own = {name: part(name, argument) for name, argument in kwargs.items()}
        found = operator.overload(*map(part, operator.names, args), **own)
        results.update(zip(chosen, found or (), strict=False))
    return [results[index] for index in range(count)] if results else None
