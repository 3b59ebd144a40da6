"""Installs the compatibility layer in every Python process under `rpcbackends run`.

It waits until the program imports torch, so a process that never does pays nothing,
and settings that a script makes before that import still count.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(spec: importlib.machinery.ModuleSpec | None) -> ModuleType:
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _install() -> None:
    backend = os.environ.get("RPCBACKENDS_RUN_BACKEND") or None
    importlib.import_module("rpcbackends.compat").install(backend)


def _install_with_torch() -> None:
    path = os.path.join(_HERE, os.pardir, "hooks.py")
    hooks = _load(importlib.util.spec_from_file_location("_rpcbackends_hooks", path))
    hooks.after_import("torch", _install)
    # Or else torch could load, and `install` run, while the runtime is half imported.
    hooks.after_import("rpcbackends", lambda: importlib.import_module("torch"))


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) is not None:
        _load(spec)


if __name__ == "sitecustomize":
    # A child may be another environment's Python, which is left as it is.
    if importlib.util.find_spec("rpcbackends") is not None:
        _install_with_torch()
    _run_shadowed_sitecustomize()
