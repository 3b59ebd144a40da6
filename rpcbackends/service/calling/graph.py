"""Makes calls to any number of peers one node of the caller's autograd graph."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.autograd.function import once_differentiable

from rpcbackends._torch import lookup
from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service.calling.caller import Caller
from rpcbackends.service.calling.fanout import Answer, Task, fan_out
from rpcbackends.service.calling.peer_call import Arguments, Leg
from rpcbackends.service.calling.policy import Policy
from rpcbackends.service.codes import Outcome, ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients, is_differentiable
from rpcbackends.service.serializer import Packed
from rpcbackends.service.structure import tensor_of

_retains_graph = lookup("torch._C:_autograd._get_current_graph_task_keep_graph")


@dataclass
class Plan:
    """The legs of one call, and when to stop waiting for them."""

    caller: Caller
    legs: Sequence[Leg]
    policy: Policy
    quorum: int | None = None
    backward_quorum: int | None = None
    grace: float = 0.0
    on_backward: Callable[[Outcome], None] | None = None


def run_forward(plan: Plan, arguments: Sequence[Arguments]) -> list[Any]:
    """Return each leg's output, joined to the graph, and set its `outcome`."""
    plan.caller._check_open()
    may_go_backward = torch.is_grad_enabled() and plan.policy.send_gradients
    sequel = pb.SEQUEL_BACKWARD if may_go_backward else pb.SEQUEL_NONE
    tasks = [
        Task(leg, given.error or functools.partial(leg.forward, given, sequel), False)
        for leg, given in zip(plan.legs, arguments, strict=True)
    ]
    answers = fan_out(plan.caller, tasks, plan.quorum, plan.grace)
    outputs: list[Packed | None] = [output for output, _ in answers]
    for leg, (_, outcome) in zip(plan.legs, answers, strict=True):
        leg.outcome = outcome
    if plan.policy.on_failure == "zeros":
        outputs = _fill_with_zeros(plan, arguments, outputs)
    settle(plan, plan.quorum, plan.legs, [leg.outcome for leg in plan.legs], "Forward")
    inputs = [given.packed for given in arguments]
    moved = [
        _beside(output, like) for output, like in zip(outputs, inputs, strict=True)
    ]
    if torch.is_grad_enabled():
        moved = _attach(plan, inputs, moved)
    else:
        for leg in plan.legs:
            leg.backward_outcome.set_result(None)
    return [None if output is None else output.value() for output in moved]


def settle(
    plan: Plan,
    quorum: int | None,
    legs: Sequence[Leg],
    outcomes: Sequence[Outcome],
    method: str,
) -> None:
    """Raise if the policy says so, or else report the failures that raise nothing."""
    if plan.policy.on_failure == "raise":
        _require(quorum or 1, legs, outcomes, method)
    for leg, outcome in zip(legs, outcomes, strict=True):
        _report_failure(plan, leg, outcome, method)


def _report_failure(plan: Plan, leg: Leg, outcome: Outcome, method: str) -> None:
    if outcome.code not in (ReturnCode.SUCCESS, ReturnCode.CANCELLED):
        plan.caller._report(leg.error(outcome, method))


def _require(
    needed: int, legs: Sequence[Leg], outcomes: Sequence[Outcome], method: str
) -> None:
    failed = [pair for pair in zip(legs, outcomes, strict=True) if not pair[1].ok]
    if not failed or len(legs) - len(failed) >= needed:
        return
    if len(legs) == 1:
        raise legs[0].error(outcomes[0], method)
    reasons = [f"\n  {leg.error(outcome, method)}" for leg, outcome in failed[:8]]
    raise ServiceError(
        failed[0][1].code,
        f"{len(legs) - len(failed)} of {len(legs)} calls succeeded, "
        f"and {needed} had to:{''.join(reasons)}",
    )


def _fill_with_zeros(
    plan: Plan, arguments: Sequence[Arguments], outputs: list[Packed | None]
) -> list[Packed | None]:
    filled: list[Packed | None] = []
    for leg, given, output in zip(plan.legs, arguments, outputs, strict=True):
        if output is None:
            leg.adopt(plan.caller._known_handlers(leg.endpoint))
            output = leg.zeros(given, plan.caller._dialer.max_reply_bytes)
        if output is None:
            output = _zeros_like_another(given, arguments, outputs)
        if output is None:
            error = leg.error(leg.outcome, "Forward")
            raise ServiceError(
                error.code,
                f"{error.message}; zeros cannot stand in, because their shape is "
                "unknown: pass a schema that fits the inputs and fixes the outputs",
            )
        filled.append(output)
    return filled


