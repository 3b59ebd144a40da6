"""The actors that live on this worker. Each lives as long as the RRef that it is."""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from rpcbackends._group.peer import Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.messages import Id, Retired, Terms
from rpcbackends._runtime.futures import Guard
from rpcbackends._runtime.jobs import Job
from rpcbackends._runtime.references import References
from rpcbackends._runtime.serving.actor_runner import Mailbox
from rpcbackends._runtime.serving.replies import Replies
from rpcbackends._runtime.serving.server import Server
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.outcome import MakeError, Outcome
from rpcbackends.errors import RpcError
from rpcbackends.observe.metrics import ActorMetrics

_UNREACHABLE = functools.partial(RpcError, "the actor's last handle is gone")


class Actors:
    def __init__(
        self,
        router: Router,
        references: References,
        server: Server,
        replies: Replies,
        callbacks: Executor,
    ) -> None:
        self._router = router
        self._references = references
        self._new_mailbox = functools.partial(Mailbox, server, replies, callbacks)
        self._mailboxes: dict[Id, Mailbox] = {}
        server.to_actor = self._receive

    def metrics(self) -> list[ActorMetrics]:
        return [
            mailbox.metrics(f"{creator:x}.{serial}")
            for (creator, serial), mailbox in self._mailboxes.copy().items()
            if mailbox.is_alive
        ]

    def guard(self, id: Id, call_id: int, cancel: Callable[[], Any]) -> Guard:
        """Return what surrounds a wait for this worker's call to its own actor."""
        call = self._router.myself, call_id
        mailbox = self._mailboxes.get(id) or self._new_mailbox()
        return functools.partial(mailbox.awaiting, call, cancel)

    def on_lost(self, peer: Peer) -> None:
        for mailbox in list(self._mailboxes.values()):
            mailbox.on_lost(peer)

    def close(self, why: MakeError, patience: float) -> None:
        mailboxes, self._mailboxes = self._mailboxes, {}
        threads = [t for mailbox in list(mailboxes.values()) for t in mailbox.end(why)]
        deadline = time.monotonic() + patience
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _receive(self, job: Job, id: Id, terms: Terms) -> None:
        # A third worker's call can arrive before the constructor does.
        job.value = life = self._references.value(id)
        if (mailbox := self._mailboxes.get(id)) is None:
            mailbox = self._open(id, life)
        if terms.blueprint is None:
            mailbox.put(job)
        else:
            mailbox.build(job, terms.blueprint)

    def _open(self, id: Id, life: Outcome) -> Mailbox:
        new = self._new_mailbox()
        if (mailbox := self._mailboxes.setdefault(id, new)) is new:
            life.when_done(functools.partial(_tell_built, new, weakref.ref(life)))
            self._references.when_dropped(life, functools.partial(self._retire, id))
        return mailbox

    def _retire(self, id: Id) -> None:
        if (mailbox := self._mailboxes.pop(id, None)) is not None:
            mailbox.end(_UNREACHABLE)
            for caller in mailbox.callers():
                self._router.tell(caller.member.incarnation, Retired(id))


def _tell_built(mailbox: Mailbox, life: "weakref.ref[Outcome]") -> None:
    if (outcome := life()) is not None:
        mailbox.on_built(outcome.failure)
