"""Holds a driver's tensors on one device of a worker, and runs its instructions."""

import threading
import weakref
from typing import Any

import safetensors
import torch

from rpcbackends import _torch, errors, rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future
from rpcbackends.nn.placing import kernels
from rpcbackends.nn.placing.instructions import (
    ASK,
    END,
    READ,
    RECEIVE,
    SEND,
    Call,
    Failure,
    Form,
    Instruction,
    Kept,
    Operand,
    is_dense,
)
from rpcbackends.nn.placing.schedule import Schedule


class Outbox:
    """What other workers come to take. Either side may be first, on any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parcels: dict[int, Future[Any]] = {}

    def meet(self, key: int) -> Future[Any]:
        with self._lock:
            if (parcel := self._parcels.pop(key, None)) is None:
                parcel = self._parcels[key] = current_agent().new_future()
            return parcel

    def close(self) -> None:
        for parcel in list(self._parcels.values()):
            if not parcel.done():
                parcel.set_exception(errors.RpcError("its driver has gone"))


@rpc.functions.async_execution
def take(outbox: rpc.RRef[Outbox], key: int) -> Future[Any]:
    return outbox.local_value().meet(key)


class Plan:
    """A call that is ready to be repeated on other operands of the same forms."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self.call, self.written, self._device = call, call.written, device
        self.forms: list[Form] = []  # of the results that are kept
        self.positions: list[int] = []  # of those among all results
        self.makes_views = False
        self.operator = kernels.find_operator(call.operator, call.module)
        self._kernel = kernels.kernel_for(self.operator, device)
        self._arguments = [
            device if isinstance(argument, torch.device) else argument
            for argument in call.arguments
        ]

    def run(self, operands: list[Any]) -> Any:
        call, args, taken = self.call, self._arguments.copy(), 0
        for position, length in call.gaps:
            if length is None:
                args[position] = operands[taken]
                taken += 1
            else:
                args[position] = operands[taken : taken + length]
                taken += length
        kwargs = {}
        for keyword in reversed(call.keywords):
            kwargs[keyword] = args.pop()
        if (own_dtype := torch.get_default_dtype()) is not call.default_dtype:
            torch.set_default_dtype(call.default_dtype)
        try:
            if not call.is_seeded:
                return self._kernel(*args, **kwargs)
            seed = int(operands[-1])
            return kernels.run_seeded(self._kernel, args, kwargs, seed, self._device)
        finally:
            if own_dtype is not call.default_dtype:
                torch.set_default_dtype(own_dtype)

    def repeat(self, operands: list[Any]) -> list[torch.Tensor]:
        """Return the results, in the forms that the driver has assumed for them."""
        result = self.run(operands)
        if not self.forms:
            return []
        found = [result] if type(result) is torch.Tensor else _torch.flatten(result)[0]
        kept = []
        for position, form in zip(self.positions, self.forms, strict=True):
            tensor = found[position]
            if tensor.shape != form.shape:
                raise RuntimeError(
                    f"the shape of its result changed from {form.shape} to "
                    f"{tuple(tensor.shape)}, though it is not tagged as dynamic"
                )
            if tensor.stride() != form.strides:
                tensor = tensor.new_empty_strided(*form[:2]).copy_(tensor)
            kept.append(tensor)
        return kept


