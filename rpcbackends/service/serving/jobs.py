"""A decoded request, and how one or a batch of them is run."""

import logging
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rpcbackends.errors import SerializationError
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients
from rpcbackends.service.schema import (
    Mismatch,
    Sizes,
    check_gradients,
    check_inputs,
    check_not_empty,
    check_outputs,
)
from rpcbackends.service.serializer import Packed, decode, pack
from rpcbackends.service.serving.handlers import Handler
from rpcbackends.service.serving.request import Request, running_requests
from rpcbackends.service.structure import has_plain_data

logger = logging.getLogger(__name__)


@dataclass
class Work:
    """The contents of a request. Work with equal `batch_key`s can be joined."""

    inputs: Packed
    gradients: Gradients = ()
    sizes: Sizes = field(default_factory=dict)
    batch_key: Hashable | None = None
    rows: int = 0

    def tensors(self) -> list[torch.Tensor]:
        return [*self.inputs.tensors, *(g for g in self.gradients if g is not None)]


@dataclass(eq=False)
class Job:
    """One request on its way through the queue. It has no `work` until all arrives."""

    request: Request
    handler: Handler
    priority: float
    # Called on a worker thread with the result, or with the reason for none.
    complete: Callable[[Packed | ServiceError], None]
    # Called on the event loop if the job loses its place.
    evict: Callable[[ServiceError], None]
    work: Work | None = None
    abandoned: bool = False

    def is_wanted(self) -> bool:
        return not self.abandoned and time.monotonic() < self.request.deadline


def read_work(payload: memoryview, request: Request, handler: Handler) -> Work:
    """Decode and check a request's payload."""
    if not payload:
        raise ServiceError(ReturnCode.EMPTY_REQUEST, "the request has no payload")
    is_backward = request.method == "backward"
    try:
        packed = decode(payload, keep_requires_grad=is_backward)
        value = packed.value()
    except SerializationError as error:
        raise ServiceError(ReturnCode.REQUEST_DESERIALIZATION, str(error)) from error
    _check_form(value, is_backward)
    args, kwargs = value[:2]
    work = Work(pack(value[:2]), value[2]) if is_backward else Work(packed)
    check_not_empty(args, kwargs, work.inputs.tensors)
    for gradient in work.gradients:
        if gradient is not None:
            gradient.requires_grad_(False)
    if (schema := handler.schema) is not None:
        if packed.modality and schema.modality and packed.modality != schema.modality:
            raise ServiceError(
                ReturnCode.NOT_IMPLEMENTED,
                f"the handler takes {schema.modality.name}, not {packed.modality.name}",
            )
        try:
            work.sizes = check_inputs(schema, args, kwargs)
        except Mismatch as error:
            raise ServiceError(ReturnCode.REQUEST_SHAPE, str(error)) from error
    if handler._may_batch():
        _mark_batchable(work, packed.structure, is_backward)
    return work


def _check_form(value: Any, is_backward: bool) -> None:
    match value:
        case [[*_], dict(kwargs)] if not is_backward:
            gradients: list = []
        case [[*_], dict(kwargs), [*gradients]] if is_backward:
            pass
        case _:
            form = "[args, kwargs, gradients]" if is_backward else "[args, kwargs]"
            raise ServiceError(ReturnCode.INVALID_REQUEST, f"the value must be {form}")
    if not all(isinstance(name, str) for name in kwargs):
        raise ServiceError(ReturnCode.INVALID_REQUEST, "keywords must be strings")
    if not all(isinstance(gradient, torch.Tensor | None) for gradient in gradients):
        raise ServiceError(ReturnCode.INVALID_REQUEST, "a gradient is not a tensor")


def _mark_batchable(work: Work, structure: bytes, is_backward: bool) -> None:
    tensors = work.tensors()
    rows = {tensor.shape[0] if tensor.ndim else 0 for tensor in tensors}
    if len(rows) == 1 and 0 not in rows:
        kinds = tuple((t.dtype, t.shape[1:], t.requires_grad) for t in tensors)
        work.batch_key, work.rows = (is_backward, structure, kinds), rows.pop()


