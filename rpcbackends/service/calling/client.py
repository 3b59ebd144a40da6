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
    """How a call ended, as in an `Outcome`, and what it returned.

    Attributes:
        output: The handler's output, or what stands in for it after a failure.
        backward: A future that completes in the backward pass, with the Backward's
            `Outcome`, or with None if none was sent.
    """

    output: Any
    backward: "Future[Outcome | None]"

    @classmethod
    def _of(cls, call: PeerCall, output: Any) -> "Result":
        code, message, seconds = vars(call.outcome).values()
        return cls(code, message, seconds, output, call.backward_outcome)


class TensorClient(Caller):
    """Calls one server. Use it in a `with` block, or call `close` when done.

    It connects on the first call, and threads may share it. It also works in a forked
    `DataLoader` worker, unless gRPC's fork support is off, as the `grpc` backend has
    it.

    It dials again when a call has ended unanswered and the connection has been silent
    for a second, or for ten if it never answered. The call that meets the silence times
    out, and is not sent again. It also dials again before a call on a connection that
    has been idle for a minute.

    Args:
        endpoint: The server, as an `Endpoint` or as `PUBLIC_KEY@HOST:PORT`.
        identity: The key to sign with. By default it makes a new one.
        policy: The default `Policy` of its calls.
        tls: The files with which to encrypt calls.
        backoff: When to skip a server that keeps failing. None means never.
        max_reply_bytes: The largest reply to accept, by default 256 MiB.
        reporter: A function that gets the exception that ends the `with` block. It also
            gets a `ServiceError` for each failed call that raises nothing: one that
            zeros stand in for, a discarded Backward, or one of a pool's.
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
        """Return one of the server's handlers as a module, without calling the server.

        Args:
            name: The handler's name.
            schema: What replies must fit. By default they are checked against the
                schema that the server publishes, but a stranger can publish anything.
            **policy: Fields that replace those of the client's `Policy`.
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
    """A server's handler as an `nn.Module`. `TensorClient.module` returns one.

    It is part of the caller's autograd graph, also when its input is integer tokens,
    and can be differentiated once. Outputs go to the device of the first input.

    After `eval()`, the server runs this caller's requests with every layer in
    evaluation mode, whatever others ask for. Otherwise they run in the mode that the
    server has the module in.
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
        """The outcome of the latest Forward, or None before the first."""
        return self._latest.get("forward")

    @property
    def last_backward(self) -> Outcome | None:
        """The outcome of the latest Backward, or None before the first."""
        return self._latest.get("backward")

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the handler, and return its output."""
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
        """Send a Backward that follows no Forward, outside any graph, and wait for it.

        Args:
            inputs: One argument, or a tuple of them.
            gradients: A tensor or None for each output tensor.
            kwargs: The keyword arguments.

        Returns:
            A result whose `output` lists a gradient or None for each input tensor.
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
        """Name the handler and its server when the module is printed."""
        return f"{self.name!r} at {self.client.endpoint.address}"

    def __deepcopy__(self, memo: dict) -> "RemoteHandler":
        """Share the client, so that a model that holds this module can be copied."""
        copied = RemoteHandler(self.client, self.name, self.schema, self.policy)
        return copied.train(self.training)
