"""The workers of `rpc.connect`, which somebody else's launcher starts and restarts."""

import functools
import queue
import threading

from rpcbackends._group.peer import Peer
from rpcbackends._protocol.members import Member
from rpcbackends._runtime.agent import Agent
from rpcbackends._scheduling.threads import start_thread
from rpcbackends.errors import RpcTimeoutError
from rpcbackends.rpc.pools.messages import TAKEN_OUT, Output, Serving
from rpcbackends.rpc.pools.output import LabelledOutput
from rpcbackends.rpc.pools.supervisor import Slot, Supervisor


class LaunchedSupervisor(Supervisor):
    """A worker takes the slot of its name, or else waits as a spare for `add`."""

    def __init__(self, start_timeout: float) -> None:
        super().__init__(start_timeout)
        self._lock = threading.Lock()  # for moving slots
        self._spares: dict[Slot, int] = {}  # with their ranks
        # Shown by a thread of its own, since the driver's output may block.
        self._output: queue.SimpleQueue[tuple[str, Output] | None] = queue.SimpleQueue()
        self._showing: threading.Thread | None = None

    def attach(self, agent: Agent) -> None:
        super().attach(agent)
        agent.router.route(Output, self._on_output)
        agent.on_stop.append(functools.partial(self._output.put, None))
        self._showing = start_thread("output", self._show_output)

    def add(self, count: int) -> list[Slot]:
        added: list[Slot] = []

        def take() -> bool:
            if self.agent.stopped:
                raise self.agent.shutdown_error()
            with self._lock:
                if len(self._spares) < count:
                    return False
                added.extend(sorted(self._spares, key=self._spares.__getitem__)[:count])
                for slot in added:
                    del self._spares[slot]
                self.slots += added
                return True

        if not self.changed.wait_for(take, self.start_timeout):
            raise RpcTimeoutError(
                f"{len(self._spares)} of {count} workers came within "
                f"{self.start_timeout:g} s. Start each as `rpcbackends worker --pool`"
            )
        return added

    def kill(self, slot: Slot, why: str) -> None:
        """A worker exits when it hears that it is out."""
        if self.is_serving(slot):
            self.agent.group.update(lambda roster: roster.expel(slot.incarnation, why))
        elif slot.is_leaving:
            slot.why_ended = TAKEN_OUT
            self.changed.notify()

    def replaces_workers(self) -> bool:
        return True

    def close(self) -> None:
        if self._showing is not None:
            self._showing.join(5)

    def everyone(self) -> list[Slot]:
        with self._lock:
            return [*self.slots, *self._spares]

    def _on_serving(self, sender: Member, news: Serving, _: object) -> None:
        with self._lock:
            named = (
                s for s in self.slots if s.name == sender.name and not s.is_leaving
            )
            if (slot := next(named, None)) is None:
                self._spares[slot := Slot(sender.name)] = sender.rank
            slot.pid, slot.incarnation = news.pid, sender.incarnation
            slot.why_ended = None
        self.changed.notify()

    def _on_lost(self, peer: Peer) -> None:
        worker = peer.member.incarnation
        for slot in self.everyone():
            if slot.incarnation != worker:
                continue
            with self._lock:
                self._spares.pop(slot, None)
            if slot.is_leaving:
                slot.why_ended = TAKEN_OUT
                continue
            give_up = functools.partial(self._give_up, slot, worker, peer.why_lost)
            self.agent.timers.call_later(self.start_timeout, give_up)
            peer.why_lost = self._with_its_calls(peer.why_lost or "", peer)

    def _give_up(self, slot: Slot, worker: int, why: str | None) -> None:
        with self._lock:
            if slot.incarnation == worker:
                slot.why_ended = f"{why}, and none came in {self.start_timeout:g} s"
        self.changed.notify()

    def _on_output(self, sender: Member, output: Output, _: object) -> None:
        self._output.put((sender.name, output))

    def _show_output(self) -> None:
        streams: dict[tuple[str, str], LabelledOutput] = {}
        while (entry := self._output.get()) is not None:
            name, (stream, data) = entry
            if (name, stream) not in streams:
                streams[name, stream] = LabelledOutput(name, stream)
            streams[name, stream].write(data)
        for output in streams.values():
            output.finish()
