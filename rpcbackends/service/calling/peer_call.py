"""A Forward to one peer and its Backward, with every check on what comes back."""

import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.errors import SerializationError
from rpcbackends.service import numerics
from rpcbackends.service.calling.caller import PeerFault
from rpcbackends.service.calling.peer import Attempt, HandlerInfo, Peer
from rpcbackends.service.calling.policy import Policy
from rpcbackends.service.codes import Outcome, ReturnCode, ServiceError, printable
from rpcbackends.service.identity import Endpoint
from rpcbackends.service.numerics import Gradients, all_finite
from rpcbackends.service.payload import Payload
from rpcbackends.service.schema import (
    Mismatch,
    Schema,
    check_gradients,
    check_inputs,
    check_not_empty,
    check_outputs,
    zero_outputs,
)
from rpcbackends.service.serializer import (
    COMPRESSIONS,
    Modality,
    Packed,
    decode,
    encode,
    pack,
)

_NOTHING = Packed(b"", ()), Payload()
_NOT_CALLED = Outcome(ReturnCode.NO_RETURN, "not called yet", 0.0)


class Arguments:
    """A call's arguments, checked and encoded once however many peers get them."""

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        schema: Schema | None,
        policy: Policy,
    ) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        self.packed, self.payload = _NOTHING
        # Set if the arguments cannot be sent, which is no peer's fault.
        self.error: ServiceError | None = None
        modality = Modality.UNSPECIFIED if schema is None else schema.modality
        try:
            self.packed = pack([self.args, self.kwargs], modality, "[args, kwargs]")
            check_not_empty(args, kwargs, self.packed.tensors)
            if schema is not None:
                check_inputs(schema, args, kwargs)
            self.payload = encode(self.packed, COMPRESSIONS[policy.compression])
        except SerializationError as error:
            self.error = ServiceError(ReturnCode.REQUEST_SERIALIZATION, str(error))
        except Mismatch as error:
            self.error = ServiceError(ReturnCode.REQUEST_SHAPE, str(error))
        except ServiceError as error:
            self.error = ServiceError(error.code, error.message)

    @classmethod
    def of(
        cls,
        inputs: Any,
        kwargs: Mapping[str, Any] | None,
        schema: Schema | None,
        policy: Policy,
    ) -> "Arguments":
        """Take `inputs` for one argument, unless it is a tuple of several."""
        args = inputs if isinstance(inputs, tuple) else (inputs,)
        return cls(args, kwargs or {}, schema, policy)


