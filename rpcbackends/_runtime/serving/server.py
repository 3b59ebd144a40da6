"""Receives the messages of callers: makes a job of each request, and gives it a runner.

Start reading the callee's side here. A request passes through:

    Server      makes its `Job`, and enters that in the `JobTable`
    a Runner    keeps the job in a queue: `PoolRunner`, or an actor's `ActorRunner`
    Invoker     decodes the arguments and calls the function, on the runner's thread
    JobTable    answers it, through `Replies`

The table also tells a job's runner when the job starts, is dropped or ends. It does so
through the `Runner` interface of `jobs.py`, so it knows no runner by name.
"""

from rpcbackends._group.directory import Directory
from rpcbackends._group.peer import Peer
from rpcbackends._group.router import Router
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import (
    Call,
    Cancel,
    CancelFence,
    Create,
    Fetch,
    Id,
    Progress,
    Request,
    StreamAck,
    TimedOut,
    TimeoutReport,
    checked,
)
from rpcbackends._runtime.jobs import Job, Runner
from rpcbackends._runtime.references import References
from rpcbackends._runtime.serving.actors import Actors
from rpcbackends._runtime.serving.invoker import Invoker
from rpcbackends._runtime.serving.job_table import JobTable
from rpcbackends._runtime.serving.producers import Producers
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._wire.values import Payload


class Server:
    """Its handlers run on reader threads, so they neither block nor run user code."""

    def __init__(
        self,
        directory: Directory,
        router: Router,
        references: References,
        jobs: JobTable,
        invoker: Invoker,
        producers: Producers,
        pool: Runner,
        actors: Actors,
    ) -> None:
        self._peers = directory.by_id
        self._router = router
        self._references = references
        self._jobs = jobs
        self._invoker = invoker
        self._producers = producers
        self._pool = pool
        self._actors = actors
        # Large calls for which just one of the cancel and its fence has come.
        self._half_fenced: set[tuple[Peer, int]] = set()
        router.route(Call, self._on_call)
        router.route(Create, self._on_create)
        router.route(Fetch, self._on_fetch)
        router.route(StreamAck, self._on_stream_ack)
        router.route(Cancel, self._on_cancel)
        router.route(TimedOut, self._on_timed_out)
        router.route(CancelFence, self._on_fence)

    def on_lost(self, peer: Peer) -> None:
        """Close a lost caller's streams. Its other calls still run."""
        for job in list(self._jobs.unanswered.values()):
            if job.peer is peer and job.is_stream:
                self._jobs.cancel(job, f"by the loss of {peer.member.name}")
            elif job.peer is peer:
                self._jobs.abandon(job)
        self._actors.on_lost(peer)
        self._half_fenced -= {key for key in self._half_fenced.copy() if key[0] is peer}

    def close(self) -> None:
        for job in list(self._jobs.unanswered.values()):
            if job.is_stream:
                self._jobs.cancel(job, "by the shutdown of its worker")
        self._jobs.unanswered.clear()

    # Requests

    def _on_call(
        self,
        sender: Member,
        request: Request,
        payload: Payload,
        value: Outcome | None = None,
    ) -> None:
        runner, actor = self._pool, None
        if (options := request.options) is not None:
            if options.actor is not None:
                actor = self._references.value(options.actor)
                runner = self._actors.runner_for(options.actor, actor)
            elif options.actor_spec is not None and value is not None:
                runner = self._actors.runner_for(_value_id(request), value)
        job = Job(self._peers[sender.incarnation], request, payload, runner, value)
        job.actor = actor
        self._jobs.add(job)
        if self._half_fenced and (job.peer, request.call_id) in self._half_fenced:
            self._jobs.cancel(job, f"by {sender.name}")
        # Even if it was dropped, since an actor counts each caller's calls.
        runner.enqueue(job, self._invoker.run)

    def _on_create(self, sender: Member, request: Create, payload: Payload) -> None:
        value = self._references.announce(_value_id(request), sender)
        self._on_call(sender, request, payload, value)

    def _on_fetch(self, sender: Member, request: Fetch, payload: Payload) -> None:
        value = self._references.value(_value_id(request))
        job = Job(self._peers[sender.incarnation], request, payload, self._pool, value)
        self._jobs.add(job)
        self._invoker.fetch(job, value)

    # News of earlier requests

    def _on_stream_ack(self, sender: Member, ack: StreamAck, _: Payload) -> None:
        if (job := self._find(sender, ack.call_id)) is not None:
            self._producers.on_ack(job, ack)

    def _on_cancel(self, sender: Member, cancel: Cancel, _: Payload) -> None:
        if (job := self._find(sender, cancel.call_id)) is not None:
            self._jobs.cancel(job, f"by {sender.name}")
        if cancel.is_fenced:
            self._on_fence(sender, cancel, _)

    def _on_timed_out(self, sender: Member, news: TimedOut, _: Payload) -> None:
        job = self._find(sender, news.call_id)
        progress = Progress.IN_TRANSIT if job is None else self._jobs.time_out(job)
        self._router.tell(sender.incarnation, TimeoutReport(news.call_id, progress))
        if news.is_fenced:
            self._on_fence(sender, news, _)

    def _on_fence(self, sender: Member, half: Cancel | CancelFence, _: Payload) -> None:
        """Remember a cancel that may have overtaken its request, until the fence comes.

        The fence follows the request in the lane of large messages, and the cancel goes
        in the other. So either may be first: that one sets the mark, and the second
        clears it. A request that finds its mark set has been cancelled.
        """
        self._half_fenced ^= {(self._peers[sender.incarnation], half.call_id)}

    def _find(self, sender: Member, call_id: int) -> Job | None:
        return self._jobs.unanswered.get((self._peers[sender.incarnation], call_id))


def _value_id(request: Request) -> Id:
    return request.value_id or checked(request.value_id, Id)
