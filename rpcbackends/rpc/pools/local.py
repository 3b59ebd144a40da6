"""The workers of `rpc.spawn`. A thread for each starts it, and then its successors."""

import dataclasses
import itertools
import multiprocessing.spawn
import os
import pickle
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from rpcbackends._environment import usable_cores
from rpcbackends._group.peer import Peer
from rpcbackends._launching.children import Child, Launcher
from rpcbackends._protocol.members import Member
from rpcbackends._runtime.agent import Agent
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.threads import start_thread
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.rpc.pools import spawned
from rpcbackends.rpc.pools.messages import TAKEN_OUT, Serving
from rpcbackends.rpc.pools.output import LabelledOutput
from rpcbackends.rpc.pools.supervisor import Slot, Supervisor

logger = RuntimeLogger(__name__)

Variables = Mapping[str, str] | Callable[[int], Mapping[str, str]]

_READ_AFTER_IMPORT = "CUDA_VISIBLE_DEVICES"  # so it needs no import of torch of its own
_VERDICT_SECONDS = 2.0  # from a dead worker's sockets closing to its keeper's word
_ENDING_SECONDS = 3.0


@dataclasses.dataclass
class _Life:
    """One process of a slot."""

    slot: Slot
    ticket: int
    is_last: bool
    child: Child | None = None
    incarnation: int = 0
    why_killed: str | None = None
    ended: Outcome = dataclasses.field(default_factory=Outcome)  # how, and its stack

    def kill(self, why: str) -> None:
        self.why_killed = self.why_killed or why
        if self.child is not None:
            self.child.kill()


class LocalSupervisor(Supervisor):
    def __init__(
        self,
        start_timeout: float,
        restarts: int,
        settings: bytes,
        variables: Variables,
        folder: str,
    ) -> None:
        super().__init__(start_timeout)
        self._restarts = restarts
        self._settings = settings
        self._variables = variables
        self._folder = folder
        self._launcher = Launcher(spawned.__name__)
        self._numbers, self._tickets = itertools.count(), itertools.count()
        self._lives: dict[Slot, _Life] = {}
        self._lives_in_group: dict[int, _Life] = {}  # by incarnation
        self._threads: list[threading.Thread] = []
        self._preparation: dict[str, Any] = {}

    def attach(self, agent: Agent) -> None:
        super().attach(agent)
        agent.on_stop.append(self._kill_all)

    def add(self, count: int) -> list[Slot]:
        numbers = list(itertools.islice(self._numbers, count))
        variables = [self._variables_of(number) for number in numbers]
        workers = count + sum(slot.why_ended is None for slot in self.slots)
        threads = max(usable_cores() // max(workers, 1), 1)
        added = [Slot(f"worker{number}") for number in numbers]
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self.slots += added
        try:
            for slot, number, own in zip(added, numbers, variables, strict=True):
                arguments = slot, number + 1, threads, own
                self._threads.append(start_thread("spawn", self._fill, *arguments))
        except BaseException:
            self.remove(added)
            raise
        return added

    def kill(self, slot: Slot, why: str) -> None:
        if (life := self._lives.get(slot)) is not None:
            life.kill(why)

    def is_being_killed(self, slot: Slot) -> bool:
        life = self._lives.get(slot)
        return bool(life and life.why_killed)

    def replaces_workers(self) -> bool:
        return self._restarts > 0

    def close(self) -> None:
        self._kill_all()
        # Only a forker that is still importing keeps a killed worker's thread waiting.
        is_quick = any(life.incarnation for life in list(self._lives.values()))
        self._join_threads(_ENDING_SECONDS if is_quick else 0.2)
        self._launcher.close(patience=0.2)
        self._join_threads(_ENDING_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _join_threads(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _kill_all(self) -> None:
        for slot in list(self.slots):
            slot.is_leaving = True
            self.kill(slot, TAKEN_OUT)

    def _variables_of(self, number: int) -> dict[str, str]:
        given = self._variables
        found = given(number) if callable(given) else given
        if not isinstance(found, Mapping) or not all(
            isinstance(part, str) for pair in found.items() for part in pair
        ):
            raise TypeError(f"env must give a dict of strings, not {found!r}")
        return dict(found)

    # On a slot's thread

    def _fill(
        self, slot: Slot, rank: int, threads: int, variables: dict[str, str]
    ) -> None:
        for restarts_left in range(self._restarts, -1, -1):
            life = self._lives[slot] = _Life(
                slot, next(self._tickets), not restarts_left
            )
            self.changed.notify()
            try:
                if not slot.is_leaving:
                    self._live(life, rank, threads, variables)
            except Exception as error:
                life.ended.settle((f"it could not be started: {error!r}", ""))
            life.ended.settle((TAKEN_OUT, ""))
            how, _ = life.ended.result()
            if slot.is_leaving or not slot.incarnation:
                break
            if restarts_left:
                logger.warning("replacing %s: %s", slot.name, how)
            else:
                logger.warning("%s has no restarts left, and %s", slot.name, how)
        slot.why_ended = TAKEN_OUT if slot.is_leaving else how
        del self._lives[slot]
        self.changed.notify()

    def _live(
        self, life: _Life, rank: int, threads: int, variables: dict[str, str]
    ) -> None:
        name, early = life.slot.name, dict(variables)
        late = {key: early.pop(key) for key in early.keys() & {_READ_AFTER_IMPORT}}
        environment = {**os.environ, **early}
        # Merged, since a script loses its `__file__` before `atexit` runs.
        preparation = self._preparation | multiprocessing.spawn.get_preparation_data(
            name
        )
        preparation["authkey"] = bytes(preparation["authkey"])
        self._preparation = preparation
        share = None if "OMP_NUM_THREADS" in environment else threads
        orders = spawned.Orders(
            name, rank, life.ticket, share, late, preparation, self._settings
        )
        life.child = child = self._launcher.start(environment, pickle.dumps(orders))
        try:
            if life.why_killed:
                child.kill()
            out, err = LabelledOutput(name, "stdout"), LabelledOutput(name, "stderr")
            how = child.follow(out.write, err.write)
            out.finish()
            err.finish()
            if not life.incarnation and err.last_lines:
                how = f"{how}: {err.last_lines[-1]}"
            life.ended.settle((life.why_killed or how, err.crash_stack()))
        finally:
            child.close()

    # On readers

    def _on_serving(self, sender: Member, news: Serving, _: object) -> None:
        for life in list(self._lives.values()):
            if life.ticket == news.ticket:
                self._lives_in_group[sender.incarnation], life.slot.pid = life, news.pid
                life.incarnation = life.slot.incarnation = sender.incarnation
        self.changed.notify()

    def _on_lost(self, peer: Peer) -> None:
        if (life := self._lives_in_group.pop(peer.member.incarnation, None)) is None:
            return
        if life.slot.is_leaving and self.agent.leaving.has_left(life.incarnation):
            return
        if not life.ended.wait(_VERDICT_SECONDS):
            life.kill(peer.why_lost or "")  # the group will never take it back
        how, stack = life.ended.result() if life.ended.done else (life.why_killed, "")
        if life.is_last and not life.slot.is_leaving:  # before any call fails
            life.slot.why_ended = how
        peer.why_lost = self._with_its_calls(str(how), peer)
        if stack:
            peer.why_lost += f". It crashed in, most recent call first:\n{stack}"
