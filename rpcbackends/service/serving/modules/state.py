"""What a Forward can change in a module, saved so that it can be put back."""

import torch
from torch import nn

from rpcbackends.service.numerics import is_finite
from rpcbackends.service.serving.modules.weights import storage_of

# A larger buffer of a layer in evaluation mode is taken for a constant.
MAX_CONSTANT_BYTES = 16 << 20


class ModuleState:
    """A module's buffers, and each layer's mode, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = [
            (layer, layer.training, dict(layer._buffers.items()))
            for layer in module.modules()
        ]
        self.copies = [
            (buffer, buffer.detach().clone())
            for _, is_training, buffers in self._layers
            for buffer in buffers.values()
            if buffer is not None
            and storage_of(buffer) is not None
            and (is_training or buffer.nbytes <= MAX_CONSTANT_BYTES)
        ]
        # These are torch's only layers whose Forward writes to a parameter.
        self.copies += [
            (layer.weight, layer.weight.detach().clone())
            for layer, _, _ in self._layers
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            and layer.max_norm is not None
            and layer.weight.nbytes <= MAX_CONSTANT_BYTES
        ]

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for _, copy in self.copies)

    def has_changed(self) -> bool:
        return any(
            _buffer(layer, name) is not buffer
            for layer, _, buffers in self._layers
            for name, buffer in buffers.items()
        ) or not all(torch.equal(buffer, copy) for buffer, copy in self.copies)

    def constants(self) -> list[torch.Tensor]:
        """Return the buffers that have not changed."""
        return [buffer for buffer, copy in self.copies if torch.equal(buffer, copy)]

    def has_lost_finiteness(self) -> bool:
        """Say whether a buffer that was finite no longer is."""
        before = {id(buffer): copy for buffer, copy in self.copies}
        return any(
            (copy := before.get(id(buffer))) is not None
            and (now := _buffer(layer, name)) is not None
            and not is_finite(now)
            and is_finite(copy)
            for layer, _, buffers in self._layers
            for name, buffer in buffers.items()
        )

    def restore(self) -> None:
        for layer, _, buffers in self._layers:
            for name, buffer in buffers.items():
                if _buffer(layer, name) is not buffer:
                    layer._buffers[name] = buffer
        for buffer, copy in self.copies:
            if (buffer.shape, buffer.dtype) != (copy.shape, copy.dtype):
                buffer.data = copy.clone()
            # An expanded constant, such as position ids, cannot be written to.
            elif not torch.equal(buffer, copy):
                buffer.data.copy_(copy)

    def restore_with_modes(self) -> None:
        self.restore()
        for layer, is_training, _ in self._layers:
            if layer.training != is_training:
                layer.training = is_training


def _buffer(layer: nn.Module, name: str) -> torch.Tensor | None:
    buffers = layer._buffers  # In a scripted module this is no dict, and has no `get`.
    return buffers[name] if name in buffers else None  # noqa: SIM401


def draws_numbers(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.p > 0
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return layer.dropout > 0
    return isinstance(layer, nn.RReLU)
