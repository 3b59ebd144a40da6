"""One caller's calls to one actor, put back in the order that they were made."""

import collections
import heapq

from rpcbackends._group.peer import Peer
from rpcbackends._runtime.job_states import ANSWERED
from rpcbackends._runtime.jobs import Job


class CallerQueue:
    """A small call can overtake a large one, so the caller numbers its calls.

    The actor's lock guards it.
    """

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        # The jobs that are in order, each with its place among those of all callers.
        self.waiting: collections.OrderedDict[Job, int] = collections.OrderedDict()
        self.starting: set[Job] = set()  # given to a thread, but not yet started
        self.is_parked = False  # until the caller has read its results
        self._next_sequence = 0
        self._early: list[tuple[int, int, Job]] = []  # a heap, by sequence

    def put_in_order(self, job: Job) -> list[Job]:
        """Take a job that has arrived. Return the jobs that are now in order."""
        early, ordered = self._early, []
        heapq.heappush(early, (job.options.actor_sequence, job.request.call_id, job))
        # A number comes twice if the caller's send raised but still went out.
        while early and early[0][0] <= self._next_sequence:
            sequence, _, job = heapq.heappop(early)
            self._next_sequence = max(self._next_sequence, sequence + 1)
            if job.state is not ANSWERED:  # a dropped one only fills its gap
                ordered.append(job)
        return ordered

    def early_jobs(self) -> list[Job]:
        """Return the jobs that wait for an earlier one to arrive."""
        return [job for _, _, job in self._early if job.state is not ANSWERED]

    def first_place(self) -> int:
        return next(iter(self.waiting.values()))
