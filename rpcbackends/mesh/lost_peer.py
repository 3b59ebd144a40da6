"""The little that is remembered of a peer that is gone."""

from collections.abc import Sequence

from rpcbackends.mesh.peer import Peer
from rpcbackends.protocol.kinds import Kind


class LostPeer(Peer):
    """Explains errors. A group that workers keep joining would hoard whole peers."""

    def __init__(self, peer: Peer) -> None:
        super().__init__(peer.member)
        self.why_lost = peer.why_lost
        self.credits.close()

    def send(
        self, kind: Kind, body: bytes, buffers: Sequence[memoryview], small: bool
    ) -> None:
        raise self.lost_error()
