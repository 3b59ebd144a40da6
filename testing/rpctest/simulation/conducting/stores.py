"""Holds the keys of the ranks' stores. Each operation takes effect at one moment."""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rpctest.simulation.choices import HARNESS
from rpctest.simulation.conducting.network import Host, Network
from rpctest.simulation.conducting.timeline import Timeline, Timer
from rpctest.simulation.conducting.trace import Event, Topic, place
from rpctest.simulation.group_messages import StoreFailure, StoreReply, StoreRequest

_FIRST_FREE_PORT = 61000


class _NotYetError(Exception):
    """The operation must wait for another."""


class _FailedError(Exception):
    """Its arguments are a text and a `StoreFailure`."""


@dataclass(eq=False)
class _Keys:
    """One store. Its public methods are the operations that a rank can ask for."""

    master: Host | None  # whose process serves it; None for a file
    is_up: bool = True
    values: dict[str, bytes] = field(default_factory=dict)
    queues: dict[str, collections.deque[bytes]] = field(default_factory=dict)

    def set(self, keys: list[str], values: list[bytes]) -> None:
        self.values.update(zip(keys, values, strict=True))

    def get(self, keys: list[str]) -> list[bytes]:
        if not all(key in self.values for key in keys):
            raise _NotYetError
        return [self.values[key] for key in keys]

    def add(self, key: str, amount: int) -> int:
        try:
            total = int(self.values.get(key, 0)) + amount
        except ValueError:
            text = f"the value of {key!r} is no number"
            raise _FailedError(text, StoreFailure.REFUSED) from None
        self.values[key] = str(total).encode()
        return total

    def wait_for_count(self, key: str, count: int) -> None:
        if int(self.values.get(key, 0)) < count:
            raise _NotYetError

    def append(self, key: str, value: bytes) -> None:
        self.values[key] = self.values.get(key, b"") + value

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self.values.get(key, b"") == expected:
            self.values[key] = desired
        return self.values.get(key, expected)

    def check(self, keys: list[str]) -> bool:
        return all(key in self.values or self.queues.get(key) for key in keys)

    def wait(self, keys: list[str]) -> None:
        if not self.check(keys):
            raise _NotYetError

    def delete_key(self, key: str) -> bool:
        return self.values.pop(key, None) is not None

    def list_keys(self) -> list[str]:
        return list(self.values)

    def queue_push(self, key: str, value: bytes) -> None:
        self.queues.setdefault(key, collections.deque()).append(value)

    def queue_pop(self, key: str, blocks: bool) -> bytes | None:
        if self.queues.get(key):
            return self.queues[key].popleft()
        if blocks:
            raise _NotYetError
        return None

    def queue_len(self, key: str) -> int:
        return len(self.queues.get(key, ()))


@dataclass(eq=False)
class _Pending:
    host: Host
    request: StoreRequest
    timer: Timer | None = None
    is_answered: bool = False


class Stores:
    def __init__(
        self, timeline: Timeline, network: Network, on_step: Callable[[], None]
    ) -> None:
        self._timeline = timeline
        self._network = network
        self._on_step = on_step
        self._stores: list[_Keys] = []
        self._by_address: dict[str | int, int] = {}  # a path or a port
        self._waiting: list[_Pending] = []

    def handle(self, host: Host, request: StoreRequest) -> None:
        timeline, pending = self._timeline, _Pending(host, request)
        seconds, delay = timeline.latency(host.number, HARNESS, "store")
        text = f"asks a store to {_describe(request)}{place(request.site)}"
        timeline.events.append(
            Event(timeline.now, host.number, Topic.CODE, text, delay)
        )
        arrive = functools.partial(self._arrive, pending)
        ranks = [host.number]
        if request.store is not None and (master := self._stores[request.store].master):
            ranks.append(master.number)
        send = functools.partial(self._network.when_connected, ranks, arrive)
        timeline.at(timeline.now + seconds, send)
        late = f"wait timeout after {request.timeout * 1000:.0f}ms"
        late += f", to {_describe(request)}"
        time_out = functools.partial(self._answer, pending, late, StoreFailure.TIMEOUT)
        pending.timer = timeline.at(timeline.now + seconds + request.timeout, time_out)
        self._on_step()

    def lose(self, host: Host) -> None:
        """A process has ended, and with it the stores that it served."""
        for pending in self._waiting:
            if pending.host is host:
                pending.is_answered = True
                self._timeline.cancel(pending.timer)
        for store in self._stores:
            store.is_up &= store.master is not host
        self._retry()

    def _arrive(self, pending: _Pending) -> None:
        self._waiting.insert(0, pending)
        self._retry()

    def _retry(self) -> None:
        for pending in self._waiting:
            try:
                if not pending.is_answered:
                    self._answer(pending, self._run(pending))
            except _NotYetError:
                continue
            except _FailedError as error:
                self._answer(pending, *error.args)
        self._waiting = [each for each in self._waiting if not each.is_answered]

    def _run(self, pending: _Pending) -> Any:
        _, number, operation, arguments, *_ = pending.request
        if number is None:
            return getattr(self, f"_{operation}")(pending.host, *arguments)
        if not (store := self._stores[number]).is_up:
            text = "Connection was likely closed: the store's master has gone"
            raise _FailedError(text, StoreFailure.NETWORK)
        return getattr(store, operation)(*arguments)

    def _answer(
        self, pending: _Pending, value: Any, failure: StoreFailure | None = None
    ) -> None:
        timeline, host = self._timeline, pending.host
        pending.is_answered = True
        timeline.cancel(pending.timer)
        seconds, delay = timeline.latency(HARNESS, host.number, "store")
        if delay:
            text = "awaits a store's answer"
            timeline.events.append(
                Event(timeline.now, host.number, Topic.CODE, text, delay)
            )
        reply = StoreReply(pending.request.id, value, failure)
        timeline.at(timeline.now + seconds, lambda: host.deliver(reply))

    # Opening. Each returns the store's number, and its address.

    def _open(self, host: Host, path: str) -> tuple[int, str]:
        if path not in self._by_address:
            self._make(path, None)
        return self._by_address[path], path

    def _serve(self, host: Host, port: int, is_shared: bool) -> tuple[int, int]:
        port = port or _FIRST_FREE_PORT + len(self._stores)
        found = self._served_at(port)
        if found and found.master is not host:
            text = f"EADDRINUSE: address already in use, as port {port} has a master"
            raise _FailedError(text, StoreFailure.NETWORK)
        if not (found and is_shared):
            self._make(port, host)
        return self._by_address[port], port

    def _connect(self, host: Host, port: int) -> tuple[int, int]:
        if self._served_at(port) is None:
            raise _NotYetError
        return self._by_address[port], port

    def _served_at(self, port: int) -> _Keys | None:
        store = (
            self._stores[self._by_address[port]] if port in self._by_address else None
        )
        return store if store and store.is_up else None

    def _make(self, address: str | int, master: Host | None) -> None:
        self._by_address[address] = len(self._stores)
        self._stores.append(_Keys(master))


def _describe(request: StoreRequest) -> str:
    """Paths and ports are left out, as they differ from run to run."""
    if request.store is None or not request.arguments:
        return request.operation
    keys = request.arguments[0]
    shown = [keys] if isinstance(keys, str) else keys[:3]
    return f"{request.operation} {', '.join(map(repr, shown))}"
