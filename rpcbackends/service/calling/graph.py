"""Makes the calls to any number of peers one node of the caller's autograd graph.

The Forwards are sent first, outside autograd, and `_RemoteCalls` then only ties their
outputs to the inputs. Its backward sends the Backwards, and applies the policy to what
fails. `run_backward` sends Backwards that follow no Forward, with no graph.
"""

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
from rpcbackends.errors import SerializationError
from rpcbackends.service.calling.caller import Caller
from rpcbackends.service.calling.fanout import Answer, ReadyRequest, fan_out
from rpcbackends.service.calling.peer_call import Arguments, PeerCall
from rpcbackends.service.calling.policy import Policy
from rpcbackends.service.codes import Outcome, ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients, is_differentiable
from rpcbackends.service.serializer import Packed
from rpcbackends.service.structure import tensor_of

_retains_graph = lookup("torch._C:_autograd._get_current_graph_task_keep_graph")


@dataclass
class CallGroup:
    """The calls that make one autograd node, and when to stop waiting for them."""

    caller: Caller
    calls: Sequence[PeerCall]
    policy: Policy
    quorum: int | None = None
    backward_quorum: int | None = None
    grace: float = 0.0
    on_backward: Callable[[Outcome], None] | None = None


def run_forward(group: CallGroup, arguments: Sequence[Arguments]) -> list[Any]:
    """Return each call's output, joined to the graph, and set its `outcome`."""
    group.caller._check_open()
    expects_backward = torch.is_grad_enabled() and group.policy.send_gradients
    requests = [
        ReadyRequest(
            call,
            given.error or functools.partial(call.forward, given, expects_backward),
            False,
        )
        for call, given in zip(group.calls, arguments, strict=True)
    ]
    answers = fan_out(group.caller, requests, group.quorum, group.grace)
    outputs: list[Packed | None] = [output for output, _ in answers]
    for call, (_, outcome) in zip(group.calls, answers, strict=True):
        call.outcome = outcome
    if group.policy.on_failure == "zeros":
        outputs = _fill_with_zeros(group, arguments, outputs)
    raise_or_report(
        group,
        group.quorum,
        group.calls,
        [call.outcome for call in group.calls],
        "Forward",
    )
    inputs = [given.packed for given in arguments]
    moved = [
        _on_input_device(output, like)
        for output, like in zip(outputs, inputs, strict=True)
    ]
    if torch.is_grad_enabled():
        moved = _attach(group, inputs, moved)
    else:
        for call in group.calls:
            call.backward_outcome.set_result(None)
    return [None if output is None else output.value() for output in moved]


def raise_or_report(
    group: CallGroup,
    quorum: int | None,
    calls: Sequence[PeerCall],
    outcomes: Sequence[Outcome],
    method: str,
) -> None:
    """Raise if the policy says so, or else report the failures that raise nothing."""
    if group.policy.on_failure == "raise":
        _require_successes(quorum or 1, calls, outcomes, method)
    for call, outcome in zip(calls, outcomes, strict=True):
        _report_failure(group, call, outcome, method)


def _report_failure(
    group: CallGroup, call: PeerCall, outcome: Outcome, method: str
) -> None:
    if outcome.code not in (ReturnCode.SUCCESS, ReturnCode.CANCELLED):
        group.caller._report(call.error(outcome, method))


def _require_successes(
    needed: int, calls: Sequence[PeerCall], outcomes: Sequence[Outcome], method: str
) -> None:
    failed = [pair for pair in zip(calls, outcomes, strict=True) if not pair[1].ok]
    if not failed or len(calls) - len(failed) >= needed:
        return
    if len(calls) == 1:
        raise calls[0].error(outcomes[0], method)
    reasons = [f"\n  {call.error(outcome, method)}" for call, outcome in failed[:8]]
    raise ServiceError(
        failed[0][1].code,
        f"{len(calls) - len(failed)} of {len(calls)} calls succeeded, "
        f"and {needed} had to:{''.join(reasons)}",
    )


def _fill_with_zeros(
    group: CallGroup, arguments: Sequence[Arguments], outputs: list[Packed | None]
) -> list[Packed | None]:
    filled: list[Packed | None] = []
    for call, given, output in zip(group.calls, arguments, outputs, strict=True):
        if output is None:
            call.use_description(group.caller._known_handlers(call.endpoint))
            output = call.zeros(given, group.caller._dialer.max_reply_bytes)
        if output is None:
            output = _zeros_like_another(given, arguments, outputs)
        if output is None:
            error = call.error(call.outcome, "Forward")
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
            return output.holding(list(map(torch.zeros_like, output.tensors)))
    return None


def _on_input_device(output: Packed | None, inputs: Packed) -> Packed | None:
    """Move an output to the device of the first input."""
    if output is None or not inputs.tensors or inputs.tensors[0].is_cpu:
        return output
    device = inputs.tensors[0].device
    return output.holding([tensor.to(device) for tensor in output.tensors])


def _attach(
    group: CallGroup, inputs: list[Packed], outputs: list[Packed | None]
) -> list[Packed | None]:
    # It keeps the node in the graph when no input needs a gradient, as with tokens.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    tensors = [tensor for packed in inputs for tensor in packed.tensors]
    attached = iter(_RemoteCalls.apply(group, inputs, outputs, anchor, *tensors))
    return [
        None if old is None else old.holding(_take(attached, len(old.tensors)))
        for old in outputs
    ]


def _take(items: Any, count: int) -> list:
    return list(itertools.islice(items, count))


