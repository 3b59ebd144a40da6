"""The caller's side of streams: puts items in order, and asks for more.

A stream is a call whose answer follows its items, and says how many there were. Small
messages overtake large ones, so items are numbered, and the stream is complete only
when the answer and that many items have come.

A graceful shutdown waits for a stream that is being read, but not for one that was
opened and forgotten. So the consumer holds a lease, on both workers. Reading renews
it, and it does not run out while the consumer waits for an item.
"""

import asyncio
import contextlib
import functools
import math
import threading
import time
from collections.abc import Generator
from typing import Any

from rpcbackends._group.peer import Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import (
    STREAM_LEASE_SECONDS,
    WINDOW_BYTES,
    WINDOW_ITEMS,
    ExtensionHeaders,
    Item,
    StreamAck,
)
from rpcbackends._runtime.calling.pending import IN_TRANSIT, PendingCall, PendingCalls
from rpcbackends._runtime.calling.sender import Sender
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

_RENEWAL_SECONDS = STREAM_LEASE_SECONDS / 10

END = object()
Entry = tuple[Any, BaseException | None]  # an item or `END`, or else the stream's error
_Arrived = tuple[Payload, ExtensionHeaders | None]  # an item that is not yet decoded


class Streams:
    """The streams that this worker consumes. Reader threads fill their inboxes."""

    def __init__(
        self,
        router: Router,
        pending: PendingCalls,
        sender: Sender,
        callbacks: Executor,
        work: OpenWork,
    ) -> None:
        self.router = router
        self.pending = pending
        self.sender = sender
        self.callbacks = callbacks
        self.work = work
        self.open: dict[int, Inbox] = {}  # those that may yet receive something
        router.route(Item, self._on_item)

    @shielded
    def start(
        self, call: PendingCall, request: Request, guard: Guard | None
    ) -> "Inbox":
        """Send a stream's call, whose timeout bounds each wait for an item."""
        captured = self.sender.capture(call, request)
        inbox = self.open[call.id] = Inbox(self, call, guard)
        call.on_end = inbox.on_call_ended
        self.work.hold_until(inbox, time.monotonic() + STREAM_LEASE_SECONDS)
        self.sender.send(call, request, captured)
        self.work.end(call)  # the lease stands in for it
        return inbox

    def fail_all(self, failure: MakeError, peer: Peer | None = None) -> None:
        """End those whose calls have ended, but whose large items are on the way."""
        for inbox in list(self.open.values()):
            if peer is None or inbox.call.peer is peer:
                inbox.cut_short(failure)

    def close_for_this_thread(self) -> None:
        """Close the streams that this thread was reading, as it is shutting down."""
        for inbox in list(self.open.values()):
            if inbox.consumer == threading.get_ident():
                why = f"the stream of {inbox.call.function} was closed by shutdown"
                inbox.stop(functools.partial(ShutdownError, why))

    def _on_item(self, sender: Member, item: Item, payload: Payload) -> None:
        if (inbox := self.open.get(item.call_id)) is not None:
            inbox.put(item, payload)


