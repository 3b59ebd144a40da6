"""Finds a worker by incarnation, name or rank."""

from rpcbackends._group.peer import LostPeer, Peer
from rpcbackends._group.remote_peer import RemotePeer
from rpcbackends._protocol.members import Member
from rpcbackends.errors import WorkerLostError


class Directory:
    """Every worker that this one has heard of, itself included.

    The `by_` tables also hold workers that have yet to connect, so that messages can
    wait for them, and lost ones, so that errors can say what happened. A name or a rank
    leads to the latest worker that had it.

    The group changes the tables under its lock. Any thread may look a worker up without
    a lock, but must copy a table before iterating over it.
    """

    def __init__(self, me: Member) -> None:
        self.me = me
        self.by_id: dict[int, Peer] = {}
        self.by_name: dict[str, Peer] = {}
        self.by_rank: dict[int, Peer] = {}
        # Only the other workers that have joined and are not yet forgotten.
        self.live: dict[int, RemotePeer] = {}

    def members(self) -> list[Member]:
        """Return the connected workers, and this one, by rank."""
        peers = list(self.live.values())
        live = [self.me, *(peer.member for peer in peers if peer.why_lost is None)]
        return sorted(live, key=lambda member: member.rank)

    def is_alive(self, worker: int) -> bool:
        peer = self.by_id.get(worker)
        return peer is not None and peer.why_lost is None

    def lost_error(self, worker: int) -> WorkerLostError:
        if (peer := self.by_id.get(worker)) is not None:
            return peer.lost_error()
        return WorkerLostError("a worker left the group before this one joined")

    def peer(self, worker: int) -> Peer:
        if (peer := self.by_id.get(worker)) is None:
            raise self.lost_error(worker)
        return peer

    def rivals(self, member: Member) -> list[Peer]:
        """Return the other workers, not lost, that have the member's name or rank."""
        found = {self.by_name.get(member.name), self.by_rank.get(member.rank)}
        return [p for p in found if p and p.member != member and p.why_lost is None]

    def add(self, peer: Peer) -> None:
        member = peer.member
        self.by_id[member.incarnation] = peer
        if not self.rivals(member):
            self.by_name[member.name] = self.by_rank[member.rank] = peer

    def replace_by_lost(self, peer: Peer) -> None:
        """Keep only the reason for a loss, so that the peer's memory is freed."""
        member = peer.member
        self.by_id[member.incarnation] = lost = LostPeer(peer)
        if self.by_name.get(member.name) is peer:
            self.by_name[member.name] = lost
        if self.by_rank.get(member.rank) is peer:
            self.by_rank[member.rank] = lost
