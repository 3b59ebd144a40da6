"""The Forwards that await a Backward, in bounded memory."""

import collections
from collections.abc import Sequence

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service.serving.batching import Share
from rpcbackends.service.serving.modules.forwards import Forward
from rpcbackends.service.serving.modules.weights import Version
from rpcbackends.service.serving.request import Work

DEFAULT_MAX_KEPT_BYTES = 1 << 30
# Earlier values of the trained weights that do not count against the limit.
FREE_COPIES = 8

_Key = tuple[str, bytes]


class KeptForwards:
    """Gives half of `max_bytes` to graphs, and half to what can rebuild them.

    The oldest go first, and the newest always stays. Use it under the module's lock.
    """

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes // 2
        self._shares: dict[_Key, tuple[Forward, Share]] = {}
        self._keys: dict[Forward, set[_Key]] = {}
        self._graphs: dict[Forward, int] = {}
        self._graph_bytes = 0
        self._record_bytes = 0
        self._versions: collections.Counter[tuple[Version, ...]] = collections.Counter()

    def add(
        self,
        forward: Forward,
        requests: Sequence[tuple[Work, Share]],
        trained_bytes: int,
    ) -> None:
        assert forward.graph is not None
        shares = {_key(work): (forward, share) for work, share in requests}
        for key in shares:
            self._forget(key)
        self._shares.update(shares)
        self._keys[forward] = set(shares)
        self._graphs[forward] = forward.graph.nbytes
        self._graph_bytes += forward.graph.nbytes
        self._record_bytes += forward.record_bytes
        self._versions[forward.versions] += 1
        while len(self._keys) > 1 and self._held(trained_bytes) > self._room:
            for key in list(next(iter(self._keys.values()))):
                self._forget(key)
        while len(self._graphs) > 1 and self._graph_bytes > self._room:
            self._drop_graph(next(iter(self._graphs)))

    def find(self, work: Work) -> tuple[Forward, Share] | None:
        return self._shares.get(_key(work))

    def forget_finished(self, work: Work) -> None:
        for nonce in work.header.finished_forwards:
            self._forget((work.request.caller, nonce))

    def after_backward(self, work: Work) -> None:
        if work.header.sequel == pb.SEQUEL_NONE:
            self._forget(_key(work))

    def _held(self, trained_bytes: int) -> int:
        copies = len(self._versions) - 1
        return self._record_bytes + max(copies - FREE_COPIES, 0) * trained_bytes

    def _drop_graph(self, forward: Forward) -> None:
        self._graph_bytes -= self._graphs.pop(forward)
        forward.drop_graph()

    def _forget(self, key: _Key) -> None:
        if key not in self._shares:
            return
        forward, _ = self._shares.pop(key)
        self._keys[forward].remove(key)
        if not self._keys[forward]:
            del self._keys[forward]
            self._graph_bytes -= self._graphs.pop(forward, 0)
            self._record_bytes -= forward.record_bytes
            self._versions[forward.versions] -= 1
            if not self._versions[forward.versions]:
                del self._versions[forward.versions]


def _key(work: Work) -> _Key:
    return work.request.caller, work.request.call_id