def _zeros_like_another(
    given: Arguments, arguments: Sequence[Arguments], outputs: list[Packed | None]
) -> Packed | None:
    shapes = [tensor.shape for tensor in given.packed.tensors]
    for other, output in zip(arguments, outputs, strict=True):
        if output is not None and shapes == [t.shape for t in other.packed.tensors]:
            return output.around(list(map(torch.zeros_like, output.tensors)))
    return None


def _beside(output: Packed | None, inputs: Packed) -> Packed | None:
    """Move an output to the device of the first input."""
    if output is None or not inputs.tensors or inputs.tensors[0].is_cpu:
        return output
    device = inputs.tensors[0].device
    return output.around([tensor.to(device) for tensor in output.tensors])


def _attach(
    plan: Plan, inputs: list[Packed], outputs: list[Packed | None]
) -> list[Packed | None]:
    # It keeps the node in the graph when no input needs a gradient, as with tokens.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    tensors = [tensor for packed in inputs for tensor in packed.tensors]
    attached = iter(_RemoteCalls.apply(plan, inputs, outputs, anchor, *tensors))
    return [
        None if old is None else old.around(_take(attached, len(old.tensors)))
        for old in outputs
    ]


def _take(items: Any, count: int) -> list:
    return list(itertools.islice(items, count))


class _RemoteCalls(torch.autograd.Function):
    """The calls have been made by now; this only ties their outputs to the inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        plan: Plan,
        inputs: list[Packed],
        outputs: list[Packed | None],
        _anchor: torch.Tensor,
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.plan = plan
        ctx.forms = [(p.around(()), len(p.tensors)) for p in inputs]
        ctx.output_counts = [0 if p is None else len(p.tensors) for p in outputs]
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        flat = tuple(t for output in outputs if output for t in output.tensors)
        ctx.mark_non_differentiable(
            *(t for t in flat if not is_differentiable(t.dtype))
        )
        return flat

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *flat: torch.Tensor | None) -> tuple:
        saved, remaining = iter(ctx.saved_tensors), iter(flat)
        inputs = [form.around(_take(saved, n)) for form, n in ctx.forms]
        gradients = [_take(remaining, count) for count in ctx.output_counts]
        return None, None, None, None, *_run_backward(ctx.plan, inputs, gradients)


def _run_backward(
    plan: Plan, inputs: list[Packed], output_gradients: Sequence[Gradients]
) -> Gradients:
    tasks: dict[Leg, Task] = {}
    for leg, given, gradients in zip(plan.legs, inputs, output_gradients, strict=True):
        if _needs_backward(leg, given, gradients):
            tasks[leg] = _backward_task(leg, given, gradients)
        else:
            _report(plan, leg, None)
    received: dict[Leg, Gradients | None] = {}
    if tasks:
        plan.caller._check_open()
    if plan.policy.gradients == "discard":
        for leg, task in tasks.items():
            task.run_in_background(plan.caller).add_done_callback(
                functools.partial(_report_later, plan, leg)
            )
    else:
        answers = fan_out(
            plan.caller, [*tasks.values()], plan.backward_quorum, plan.grace
        )
        for leg, (gradients, outcome) in zip(tasks, answers, strict=True):
            received[leg] = gradients
            _report(plan, leg, outcome)
        outcomes = [outcome for _, outcome in answers]
        settle(plan, plan.backward_quorum, [*tasks], outcomes, "Backward")
    return [
        gradient
        for leg, given, sent in zip(plan.legs, inputs, output_gradients, strict=True)
        for gradient in _input_gradients(given, sent, received.get(leg))
    ]


def _needs_backward(leg: Leg, inputs: Packed, gradients: Gradients) -> bool:
    if not leg.policy.send_gradients or not leg.outcome.ok:
        return False
    if all(gradient is None for gradient in gradients):
        return False
    return leg.has_backward or any(tensor.requires_grad for tensor in inputs.tensors)


def _backward_task(leg: Leg, inputs: Packed, gradients: Gradients) -> Task:
    try:
        payload = leg.encode_backward(inputs, gradients)
    except ServiceError as error:
        return Task(leg, error, True)
    if leg.policy.gradients == "discard":
        payload.freeze()
    may_repeat = _retains_graph is None or _retains_graph()
    sequel = pb.SEQUEL_BACKWARD if may_repeat else pb.SEQUEL_NONE
    step = functools.partial(leg.backward, payload, inputs, gradients, sequel)
    return Task(leg, step, True)


def _input_gradients(
    inputs: Packed, sent: Gradients, received: Gradients | None
) -> Gradients:
    if received is not None:
        return [
            None if gradient is None else gradient.to(tensor.device)
            for gradient, tensor in zip(received, inputs.tensors, strict=True)
        ]
    # As in local autograd, an output that nothing used gives no gradient at all.
    was_used = any(gradient is not None for gradient in sent)
    return [
        torch.zeros_like(tensor) if was_used and tensor.requires_grad else None
        for tensor in inputs.tensors
    ]


def _report(plan: Plan, leg: Leg, outcome: Outcome | None) -> None:
    if outcome is not None and plan.on_backward is not None:
        plan.on_backward(outcome)
    # A retained graph can go backward again; the future tells of the first time.
    with contextlib.suppress(InvalidStateError):
        leg.backward_outcome.set_result(outcome)


def _report_later(plan: Plan, leg: Leg, future: "Future[Answer]") -> None:
    if (error := future.exception()) is None:
        _report_failure(plan, leg, future.result()[1], "Backward")
        _report(plan, leg, future.result()[1])
    else:
        leg.backward_outcome.set_exception(error)


def run_backward(
    plan: Plan, arguments: Sequence[Arguments], gradients: Sequence[Any]
) -> list[Gradients | None]:
    """Return each leg's input gradients, and set its `outcome`."""
    plan.caller._check_open()
    inputs = [_wanting_gradients(given.packed) for given in arguments]
    tasks = [
        Task(leg, given.error or _step(leg, packed, sent), True)
        for leg, given, packed, sent in zip(
            plan.legs, arguments, inputs, gradients, strict=True
        )
    ]
    answers = fan_out(plan.caller, tasks, plan.quorum, plan.grace)
    for leg, (_, outcome) in zip(plan.legs, answers, strict=True):
        leg.outcome = outcome
        leg.backward_outcome.set_result(outcome)
    outcomes = [outcome for _, outcome in answers]
    settle(plan, plan.quorum, plan.legs, outcomes, "Backward")
    return [
        _beside_inputs(found, packed, plan.policy.on_failure == "zeros")
        for (found, _), packed in zip(answers, inputs, strict=True)
    ]


