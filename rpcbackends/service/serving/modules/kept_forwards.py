"""The Forwards that await a Backward, in bounded memory."""

import collections
from collections.abc import Sequence

from rpcbackends._wire.generated import service_pb2 as pb
from rpcbackends.service.serving.batching import BatchSlice
from rpcbackends.service.serving.modules.forwards import RecordedForward
from rpcbackends.service.serving.modules.weights import WeightVersion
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
        self._slices: dict[_Key, tuple[RecordedForward, BatchSlice]] = {}
        self._keys: dict[RecordedForward, set[_Key]] = {}
        self._graphs: dict[RecordedForward, int] = {}
        self._graph_bytes = 0
        self._record_bytes = 0
        self._versions: collections.Counter[tuple[WeightVersion, ...]] = (
            collections.Counter()
        )

    def add(
        self,
        forward: RecordedForward,
        requests: Sequence[tuple[Work, BatchSlice]],
        trained_bytes: int,
    ) -> None:
        assert forward.graph is not None
        slices = {_key(work): (forward, part) for work, part in requests}
        for key in slices:
            self._forget(key)
        self._slices.update(slices)
        self._keys[forward] = set(slices)
        self._graphs[forward] = forward.graph.nbytes
        self._graph_bytes += forward.graph.nbytes
        self._record_bytes += forward.record_bytes
        self._versions[forward.versions] += 1
        while len(self._keys) > 1 and self._held(trained_bytes) > self._room:
            for key in list(next(iter(self._keys.values()))):
                self._forget(key)
        while len(self._graphs) > 1 and self._graph_bytes > self._room:
            self._drop_graph(next(iter(self._graphs)))

    def find(self, work: Work) -> tuple[RecordedForward, BatchSlice] | None:
        return self._slices.get(_key(work))

    def forget_finished(self, work: Work) -> None:
        for nonce in work.header.finished_forwards:
            self._forget((work.request.caller, nonce))

    def after_backward(self, work: Work) -> None:
        if work.header.sequel == pb.SEQUEL_NONE:
            self._forget(_key(work))

    def _held(self, trained_bytes: int) -> int:
        copies = len(self._versions) - 1
        return self._record_bytes + max(copies - FREE_COPIES, 0) * trained_bytes

    def _drop_graph(self, forward: RecordedForward) -> None:
        self._graph_bytes -= self._graphs.pop(forward)
        forward.drop_graph()

    def _forget(self, key: _Key) -> None:
        if key not in self._slices:
            return
        forward, _ = self._slices.pop(key)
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
