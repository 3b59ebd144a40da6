"""Takes each incoming call from its first frame to its signed reply.

A stranger must not be able to make the server hold memory or wait. So a call takes its
place in the queue before its payload arrives, every wait has a timer, and its bytes
count against the limit until the last frame of the reply has left.
"""

import asyncio
import collections
import contextlib
import functools
import hashlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any, cast

import grpc

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service.codes import ReturnCode, ServiceError, printable
from rpcbackends.service.frames import (
    MAX_FRAME_BYTES,
    Frame,
    parse_frame,
)
from rpcbackends.service.payload import FrameError, IncomingPayload, Payload
from rpcbackends.service.schema import schema_to_proto
from rpcbackends.service.serializer import Packed, encode
from rpcbackends.service.serving.admission import (
    Admission,
    Limits,
    read_header,
    run_callback,
)
from rpcbackends.service.serving.handlers import Handler
from rpcbackends.service.serving.jobs import Job, Reply
from rpcbackends.service.serving.request import (
    Request,
    Work,
    is_quick_to_read,
    read_work,
)
from rpcbackends.service.serving.scheduler import Scheduler
from rpcbackends.service.stats import StatsTable, Usage

logger = logging.getLogger(__name__)

_MAX_RECEIPTS = 1 << 15

InputPriority = Callable[[Request, list[Any], dict[str, Any]], float]


class Servicer:
    """The state that a server's calls share. It lives on the event loop.

    Worker threads only append to `finished`, and then wake the loop to deliver it.
    """

    def __init__(
        self,
        admission: Admission,
        limits: Limits,
        priority: Callable[[Request], float] | None,
        input_priority: InputPriority | None,
        ageing: float,
    ) -> None:
        self.admission = admission
        self.limits = limits
        self.handlers: dict[str, Handler] = {}
        self.revision = 0
        # For callers that leave `sequel` out, and so do not bring receipts back.
        self.receipts: collections.OrderedDict[tuple, bytes] = collections.OrderedDict()
        self.stats = StatsTable(limits.max_callers)
        self.scheduler = Scheduler(limits, self._wake_loop)
        self.is_draining = False
        self.calls: set[_ServedCall] = set()
        self.unverified: dict[_ServedCall, None] = {}
        self.finished: collections.deque[tuple[_ServedCall, Reply]] = (
            collections.deque()
        )
        self.input_priority = input_priority
        self._priority = priority
        self._ageing = ageing
        self._created = time.monotonic()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def serve(self, method: int, _frames: Any, context: Any) -> bytes:
        """Write all of a reply's frames but the last, and return that one."""
        self._loop = asyncio.get_running_loop()
        if len(self.unverified) >= self.limits.max_unverified:
            # Dropping the oldest keeps silent callers from locking others out.
            oldest = next(iter(self.unverified))
            del self.unverified[oldest]
            oldest.interrupt(ServiceError(ReturnCode.OVERLOADED, "no header came"))
        call = _ServedCall(self, method, context)
        self.calls.add(call)
        self.unverified[call] = None
        call.task.add_done_callback(call.end)
        return await call.run()

    async def finish_calls(self, timeout: float) -> None:
        """Wait for the calls that have been admitted so far."""
        tasks = [call.task for call in self.calls if call not in self.unverified]
        if tasks and timeout > 0:
            await asyncio.wait(tasks, timeout=timeout)

    def priority_of(self, request: Request) -> float:
        base = (
            0.0
            if self._priority is None
            else run_callback(self._priority, request, _number)
        )
        # Lowering newcomers gives the same order as raising those who wait.
        return base - self._ageing * (time.monotonic() - self._created)

    def priority_from_inputs(self, work: Work) -> float:
        if (rank := self.input_priority) is None:
            return 0.0
        args, kwargs = work.inputs.value()
        return run_callback(
            lambda request: rank(request, args, kwargs), work.request, _number
        )

    def describe(self) -> Payload:
        description = pb.Description(
            max_request_bytes=self.limits.max_request_bytes,
            max_reply_bytes=self.limits.max_reply_bytes,
        )
        for name, handler in self.handlers.items():
            description.handlers.add(
                name=name,
                has_backward=handler.has_backward,
                schema=handler.schema and schema_to_proto(handler.schema),
            )
        return Payload([description.SerializeToString()])

    def _wake_loop(self) -> None:
        if self._loop is not None:
            # A handler may outlast the server, and with it the loop.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        while self.finished:
            call, reply = self.finished.popleft()
            if not call.reply.done():
                call.reply.set_result(reply)


