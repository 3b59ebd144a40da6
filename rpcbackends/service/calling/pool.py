"""`ClientPool`: one call to many servers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rpcbackends._arguments import check_positive
from rpcbackends.service.calling.caller import Caller
from rpcbackends.service.calling.client import Result
from rpcbackends.service.calling.graph import CallGroup, run_backward, run_forward
from rpcbackends.service.calling.peer_call import Arguments, PeerCall
from rpcbackends.service.codes import ReturnCode
from rpcbackends.service.identity import Endpoint
from rpcbackends.service.schema import Schema


class PoolResult(tuple[Result, ...]):
    """A tuple with one `Result` for each endpoint, in order."""

    @property
    def outputs(self) -> list[Any]:
        """The output of each call."""
        return [result.output for result in self]

    @property
    def codes(self) -> list[ReturnCode]:
        """The code of each call."""
        return [result.code for result in self]

    @property
    def messages(self) -> list[str]:
        """The message of each call."""
        return [result.message for result in self]

    @property
    def times(self) -> list[float]:
        """The seconds that each call took."""
        return [result.seconds for result in self]

    @property
    def mask(self) -> torch.Tensor:
        """True for each endpoint that succeeded."""
        return torch.tensor([result.ok for result in self])


class ClientPool(Caller):
    """Calls many servers at once. Use it in a `with` block, or call `close` when done.

    `identity`, `policy`, `tls`, `backoff`, `max_reply_bytes` and `reporter` are as for
    `TensorClient`.

    Args:
        max_channels: How many connections to keep. Beyond that it closes the one that
            has been idle for longest, and never a busy one.
        max_concurrency: How many calls may run at a time.
    """

    @property
    def channels(self) -> list[Endpoint]:
        """The endpoints with an open channel, least recently used first."""
        with self._lock:
            return list(self._peers)

    def forward(
        self,
        endpoints: Sequence[Endpoint | str],
        handler: str | Sequence[str],
        inputs: Any,
        *,
        kwargs: Mapping[str, Any] | None = None,
        schema: Schema | None = None,
        quorum: int | None = None,
        backward_quorum: int | None = None,
        grace: float = 0.0,
        **policy: Any,
    ) -> PoolResult:
        """Call a handler at every endpoint at once, as one node of the autograd graph.

        A failed call's output is None. The backward pass raises if the Backward of any
        output that was used fails, though the other servers have taken their steps.
        With `on_failure="zeros"`, zeros stand in for failed outputs and gradients,
        shaped by the schema or else like another server's output.

        Args:
            endpoints: The servers.
            handler: The handler's name, or a list with one for each endpoint.
            inputs: One argument, or a tuple of several. A list has one such item for
                each endpoint.
            kwargs: Keyword arguments for every call.
            schema: What replies must fit, in place of what each server publishes.
            quorum: Once this many calls have succeeded, cancel the rest.
            backward_quorum: The same for the Backwards. Once this many have succeeded,
                the gradients of those that fail are left out.
            grace: The seconds that the rest may still take once a quorum is met.
            **policy: Fields that replace those of the pool's `Policy`.

        Raises:
            ServiceError: Fewer calls than `quorum` succeeded, or none did, and zeros do
                not stand in.
        """
        group = self._group(
            endpoints, handler, schema, quorum, backward_quorum, grace, policy
        )
        outputs = run_forward(group, _arguments(group, inputs, kwargs, schema))
        return PoolResult(map(Result._of, group.calls, outputs))

    def backward(
        self,
        endpoints: Sequence[Endpoint | str],
        handler: str | Sequence[str],
        inputs: Any,
        gradients: Any,
        *,
        kwargs: Mapping[str, Any] | None = None,
        schema: Schema | None = None,
        quorum: int | None = None,
        grace: float = 0.0,
        **policy: Any,
    ) -> PoolResult:
        """Send every endpoint a Backward that follows no Forward.

        A list of `gradients` has one item for each endpoint, and a tuple is for several
        outputs. The rest is as in `forward` and `RemoteHandler.backward`.
        """
        group = self._group(endpoints, handler, schema, quorum, None, grace, policy)
        count = len(group.calls)
        each = gradients if isinstance(gradients, list) else [gradients] * count
        _require_one_each(each, "gradients", count)
        found = run_backward(group, _arguments(group, inputs, kwargs, schema), each)
        return PoolResult(map(Result._of, group.calls, found))

    def _group(
        self,
        endpoints: Sequence[Endpoint | str],
        handler: str | Sequence[str],
        schema: Schema | None,
        quorum: int | None,
        backward_quorum: int | None,
        grace: float,
        policy: Mapping[str, Any],
    ) -> CallGroup:
        if isinstance(endpoints, str | Endpoint) or not endpoints:
            raise ValueError("endpoints must be a list with at least one endpoint")
        count = len(endpoints)
        check_positive(grace=grace or None)
        for name, size in ("quorum", quorum), ("backward_quorum", backward_quorum):
            if size is not None and size not in range(1, count + 1):
                raise ValueError(f"{name} must be from 1 to {count}, not {size}")
        chosen = dataclasses.replace(self.policy, **policy) if policy else self.policy
        names = [handler] * count if isinstance(handler, str) else handler
        _require_one_each(names, "handlers", count)
        calls = [
            PeerCall(Endpoint.parse(endpoint), name, schema, chosen)
            for endpoint, name in zip(endpoints, names, strict=True)
        ]
        return CallGroup(self, calls, chosen, quorum, backward_quorum, grace)


def _arguments(
    group: CallGroup,
    inputs: Any,
    kwargs: Mapping[str, Any] | None,
    schema: Schema | None,
) -> list[Arguments]:
    if not isinstance(inputs, list):
        return [Arguments.of(inputs, kwargs, schema, group.policy)] * len(group.calls)
    _require_one_each(inputs, "inputs", len(group.calls))
    return [Arguments.of(given, kwargs, schema, group.policy) for given in inputs]


def _require_one_each(items: Sequence[Any], what: str, count: int) -> None:
    if len(items) != count:
        raise ValueError(f"got {len(items)} {what} for {count} endpoints")
