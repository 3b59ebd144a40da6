"""Saves what module handlers have learnt, and resumes from it.

The file is written by `torch.save`, and opens with `torch.load(weights_only=True)`. It
is a dict with `format` ("rpcbackends-service-state"), `version` (1) and `handlers`,
which has a dict for each handler's name:

- `module`: the module's state dict.
- `optimizer`, `scheduler`: their state dicts, if the handler has them.
- `outside`: a list of the optimizer's parameters that are not the module's, if any.
- `gradients`: the `.grad` or None of each of the module's parameters, if the handler
  accumulates them.
"""

import contextlib
import fcntl
import logging
import os
import pickle
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy
import torch
from torch import nn

from rpcbackends._arguments import check_positive
from rpcbackends._files import replacing
from rpcbackends.service.serving.modules.handler import ModuleHandler

logger = logging.getLogger(__name__)

STATE_FORMAT = "rpcbackends-service-state"
STATE_VERSION = 1
# How long a save waits for a handler that is still running.
_PATIENCE_SECONDS = 60.0


class StateFile:
    """Keeps what served modules have learnt in one file, and resumes from it.

    Enter it before the server, so that it leaves last::

        with StateFile(path, handlers), TensorServer(handlers) as server:
            server.wait()

    It loads the file if there is one. It saves at the start, periodically while
    anything changes, and on leaving, so a kill loses what was learnt since the last
    save. A periodic save that fails is logged and tried again, and the last one raises.

    Each `ModuleHandler` has its weights, buffers, optimizer, scheduler and accumulated
    gradients saved. The saved learning rate replaces the one in the program. Other
    handlers have nothing saved.
    `torch.load(path, weights_only=True)["handlers"][name]["module"]` is a module's
    state dict.

    Args:
        path: The file. `FILE.partial` and `FILE.lock` are made beside it.
        handlers: The handlers by name, as the server gets them.
        every: The seconds between saves.

    Raises:
        ValueError: On entering, if the file is damaged, does not fit, names a handler
            that is not served, or is in use by another server, or if the state could
            not be loaded again. The file stays as it was.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        handlers: Mapping[str, Any],
        *,
        every: float = 60.0,
    ) -> None:
        check_positive(every=every)
        if any(isinstance(handler, nn.Module) for handler in handlers.values()):
            raise TypeError("wrap each module in a ModuleHandler, to have it saved")
        self.path = Path(path).expanduser().resolve()
        self._handlers = {
            name: handler
            for name, handler in handlers.items()
            if isinstance(handler, ModuleHandler)
        }
        if not self._handlers:
            raise ValueError("no handler serves a module, so there is nothing to save")
        self._every = every
        # Parts of the file that this run has no use for, as an optimizer's state.
        self._unused: dict[str, dict[str, Any]] = {}
        self._saved_changes: list[int] = []
        self._saving = threading.Lock()
        self._leaving = threading.Event()

    def __enter__(self) -> Self:
        if self.path.is_dir():
            raise ValueError(f"{self.path} is a folder: name a file in it")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as resources:
            self._claim(resources)
            if self.path.exists():
                self._load()
            # What cannot be saved is found now, and not after hours of training.
            self.save()
            self._resources = resources.pop_all()
        self._leaving.clear()
        self._thread = threading.Thread(
            target=self._save_periodically, name="rpcbackends-service-save", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._resources:
            self._leaving.set()
            self._thread.join()
            self.save()

    def save(self) -> None:
        """Replace the file, in one step, with the handlers' present state.

        The state is copied in memory, written to `FILE.partial`, and renamed. The file
        keeps its mode and its group.
        """
        with self._saving:
            changes = self._changes()
            states = {
                name: self._unused.get(name, {}) | _state_of(name, handler)
                for name, handler in self._handlers.items()
            }
            content = {"format": STATE_FORMAT, "version": STATE_VERSION}
            self._write(content | {"handlers": states})
            self._saved_changes = changes
        logger.debug("Saved %s", self.path)

    def _changes(self) -> list[int]:
        return [handler._history.changes for handler in self._handlers.values()]

    def _save_periodically(self) -> None:
        while not self._leaving.wait(self._every):
            if self._changes() != self._saved_changes:
                try:
                    self.save()
                except Exception as error:
                    logger.error("%s was not saved this time: %s", self.path, error)

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    def _claim(self, resources: contextlib.ExitStack) -> None:
        lock = resources.enter_context(self._beside(".lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another server is using {self.path}") from None

    def _write(self, content: dict[str, Any]) -> None:
        partial = self._beside(".partial")
        try:
            with replacing(self.path, partial) as file:
                torch.save(content, file)
                file.flush()
                torch.load(partial, map_location="cpu", weights_only=True, mmap=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise ValueError(
                f"the state holds more than tensors and plain values: {_gist(error)}"
            ) from error
        except RuntimeError as error:  # How torch reports a full disk.
            raise OSError(f"cannot write {partial}: {error}") from error

    def _load(self) -> None:
        states = self._read()
        if strays := states.keys() - self._handlers.keys():
            raise ValueError(
                f"{self.path} holds {sorted(strays)}, but the modules served are "
                f"{sorted(self._handlers)}: serve them by those names, or use another "
                "file"
            )
        for name, handler in self._handlers.items():
            if name not in states:
                logger.warning("%s lacks %r, which starts afresh", self.path, name)
                continue
            try:
                handler.load_state_dict(states[name])
            except (RuntimeError, ValueError, KeyError) as error:
                message = f"{self.path} does not fit {name!r}: {error}"
                raise ValueError(message) from error
            used = handler.state_dict().keys()
            self._unused[name] = {
                k: states[name][k] for k in states[name].keys() - used
            }
        logger.info("Resumed %s from %s", ", ".join(states), self.path)

    def _read(self) -> dict[str, Any]:
        try:
            # torch.load does not look at the checksums.
            with zipfile.ZipFile(self.path) as archive:
                if (member := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
            content = torch.load(self.path, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, pickle.PickleError, RuntimeError) as error:
            message = f"{self.path} is damaged, or is not a state file: {_gist(error)}"
            raise ValueError(message) from error
        if not isinstance(content, dict) or content.get("format") != STATE_FORMAT:
            raise ValueError(f"{self.path} is not a state file of the tensor service")
        if content.get("version") != STATE_VERSION:
            raise ValueError(f"{self.path} needs a newer release of rpcbackends")
        return content["handlers"]


def _state_of(name: str, handler: ModuleHandler) -> dict[str, Any]:
    lock = handler._history.lock
    if not lock.acquire(timeout=_PATIENCE_SECONDS):
        raise TimeoutError(f"{name!r} has been busy for {_PATIENCE_SECONDS:g} s")
    try:
        return _without_numpy(handler.state_dict())
    finally:
        lock.release()


def _without_numpy(value: Any) -> Any:
    """A schedule written with NumPy leaves its scalars among the learning rates."""
    if isinstance(value, numpy.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _without_numpy(item)
    return value


def _gist(error: Exception) -> str:
    """Leave out torch's advice to load the file unsafely."""
    return str(error).rpartition("WeightsUnpickler error:")[2].split(". ")[0].strip()
