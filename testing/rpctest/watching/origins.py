"""Says which FSDP layer or DDP bucket has made the collective that is being called."""

import sys
import weakref
from collections import Counter
from typing import Any

import torch

from rpctest.imports import when_imported
from rpctest.usercode import frames
from rpctest.watching.reporter import surround

_FSDP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


class Origins:
    def __init__(self) -> None:
        self._layer_numbers: weakref.WeakKeyDictionary[Any, int]
        self._layer_numbers = weakref.WeakKeyDictionary()
        self._layers_of_group: Counter[object] = Counter()
        self._backward = -1
        self._buckets: Counter[int] = Counter()  # sent in that backward, by wrapper
        self._names: dict[int, tuple[int, str]] = {}  # by a parameter's id
        when_imported(
            _FSDP_MODULE,
            lambda m: surround(m.FSDPParamGroup, "__init__", after=self._note_layer),
        )
        when_imported(
            "torch.nn.parallel.distributed",
            lambda m: surround(
                m.DistributedDataParallel, "__init__", after=self._note_wrapper
            ),
        )

    def forget(self) -> None:
        self._layers_of_group.clear()

    def fsdp_layer(self) -> tuple[Any, str]:
        """Return the `FSDPParamGroup` that is calling, if one is, and what for."""
        for frame in frames(sys._getframe()):
            is_fsdps = frame.f_code.co_qualname.startswith("FSDPParamGroup.")
            if is_fsdps and (layer := frame.f_locals.get("self")):
                # It packs only these, so that other ranks' would be mixed with them.
                reduced = frame.f_locals.get("fsdp_params_with_grad", layer.fsdp_params)
                if len(reduced) == len(layer.fsdp_params):
                    return layer, self._name_of(layer)
                names = ", ".join(str(parameter._param_fqn) for parameter in reduced)
                return layer, f"{self._name_of(layer)}, with gradients of only {names}"
            # Further out, FSDP is running a layer whose own call this is.
            if frame.f_code.co_name == "_call_impl":
                break
        return None, ""

    def _name_of(self, layer: Any) -> str:
        """Name a layer as every rank that has a shard of it does."""
        if layer._module_fqn:
            return f"the FSDP layer {layer._module_fqn}"
        kind = type(layer.modules[0]).__name__.removeprefix("FSDP")
        number = self._layer_numbers.get(layer, 0)
        return f"the FSDP root {kind} (fully_shard call {number} of its group)"

    def ddp_bucket(self) -> str:
        """The reducer sends its buckets in order, from the hook of a last gradient."""
        parameter = getattr(torch._C._current_autograd_node(), "variable", None)
        if parameter is None:
            return ""
        if self._backward != (backward := torch._C._current_graph_task_id()):
            self._backward = backward
            self._buckets.clear()
        if (found := self._names.get(id(parameter))) is None:
            return ""
        wrapper, name = found
        number = self._buckets[wrapper]
        self._buckets[wrapper] += 1
        # A communication hook may make several calls for one bucket.
        for frame in frames(sys._getframe()):
            if "bucket" in frame.f_code.co_varnames and isinstance(
                bucket := frame.f_locals.get("bucket"), torch.distributed.GradBucket
            ):
                number = bucket.index()
        return f"DDP bucket {number}, sent after the gradient of {name}"

    def _note_layer(self, layer: Any, *_: object, **__: object) -> None:
        group = getattr(layer.mesh_info, "shard_process_group", None)
        name = group and group.group_name
        self._layers_of_group[name] += 1
        self._layer_numbers[layer] = self._layers_of_group[name]

    def _note_wrapper(self, wrapper: Any, *_: object, **__: object) -> None:
        key = id(wrapper)
        names = {id(p): (key, name) for name, p in wrapper.module.named_parameters()}
        self._names |= names

        def forget() -> None:
            for parameter, entry in names.items():
                if self._names.get(parameter) is entry:
                    del self._names[parameter]

        weakref.finalize(wrapper, forget)
