"""Spreads items over actors, and yields the results in order.

A lane is one actor: the program's own, or a `Mapper` that holds the function of a
`pool.map` on one worker. The thread that reads the results does all the feeding, so the
input is read on that thread, in its contexts, and only so far ahead of it.

Quick items travel in batches, and a lane gets its next batch while it runs one. Slow
items go one at a time to a lane that is free, so that none waits behind another.
"""

import abc
import asyncio
import collections
import functools
import heapq
import itertools
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

from rpcbackends._arguments import check_count
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.unread import Unread
from rpcbackends._scheduling.outcome import MakeError
from rpcbackends._scheduling.signals import finalize, finalizer, shielded
from rpcbackends._scheduling.waiting import Notifier
from rpcbackends._wire.failures import pack_error, unpack_error
from rpcbackends._wire.names import display_name
from rpcbackends.errors import (
    ActorRestartedError,
    RpcError,
    RpcTimeoutError,
    SerializationError,
    WorkerLostError,
)
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.rpc.actors import ActorHandle, build
from rpcbackends.rpc.timeouts import seconds_for

logger = RuntimeLogger(__name__)

_BATCH_SECONDS = 0.02  # the aim, there and back
_SLOW_SECONDS = 0.1
_UNBUILT_SECONDS = 60.0  # before an actor that failed to be rebuilt is tried again
_MOST_IN_BATCH = 1024
_AHEAD = 32  # items for each lane, or else four batches
_IMMUTABLE = {type(None), bool, int, float, str, bytes}

# The results of a batch's first items, and the error of the next if it has failed.
Answer = tuple[list[Any], BaseException | None]


class Lanes(abc.ABC):
    name: str
    most_in_batch = concurrency = 1

    @abc.abstractmethod
    def open(self, must_wait: bool) -> list[ActorHandle]:
        """Return the lanes that take items now. With `must_wait`, some, or raise."""

    @abc.abstractmethod
    def send(self, lane: ActorHandle, items: list[Any]) -> Future[Any]: ...

    @abc.abstractmethod
    def read(self, result: Any) -> Answer: ...

    def needs_its_state(self, lane: ActorHandle) -> bool:
        """Say whether a retry must not hide it from the program that this was lost."""
        return False


class ActorLanes(Lanes):
    def __init__(
        self,
        handles: list[ActorHandle],
        method: str,
        concurrency: int,
        timeout: float,
        retries: int,
    ) -> None:
        seconds_for(current_agent(), timeout)
        self.name, self.concurrency = method, concurrency
        self._methods = {
            h: getattr(h, method).options(timeout=timeout) for h in handles
        }
        self._retries = retries
        self._passed_over: set[ActorHandle] = set()

    def open(self, must_wait: bool) -> list[ActorHandle]:
        handles = list(itertools.filterfalse(self._is_passed_over, self._methods))
        if (awake := [handle for handle in handles if handle._wake()]) or not must_wait:
            return awake
        return [h for h in handles if h._may_return()] or list(self._methods)

    def needs_its_state(self, lane: ActorHandle) -> bool:
        return lane._may_have_state(beyond=self.name)

    def _is_passed_over(self, lane: ActorHandle) -> bool:
        if not (self._retries and lane._is_empty() and self.needs_its_state(lane)):
            return False
        if lane not in self._passed_over:
            self._passed_over.add(lane)
            logger.warning("the map goes on without %r, which lost its state", lane)
        return True

    def send(self, lane: ActorHandle, items: list[Any]) -> Future[Any]:
        return self._methods[lane](*items)

    def read(self, result: Any) -> Answer:
        return [result], None


class WorkerLanes(Lanes):
    most_in_batch = _MOST_IN_BATCH

    def __init__(
        self,
        func: Callable[[Any], Any],
        find_workers: Callable[[bool], dict[int, str]],
        timeout: float,
    ) -> None:
        seconds_for(current_agent(), timeout)
        self.name = display_name(func)
        self._func = func
        self._find_workers = find_workers
        self._timeout = timeout
        self._mappers: dict[int, ActorHandle] = {}  # by incarnation

    def open(self, must_wait: bool) -> list[ActorHandle]:
        self._mappers = {
            worker: self._mappers.get(worker)
            or ActorHandle(
                build(name, Mapper, (self._func,), None, 1), f"{self.name} in pool"
            )
            for worker, name in self._find_workers(must_wait).items()
        }
        return list(self._mappers.values())

    def send(self, lane: ActorHandle, items: list[Any]) -> Future[Any]:
        return lane.map.options(timeout=self._timeout)(*items)

    def read(self, result: Any) -> Answer:
        *results, packed = result
        return results, packed and unpack_error(packed)


