"""Keeps scripted code that uses RPC compiling, where torch has TorchScript."""

import inspect
import itertools
import linecache
import sys
import typing
from typing import Any

import torch

from rpcbackends.compat.futures import jit_wait
from rpcbackends.compat.rref import RRef


def builtin_name(function: Any) -> str | None:
    """Return a name such as "aten::add" if the function is one of torch's operators."""
    builtins = sys.modules.get("torch.jit._builtins")
    return None if builtins is None else builtins._find_builtin(function)


def register_with_compiler() -> None:
    """Let scripted code that mentions `RRef` or `torch.jit.wait` still compile."""
    if (builtins := sys.modules.get("torch.jit._builtins")) is not None:
        builtins._register_builtin(jit_wait, "aten::wait")
    if (annotations := sys.modules.get("torch.jit.annotations")) is not None:
        # It looks these up once `is_available()`, even if that was false at import.
        vars(annotations).setdefault("RRef", RRef)
        vars(annotations).setdefault("is_rref", lambda annotation: False)


_SOURCE = """\
@torch.jit.ignore
def call({parameters}) -> Result:
    return remote.forward({arguments})

@torch.jit.ignore
def start({parameters}) -> int:
    ticket = next(tickets)
    started[ticket] = remote.forward_async({arguments})
    return ticket

@torch.jit.ignore
def wait_for(ticket: int) -> Result:
    return started.pop(ticket).wait()

def finish(ticket: int) -> Result:
    return wait_for(ticket)

class ScriptedRemoteModule(torch.nn.Module):
    def forward(self, {parameters}) -> Result:
        return call({arguments})

    @torch.jit.export
    def forward_async(self, {parameters}):
        return torch.jit.fork(finish, start({arguments}))

    @torch.jit.export
    def __getstate__(self) -> int:
        raise RuntimeError({refusal!r})

    @torch.jit.export
    def __setstate__(self, state: int) -> None:
        raise RuntimeError({refusal!r})
"""
_REFUSAL = (
    "Passing a script RemoteModule over RPC is not supported. Neither is saving one: "
    "a RemoteModule can only be pickled when using RPC, and before it is scripted"
)

_serials = itertools.count()


def scriptable_stub(remote: Any, interface: Any) -> torch.nn.Module:
    """Return a stand-in for a RemoteModule that TorchScript can compile.

    It has the interface's `forward`, and a `forward_async` to match. Scripted code
    cannot hold an RRef, so the compiled methods call back into Python.
    """
    name = f"{__name__}_{next(_serials)}"
    hints = typing.get_type_hints(interface.forward)
    scope: dict[str, Any] = {
        "__name__": name,
        "torch": torch,
        "remote": remote,
        "tickets": itertools.count(),
        "started": {},
        "Result": hints.get("return", torch.Tensor),
    }
    _, *parameters = inspect.signature(interface.forward).parameters.values()
    declared = []
    for index, parameter in enumerate(parameters):
        scope[f"Type{index}"] = hints.get(parameter.name, torch.Tensor)
        scope[f"default{index}"] = parameter.default
        default = "" if parameter.default is parameter.empty else f" = default{index}"
        declared.append(f"{parameter.name}: Type{index}{default}")
    source = _SOURCE.format(
        parameters=", ".join(declared),
        arguments=", ".join(parameter.name for parameter in parameters),
        refusal=_REFUSAL,
    )
    # The compiler reads source, not bytecode. An entry with no time never expires.
    path = f"<{name}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), scope)
    return scope["ScriptedRemoteModule"]()
