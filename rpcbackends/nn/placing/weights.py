"""Finds a model's tensors in a folder of safetensors, without reading their data."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from rpcbackends.nn.placing.hooks import become


class Stored(NamedTuple):
    path: str
    key: str
    shape: tuple[int, ...]

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        with safetensors.safe_open(self.path, "pt") as file:
            return file.get_tensor(self.key).to(dtype, copy=True)


def find_weights(
    model: torch.nn.Module,
    names: dict[torch.Tensor, list[str]],
    source: str | os.PathLike[str],
) -> dict[torch.Tensor, Stored]:
    """Return where each tensor is stored, under any of its names."""
    stored = _list_tensors(Path(source).absolute())
    # transformers saves a model with a head or without one, and loads either.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    found = {}
    for tensor, own in names.items():
        keys = *own, *(n.removeprefix(prefix) for n in own), *(prefix + n for n in own)
        if (key := next((key for key in keys if key in stored), None)) is None:
            continue
        if stored[key].shape != tensor.shape:
            raise ValueError(
                f"{own[0]} has the shape {tuple(tensor.shape)}, but in "
                f"{stored[key].path} it has {stored[key].shape}"
            )
        found[tensor] = stored[key]
    if missing := [n for n, p in model.named_parameters() if p not in found]:
        raise ValueError(
            f"{source} lacks {len(missing)} of the model's parameters, such as "
            f"{missing[0]}. Its own names are like {next(iter(stored), None)}"
        )
    return found


def _list_tensors(source: Path) -> dict[str, Stored]:
    index = source / "model.safetensors.index.json"
    if index.is_file():
        shards = set(json.loads(index.read_text())["weight_map"].values())
        paths = [source / name for name in sorted(shards)]
    else:
        paths = [source] if source.is_file() else sorted(source.glob("*.safetensors"))
    if not paths:
        raise FileNotFoundError(f"There is no .safetensors file in {source}")
    stored: dict[str, Stored] = {}
    for path in paths:
        with safetensors.safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                if key in stored:
                    raise ValueError(f"{key} is in both {stored[key].path} and {path}")
                shape = tuple(file.get_slice(key).get_shape())
                stored[key] = Stored(str(path), key, shape)
    return stored


def compute_buffers(model: Any, found: dict[torch.Tensor, Stored]) -> None:
    """Fill the meta buffers that are never saved, such as rotary frequencies."""
    for name, buffer in list(model.named_buffers()):
        if not buffer.is_meta or buffer in found:
            continue
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        while path and not hasattr(model.get_submodule(path), "_init_weights"):
            path = path.rpartition(".")[0]
        # transformers has this method for the purpose. A buffer that it has filled
        # comes out the same whatever it held.
        initialize = getattr(model.get_submodule(path), "_init_weights", id)
        attempts = []
        for filling in 0, 1:
            setattr(owner, attribute, torch.full_like(buffer, filling, device="cpu"))
            try:
                initialize(owner)
                attempts.append(getattr(owner, attribute))
            finally:
                setattr(owner, attribute, buffer)
        if not torch.equal(*attempts):
            raise ValueError(
                f"The buffer {name} is on the meta device, and not among the weights. "
                "Assign it before place"
            )
        become(buffer, attempts[0])