class Mapper:
    """Runs a function on one worker, so that the function is sent only once."""

    def __init__(self, func: Callable[[Any], Any]) -> None:
        self._func = func
        self._last: Any = None

    def map(self, *items: Any) -> list[Any]:
        """Return results, then an error or None. It stops if the items prove slow."""
        func, results = self._func, list[Any]()
        deadline = time.monotonic() + _SLOW_SECONDS
        for item in items:
            try:
                if type(result := func(item)) is types.CoroutineType:
                    result = asyncio.run(result)
            except Exception as error:
                return [*results, pack_error(error, str(current_agent().me))]
            results.append(result)
            is_reused, self._last = _is_reused(result, self._last), result
            if is_reused or time.monotonic() >= deadline:
                break
        return [*results, None]


def _is_reused(value: Any, last: Any) -> bool:
    """Say whether this looks like a buffer, to be sent before it is refilled."""
    return value is last and type(value) not in _IMMUTABLE


class _Batch(NamedTuple):
    start: int  # the place of its first item
    items: list[Any]
    failures: int = 0  # of each item so far
    failed_on: ActorHandle | None = None

    def part(self, first: int, stop: int | None = None) -> "_Batch":
        return self._replace(start=self.start + first, items=self.items[first:stop])


def start(
    lanes: Lanes, items: Iterable[Any], retries: int, progress: bool
) -> Iterator[Any]:
    check_count("retries", retries)
    results = _Map(lanes, iter(items), retries).results()
    if not (progress and getattr(sys.stderr, "isatty", bool)()):
        return results
    return _with_bar(
        results, lanes.name, len(items) if isinstance(items, Sized) else None
    )


def _with_bar(results: Iterator[Any], name: str, total: int | None) -> Iterator[Any]:
    from tqdm import tqdm

    yield from tqdm(results, name.rpartition(":")[2], total, leave=False)