class _RemoteCalls(torch.autograd.Function):
    """The calls have been made by now; this only ties their outputs to the inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        group: CallGroup,
        inputs: list[Packed],
        outputs: list[Packed | None],
        _anchor: torch.Tensor,
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.group = group
        ctx.forms = [(p.holding(()), len(p.tensors)) for p in inputs]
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
        inputs = [form.holding(_take(saved, n)) for form, n in ctx.forms]
        gradients = [_take(remaining, count) for count in ctx.output_counts]
        return None, None, None, None, *_run_backward(ctx.group, inputs, gradients)


def _run_backward(
    group: CallGroup, inputs: list[Packed], output_gradients: Sequence[Gradients]
) -> Gradients:
    requests: dict[PeerCall, ReadyRequest] = {}
    for call, given, gradients in zip(
        group.calls, inputs, output_gradients, strict=True
    ):
        if _needs_backward(call, given, gradients):
            requests[call] = _backward_request(call, given, gradients)
        else:
            _note_outcome(group, call, None)
    received: dict[PeerCall, Gradients | None] = {}
    if requests:
        group.caller._check_open()
    if group.policy.gradients == "discard":
        for call, request in requests.items():
            request.run_in_background(group.caller).add_done_callback(
                functools.partial(_note_outcome_later, group, call)
            )
    else:
        answers = fan_out(
            group.caller, [*requests.values()], group.backward_quorum, group.grace
        )
        for call, (gradients, outcome) in zip(requests, answers, strict=True):
            received[call] = gradients
            _note_outcome(group, call, outcome)
        outcomes = [outcome for _, outcome in answers]
        # A missing gradient is not seen as a missing output is, so all are needed.
        needed = group.backward_quorum or len(requests)
        raise_or_report(group, needed, [*requests], outcomes, "Backward")
    return [
        gradient
        for call, given, sent in zip(group.calls, inputs, output_gradients, strict=True)
        for gradient in _input_gradients(given, sent, received.get(call))
    ]


def _needs_backward(call: PeerCall, inputs: Packed, gradients: Gradients) -> bool:
    if not call.policy.send_gradients or not call.outcome.ok:
        return False
    if all(gradient is None for gradient in gradients):
        return False
    return call.has_backward or any(tensor.requires_grad for tensor in inputs.tensors)


def _backward_request(
    call: PeerCall, inputs: Packed, gradients: Gradients
) -> ReadyRequest:
    try:
        payload = call.encode_backward(inputs, gradients)
    except ServiceError as error:
        return ReadyRequest(call, error, True)
    if call.policy.gradients == "discard":
        payload.freeze()
    may_repeat = _retains_graph is None or _retains_graph()
    step = functools.partial(call.backward, payload, inputs, gradients, may_repeat)
    return ReadyRequest(call, step, True)


def _input_gradients(
    inputs: Packed, sent: Gradients, received: Gradients | None
) -> Gradients:
    # As in local autograd, an output that nothing used gives no gradient at all.
    was_used = any(gradient is not None for gradient in sent)
    return _on_input_devices(received, inputs, was_used) or [None] * len(inputs.tensors)


def _note_outcome(group: CallGroup, call: PeerCall, outcome: Outcome | None) -> None:
    if outcome is not None and group.on_backward is not None:
        group.on_backward(outcome)
    # A retained graph can go backward again; the future tells of the first time.
    with contextlib.suppress(InvalidStateError):
        call.backward_outcome.set_result(outcome)


def _note_outcome_later(
    group: CallGroup, call: PeerCall, future: "Future[Answer]"
) -> None:
    if (error := future.exception()) is None:
        _report_failure(group, call, future.result()[1], "Backward")
        _note_outcome(group, call, future.result()[1])
    else:
        call.backward_outcome.set_exception(error)


def run_backward(
    group: CallGroup, arguments: Sequence[Arguments], gradients: Sequence[Any]
) -> list[Gradients | None]:
    """Return each call's input gradients, and set its `outcome`."""
    group.caller._check_open()
    inputs = [_wanting_gradients(given.packed) for given in arguments]
    requests = [
        ReadyRequest(call, given.error or _lone_backward_step(call, packed, sent), True)
        for call, given, packed, sent in zip(
            group.calls, arguments, inputs, gradients, strict=True
        )
    ]
    answers = fan_out(group.caller, requests, group.quorum, group.grace)
    for call, (_, outcome) in zip(group.calls, answers, strict=True):
        call.outcome = outcome
        call.backward_outcome.set_result(outcome)
    outcomes = [outcome for _, outcome in answers]
    raise_or_report(group, group.quorum, group.calls, outcomes, "Backward")
    return [
        _on_input_devices(found, packed, group.policy.on_failure == "zeros")
        for (found, _), packed in zip(answers, inputs, strict=True)
    ]


def _wanting_gradients(inputs: Packed) -> Packed:
    return inputs.holding(
        [
            tensor.detach().requires_grad_(
                is_differentiable(tensor.dtype) and index not in inputs.hints.arrays
            )
            for index, tensor in enumerate(inputs.tensors)
        ]
    )


def _lone_backward_step(call: PeerCall, inputs: Packed, given: Any) -> Any:
    try:
        gradients = _listed(given)
        payload = call.encode_backward(inputs, gradients)
    except SerializationError as error:
        return ServiceError(ReturnCode.REQUEST_SERIALIZATION, str(error))
    except ServiceError as error:
        return error
    return functools.partial(call.backward, payload, inputs, gradients, False)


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


def _on_input_devices(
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
