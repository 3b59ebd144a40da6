"""Carries the ranks' connections, as TCP would: in order, or not at all."""

import collections
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from rpctest.simulation import turns
from rpctest.simulation.choices import LATENCY
from rpctest.simulation.conducting.timeline import Timeline
from rpctest.simulation.conducting.trace import Event, Topic


class Host(Protocol):
    number: int

    def deliver(self, message: object) -> None: ...


class _Pipe:
    """One direction of a connection."""

    def __init__(self, source: Host, target: Host) -> None:
        self.source = source
        self.target = target
        self.carried: collections.deque[tuple[float, Event, Callable[[], object]]]
        self.carried = collections.deque()


class Network:
    def __init__(self, timeline: Timeline, on_packet: Callable[[], None]) -> None:
        self._timeline = timeline
        self._on_packet = on_packet
        self._hosts: dict[str, Host] = {}  # by every address that was ever open
        self._open: set[str] = set()
        # By connection and by whether the dialler is the sender.
        self._pipes: dict[tuple[turns.ConnectionId, bool], _Pipe] = {}
        self._partitions: list[Collection[int]] = []
        self._blocked: dict[object, Callable[[], object]] = {}  # until one heals

    def handle(self, host: Host, message: object, time: float) -> None:
        match message:
            case turns.Listen(address, True):
                self._hosts[address] = host
                self._open.add(address)
            case turns.Listen(address):
                self._open.discard(address)
            case turns.Dial():
                self._dial(host, message, time)
            case turns.Packet():
                self._send(host, message, time)
            case turns.Hangup():
                self._hang_up(message, self._side(message.connection, host), time)

    def lose(self, host: Host) -> None:
        """A process has ended, so its system closes what it had open."""
        self._open -= {address for address, at in self._hosts.items() if at is host}
        for (connection, side), pipe in list(self._pipes.items()):
            if pipe.source is host:
                self._hang_up(turns.Hangup(connection), side, self._timeline.now)

    def cut(self, ranks: Collection[int]) -> None:
        for (connection, side), pipe in list(self._pipes.items()):
            if {pipe.source.number, pipe.target.number} == set(ranks):
                pipe.carried.clear()
                del self._pipes[connection, side]
                for end in pipe.source, pipe.target:
                    end.deliver(turns.Hangup(connection))

    def partition(self, ranks: Collection[int], seconds: float) -> None:
        def heal() -> None:
            self._partitions.remove(ranks)
            blocked, self._blocked = self._blocked, {}
            for retry in blocked.values():
                retry()

        self._partitions.append(ranks)
        self._timeline.at(self._timeline.now + seconds, heal)

    def when_connected(
        self, ranks: Sequence[int], action: Callable[[], object]
    ) -> None:
        """Act now, or once no partition separates any of these ranks."""
        if self._is_split(ranks):
            self._blocked[action] = lambda: self.when_connected(ranks, action)
        else:
            action()

    def _is_split(self, ranks: Sequence[int]) -> bool:
        return any(len({r in side for r in ranks}) > 1 for side in self._partitions)

    def _side(self, connection: turns.ConnectionId, host: Host) -> bool:
        outward = self._pipes.get((connection, True))
        return outward is not None and outward.source is host

    def _dial(self, host: Host, dial: turns.Dial, time: float) -> None:
        connection, address = dial
        refusal = turns.Hangup(connection, is_refusal=True)
        target = self._hosts.get(address)
        if target is None or target is host:
            self._timeline.at(time + LATENCY, lambda: host.deliver(refusal))
            return
        outward = self._pipes[connection, True] = _Pipe(host, target)
        self._pipes[connection, False] = _Pipe(target, host)

        def arrive() -> None:
            now = self._timeline.now
            if address not in self._open:
                self._hang_up(refusal, False, now)
            elif back := self._pipes.get((connection, False)):
                target.deliver(turns.Incoming(connection, address))
                accepted = turns.Accepted(connection)
                self._carry(back, "accept", now, lambda: host.deliver(accepted))

        self._carry(outward, "dial", time, arrive)

    def _send(self, host: Host, packet: turns.Packet, time: float) -> None:
        pipe = self._pipes.get((packet.connection, self._side(packet.connection, host)))
        if pipe is None or pipe.source is not host:
            return
        target = pipe.target
        label = "+".join(dict.fromkeys(packet.kinds))
        event = self._carry(pipe, label, time, lambda: target.deliver(packet))
        event.site = packet.site
        for kind, (header, buffers) in zip(packet.kinds, packet.frames, strict=True):
            if kind == "HELLO":  # it may tell a worker's real host and pid
                continue
            event.checksum = zlib.crc32(header, event.checksum)
            for part in buffers:
                event.checksum = zlib.crc32(part, event.checksum)
        self._on_packet()

    def _hang_up(self, hangup: turns.Hangup, side: bool, time: float) -> None:
        if (pipe := self._pipes.get((hangup.connection, side))) is None:
            return

        def arrive() -> None:
            pipe.target.deliver(hangup)
            for either in True, False:
                self._pipes.pop((hangup.connection, either), None)

        self._carry(pipe, "refusal" if hangup.is_refusal else "hang-up", time, arrive)

    def _carry(
        self, pipe: _Pipe, label: str, time: float, arrive: Callable[[], object]
    ) -> Event:
        source, target = pipe.source.number, pipe.target.number
        seconds, delay = self._timeline.latency(source, target, label)
        text = f"sends {label} to rank {target}"
        event = Event(time, source, Topic.MESSAGE, text, delay, target)
        self._timeline.events.append(event)
        pipe.carried.append((time + seconds, event, arrive))
        self._timeline.at(time + seconds, lambda: self._drain(pipe))
        return event

    def _drain(self, pipe: _Pipe) -> None:
        ends, now = (pipe.source.number, pipe.target.number), self._timeline.now
        if self._is_split(ends):
            self._blocked[pipe] = lambda: self._drain(pipe)
            return
        while pipe.carried and pipe.carried[0][0] <= now:
            _, event, arrive = pipe.carried.popleft()
            event.arrival = now
            arrive()
