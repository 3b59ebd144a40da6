"""The simulated network, as an ordinary `Transport`."""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Sequence

from rpcbackends.transports import Connection, Endpoint, Feature, Frame, Transport
from rpctest.simulation import turns
from rpctest.simulation.rank.entropy import serial_hash
from rpctest.simulation.rank.scheduler import Scheduler, Waiters, required
from rpctest.simulation.rank.sites import callers_site


class SimulatedConnection(Connection):
    label = "simulated"
    resumable = True
    __hash__ = serial_hash

    def __init__(self, ports: "Ports", id: turns.ConnectionId) -> None:
        self.is_accepted = False
        self.ending: OSError | None = None
        self.frames: list[Frame] = []
        self.changed = Waiters()
        self._ports = ports
        self._id = id
        ports.connections[id] = self

    def send(self, frames: Sequence[Frame]) -> None:
        self.raise_if_ended()
        copies = [(bytes(f.header), list(map(bytearray, f.buffers))) for f in frames]
        kinds = tuple("FRAME" if f.kind is None else f.kind.name for f in frames)
        self._ports.scheduler.send(
            turns.Packet(self._id, copies, kinds, callers_site())
        )

    def try_send(self, frame: Frame) -> bool:
        if self._ports.scheduler.plan.sends_at_once:
            self.send([frame])
            return True
        return False

    def receive(self) -> Sequence[Frame]:
        self.changed.wait_for(lambda: self.frames or self.ending)
        frames, self.frames = self.frames, []
        if not frames:
            self.raise_if_ended()
        return frames

    def close(self) -> None:
        self.frames = []
        if self._ports.connections.pop(self._id, None):
            self._ports.scheduler.send(turns.Hangup(self._id))
            self.end(ConnectionAbortedError("the connection was closed here"))

    def end(self, error: OSError) -> None:
        self.ending = error
        self.changed.wake_all()

    def raise_if_ended(self) -> None:
        if self.ending:
            raise type(self.ending)(*self.ending.args)


class Ports:
    """Hands what the conductor delivers to this rank's connections and listeners."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.connections: dict[turns.ConnectionId, SimulatedConnection] = {}
        self.listeners: dict[str, Callable[[SimulatedConnection], None]] = {}
        self.serials = itertools.count()
        scheduler.handlers |= {
            turns.Accepted: self._on_accepted,
            turns.Incoming: self._on_incoming,
            turns.Packet: self._on_packet,
            turns.Hangup: self._on_hangup,
        }

    def _on_accepted(self, accepted: turns.Accepted) -> None:
        if connection := self.connections.get(accepted.connection):
            connection.is_accepted = True
            connection.changed.wake_all()

    def _on_incoming(self, incoming: turns.Incoming) -> None:
        take = self.listeners.get(incoming.address, SimulatedConnection.close)
        take(SimulatedConnection(self, incoming.connection))

    def _on_packet(self, packet: turns.Packet) -> None:
        if connection := self.connections.get(packet.connection):
            connection.frames += [
                Frame(header, [memoryview(buffer) for buffer in buffers])
                for header, buffers in packet.frames
            ]
            connection.changed.wake_all()

    def _on_hangup(self, hangup: turns.Hangup) -> None:
        if connection := self.connections.pop(hangup.connection, None):
            if hangup.is_refusal:
                connection.end(ConnectionRefusedError("nobody listens there"))
            else:
                connection.end(ConnectionResetError("the connection was reset"))


@functools.cache
def _ports() -> Ports:
    return Ports(required())


class SimulatedTransport(Transport):
    features = frozenset({Feature.FAILURE_DETECTION, Feature.DYNAMIC_MEMBERSHIP})

    def __init__(self) -> None:
        self._ports = _ports()
        self._address = ""
        self._backlog: collections.deque[SimulatedConnection] = collections.deque()
        self._changed = Waiters()
        self._acceptor: threading.Thread | None = None

    def listen(self, endpoint: Endpoint, accept: Callable[[Connection], None]) -> str:
        ports = self._ports
        _, rank, restarts = ports.scheduler.process
        address = self._address = f"rank{rank}.{restarts}:{next(ports.serials)}"
        ports.listeners[address] = self._queue
        ports.scheduler.send(turns.Listen(address, True))
        self._acceptor = threading.Thread(
            target=self._accept, args=(accept,), name="rpcbackends-accept", daemon=True
        )
        self._acceptor.start()
        return address

    def _queue(self, connection: SimulatedConnection) -> None:
        self._backlog.append(connection)
        self._changed.wake_all()

    def _accept(self, accept: Callable[[Connection], None]) -> None:
        while True:
            self._changed.wait_for(lambda: self._backlog or not self._address)
            if not self._backlog:
                return
            accept(self._backlog.popleft())

    def connect(self, address: str, timeout: float) -> Connection:
        ports = self._ports
        id = ports.scheduler.process, next(ports.serials)
        made = SimulatedConnection(ports, id)
        ports.scheduler.send(turns.Dial(id, address))
        if not made.changed.wait_for(lambda: made.is_accepted or made.ending, timeout):
            made.close()
            raise TimeoutError(f"{address} did not answer in {timeout:.3g} s")
        if not made.is_accepted:
            made.raise_if_ended()
        return made

    def close(self) -> None:
        if address := self._address:
            self._address = ""
            del self._ports.listeners[address]
            self._ports.scheduler.send(turns.Listen(address, False))
            while self._backlog:
                self._backlog.popleft().close()
            self._changed.wake_all()
        if self._acceptor and self._acceptor.is_alive():
            self._acceptor.join()