class _Map:
    def __init__(self, lanes: Lanes, items: Iterator[Any], retries: int) -> None:
        self._lanes = lanes
        self._items: Iterator[Any] | None = items  # until no more are to be read
        self._retries = retries
        self._read = self._yielded = 0  # how many items have been
        self._last_item: Any = None
        self._size, self._most = 1, lanes.most_in_batch
        warning = "the map of %s never ran: iterate over it"
        self._if_unused = finalize(self, logger.warning, warning, lanes.name)
        self._is_quick: dict[ActorHandle, bool] = {}  # each lane's last batch
        self._resting: dict[ActorHandle, float] = {}  # until when, after a timeout
        self._unsent: list[_Batch] = []  # a heap of those that must go again
        self._flying: dict[Future[Any], tuple[ActorHandle, _Batch]] = {}
        self._landed: collections.deque[tuple[Future[Any], float]] = collections.deque()
        self._changed = Notifier()
        self._answers: dict[int, Answer] = {}  # by the place of their first items
        # Each is read as it is raised, for only then does the program know of a loss.
        self._failures: dict[int, MakeError] = {}

    @finalizer
    def results(self) -> Iterator[Any]:
        self._if_unused.detach()
        try:
            while self._items or self._yielded < self._read:
                while self._landed:
                    self._take(*self._landed.popleft())
                self._feed()
                if (answer := self._answers.pop(self._yielded, None)) is not None:
                    self._yielded += len(answer[0])
                    yield from answer[0]
                    if answer[1] is not None:
                        if failure := self._failures.get(self._yielded):
                            failure()
                        raise answer[1]
                elif self._flying:  # and look for new workers now and then
                    self._changed.wait_for(lambda: self._landed, 0.5)
        finally:
            self._cancel()

    @shielded
    def _cancel(self) -> None:
        for future in self._flying:
            future.cancel()
            if (failure := future.outcome.failure) is not None:
                getattr(failure, "peek", failure)()  # or it would be logged as unread
        self._flying.clear()
        self._landed.clear()
        self._answers.clear()

    # Sending

    def _feed(self) -> None:
        if not (self._items or self._unsent):
            return
        is_idle = not self._flying and self._yielded not in self._answers
        try:
            lanes, now = self._lanes.open(must_wait=is_idle), time.monotonic()
        except WorkerLostError as error:
            if not self._unsent:
                raise
            self._give_up(heapq.heappop(self._unsent), error)
            return
        rested = [lane for lane in lanes if self._resting.get(lane, now) <= now]
        loads = dict.fromkeys(rested or lanes, 0)
        slots = self._lanes.concurrency
        for lane, batch in self._flying.values():
            if lane in loads:  # a suspect may kill its worker, so nothing follows it
                loads[lane] += 2 * slots if batch.failures else 1
        ahead = len(loads) * max(_AHEAD, 4 * self._size, 4 * slots)
        while loads:
            if self._unsent and self._unsent[0].failures:
                free = [it for it in self._fit_for_retry(loads) if loads[it] < slots]
            else:
                free = [it for it in loads if loads[it] < slots * self._depth(it)]
            if not free:
                return
            lane = min(free, key=loads.__getitem__)
            if not self._unsent and self._read - self._yielded < ahead:
                self._read_batch()
            if not self._unsent:
                return
            batch = heapq.heappop(self._unsent)
            if len(batch.items) > (size := 1 if batch.failures else self._size):
                heapq.heappush(self._unsent, batch.part(size))
            self._send(lane, batch.part(0, size))
            loads[lane] += 2 * slots if batch.failures else 1

    def _depth(self, lane: ActorHandle) -> int:
        return 2 if self._is_quick.get(lane) else 1

    def _fit_for_retry(self, lanes: Iterable[ActorHandle]) -> list[ActorHandle]:
        live = [lane for lane in lanes if lane._is_reachable()] or list(lanes)
        return [lane for lane in live if lane != self._unsent[0].failed_on] or live

    def _read_batch(self) -> None:
        items: list[Any] = []
        problem, deadline = None, time.monotonic() + _BATCH_SECONDS
        try:
            for item in itertools.islice(self._items or (), self._size):
                items.append(item)
                if time.monotonic() >= deadline:
                    break
        except Exception as error:
            problem = error
        if items:
            heapq.heappush(self._unsent, _Batch(self._read, items))
            self._read += len(items)
            if _is_reused(items[0], self._last_item):
                self._size = self._most = 1
            self._last_item = items[-1]
        if problem is not None:  # raised in its place, after the earlier results
            self._answers[self._read] = [], problem
            self._read += 1
        if problem is not None or not items:
            self._items = None

    def _send(self, lane: ActorHandle, batch: _Batch) -> None:
        sent_at = time.monotonic()
        try:
            future = self._lanes.send(lane, batch.items)
        except SerializationError as error:
            if len(batch.items) == 1:
                self._give_up(batch, error)
            else:  # one at a time, to find which it is
                self._size = self._most = 1
                heapq.heappush(self._unsent, batch)
            return
        self._flying[future] = lane, batch
        future.outcome.when_done(functools.partial(self._land, future, sent_at))

    # Receiving

    def _land(self, future: Future[Any], sent_at: float) -> None:
        self._landed.append((future, time.monotonic() - sent_at))
        self._changed.notify()

    def _take(self, future: Future[Any], seconds: float) -> None:
        lane, batch = self._flying.pop(future)
        if (failure := future.outcome.failure) is not None:
            self._take_failure(lane, batch, failure, seconds)
            return
        results, error = self._lanes.read(future.value())
        if done := len(results):
            self._answers[batch.start] = results, None
            self._is_quick[lane] = seconds < _SLOW_SECONDS
            # A reader that wants just a few results must not cause many to be made.
            most = min(2 * self._size, 1 + self._yielded // 8, self._most)
            self._size = max(min(int(done * _BATCH_SECONDS / seconds), most), 1)
        if error is not None:
            self._fail(lane, batch.part(done, done + 1), error)
            done += 1
        if done < len(batch.items):
            heapq.heappush(self._unsent, batch.part(done))

    def _take_failure(
        self, lane: ActorHandle, batch: _Batch, failure: MakeError, seconds: float
    ) -> None:
        is_fragile = self._lanes.needs_its_state(lane)
        error = failure.peek() if isinstance(failure, Unread) else failure()
        if batch.failures >= self._retries:
            self._failures[batch.start] = failure
        elif not is_fragile:
            failure()  # so the handle takes the loss as known, and goes on
        if isinstance(error, RpcTimeoutError):  # it may be stuck in that item
            self._resting[lane] = time.monotonic() + 10 * seconds
        elif not (isinstance(error, WorkerLostError) or lane._is_reachable()):
            self._resting[lane] = time.monotonic() + _UNBUILT_SECONDS
        if is_fragile and isinstance(error, ActorRestartedError):
            self._give_up(batch, error)
        else:
            self._fail(lane, batch, error)

    def _fail(self, lane: ActorHandle, batch: _Batch, error: BaseException) -> None:
        if batch.failures >= self._retries:
            self._give_up(batch, error)
            return
        why = f"{type(error).__name__}: {error}".partition("\n")[0]
        logger.warning("trying %s again, after %s", self._describe(batch), why)
        again = batch._replace(failures=batch.failures + 1, failed_on=lane)
        heapq.heappush(self._unsent, again)

    def _give_up(self, batch: _Batch, error: BaseException) -> None:
        what = self._describe(batch)
        if isinstance(error, StopIteration):  # which a loop would take for the end
            cause, error = error, RpcError(f"{what} raised StopIteration")
            error.__cause__ = cause
        elif type(error) is WorkerLostError:
            error.args = (f"{what} failed: {error.args[0]}",)
        else:
            error.add_note(f"This is the outcome of {what}.")
        self._answers[batch.start], self._items = ([], error), None

    def _describe(self, batch: _Batch) -> str:
        first, last = batch.start, batch.start + len(batch.items) - 1
        places = f"item {first}" if first == last else f"items {first} to {last}"
        return f"{places} of the map of {self._lanes.name}"
