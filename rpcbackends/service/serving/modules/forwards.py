"""One run of a module, kept so that it can be differentiated later.

Its graph is kept while memory allows. After that it is built again, from the weights,
buffers and random state of the time, and must give the same output bit for bit.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from rpcbackends._torch import generator_state
from rpcbackends._wire.dense import dense_bytes
from rpcbackends.service.codes import ReturnCode, ServiceError
from rpcbackends.service.numerics import Gradients
from rpcbackends.service.serializer import Packed
from rpcbackends.service.serving.batching import BatchSlice
from rpcbackends.service.serving.handlers import pack_output
from rpcbackends.service.serving.modes import drawing_from, generator_of
from rpcbackends.service.serving.modules.state import ModuleState
from rpcbackends.service.serving.modules.weights import (
    WeightHistory,
    rewound,
    storage_of,
    weights_of,
)
from rpcbackends.service.serving.request import Work

# Roughly what the objects around a Forward, and around each saved tensor, take.
_RECORD_BYTES, _NODE_BYTES = 16 << 10, 2 << 10
_UNMEASURED_BYTES = 64 << 20

# A saved tensor, and its version unless `rewound` answers for it.
_Saved = tuple[torch.Tensor, int | None]


def device_of(module: nn.Module) -> torch.device:
    for tensors in (module.parameters(), module.buffers()):
        for tensor in tensors:
            return tensor.device
    return torch.device("cpu")


def call(module: nn.Module, inputs: Packed, copy: bool = False) -> Packed:
    device = device_of(module)
    tensors = [tensor.to(device, copy=copy) for tensor in inputs.tensors]
    args, kwargs = inputs.holding(tensors).value()
    return pack_output(module(*args, **kwargs))


class Graph(NamedTuple):
    leaves: Sequence[torch.Tensor]
    output: Packed
    nbytes: int


class RecordedForward:
    """One run's graph, and what rebuilds it. Use it under the module's lock."""

    def __init__(
        self,
        module: nn.Module,
        history: WeightHistory,
        state: ModuleState,
        inputs: Packed,
        wanted: Sequence[bool],
        random_state: torch.Tensor | None,
        is_batch: bool,
    ) -> None:
        self._module, self._state, self._wanted = module, state, wanted
        self._generator = generator_of(device_of(module))
        # A lone request's Backward brings its inputs again.
        self._inputs = inputs if is_batch else None
        self._digest = b""
        before = generator_state(self._generator)
        self._random_state = random_state
        self.graph: Graph | None = self._build(inputs, wanted)
        if random_state is None and not before.equal(generator_state(self._generator)):
            self._random_state = before
        self.versions = history.versions(weights_of(module))
        self.record_bytes = _RECORD_BYTES + state.nbytes
        self.record_bytes += sum(t.nbytes for t in inputs.tensors if is_batch)

    @property
    def has_drawn(self) -> bool:
        return self._random_state is not None

    def drop_graph(self) -> None:
        if self.graph is not None:
            self._digest, self.graph = _digest(self.graph.output), None

    def differentiate(
        self,
        requests: Sequence[tuple[Work, BatchSlice]],
        parameters: list[torch.Tensor],
    ) -> tuple[list[Gradients], Gradients]:
        """Return each request's input gradients, and the weights' for all of them."""
        for work, part in requests:
            _check_inputs(work, part)
        asked = zip(self._wanted, *(work.wanted for work, _ in requests), strict=True)
        wanted = list(map(any, asked))
        # On this thread, for the reason that `Handler._serve` gives.
        with self._rewound(), torch.autograd.set_multithreading_enabled(False):
            graph = self.graph
            if graph is None or wanted != list(self._wanted):
                graph = self._rebuild(requests[0][0].inputs, wanted)
            leaves = [leaf for leaf in graph.leaves if leaf.requires_grad]
            found = _differentiate(graph.output, requests, leaves + parameters)
        by_leaf = iter(found)
        joined = [next(by_leaf) if is_wanted else None for is_wanted in wanted]
        return [_gradients_of(joined, *request) for request in requests], list(by_leaf)

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        # Activation checkpointing, too, runs parts of the module again.
        latest = ModuleState(self._module)
        with rewound(self.versions):
            try:
                self._state.restore_with_modes()
                yield
            finally:
                latest.restore_with_modes()

    def _build(self, inputs: Packed, wanted: Sequence[bool]) -> Graph:
        leaves = [
            tensor.detach().requires_grad_(is_wanted)
            for tensor, is_wanted in zip(inputs.tensors, wanted, strict=True)
        ]
        saved = _SavedTensors(self._module, self._state)
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.pack, _unpack)
        try:
            with hooks:
                output = self._call(inputs.holding(leaves))
        except RuntimeError as error:
            if "saved tensor hooks" not in str(error):
                raise
            # torch.func refuses hooks. Autograd's own check then fails a stale graph.
            self._state.restore()
            output = self._call(inputs.holding(leaves))
            saved.nbytes = _UNMEASURED_BYTES
        for tensor in *leaves, *output.tensors:
            saved.count(tensor)
        return Graph(leaves, output, saved.nbytes)

    def _call(self, inputs: Packed) -> Packed:
        with torch.enable_grad(), drawing_from(self._random_state, self._generator):
            # On copies, since a first layer may change its input in place.
            return call(self._module, inputs, copy=True)

    def _rebuild(self, inputs: Packed, wanted: Sequence[bool]) -> Graph:
        graph = self._build(self._inputs or inputs, wanted)
        if self.graph is None:
            expected, advice = self._digest, "raise the handler's max_kept_bytes"
        else:
            expected = _digest(self.graph.output)
            advice = "set requires_grad in the Forward too"
        if _digest(graph.output) != expected:
            raise ServiceError(
                ReturnCode.STALE,
                "the server has no graph for these gradients, and running the Forward "
                f"again gave another output; to keep the graph, {advice}",
            )
        return graph


class _SavedTensors:
    """Sees each tensor that autograd saves, to measure it and to keep it valid."""

    def __init__(self, module: nn.Module, state: ModuleState) -> None:
        self.nbytes = 0
        self._weights = {storage_of(weight) for weight in weights_of(module)}
        self._buffers = {storage_of(buffer) for buffer, _ in state.copies}
        self._counted = {
            storage_of(p) for p in (*module.parameters(), *module.buffers())
        }

    def pack(self, tensor: torch.Tensor) -> _Saved:
        tensor, storage = tensor.detach(), storage_of(tensor)
        if storage in self._weights:
            return tensor, None
        if storage in self._buffers:  # The next Forward may change it.
            tensor = tensor.clone()
        self.count(tensor)
        return tensor, tensor._version

    def count(self, tensor: torch.Tensor) -> None:
        self.nbytes += _NODE_BYTES
        if (storage := storage_of(tensor)) is None:
            self.nbytes += 0 if tensor.is_sparse else tensor.numel() * tensor.itemsize
        elif storage not in self._counted:
            self._counted.add(storage)
            self.nbytes += tensor.untyped_storage().nbytes()


def _unpack(saved: _Saved) -> torch.Tensor:
    # Hooks switch autograd's own check off.
    tensor, version = saved
    if version is not None and tensor._version != version:
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} that the gradient needs has been "
            "modified by an inplace operation since the Forward used it"
        )
    return tensor


def _digest(output: Packed) -> bytes:
    digest = hashlib.sha256(output.structure)
    for tensor in output.tensors:
        digest.update(dense_bytes(tensor.detach().cpu()))
    return digest.digest()


def _differentiate(
    output: Packed,
    requests: Sequence[tuple[Work, BatchSlice]],
    sources: list[torch.Tensor],
) -> Gradients:
    seeds: dict[int, torch.Tensor] = {}
    for work, part in requests:
        _check_gradients(work.gradients, output, part)
        for index, gradient in enumerate(work.gradients):
            root = output.tensors[index]
            if gradient is not None and root.requires_grad:
                if index not in seeds:
                    seeds[index] = torch.zeros_like(root)
                part.window(seeds[index], gradient.shape).copy_(gradient)
    if not seeds or not sources:
        return [None] * len(sources)
    roots = [output.tensors[index] for index in seeds]
    # Others in the batch need the graph, and so does this request if it is run again.
    return torch.autograd.grad(
        roots, sources, list(seeds.values()), retain_graph=True, allow_unused=True
    )


def _check_inputs(work: Work, part: BatchSlice) -> None:
    if [tuple(tensor.shape) for tensor in work.inputs.tensors] != part.input_shapes:
        message = "the inputs differ in shape from the Forward's"
        raise ServiceError(ReturnCode.REQUEST_SHAPE, message)


def _check_gradients(gradients: Gradients, output: Packed, part: BatchSlice) -> None:
    if len(gradients) != len(output.tensors):
        raise ServiceError(
            ReturnCode.REQUEST_SHAPE,
            f"{len(gradients)} gradients came for {len(output.tensors)} output tensors",
        )
    expected = zip(part.output_shapes, (t.dtype for t in output.tensors), strict=True)
    for gradient, (shape, dtype) in zip(gradients, expected, strict=True):
        if gradient is not None and (gradient.shape, gradient.dtype) != (shape, dtype):
            raise ServiceError(
                ReturnCode.REQUEST_SHAPE,
                f"a gradient is {gradient.dtype} {list(gradient.shape)}, "
                f"but its output is {dtype} {list(shape)}",
            )


def _gradients_of(joined: Gradients, work: Work, part: BatchSlice) -> Gradients:
    return [
        part.window(g.to_dense(), shape) if g is not None and wanted else None
        for g, wanted, shape in zip(joined, work.wanted, part.input_shapes, strict=True)
    ]