class PeerCall:
    """One Forward to one peer, and its Backward. One thread uses it at a time.

    The autograd node holds it, and it holds no tensors. Once it is collected, the next
    request to its handler tells the server to let the Forward's graph go.
    """

    def __init__(
        self, endpoint: Endpoint, handler: str, schema: Schema | None, policy: Policy
    ) -> None:
        if not isinstance(handler, str):
            raise TypeError(f"a handler's name is a str, not {type(handler).__name__}")
        self.endpoint = endpoint
        self.handler = handler
        self.policy = policy
        self.outcome = _NOT_CALLED
        self.backward_outcome: Future[Outcome | None] = Future()
        self.has_backward = True
        self._own_schema = schema
        self._schema = schema
        # What ties a Backward to its Forward.
        self._forward_fields = pb.RequestHeader()
        self._release_finalizer: weakref.finalize | None = None

    def error(self, outcome: Outcome, method: str) -> ServiceError:
        where = f"{method} of {self.handler!r} at {self.endpoint.address}"
        return ServiceError(outcome.code, f"{where}: {outcome.message}")

    def use_description(self, handlers: Mapping[str, HandlerInfo]) -> None:
        """Take the published schema, unless the caller gave one of its own."""
        if (info := handlers.get(self.handler)) is not None:
            self._schema = self._own_schema or info.schema
            self.has_backward = info.has_backward

    def forward(
        self, arguments: Arguments, expects_backward: bool, attempt: Attempt, peer: Peer
    ) -> Packed:
        header = self._header(pb.METHOD_FORWARD, expects_backward)
        reply, data = peer.call(header, arguments.payload, attempt)
        output, value = _decode(data)
        if expects_backward:
            self._await_backward(header.nonce, reply, peer)
        if value is None:
            raise ServiceError(ReturnCode.EMPTY_RESPONSE, "the reply holds None")
        # The reply may have shown that the schema changed.
        self.use_description(peer.describe(attempt))
        if self._schema is not None:
            try:
                sizes = check_inputs(self._schema, arguments.args, arguments.kwargs)
                check_outputs(self._schema, value, sizes)
            except Mismatch as error:
                raise _wrong_shape(error) from error
        finite = self._finite(output.tensors, arguments.packed.tensors, attempt)
        return output.holding(finite)

    def _await_backward(self, nonce: bytes, reply: pb.ReplyHeader, peer: Peer) -> None:
        self._forward_fields.forward_nonce = nonce
        self._forward_fields.receipt = reply.receipt
        # The graph holds this call, so no Backward can come once it is collected.
        finished = peer.finished_forwards(self.handler)
        self._release_finalizer = weakref.finalize(self, finished.append, nonce)

    def zeros(self, arguments: Arguments, max_bytes: int) -> Packed | None:
        """Return what stands in for a failed Forward, if its shape is known."""
        if self._schema is None:
            return None
        try:
            sizes = check_inputs(self._schema, arguments.args, arguments.kwargs)
            return pack(zero_outputs(self._schema, sizes, max_bytes))
        except (Mismatch, NotImplementedError):  # Some dtypes cannot be zeroed.
            return None

    def encode_backward(self, inputs: Packed, gradients: Gradients) -> Payload:
        dense = [
            g.to_dense() if g is not None and g.is_sparse else g for g in gradients
        ]
        value = [*inputs.value(), dense]
        try:
            return encode(
                pack(value, inputs.modality), COMPRESSIONS[self.policy.compression]
            )
        except SerializationError as error:
            raise ServiceError(ReturnCode.REQUEST_SERIALIZATION, str(error)) from error

    def backward(
        self,
        payload: Payload,
        arguments: Packed,
        output_gradients: Gradients,
        may_repeat: bool,
        attempt: Attempt,
        peer: Peer,
    ) -> Gradients:
        inputs = arguments.tensors
        header = self._header(pb.METHOD_BACKWARD, may_repeat)
        header.MergeFrom(self._forward_fields)
        _, data = peer.call(header, payload, attempt)
        _, gradients = _decode(data)
        if not may_repeat and self._release_finalizer is not None:
            self._release_finalizer.detach()
        try:
            check_gradients(gradients, inputs)
        except Mismatch as error:
            raise _wrong_shape(error) from error
        wanted = [
            gradient if tensor.requires_grad else None
            for gradient, tensor in zip(gradients, inputs, strict=True)
        ]
        finite = self._finite(wanted, [*inputs, *output_gradients], attempt)
        if self.policy.gradients == "clip":
            return numerics.clip(finite, self.policy.max_gradient_norm)
        return finite

    def _header(self, method: pb.Method, expects_backward: bool) -> pb.RequestHeader:
        return pb.RequestHeader(
            method=method,
            handler=self.handler,
            sequel=pb.SEQUEL_BACKWARD if expects_backward else pb.SEQUEL_NONE,
            evaluation=self.policy.evaluation,
            accepts_non_finite=self.policy.non_finite != "raise",
            reply_compression=COMPRESSIONS[self.policy.compression],
        )

    def _finite(self, received: Gradients, sent: Gradients, attempt: Attempt) -> Any:
        """Apply the policy for NaN and infinity."""
        if all_finite(received):
            return received
        attempt.usage.non_finite = True
        if self.policy.non_finite == "allow":
            return received
        if self.policy.non_finite == "zero":
            return [t if t is None else numerics.zero_non_finite(t) for t in received]
        if all_finite(sent):
            raise PeerFault(ReturnCode.NON_FINITE, "the reply holds NaN or infinity")
        raise ServiceError(
            ReturnCode.NON_FINITE, "the reply holds NaN or infinity, as the request did"
        )


def _wrong_shape(error: Mismatch) -> ServiceError:
    return ServiceError(ReturnCode.RESPONSE_SHAPE, printable(str(error)))


def _decode(data: memoryview) -> tuple[Packed, Any]:
    if not data:
        raise ServiceError(ReturnCode.EMPTY_RESPONSE, "the reply has no payload")
    try:
        packed = decode(data, keep_requires_grad=False)
        return packed, packed.value()
    except SerializationError as error:
        raise ServiceError(ReturnCode.RESPONSE_DESERIALIZATION, str(error)) from error