class Executor:
    """An actor. Its thread stays in grad mode, by which an LSTM keeps its workspace."""

    def __init__(self, device: str) -> None:
        self._where = f"{rpc.get_worker_info().name}/{device}"
        try:
            self._device = torch.empty(0, device=device).device
        except (AssertionError, RuntimeError) as error:
            message = f"Nothing can be placed on {self._where}: {error}"
            raise ValueError(message) from None
        self._table: dict[int, Any] = {}
        self._schedule = Schedule(self._table)
        self._outbox = Outbox()
        self._failures: dict[Failure, None] = {}  # since the last end of a batch
        self._answer: Any = None
        weakref.finalize(self, self._outbox.close).atexit = False

    def outbox(self) -> rpc.RRef[Outbox]:
        return rpc.RRef(self._outbox)

    @rpc.functions.async_execution
    def run(self, batch: list[Instruction], myself: Any = None) -> Future[Any]:
        """Return a future of the failures, and of the answer to the last question.

        A batch that receives comes with this actor's handle, to be resumed through.
        """
        for index, instruction in enumerate(batch) if myself is not None else ():
            if type(instruction) is tuple and instruction[0] == RECEIVE:
                batch[index] = *instruction[:4], self._request(myself, *instruction[4:])
        done = current_agent().new_future()
        self._schedule.waiting.extend(batch)
        self._schedule.waiting.append((END, 0, (), (), done))
        batch.clear()  # or it would keep uploads until all of it has run
        self.resume()
        return done

    def resume(self) -> None:
        self._schedule.advance(self._execute)

    def _request(self, myself: Any, outbox: rpc.RRef[Outbox], key: int) -> Future[Any]:
        def on_arrival(_: Any) -> None:
            self._schedule.note_arrival()
            myself.resume.options(timeout=0)()

        try:
            parcel = outbox._call(take, (outbox, key), 0)
        except errors.RpcError as error:
            parcel = current_agent().new_future()
            parcel.set_exception(error)
        parcel.add_own_callback(on_arrival)
        return parcel

    def _execute(self, instruction: Instruction) -> None:
        action, site, results, ids, *details = instruction
        table = self._table
        operands = []
        try:
            for id in ids:
                if type(id) is tuple:
                    operands.append(_check(table[id[0]]).as_strided(*id[1]))
                else:
                    operands.append(table[id] if type(id) is int else id)
            if type(action) is int:
                made = table[action].repeat(operands)
            else:
                for operand in operands:
                    _check(operand)
                made = getattr(self, f"_{action}")(operands, *details) or ()
        except Exception as error:
            failure = self._failure_of(instruction, operands, error)
            self._failures[failure] = None
            made = [failure] * len(results)
            if action == SEND:
                self._outbox.meet(details[0]).set_result(failure)
        table.update(zip(results, made, strict=True))

    def _failure_of(
        self, instruction: Instruction, operands: list[Any], error: Exception
    ) -> Failure:
        for earlier in *operands, *error.args:
            if isinstance(earlier, Failure):
                return earlier
        action, site, _, _, *details = instruction
        call = getattr(self._table.get(action), "call", details and details[0])
        what = call.operator if isinstance(call, Call) else f"A tensor's {action}"
        # The driver may lack any other class, or be unable to make one from a message.
        kind = next(
            kind
            for kind in type(error).__mro__
            if kind.__module__ in ("builtins", "torch", "torch._C", errors.__name__)
        )
        is_late = action not in (ASK, READ)
        return Failure(kind, str(error), what, self._where, site, is_late)

    # The actions. Each returns what is to be stored.

    def _put(self, _: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.to(self._device) for tensor in tensors]

    def _read(self, _: Any, path: str, key: str, dtype: Any) -> list[torch.Tensor]:
        with safetensors.safe_open(path, "pt") as file:
            return [file.get_tensor(key).to(self._device, dtype, copy=True)]

    def _send(self, tensors: list[torch.Tensor], key: int) -> None:
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
        self._outbox.meet(key).set_result(copies)

    def _receive(self, _: Any, parcel: Future[Any]) -> list[torch.Tensor]:
        return self._put(_, _check(parcel.value()))

    def _unpack(self, lists: list[list[torch.Tensor]]) -> list[torch.Tensor]:
        return lists[0]

    def _fetch(self, tensors: list[torch.Tensor]) -> None:
        self._answer = [tensor.to("cpu", copy=True) for tensor in tensors]

    def _describe(self, tensors: list[torch.Tensor]) -> None:
        self._answer = [
            (_describe(tensor, _storages(tensors)), tensor.untyped_storage().nbytes())
            for tensor in tensors
        ]

    def _ask(self, operands: list[Any], call: Call) -> list[Any]:
        """Answer with the result, and with the operands whose forms have changed."""
        plan, storages = Plan(call, self._device), _storages(operands)
        for index in call.written:  # an entry never changes its form or its storage
            operands[index] = operands[index].detach()
        before = {i: _describe(operands[i], storages) for i in call.written}
        written = {id(operands[index]): index for index in call.written}
        found, structure = _torch.flatten(plan.run(operands))
        kept = []
        for position, value in enumerate(found):
            if not isinstance(value, torch.Tensor):
                continue
            if id(value) in written:
                found[position] = Operand(written[id(value)])
            elif is_dense(value) and value.device == self._device:
                found[position] = _describe(value, storages)
                plan.positions.append(position)
                plan.forms.append(Form.of(value))
                kept.append(value)
            else:
                found[position] = value.to("cpu", copy=True)
        plan.makes_views = plan.operator.is_view and all(
            found[position].view_of is not None for position in plan.positions
        )
        after = {i: _describe(operands[i], storages) for i in call.written}
        changed = {i: now for i, now in after.items() if now != before[i]}
        self._answer = _torch.unflatten(found, structure), changed
        return [plan, kept + [operands[index] for index in changed]]

    def _end(self, _: Any, done: Future[Any]) -> None:
        outcome = list(self._failures), self._answer
        self._failures, self._answer = {}, None
        done.set_result(outcome)


def _check(value: Any) -> Any:
    if isinstance(value, Failure):
        raise RuntimeError(value)
    return value


def _storages(operands: list[Any]) -> dict[Any, int]:
    """Return the first operand of each storage, which is kept so that ids hold."""
    return {
        operand.untyped_storage(): index
        for index, operand in reversed(list(enumerate(operands)))
        if isinstance(operand, torch.Tensor) and is_dense(operand)
    }


def _describe(tensor: torch.Tensor, storages: dict[Any, int]) -> Kept:
    return Kept(Form.of(tensor), storages.get(tensor.untyped_storage()))