def run_jobs(jobs: Sequence[Job]) -> None:
    """Run jobs as one batch. If that fails, run each half, to fail only the bad."""
    jobs = [job for job in jobs if job.is_wanted()]
    if not jobs:
        return
    try:
        results = _run_together(jobs)
    except BaseException as error:  # Even sys.exit() must not end a worker.
        if len(jobs) == 1:
            jobs[0].complete(_as_service_error(error, jobs[0].request))
            return
        logger.debug("A batch of %d failed, and is split: %r", len(jobs), error)
    else:
        for job, result in zip(jobs, results, strict=True):
            job.complete(_checked(job, result))
        return
    run_jobs(jobs[: len(jobs) // 2])
    run_jobs(jobs[len(jobs) // 2 :])


def _run_together(jobs: Sequence[Job]) -> list[Packed]:
    works = [job.work for job in jobs if job.work is not None]
    work = works[0] if len(works) == 1 else _join(works)
    handler = jobs[0].handler
    token = running_requests.set(tuple(job.request for job in jobs))
    try:
        if jobs[0].request.method == "backward":
            # A device has one autograd thread, and a client in this process may be
            # holding it while it waits for a server that waits for us.
            with torch.autograd.set_multithreading_enabled(False):
                gradients = handler._run_backward(work.inputs, work.gradients)
            output: Any = _checked_gradients(gradients, work.inputs)
        else:
            output = handler._run_forward(work.inputs)
    finally:
        running_requests.reset(token)
    if output is None:
        raise ServiceError(ReturnCode.EMPTY_RESPONSE, "the handler returned None")
    try:
        result = pack(output, name="output")
    except SerializationError as error:
        raise ServiceError(ReturnCode.RESPONSE_SERIALIZATION, str(error)) from error
    return [result] if len(works) == 1 else _split(result, [w.rows for w in works])


def _join(works: list[Work]) -> Work:
    def join(column: tuple) -> Any:
        if column[0] is None:
            return None
        with torch.no_grad():
            return torch.cat(column).requires_grad_(column[0].requires_grad)

    inputs = zip(*(work.inputs.tensors for work in works), strict=True)
    gradients = zip(*(work.gradients for work in works), strict=True)
    return Work(
        works[0].inputs.around([join(column) for column in inputs]),
        [join(column) for column in gradients],
    )


def _split(result: Packed, rows: list[int]) -> list[Packed]:
    # Plain data was computed from every caller's rows, so it is nobody's to keep.
    if has_plain_data(result.structure):
        raise ValueError("plain data in the output cannot be split by row")
    columns = [tensor.split(rows) for tensor in result.tensors]
    return [
        result.around([column[index] for column in columns])
        for index in range(len(rows))
    ]


def _checked_gradients(gradients: Gradients, inputs: Packed) -> Gradients:
    try:
        check_gradients(gradients, inputs.tensors)
    except Mismatch as error:
        raise ServiceError(ReturnCode.RESPONSE_SHAPE, str(error)) from error
    return [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]


def _checked(job: Job, result: Packed) -> Packed | ServiceError:
    schema = job.handler.schema
    if schema is not None and job.work is not None and job.request.method == "forward":
        try:
            check_outputs(schema, result.value(), job.work.sizes)
        except Mismatch as error:
            return ServiceError(ReturnCode.RESPONSE_SHAPE, str(error))
    return result


def _as_service_error(error: BaseException, request: Request) -> ServiceError:
    if isinstance(error, ServiceError) and error.code > ReturnCode.SUCCESS:
        return ServiceError(error.code, error.message)
    if isinstance(error, TimeoutError):
        code = ReturnCode.TIMEOUT
    elif isinstance(error, NotImplementedError):
        code = ReturnCode.NOT_IMPLEMENTED
    else:
        code = ReturnCode.HANDLER_ERROR
        logger.warning("The handler failed on %r", request, exc_info=error)
    return ServiceError(code, "".join(traceback.format_exception_only(error)).strip())
