"""Starts the checks in a Python process, once that imports `torch.distributed`."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install_with_torch() -> None:
    from rpctest.imports import when_imported

    when_imported(
        "torch.distributed.distributed_c10d",
        lambda _: importlib.import_module("rpctest.children.agent").install(),
    )


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    # A child may be another environment's Python, which is left as it is.
    if "RPCTEST_MONITOR" in os.environ and importlib.util.find_spec("rpctest"):
        _install_with_torch()
    _run_the_one_that_this_hides()
