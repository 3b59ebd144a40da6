"""The chief's way to every rank's `TrialWorker`, its own included."""

from __future__ import annotations

import contextlib
import functools
import queue
import time
from collections.abc import Mapping
from typing import Any

from torch.futures import Future

from rpcbackends import rpc
from rpcbackends._scheduling.waiting import take
from rpcbackends.errors import RpcError
from rpcbackends.rpc.pools.pool import current_pool
from rpcbackends.training import worker
from rpcbackends.training.errors import WorkloadTimeoutError

_DISMISS_SECONDS = 5.0


class FoundInvalid(Exception):
    def __init__(self, answer: worker.Invalid) -> None:
        self.answer = answer


class RankGroup:
    """Gives each order to all ranks at once. Only the chief's thread uses it.

    The driver of a pool is the only rank of its job: the workers just serve it.
    """

    def __init__(self) -> None:
        self.wants_to_stop = False
        self.dropped: set[str] = set()
        infos = [rpc.get_worker_info()] if current_pool() else rpc.get_worker_infos()
        self._names = {info.id: info.name for info in infos}
        self._workers: dict[int, rpc.RRef[worker.TrialWorker]] = {}
        self._claims: dict[int, Future[Any]] = {}

    @property
    def ranks(self) -> list[int]:
        return sorted(self._names)

    def assemble(self, timeout: float) -> None:
        """Wait until every rank has started its run."""
        self._claims = {
            rank: rpc.rpc_async(name, worker.claim, (timeout + 1,), timeout=0)
            for rank, name in self._names.items()
        }
        self._workers = self._collect(self._claims, "calling run()", timeout)

    def order(
        self, what: str, timeout: float, method: str, *args: Any
    ) -> dict[int, Any]:
        """Have every worker run a method. Raises as soon as one of them does."""
        futures = {
            rank: rpc.rpc_async(
                rref.owner(), worker.perform, (rref, method, args), timeout=timeout + 1
            )
            for rank, rref in self._workers.items()
        }
        try:
            answers: dict[int, worker.Answer] = self._collect(futures, what, timeout)
        except KeyboardInterrupt:
            for future in futures.values():
                future.cancel()  # or its error, that the run has ended, would be logged
            raise
        for answer in answers.values():
            self.wants_to_stop |= answer.wants_to_stop
            self.dropped |= answer.dropped
        return {rank: answer.value for rank, answer in answers.items()}

    def dismiss(self, failure: str | None) -> None:
        """End the run on every rank that is, or later gets, in it."""
        told: list[Future[Any]] = []
        for claim in self._claims.values():
            claim.add_done_callback(functools.partial(_dismiss, failure, told))
        self._claims, self._workers = {}, {}
        # So that no rank takes this process's exit for a crash.
        for call in list(told):
            with contextlib.suppress(RpcError):
                call.wait()

    def _collect(
        self, futures: Mapping[int, Future[Any]], what: str, timeout: float
    ) -> dict[int, Any]:
        deadline = time.monotonic() + timeout
        finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        for rank, future in futures.items():
            future.add_done_callback(functools.partial(_put, finished, rank))
        values: dict[int, Any] = {}
        while len(values) < len(futures):
            try:
                rank = take(finished, max(0, deadline - time.monotonic()))
            except queue.Empty:
                late = [self._names[r] for r in sorted(futures) if r not in values]
                raise WorkloadTimeoutError(
                    f"{', '.join(late)} did not finish {what} within {timeout:g} s"
                ) from None
            values[rank] = futures[rank].wait()
            if isinstance(values[rank], worker.Invalid):
                raise FoundInvalid(values[rank])
        return dict(sorted(values.items()))


def _put(finished: queue.SimpleQueue[int], rank: int, _: Future[Any]) -> None:
    finished.put(rank)


def _dismiss(failure: str | None, told: list[Future[Any]], claim: Future[Any]) -> None:
    # A rank that cannot be reached needs no telling.
    with contextlib.suppress(RpcError):
        if (rref := claim.wait()) is not None:
            request = rref.owner(), worker.end, (rref, failure)
            told.append(rpc.rpc_async(*request, timeout=_DISMISS_SECONDS))
