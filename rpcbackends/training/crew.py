"""The chief's hold on every rank's host, its own included."""

from __future__ import annotations

import contextlib
import functools
import queue
import time
from collections.abc import Mapping
from typing import Any

from torch.futures import Future

from rpcbackends import rpc
from rpcbackends.errors import RpcError
from rpcbackends.training import host
from rpcbackends.training.errors import WorkloadTimeoutError

_FAREWELL_SECONDS = 5.0


class FoundInvalid(Exception):
    def __init__(self, answer: host.Invalid) -> None:
        self.answer = answer


class Crew:
    def __init__(self) -> None:
        self.wants_to_stop = False
        self.dropped: set[str] = set()
        self._names = {info.id: info.name for info in rpc.get_worker_infos()}
        self._hosts: dict[int, rpc.RRef[host.Host]] = {}
        self._claims: dict[int, Future[Any]] = {}

    @property
    def ranks(self) -> list[int]:
        return sorted(self._names)

    def assemble(self, timeout: float) -> None:
        """Wait until every rank has started its run."""
        self._claims = {
            rank: rpc.rpc_async(name, host.claim, (timeout + 1,), timeout=0)
            for rank, name in self._names.items()
        }
        self._hosts = self._collect(self._claims, "calling run()", timeout)

    def order(
        self, what: str, timeout: float, method: str, *args: Any
    ) -> dict[int, Any]:
        """Have every host run a method. Raises as soon as one of them does."""
        futures = {
            rank: rpc.rpc_async(
                rref.owner(), host.perform, (rref, method, args), timeout=timeout + 1
            )
            for rank, rref in self._hosts.items()
        }
        answers: dict[int, host.Answer] = self._collect(futures, what, timeout)
        for answer in answers.values():
            self.wants_to_stop |= answer.wants_to_stop
            self.dropped |= answer.dropped
        return {rank: answer.value for rank, answer in answers.items()}

    def dismiss(self, failure: str | None) -> None:
        """End the run on every rank that is, or later gets, in it."""
        told: list[Future[Any]] = []
        for claim in self._claims.values():
            claim.add_done_callback(functools.partial(_dismiss, failure, told))
        self._claims, self._hosts = {}, {}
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
                rank = finished.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                late = [self._names[r] for r in sorted(futures) if r not in values]
                raise WorkloadTimeoutError(
                    f"{', '.join(late)} did not finish {what} within {timeout:g} s"
                ) from None
            values[rank] = futures[rank].wait()
            if isinstance(values[rank], host.Invalid):
                raise FoundInvalid(values[rank])
        return dict(sorted(values.items()))


def _put(finished: queue.SimpleQueue[int], rank: int, _: Future[Any]) -> None:
    finished.put(rank)


def _dismiss(failure: str | None, told: list[Future[Any]], claim: Future[Any]) -> None:
    # A rank that cannot be reached needs no telling.
    with contextlib.suppress(RpcError):
        if (rref := claim.wait()) is not None:
            request = rref.owner(), host.end, (rref, failure)
            told.append(rpc.rpc_async(*request, timeout=_FAREWELL_SECONDS))