def _forward_of(request: Request) -> tuple[str, str, bytes]:
    return request.caller, request.handler, request.call_id


def _number(priority: float) -> float:
    if math.isnan(priority):
        raise ValueError("the priority is NaN")
    return float(priority)


def _require_intact(incoming: IncomingPayload) -> None:
    if not incoming.missing and not incoming.is_intact():
        raise ServiceError(
            ReturnCode.UNAUTHENTICATED, "the payload is not the one that was signed"
        )


class _ServedCall:
    """One gRPC call, on the event loop. Unless the caller leaves, it gets one reply.

    A timeout or an eviction gives way to a reply that a worker has committed, since
    that request has taken effect.
    """

    def __init__(self, servicer: Servicer, method: int, context: Any) -> None:
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.task = cast(asyncio.Task, asyncio.current_task())
        self._servicer = servicer
        self._limits = servicer.limits
        self._method = method
        self._context = context
        self._usage = Usage(is_backward=method == pb.METHOD_BACKWARD)
        self._request_sha256 = b""
        self._header = pb.RequestHeader()
        self._request: Request | None = None
        self._job: Job | None = None
        # One timer ends every wait, and `_expiry` is the reason that it then gives.
        self._timer: asyncio.Timeout | None = None
        self._expiry = ReturnCode.TIMEOUT, "no header came"
        self._stall: asyncio.TimerHandle | None = None

    async def run(self) -> bytes:
        *frames, last = await self._recorded_answer()
        if frames:
            await self._write(frames)
        self._leave_unless_taken(len(last))
        return last

    def _leave_unless_taken(self, size: int) -> None:
        seconds = self._limits.stall_timeout * (1 + size // MAX_FRAME_BYTES)
        self._stall = self.task.get_loop().call_later(seconds, self.task.cancel)

    async def _write(self, frames: list[bytes]) -> None:
        try:
            # Sent apart, or grpcio would resend the metadata after a stalled frame.
            async with asyncio.timeout(self._limits.stall_timeout):
                await self._context.send_initial_metadata(())
            for frame in frames:
                async with asyncio.timeout(self._limits.stall_timeout):
                    await self._context.write(frame)
        except (TimeoutError, grpc.aio.BaseError) as error:
            logger.debug("The reply to %r was not taken: %r", self._request, error)
            frames.clear()
            self._release()
            self._leave_unless_taken(0)
            await self._context.abort(
                grpc.StatusCode.DEADLINE_EXCEEDED, "the reply was not read in time"
            )

    def end(self, _task: asyncio.Task) -> None:
        """gRPC is done with the call: its last frame has left, or never will."""
        if self._stall is not None:
            self._stall.cancel()
        self._release()
        self._servicer.calls.discard(self)
        self._servicer.unverified.pop(self, None)

    async def _recorded_answer(self) -> list[bytes]:
        try:
            code, message, frames, receipt = await self._answer()
        except asyncio.CancelledError:
            # gRPC reports a passed deadline, too, as a cancellation.
            is_late = self._request and time.monotonic() >= self._request.deadline
            code = ReturnCode.TIMEOUT if is_late else ReturnCode.CANCELLED
            self._record(code, "the caller left")
            raise
        self._usage.bytes_out = sum(map(len, frames))
        self._record(code, message)
        if receipt and self._request and self._header.sequel == pb.SEQUEL_UNSPECIFIED:
            receipts = self._servicer.receipts
            receipts[_forward_of(self._request)] = receipt
            if len(receipts) > _MAX_RECEIPTS:
                receipts.popitem(last=False)
        if code is ReturnCode.SUCCESS and self._job is not None:
            self._job.work = self._job.committed = None
            self._servicer.scheduler.resize(self._job, self._usage.bytes_out)
        else:
            self._release()
        return frames

    def _release(self) -> None:
        if self._job is not None:
            self._servicer.scheduler.release(self._job)
            self._job = None

    def interrupt(self, error: ServiceError) -> None:
        """End the call with `error`, unless it has its reply already."""
        if self._committed_reply() is not None:
            return
        if self._timer is not None and not self._timer.expired():
            self._expire_at(0, error.code, error.message)
            self._timer = None
            self._release()

    def _committed_reply(self) -> Reply | None:
        """Give up the job, unless it has taken effect: then its reply must go out."""
        return None if self._job is None else self._job.abandon()

    def _expire_at(self, when: float, code: ReturnCode, message: str) -> None:
        if self._timer is None:  # Interrupted, though the timer has yet to fire.
            raise ServiceError(*self._expiry)
        self._timer.reschedule(when)
        self._expiry = code, message

    async def _answer(self) -> Reply:
        try:
            async with asyncio.timeout(self._limits.stall_timeout) as self._timer:
                return await self._process()
        except TimeoutError:
            return self._committed_reply() or self._make_reply(*self._expiry)
        except ServiceError as error:
            return self._make_reply(error.code, error.message)
        except FrameError as error:
            return self._make_reply(ReturnCode.INVALID_REQUEST, str(error))
        except Exception:
            logger.exception("The server failed on %r", self._request)
            return self._make_reply(ReturnCode.UNKNOWN_ERROR, "the server failed")
        finally:
            self._timer = None

    async def _process(self) -> Reply:
        request, incoming = await self._admit()
        if self._method == pb.METHOD_DESCRIBE:
            return self._make_reply(ReturnCode.SUCCESS, "", self._servicer.describe())
        scheduler = self._servicer.scheduler
        handler = self._find_handler(request)
        priority = self._servicer.priority_of(request)
        job = self._job = Job(
            request,
            handler,
            priority,
            self._reply_with,
            self._deliver,
            self.interrupt,
        )
        read = functools.partial(self._read_work, incoming.buffer, request, handler)
        early = None
        ranks_inputs = self._servicer.input_priority is not None
        if ranks_inputs and not incoming.missing and is_quick_to_read(incoming.buffer):
            # The inputs' priority then counts towards a place in a full queue.
            early = read()
            job.priority += early[1]
        scheduler.reserve(job, request.size)
        self._servicer.admission.spend_nonce(request, self._header)
        while incoming.missing:
            stalled = time.monotonic() + self._limits.stall_timeout
            self._expire_at(
                min(stalled, request.deadline),
                ReturnCode.TIMEOUT,
                "the payload did not arrive in time",
            )
            if not (data := (await self._read()).data):
                raise FrameError("a frame after the first has no data")
            incoming.add(data)
            _require_intact(incoming)
        self._await_handler_until(request.deadline)
        if early or is_quick_to_read(incoming.buffer):
            work, bonus = early or read()
        else:
            work, bonus = await asyncio.to_thread(read)
        if (size := sum(tensor.nbytes for tensor in work.tensors())) > request.size:
            scheduler.resize(job, request.size + size)
        scheduler.set_work(job, work, priority + bonus)
        return await self.reply

    def _read_work(
        self, payload: memoryview, request: Request, handler: Handler
    ) -> tuple[Work, float]:
        """Return the request's contents, and the priority that they add."""
        limit = self._max_request_bytes()
        work = read_work(payload, request, self._header, handler.schema, limit)
        handler._mark_for_batching(work)
        return work, self._servicer.priority_from_inputs(work)

    async def _admit(self) -> tuple[Request, IncomingPayload]:
        frame = await self._read()
        self._servicer.unverified.pop(self, None)
        admission = self._servicer.admission
        self._request_sha256 = hashlib.sha256(frame.header).digest()
        header = read_header(frame)
        with IncomingPayload(header, frame.data, admission.hasher) as incoming:
            admission.verify(header, frame, self._method)
            self._header = header
            request = admission.identify(header)
            # A copy with altered data must not use up the nonce of the original.
            if request.size <= self._limits.max_request_bytes:
                incoming.accept()
                _require_intact(incoming)
        self._request = request
        admission.admit(request, header)
        if request.size > (limit := self._max_request_bytes()):
            message = f"the request has {request.size} bytes, over {limit}"
            raise ServiceError(ReturnCode.TOO_LARGE, message)
        if self._servicer.is_draining:
            raise ServiceError(ReturnCode.NOT_SERVING, "the server is stopping")
        return request, incoming

    async def _read(self) -> Frame:
        message = await self._context.read()
        if not isinstance(message, bytes):
            raise FrameError(
                f"the request ended early, or a frame was over {MAX_FRAME_BYTES} bytes"
            )
        self._usage.bytes_in += len(message)
        return parse_frame(message)

    def _max_request_bytes(self) -> int:
        return min(self._limits.max_request_bytes, self._limits.max_queue_bytes)

    def _find_handler(self, request: Request) -> Handler:
        handler = self._servicer.handlers.get(request.handler)
        if handler is None:
            raise ServiceError(
                ReturnCode.NOT_SERVING,
                f"no handler is named {request.handler!r}; "
                f"the server has {sorted(self._servicer.handlers)}",
            )
        if self._usage.is_backward and not handler.has_backward:
            raise ServiceError(
                ReturnCode.NOT_IMPLEMENTED, f"{request.handler!r} has no backward"
            )
        if self._usage.is_backward and not self._header.receipt:
            self._header.receipt = self._servicer.receipts.get(
                _forward_of(request), b""
            )
        return handler

    def _await_handler_until(self, deadline: float) -> None:
        limits, is_backward = self._limits, self._usage.is_backward
        own = limits.backward_timeout if is_backward else limits.forward_timeout
        if own is not None and (until := time.monotonic() + own) < deadline:
            message = f"no result within the server's limit of {own:g} s"
            self._expire_at(until, ReturnCode.HANDLER_TIMEOUT, message)
        else:
            self._expire_at(deadline, ReturnCode.TIMEOUT, "the deadline passed")

    def _deliver(self, reply: Reply) -> None:
        self._servicer.finished.append((self, reply))

    def _reply_with(self, result: Packed | ServiceError, receipt: bytes) -> Reply:
        if isinstance(result, ServiceError):
            return self._make_reply(result.code, result.message)
        limit = min(
            self._limits.max_reply_bytes, self._header.max_reply_bytes or math.inf
        )
        try:
            payload = encode(result, self._header.reply_compression)
        except SerializationError as error:
            return self._make_reply(ReturnCode.RESPONSE_SERIALIZATION, str(error))
        if payload.size > limit:
            message = f"the reply has {payload.size} bytes, over {limit}"
            return self._make_reply(ReturnCode.TOO_LARGE, message)
        return self._make_reply(ReturnCode.SUCCESS, "", payload, receipt)

    def _make_reply(
        self,
        code: ReturnCode,
        message: str,
        payload: Payload | None = None,
        receipt: bytes = b"",
    ) -> Reply:
        message = printable(message) or "ok"
        header = pb.ReplyHeader(
            request_sha256=self._request_sha256,
            code=code.name,
            message=message,
            revision=self._servicer.revision,
            receipt=receipt,
        )
        frames = self._servicer.admission.sign_reply(
            header, payload or Payload(), self._header
        )
        return Reply(code, message, frames, receipt)

    def _record(self, code: ReturnCode, message: str) -> None:
        seconds = time.monotonic() - self._usage.started
        if self._method != pb.METHOD_DESCRIBE:
            caller = self._request.caller if self._request else None
            self._servicer.stats.record(caller, self._usage, code, seconds)
        logger.debug("%r: %s in %.4f s: %s", self._request, code.name, seconds, message)
