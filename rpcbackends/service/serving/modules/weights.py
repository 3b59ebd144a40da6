"""Keeps the weights that a Forward used, for as long as its Backward may come.

Other callers' steps change the weights in between, and a copy for each Forward would be
too costly. So Forwards share `WeightVersion`s, which are copied only just before a
step. A Backward puts the copies back in place while it runs.
"""

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from rpcbackends._wire.dense import dense_bytes
from rpcbackends.service.codes import ReturnCode, ServiceError

# A prime, so that the rows of a weight do not line up with those that are summed.
_WIDTH = 1021


def checksum(tensor: torch.Tensor) -> bytes:
    """Digest a weight, cheaply: by the sums of its bits' rows and columns."""
    digest = hashlib.sha256(repr((tensor.dtype, tensor.shape)).encode())
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    parts = [flat]
    if (rows := flat.nbytes // (4 * _WIDTH)) and not flat.is_quantized:
        data = (flat.clone() if flat.data_ptr() % 4 else flat).view(torch.uint8)
        whole, rest = data.tensor_split([rows * 4 * _WIDTH])
        table = whole.view(torch.int32).view(rows, _WIDTH)
        parts = [table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32), rest]
    for part in parts:
        digest.update(dense_bytes(part.cpu()))
    return digest.digest()


_SAMPLES = 32


def storage_of(tensor: torch.Tensor) -> int | None:
    """Return what a tensor has in common with its views, if it is an ordinary one."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_nested
    if is_plain and tensor.layout == torch.strided and not tensor.is_meta:
        return tensor.untyped_storage().data_ptr()
    return None


def weights_of(module: nn.Module) -> list[torch.Tensor]:
    """Return the parameters whose values a gradient may depend on.

    A lookup's gradient does not depend on its table, so tables that are too large to
    copy, or that every Forward changes, are left to autograd's own check.
    """
    tables = {
        id(layer.weight)
        for layer in module.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        and (layer.sparse or layer.max_norm is not None)
    }
    return [p for p in module.parameters() if id(p) not in tables and storage_of(p)]


def _fingerprint(weight: torch.Tensor) -> tuple[int, int, bytes]:
    # The sample notices an update through `.data`, which leaves the version alone.
    step = weight.numel() // _SAMPLES + 1
    sample = weight.detach().reshape(-1)[::step].cpu()
    return weight.data_ptr(), weight._version, bytes(dense_bytes(sample.clone()))


class WeightVersion:
    """One weight's value at some time. It is copied only before it changes."""

    def __init__(
        self, weight: torch.Tensor, fingerprint: tuple, checksum: bytes
    ) -> None:
        self.weight = weight
        self.checksum = checksum
        self.copy: torch.Tensor | None = None
        # Holding the memory keeps its address from being used again.
        self._memory = weight.detach()
        self._fingerprint = fingerprint

    def has_moved(self) -> bool:
        return self._memory.data_ptr() != self.weight.data_ptr()

    def is_current(self) -> bool:
        if (fingerprint := _fingerprint(self.weight)) == self._fingerprint:
            return True
        # Loading the same values again changes nothing that a gradient depends on.
        holders = [self.weight, self._memory] if self.has_moved() else [self.weight]
        if fingerprint[2] != self._fingerprint[2] or any(
            checksum(t) != self.checksum for t in holders
        ):
            return False
        self._memory, self._fingerprint = self.weight.detach(), fingerprint
        return True


class WeightHistory:
    """The lock of a module's weights, and their versions that Forwards still need.

    Handlers that share any tensor share one. Use it only while holding `lock`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Goes up whenever weights or buffers may have changed.
        self.changes = 0
        self._current: weakref.WeakValueDictionary[int, WeightVersion]
        self._current = weakref.WeakValueDictionary()
        # These outlive the versions, so that a frozen weight is read only once.
        self.checksums = WeakIdKeyDictionary()

    def versions(self, weights: Iterable[torch.Tensor]) -> tuple[WeightVersion, ...]:
        found = []
        for weight in weights:
            version = self._current.get(id(weight))
            if version is None or not version.is_current():
                version = self._current[id(weight)] = self._new_version(weight)
            found.append(version)
        return tuple(found)

    def _new_version(self, weight: torch.Tensor) -> WeightVersion:
        fingerprint = _fingerprint(weight)
        if (known := self.checksums.get(weight)) is None or known[0] != fingerprint:
            known = self.checksums[weight] = fingerprint, checksum(weight)
        return WeightVersion(weight, *known)

    def preserve(self, weight: torch.Tensor, copy: torch.Tensor | None = None) -> None:
        """Call before `weight` changes, with a copy of it if there is one anyway."""
        self.checksums.pop(weight, None)
        version = self._current.pop(id(weight), None)
        if version is not None and version.is_current():
            version.copy = weight.detach().clone() if copy is None else copy


_registry = WeakIdKeyDictionary()
_registry_lock = threading.Lock()


def history_of(module: nn.Module) -> WeightHistory:
    """Return the history of any handler that serves these tensors, or a new one."""
    tensors = [*module.parameters(), *module.buffers()]
    with _registry_lock:
        history = next(
            (_registry[t] for t in tensors if t in _registry), WeightHistory()
        )
        for tensor in tensors:
            _registry.setdefault(tensor, history)
    return history


@contextlib.contextmanager
def rewound(versions: Sequence[WeightVersion]) -> Iterator[None]:
    """Put earlier values back in place, where graphs and recomputation look."""
    for version in versions:
        if not version.is_current() if version.copy is None else version.has_moved():
            raise ServiceError(
                ReturnCode.STALE,
                "the module's weights were changed since the Forward, by other means "
                "than a Backward or an update of trained ones under the handler's lock",
            )
    swaps = [
        (version.weight.data, version.copy, version.weight.data.clone())
        for version in versions
        if version.copy is not None
    ]
    try:
        for weight, earlier, _ in swaps:
            weight.copy_(earlier)
        yield
    finally:
        for weight, _, latest in swaps:
            weight.copy_(latest)


class OwnerLock:
    """A reentrant lock that first preserves the weights that its holder may update."""

    def __init__(
        self, history: WeightHistory, trained: Callable[[], list[torch.Tensor]]
    ) -> None:
        self._history = history
        self._trained = trained

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not self._history.lock.acquire(blocking, timeout):
            return False
        try:
            self._history.changes += 1
            self._history.checksums.clear()
            for weight in self._trained():
                self._history.preserve(weight)
        except BaseException:
            self.release()
            raise
        return True

    def release(self) -> None:
        self._history.lock.release()

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()
