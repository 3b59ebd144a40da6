"""A Backward that follows no Forward, outside any autograd graph."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service.calling.fanout import Task, fan_out
from rpcbackends.service.calling.graph import Plan, settle
from rpcbackends.service.calling.legs import Arguments, Leg
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients, is_differentiable
from rpcbackends.service.serializer import Packed
from rpcbackends.service.structure import tensor_of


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