def _wanting_gradients(inputs: Packed) -> Packed:
    return inputs.around(
        [
            tensor.detach().requires_grad_(
                is_differentiable(tensor.dtype) and index not in inputs.hints.arrays
            )
            for index, tensor in enumerate(inputs.tensors)
        ]
    )


def _step(leg: Leg, inputs: Packed, given: Any) -> Any:
    try:
        gradients = _listed(given)
        payload = leg.encode_backward(inputs, gradients)
    except SerializationError as error:
        return ServiceError(ReturnCode.REQUEST_SERIALIZATION, str(error))
    except ServiceError as error:
        return error
    sent = payload, inputs, gradients, pb.SEQUEL_NONE
    return functools.partial(leg.backward, *sent)


def _listed(gradients: Any) -> list[torch.Tensor | None]:
    """Flatten gradients that are nested as the output is."""
    if isinstance(gradients, dict):
        gradients = list(gradients.values())
    if isinstance(gradients, list | tuple):
        return [gradient for item in gradients for gradient in _listed(item)]
    if isinstance(gradients, numpy.ndarray):
        return [tensor_of(gradients)]
    if not isinstance(gradients, torch.Tensor | None):
        kind = type(gradients).__name__
        raise TypeError(f"a gradient is a tensor, an array or None, not {kind}")
    return [gradients]


def _beside_inputs(
    found: Gradients | None, inputs: Packed, or_zeros: bool
) -> Gradients | None:
    if found is not None:
        pairs = zip(found, inputs.tensors, strict=True)
        return [None if g is None else g.to(tensor.device) for g, tensor in pairs]
    if or_zeros:
        return [
            torch.zeros_like(t) if t.requires_grad else None for t in inputs.tensors
        ]
    return None
