"""What a client and a pool share: channels, threads and statistics."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from rpcbackends._arguments import check_positive
from rpcbackends.errors import ShutdownError
from rpcbackends.observe.guard import Guard
from rpcbackends.observe.report import report_failure
from rpcbackends.service.calling.channels import Dialer
from rpcbackends.service.calling.peer import Attempt, HandlerInfo, Peer
from rpcbackends.service.calling.policy import PEER_FAULTS, Backoff, Policy
from rpcbackends.service.codes import Outcome, ReturnCode, ServiceError
from rpcbackends.service.frames import DEFAULT_MAX_PAYLOAD_BYTES
from rpcbackends.service.identity import Endpoint, Identity, Tls
from rpcbackends.service.stats import Stats, StatsTable

logger = logging.getLogger(__name__)

T = TypeVar("T")
Reporter = Callable[[BaseException], None]

DEFAULT_BACKOFF = Backoff()
MAX_PEERS_IN_STATS = 4096


class PeerFault(ServiceError):
    """A failure that is the peer's, although its code need not be."""


class Caller:
    """The base of `TensorClient` and `ClientPool`. Safe to share between threads."""

    def __init__(
        self,
        *,
        identity: Identity | None = None,
        policy: Policy | None = None,
        tls: Tls | None = None,
        backoff: Backoff | None = DEFAULT_BACKOFF,
        max_reply_bytes: int = DEFAULT_MAX_PAYLOAD_BYTES,
        max_channels: int = 500,
        max_concurrency: int = 256,
        reporter: Reporter | None = None,
    ) -> None:
        check_positive(max_channels=max_channels, max_concurrency=max_concurrency)
        self.identity = identity or Identity.generate()
        self.policy = policy or Policy()
        self._dialer = Dialer(self.identity, tls, backoff, max_reply_bytes)
        self._max_channels = max_channels
        self._reporter = reporter
        self._lock = threading.Lock()
        self._is_closed = False
        self._peers: dict[Endpoint, Peer] = {}  # the least recently used first
        self._stats = StatsTable(MAX_PEERS_IN_STATS)
        self._threads = ThreadPoolExecutor(max_concurrency, "rpcbackends-service-call")
        # Each call in the background holds a copy of its tensors, so few may pile up.
        self._slots = threading.Semaphore(max_concurrency)

    def stats(self) -> Stats:
        """Return the counts of calls, in all and by each server's public key."""
        return self._stats.snapshot()

    def close(self, wait: bool = True) -> None:
        """Close the channels. May be repeated.

        Backward calls that run in the background finish first, if `wait` is set.
        """
        try:
            if wait:
                self._threads.shutdown()
        finally:
            with self._lock:
                self._is_closed = True
                peers, self._peers = self._peers, {}
            for peer in peers.values():
                peer.close()
            self._threads.shutdown()
            self._dialer.hasher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        try:
            self.close(wait=error is None)
        finally:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            if error is not None and not is_clean_exit and self._reporter is not None:
                what = f"The {type(self).__name__}'s block"
                report_failure(error, what, self._reporter)

    def _report(self, error: ServiceError) -> None:
        """Tell the reporter of a failed call that raises nothing."""
        if self._reporter is not None:
            Guard("failure reporter").call(self._reporter, error)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ShutdownError(f"the {type(self).__name__} has been closed")

    def _known_handlers(self, endpoint: Endpoint) -> dict[str, HandlerInfo]:
        with self._lock:
            return self._peers[endpoint].handlers if endpoint in self._peers else {}

    def _submit(self, function: Callable[[], Any]) -> Future:
        self._slots.acquire()
        try:
            future = self._threads.submit(function)
        except BaseException:
            self._slots.release()
            raise
        future.add_done_callback(lambda _: self._slots.release())
        return future

    def _with_peer(self, endpoint: Endpoint, use: Callable[..., T], *args: Any) -> T:
        """Return `use(peer, *args)`. The peer's channel stays open meanwhile."""
        with self._lock:
            self._check_open()
            peer = self._peers.pop(endpoint, None) or Peer(endpoint, self._dialer)
            self._peers[endpoint] = peer
            peer.users += 1
        try:
            return use(peer, *args)
        finally:
            for idle in self._leave(peer):
                idle.close()

    def _leave(self, peer: Peer) -> list[Peer]:
        """Stop using a channel, and take out the longest-idle ones beyond the cap."""
        with self._lock:
            peer.users -= 1
            excess = len(self._peers) - self._max_channels
            if excess <= 0:
                return []
            idle = [key for key, known in self._peers.items() if not known.users]
            return [self._peers.pop(known) for known in idle[:excess]]

    def _attempt(
        self, endpoint: Endpoint, attempt: Attempt, step: Callable[[Peer], Any]
    ) -> tuple[Any, Outcome]:
        """Run one step against a peer, behind its breaker, and record the outcome."""
        try:
            value = self._with_peer(endpoint, _behind_breaker, step)
        except ServiceError as error:
            return None, self._record(endpoint, attempt, error.code, error.message)
        except ShutdownError as error:
            code = ReturnCode.CANCELLED
            return None, self._record(endpoint, attempt, code, str(error))
        return value, self._record(endpoint, attempt, ReturnCode.SUCCESS, "ok")

    def _record(
        self, endpoint: Endpoint, attempt: Attempt, code: ReturnCode, message: str
    ) -> Outcome:
        outcome = Outcome(code, message, time.monotonic() - attempt.usage.started)
        self._stats.record(endpoint.public_key, attempt.usage, code, outcome.seconds)
        logger.debug("%s: %r, %r", endpoint, outcome, attempt.usage)
        return outcome


def _behind_breaker(peer: Peer, step: Callable[[Peer], Any]) -> Any:
    is_probe = peer.breaker.enter()
    code, is_fault = ReturnCode.CANCELLED, False
    try:
        value = step(peer)
        code = ReturnCode.SUCCESS
        return value
    except ServiceError as error:
        code = error.code
        is_fault = code in PEER_FAULTS or isinstance(error, PeerFault)
        raise
    finally:
        peer.breaker.leave(is_probe, code, is_fault)
