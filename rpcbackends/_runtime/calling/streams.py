"""The caller's side of streams: puts items in order, and asks for more."""

import asyncio
import contextlib
import functools
import math
import threading
from typing import Any

from rpcbackends._group.peer import Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import (
    WINDOW_BYTES,
    WINDOW_ITEMS,
    Item,
    Notes,
    Taken,
)
from rpcbackends._runtime.calling.calls import Call, Calls
from rpcbackends._runtime.futures import Guard
from rpcbackends._runtime.loops import until_done
from rpcbackends._runtime.requests import Request
from rpcbackends._runtime.unread import Unread
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import Forks, MakeError, Outcome
from rpcbackends._scheduling.signals import raised_by_handler, shielded
from rpcbackends._scheduling.waiting import OpenWork
from rpcbackends._wire.values import Payload
from rpcbackends.errors import RpcError, ShutdownError

END = object()
Entry = tuple[Any, BaseException | None]  # an item or `END`, or else the stream's error


class Streams:
    def __init__(
        self, router: Router, calls: Calls, callbacks: Executor, work: OpenWork
    ) -> None:
        self.router = router
        self.calls = calls
        self.callbacks = callbacks
        self.work = work
        self.open: dict[int, Inbox] = {}  # those that may yet receive something
        self.waits: dict[object, int] = {}  # open work, each with its reader's thread
        router.route(Item, self._on_item)

    @shielded
    def start(self, peer: Peer, request: Request, timeout: float | None) -> "Inbox":
        """`timeout` bounds each wait for an item, not the whole."""
        call, packed = self.calls.prepare(peer, request, timeout)
        inbox = self.open[call.id] = Inbox(self, call)
        call.on_end, call.deadline = inbox.on_call_ended, math.inf
        self.calls.send(call, packed)
        self.work.end(call)  # only a waiting reader holds up a shutdown
        return inbox

    def fail_all(self, failure: MakeError, peer: Peer | None = None) -> None:
        """End those whose calls have ended, but whose large items are on the way."""
        for inbox in list(self.open.values()):
            if peer is None or inbox.call.peer is peer:
                inbox.cut_short(failure)

    def on_graceful_shutdown(self) -> None:
        """Close those that this thread was reading, as it now never will."""
        for token, reader in self.waits.copy().items():
            if reader == threading.get_ident():  # a signal handler has interrupted it
                self.work.end(token)
        for inbox in list(self.open.values()):
            if inbox.reader == threading.get_ident():
                why = f"the stream of {inbox.call.function} was closed by shutdown"
                inbox.stop(functools.partial(ShutdownError, why))

    def _on_item(self, sender: Member, item: Item, payload: Payload) -> None:
        if (inbox := self.open.get(item.call_id)) is not None:
            inbox.put(item, payload)


