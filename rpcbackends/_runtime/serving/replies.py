"""Encodes and sends what a job has for its caller: a result, an error or an item."""

import functools
from collections.abc import Sequence
from typing import Any

from rpcbackends import _torch
from rpcbackends._group.router import Router
from rpcbackends._protocol.messages import (
    Create,
    ExtensionHeaders,
    Failure,
    Item,
    Result,
)
from rpcbackends._runtime.jobs import Job
from rpcbackends._runtime.requests import new_tuple
from rpcbackends._runtime.unread import Unread, UnreadErrors
from rpcbackends._wire.failures import pack_error, unpack_error
from rpcbackends._wire.snapshots import snapshot
from rpcbackends._wire.values import Encoded
from rpcbackends.errors import SerializationError, WorkerLostError
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

PackedError = Sequence[Any]  # as `pack_error` gives it


class RemoteFailure(Unread):
    """The failure of a `remote` function, kept as it will be sent."""

    def __init__(self, packed: PackedError, what: str) -> None:
        super().__init__(functools.partial(unpack_error, packed), what)
        self.packed = packed


class Replies:
    """Keeps no state. Encoding runs user code, so reader threads never call it.

    The result of a `remote` call, or its error, stays here as the RRef's value, and its
    caller is only told that the call has ended.
    """

    def __init__(self, router: Router, unread: UnreadErrors) -> None:
        self._router = router
        self._unread = unread
        self._me = str(router.myself.member)

    def pack(self, error: BaseException) -> PackedError:
        return pack_error(error, self._me)

    def send_result(
        self, job: Job, result: Any, versions: list[int] | None = None
    ) -> int:
        """Send the result, or the reason why it cannot be sent. Return the size.

        `versions` are those of its tensors when the function returned it.
        """
        if type(job.request) is Create and job.value is not None:
            try:
                if job.options.actor is not None:  # whose next call could change it
                    result = snapshot(result, keeps_graph=bool(job.hooks))
            except BaseException as error:
                return self.send_failure(job, self.pack(error))
            value, job.value = job.value, None
            value.settle(result)
            result = None
        encoded = headers = None
        try:
            if result is not None or job.hooks:
                encoded, headers = _encode(job, result)
            if versions and versions != _torch.tensor_versions(result):
                raise SerializationError(
                    f"the result of {job.function} was changed in place while it "
                    f"waited for {job.peer.member.name} to read earlier ones"
                )
            message = new_tuple(Result, (job.request.call_id, headers, job.items_sent))
            return self._send(job, message, encoded)
        except BaseException as error:
            return self.send_failure(job, self.pack(error))

    def send_failure(self, job: Job, packed: PackedError) -> int:
        job.failed = True
        logger.debug("%s failed: %s", job.function, packed[0])
        if type(job.request) is Create and job.value is not None:
            value, job.value = job.value, None
            failure = RemoteFailure(packed, f"{job.function} on {self._me}")
            self._unread.watch(value, failure)
            value.settle(failure=failure)
            return self.send_result(job, None)
        call_id, items = job.request.call_id, job.items_sent
        try:
            return self._send(job, Failure(call_id, packed, items), None)
        except Exception as error:
            return self._send(job, Failure(call_id, self.pack(error), items), None)

    def send_item(self, job: Job, item: Any) -> None:
        encoded, headers = _encode(job, item)
        message = new_tuple(Item, (job.request.call_id, job.items_sent, headers))
        job.bytes_sent += self._router.send(job.peer, message, encoded)
        job.items_sent += 1

    def _send(self, job: Job, answer: Result | Failure, encoded: Encoded | None) -> int:
        try:
            return self._router.send(job.peer, answer, encoded)
        except WorkerLostError:
            logger.debug("the caller of %s is gone", job.function)
            return 0


def _encode(job: Job, value: Any) -> tuple[Encoded, ExtensionHeaders | None]:
    encoded = Encoded(value, job.peer.allocate)
    if not job.hooks:
        return encoded, None
    return encoded, {key: hook.pack(encoded.tensors) for key, hook in job.hooks.items()}
