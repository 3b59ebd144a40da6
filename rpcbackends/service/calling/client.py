"""`TensorClient`: one server's handlers, as modules."""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from torch import nn

from rpcbackends.service.calling.caller import DEFAULT_BACKOFF, Caller, Reporter
from rpcbackends.service.calling.graph import CallGroup, run_backward, run_forward
from rpcbackends.service.calling.peer import Attempt, HandlerInfo, Peer
from rpcbackends.service.calling.peer_call import Arguments, PeerCall
from rpcbackends.service.calling.policy import Backoff, Policy
from rpcbackends.service.codes import Outcome
from rpcbackends.service.frames import DEFAULT_MAX_PAYLOAD_BYTES
from rpcbackends.service.identity import Endpoint, Identity, Tls
from rpcbackends.service.schema import Schema
from rpcbackends.service.stats import Usage

MAX_BACKGROUND_CALLS = 16


@dataclass(frozen=True)
class Result(Outcome):
    """A Forward's outcome and `output`.

    `backward` completes in the backward pass, with None if nothing was sent.
    """

    output: Any
    backward: "Future[Outcome | None]"

    @classmethod
    def _of(cls, call: PeerCall, output: Any) -> "Result":
        code, message, seconds = vars(call.outcome).values()
        return cls(code, message, seconds, output, call.backward_outcome)


class TensorClient(Caller):
    """Calls one server. It connects on the first call; close it when done.

    Without an `identity` it signs with a new random one. `backoff=None` switches
    the circuit breaker off. `reporter` gets the exception that ends a `with` block,
    and a ServiceError for each failed call that raises nothing.
    """

    def __init__(
        self,
        endpoint: Endpoint | str,
        *,
        identity: Identity | None = None,
        policy: Policy | None = None,
        tls: Tls | None = None,
        backoff: Backoff | None = DEFAULT_BACKOFF,
        max_reply_bytes: int = DEFAULT_MAX_PAYLOAD_BYTES,
        reporter: Reporter | None = None,
    ) -> None:
        self.endpoint = Endpoint.parse(endpoint)
        super().__init__(
            identity=identity,
            policy=policy,
            tls=tls,
            backoff=backoff,
            max_reply_bytes=max_reply_bytes,
            max_concurrency=MAX_BACKGROUND_CALLS,
            reporter=reporter,
        )

    def module(
        self, name: str, *, schema: Schema | None = None, **policy: Any
    ) -> "RemoteHandler":
        """Return the handler `name` as a module, without contacting the server.

        Replies are checked against `schema`, or else against the one that the server
        publishes. Other keywords replace fields of the client's policy.
        """
        return RemoteHandler(
            self, name, schema, dataclasses.replace(self.policy, **policy)
        )

    def describe(self) -> dict[str, HandlerInfo]:
        """Ask the server for its handlers, by name."""
        usage = Usage(is_backward=False)
        attempt = Attempt(usage, usage.started + self.policy.timeout)
        return dict(self._with_peer(self.endpoint, Peer.describe, attempt, True))

    def is_serving(self) -> bool:
        """Run the standard gRPC health check, which is not signed."""
        return self._with_peer(self.endpoint, Peer.is_serving, self.policy.timeout)


class RemoteHandler(nn.Module):
    """A server's handler in the caller's autograd graph. See `TensorClient.module`.

    After `eval()`, its calls run in evaluation mode, whatever mode others ask for.
    `last_forward` and `last_backward` are the outcomes of its latest calls.
    """

    def __init__(
        self, client: TensorClient, name: str, schema: Schema | None, policy: Policy
    ) -> None:
        super().__init__()
        self.client = client
        self.name = name
        self.schema = schema
        self.policy = policy
        # Setting an attribute of a module is slow.
        self._latest: dict[str, Outcome] = {}

    @property
    def last_forward(self) -> Outcome | None:
        return self._latest.get("forward")

    @property
    def last_backward(self) -> Outcome | None:
        return self._latest.get("backward")

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs).output

    def call(self, /, *args: Any, **kwargs: Any) -> Result:
        """Call the handler, and return its output with the code, message and time."""
        call = self._new_call()
        group = CallGroup(
            self.client, [call], self.policy, on_backward=self._note_backward
        )
        try:
            [output] = run_forward(
                group, [Arguments(args, kwargs, self.schema, self.policy)]
            )
        finally:
            self._latest["forward"] = call.outcome
        return Result._of(call, output)

    def backward(
        self, inputs: Any, gradients: Any, *, kwargs: Mapping[str, Any] | None = None
    ) -> Result:
        """Send a Backward that follows no Forward, and wait for it.

        `inputs` is one argument, or a tuple of them. `gradients` has a tensor or None
        for each output tensor. The result's `output` lists a gradient or None for each
        input tensor.
        """
        call = self._new_call()
        given = Arguments.of(inputs, kwargs, self.schema, self.policy)
        try:
            group = CallGroup(self.client, [call], self.policy)
            [found] = run_backward(group, [given], [gradients])
        finally:
            self._note_backward(call.outcome)
        return Result._of(call, found)

    def _new_call(self) -> PeerCall:
        policy = self.policy
        if not self.training:
            policy = dataclasses.replace(policy, evaluation=True)
        return PeerCall(self.client.endpoint, self.name, self.schema, policy)

    def _note_backward(self, outcome: Outcome) -> None:
        self._latest["backward"] = outcome

    def extra_repr(self) -> str:
        return f"{self.name!r} at {self.client.endpoint.address}"

    def __deepcopy__(self, memo: dict) -> "RemoteHandler":
        """Share the client, so that a model that holds this module can be copied."""
        copied = RemoteHandler(self.client, self.name, self.schema, self.policy)
        return copied.train(self.training)