class Inbox:
    guard: Guard | None = None

    def __init__(self, streams: Streams, call: Call) -> None:
        self.call = call
        self.reader = threading.get_ident()
        self._streams = streams
        self._lock = threading.Lock()
        # By index, since a small item can overtake a large one.
        self._items: dict[int, tuple[Payload, Notes | None]] = {}
        # What a signal kept from the program.
        self._unloaded: tuple[Payload, Notes | None] | None = None
        self._given_back: list[Entry] = []
        self._forks = Forks.count
        self._arrived = self._taken = self._taken_bytes = 0
        self._reported = Taken(call.id, 0, 0)
        self._total: int | None = None
        self._is_complete = False  # nothing more will arrive
        self._failure: MakeError | None = None
        self._news: Outcome | None = None  # while anyone waits

    def put(self, item: Item, payload: Payload) -> None:
        with self._lock:
            if self._is_complete:
                return
            self._items[item.index] = payload, item.notes
            self._arrived += 1
            if self._arrived == self._total:
                self._complete()
            news, self._news = self._news, None
        if news is not None:
            news.settle()

    def on_call_ended(self, call: Call) -> None:
        if call.hooks:
            self._streams.callbacks.submit(call.finish_hooks)
        with self._lock:
            if self._is_complete:
                return
            self._total, self._failure = call.items, call.failure
            if self._arrived >= call.items:
                self._complete()
        self._wake()

    def cut_short(self, failure: MakeError | None) -> None:
        with self._lock:
            if not self._is_complete:
                self._failure = failure
                self._complete()
        self._wake()

    @shielded
    def stop(self, failure: MakeError | None) -> None:
        self.cut_short(failure)
        self._streams.calls.cancel(self.call.id)

    @shielded
    def close(self) -> None:
        self.stop(None)
        with self._lock:
            unread, self._items, self._failure = self._items, {}, None
        del unread
        self._unloaded, self._given_back = None, []

    def abandon(self) -> None:
        """Close a stream that was dropped, and log an error that was left in it."""
        failure, call = self._failure, self.call
        self.close()
        if failure is not None:
            what = f"the stream of {call.function} on {call.peer.member.name}"
            Unread(failure, what).log_if_unread()

    def _complete(self) -> None:
        self._is_complete = True
        self._streams.open.pop(self.call.id, None)

    def _wake(self) -> None:
        with self._lock:
            news, self._news = self._news, None
        if news is not None:
            news.settle()

    @shielded
    def take(self, hand: list[Entry]) -> bool:
        """Put what comes next in the hand, and say whether it has come.

        If a signal then keeps it from the program, the reader must `give_back`.
        """
        self.reader = threading.get_ident()
        report = None
        with self._lock:
            if self._given_back:
                hand.append(self._given_back.pop())
                return True
            if found := self._unloaded:
                self._unloaded = None
            elif (found := self._items.pop(self._taken, None)) is not None:
                report = self._count(found[0].size)
            elif self._is_complete:
                failure, self._failure = self._failure, None
            else:
                return False
        if found is None:
            function = self.call.function
            hand.append(
                (END, _unlike_an_ending(failure(), function) if failure else None)
            )
            return True
        if report is not None:
            self._streams.router.tell(self.call.peer.member.incarnation, report)
        try:
            hand.append((self._streams.calls.load(self.call, *found), None))
        except BaseException as error:
            if raised_by_handler(error) is None:
                self.close()  # rather than go on without the item
            else:
                self._unloaded = found
            raise
        return True

    def give_back(self, hand: list[Entry]) -> None:
        self._given_back += hand

    def _count(self, size: int) -> Taken | None:
        self._taken += 1
        self._taken_bytes += size
        _, items, size = self._reported
        if self._is_complete or (
            self._taken - items < WINDOW_ITEMS // 2
            and self._taken_bytes - size < WINDOW_BYTES // 2
        ):
            return None
        self._reported = Taken(self.call.id, self._taken, self._taken_bytes)
        return self._reported

    @shielded
    def _next_news(self) -> Outcome:
        Forks.refuse_since(self._forks)
        with self._lock:
            if self._is_complete or self._taken in self._items:
                (news := Outcome()).settle()
                return news
            self._news = self._news or Outcome()
            return self._news

    def _waiting(self, blocks: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.guard is None else self.guard(blocks)

    @shielded
    def wait(self) -> None:
        news, work, token = self._next_news(), self._streams.work, object()
        work.add(token)
        self._streams.waits[token] = threading.get_ident()
        try:
            with self._waiting(blocks=True):
                if not news.wait(self.call.timeout):
                    self.stop(self.call.timed_out())
        finally:
            del self._streams.waits[token]
            work.end(token)

    async def wait_async(self) -> None:
        with self._waiting(blocks=False):
            try:
                async with asyncio.timeout(self.call.timeout):
                    await until_done(self._next_news())
            except TimeoutError:
                self.stop(self.call.timed_out())


def _unlike_an_ending(error: BaseException, function: str) -> BaseException:
    """A loop would take these for the end of the items, and so hide them."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    replacement = RpcError(f"{function} raised {type(error).__name__}")
    replacement.__cause__ = error
    return replacement