class Inbox:
    """One stream's items, between the thread that receives them and the program.

    Any thread may read. Each item is given out once, in order, even if a signal
    handler raises while it is being read.
    """

    def __init__(
        self, streams: Streams, call: PendingCall, guard: Guard | None
    ) -> None:
        self.call = call
        self.consumer = threading.get_ident()  # the last thread to have read
        self._streams = streams
        self._guard = guard
        self._forks = Forks.count
        self._lock = threading.Lock()
        self._items: dict[int, _Arrived] = {}  # by index
        self._arrived = self._taken = self._taken_bytes = 0
        self._total: int | None = None
        self._is_complete = False  # nothing more will arrive
        self._failure: MakeError | None = None
        self._wakeup: Outcome | None = None  # while anyone waits
        self._last_ack = StreamAck(call.id, 0, 0, False)
        self._renew_at = time.monotonic() + _RENEWAL_SECONDS
        # What a signal kept from the program: before it was decoded, and after.
        self._undecoded: _Arrived | None = None
        self._given_back: list[Entry] = []

    # What arrives

    def put(self, item: Item, payload: Payload) -> None:
        with self._lock:
            if self._is_complete:
                return
            self._items[item.index] = payload, item.headers
            self._arrived += 1
            if self._arrived == self._total:
                self._complete()
            wakeup, self._wakeup = self._wakeup, None
        if wakeup is not None:
            wakeup.settle()

    def on_call_ended(self, call: PendingCall) -> None:
        if call.hooks:
            self._streams.callbacks.submit(call.finish_hooks)
        with self._lock:
            if self._is_complete:
                return
            self._total, self._failure = call.items, call.failure
            if self._arrived >= call.items:
                self._complete()
        self._wake()

    def _complete(self) -> None:
        self._is_complete = True
        self._streams.open.pop(self.call.id, None)
        self._streams.work.end(self)

    def _wake(self) -> None:
        with self._lock:
            wakeup, self._wakeup = self._wakeup, None
        if wakeup is not None:
            wakeup.settle()

    # Ending early

    @shielded
    def cut_short(self, failure: MakeError | None) -> None:
        """Take no more items. The consumer gets `failure` after those already here."""
        with self._lock:
            if not self._is_complete:
                self._failure = failure
                self._complete()
        self._wake()

    @shielded
    def stop(self, failure: MakeError | None) -> None:
        """Like `cut_short`, and close the generator."""
        self.cut_short(failure)
        self._streams.pending.cancel(self.call.id)

    @shielded
    def close(self) -> None:
        """Like `stop`, and discard whatever has not been read."""
        self.stop(None)
        with self._lock:
            unread, self._items, self._failure = self._items, {}, None
        del unread
        self._undecoded, self._given_back = None, []

    def abandon(self) -> None:
        """Close a stream that was dropped, and log an error that was left in it."""
        failure, call = self._failure, self.call
        self.close()
        if failure is not None:
            what = f"the stream of {call.function} on {call.peer.member.name}"
            Unread(failure, what).log_if_unread()

    # Reading

    @shielded
    def next_into(self, buffer: list[Entry]) -> bool:
        """Append the next entry to the buffer, if it has come, and say whether it has.

        A returned value could be lost to a signal. With the entry in its own buffer,
        the consumer can `give_back` what it was kept from handing to the program.
        """
        self.consumer = threading.get_ident()
        with self._lock:
            if self._given_back:
                buffer.append(self._given_back.pop())
                return True
            if found := self._undecoded:
                self._undecoded = None
            elif (found := self._items.pop(self._taken, None)) is not None:
                self._taken += 1
                self._taken_bytes += found[0].size
            elif self._is_complete:
                failure, self._failure = self._failure, None
            else:
                return False
        if found is None:
            function = self.call.function
            ending = _unlike_an_ending(failure(), function) if failure else None
            buffer.append((END, ending))
            return True
        if self._is_ack_due():
            self._acknowledge(is_waiting=False)
        try:
            buffer.append((self._streams.sender.load(self.call, *found), None))
        except BaseException as error:
            if raised_by_handler(error) is None:
                self.close()  # rather than go on without the item
            else:
                self._undecoded = found
            raise
        return True

    def give_back(self, buffer: list[Entry]) -> None:
        self._given_back += buffer

    def _is_ack_due(self) -> bool:
        _, items, size, _ = self._last_ack
        return (
            self._taken - items >= WINDOW_ITEMS // 2
            or self._taken_bytes - size >= WINDOW_BYTES // 2
            or time.monotonic() >= self._renew_at
        )

    @shielded
    def _acknowledge(self, is_waiting: bool) -> None:
        """Move the generator's window on, and renew the lease."""
        streams, now = self._streams, time.monotonic()
        with self._lock:  # also while sending, so that no older ack comes later
            if self._is_complete:
                return
            self._renew_at = now + _RENEWAL_SECONDS
            ack = StreamAck(self.call.id, self._taken, self._taken_bytes, is_waiting)
            self._last_ack = ack
            lease = math.inf if is_waiting else STREAM_LEASE_SECONDS
            streams.work.hold_until(self, now + lease)
            streams.router.tell(self.call.peer.member.incarnation, ack)

    # Waiting

    @shielded
    def wait(self) -> None:
        """Wait until `next_into` may have something."""
        wakeup = self._next_wakeup()
        with self._guarding(blocks=True), contextlib.closing(self._waits()) as waits:
            for seconds in waits:
                if wakeup.wait(seconds):
                    return

    async def wait_async(self) -> None:
        wakeup = self._next_wakeup()
        with self._guarding(blocks=False), contextlib.closing(self._waits()) as waits:
            for seconds in waits:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        return await until_done(wakeup)

    def _waits(self) -> Generator[float | None, None, None]:
        """Yield how long to wait, each time that the last wait has run out."""
        call, now = self.call, time.monotonic()
        call.restart_timeout(now)
        # Most waits are short, and cost no message.
        yield max(min(self._renew_at, call.deadline) - now, 0)
        try:
            self._acknowledge(is_waiting=True)
            while (seconds := call.remaining()) != 0:
                yield seconds
            if not self._streams.pending.time_out(call):
                self.cut_short(call.timeout_error(IN_TRANSIT))
            yield None
        finally:
            self._acknowledge(is_waiting=False)

    @shielded
    def _next_wakeup(self) -> Outcome:
        Forks.refuse_since(self._forks)
        with self._lock:
            if self._is_complete or self._taken in self._items:
                (wakeup := Outcome()).settle()
                return wakeup
            self._wakeup = self._wakeup or Outcome()
            return self._wakeup

    def _guarding(self, blocks: bool) -> contextlib.AbstractContextManager[None]:
        if self._guard is None:
            return contextlib.nullcontext()
        return self._guard(self.call.id, blocks)


def _unlike_an_ending(error: BaseException, function: str) -> BaseException:
    """Wrap an error that a loop would take for the end of the items, and so hide."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    replacement = RpcError(f"{function} raised {type(error).__name__}")
    replacement.__cause__ = error
    return replacement
