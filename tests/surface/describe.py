"""Describes the public surface as JSON: names, signatures, commands, flags, options.

At a release, record it with
`python tests/surface/describe.py > tests/surface/released/COMMIT.json`.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import sys

from _pytest.config.argparsing import Parser

PUBLIC_MODULES = [
    "rpcbackends",
    "rpcbackends.autograd",
    "rpcbackends.cli",
    "rpcbackends.compat",
    "rpcbackends.errors",
    "rpcbackends.nn",
    "rpcbackends.observe",
    "rpcbackends.observe.guard",
    "rpcbackends.observe.report",
    "rpcbackends.optim",
    "rpcbackends.rpc",
    "rpcbackends.rpc.functions",
    "rpcbackends.service",
    "rpcbackends.training",
    "rpcbackends.transports",
    "rpctest",
]
PROTOCOLS = {"__init__", "__call__", "__enter__", "__exit__", "__await__", "__iter__"}


def describe():
    return {**dict(names()), **dict(commands()), **dict(pytest_options())}


def is_ours(thing):
    return (thing.__module__ or "").startswith(("rpcbackends", "rpctest"))


def names():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            path, found = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(found):
                yield from members(path, found)
            else:
                yield path, parameters(found)


def members(path, kind):
    bases = [base.__name__ for base in kind.__mro__[1:] if base.__name__[0] != "_"]
    facts = {
        "bases": bases,
        "abstract": sorted(vars(kind).get("__abstractmethods__", ())),
    }
    if hasattr(kind, "_fields"):
        facts["fields"] = list(kind._fields)  # a tuple's length is part of its contract
    yield path, facts
    if issubclass(kind, enum.Enum):
        for name, member in kind.__members__.items():
            yield f"{path}.{name}", {"value": member.value}
        return
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            yield f"{path}.{field.name}", {}
    for name in {name for base in filter(is_ours, kind.__mro__) for name in vars(base)}:
        if name in PROTOCOLS or not name.startswith("_"):
            yield f"{path}.{name}", parameters(getattr(kind, name))


def parameters(function):
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return {}
    described = []
    for parameter in inspect.signature(function).parameters.values():
        one = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            one["default"] = plain(parameter.default)
        described.append(one)
    return {"parameters": described}


def plain(value):
    return repr(value) if isinstance(value, int | float | str | None) else "..."


def commands():
    package = importlib.import_module("rpcbackends.cli.commands")
    for found in pkgutil.iter_modules(package.__path__):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"{package.__name__}.{found.name}").add_arguments(
            parser
        )
        yield from flags(f"rpcbackends {found.name}", parser)


def flags(command, parser):
    required = [a.option_strings[-1] for a in parser._actions if is_required_flag(a)]
    yield command, {"required": required}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, part in action.choices.items():
                yield from flags(f"{command} {name}", part)
            continue
        for flag in action.option_strings or [f"<{action.dest}>"]:
            choices = None if action.choices is None else list(action.choices)
            yield f"{command} {flag}", {"choices": choices}


def is_required_flag(action):
    return action.required and bool(action.option_strings)


def pytest_options():
    parser = Parser(_ispytest=True)
    for plugin in "rpctest.plugin", "rpctest.conformance.plugin":
        importlib.import_module(plugin).pytest_addoption(parser)
    for group in parser._groups:
        for option in group.options:
            choices = option.attrs().get("choices")
            for flag in option.names():
                yield f"pytest {flag}", {"choices": choices and list(choices)}
    for name in parser._inidict:
        yield f"pytest.ini {name}", {}


if __name__ == "__main__":
    entries = [
        f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(describe().items())
    ]
    sys.stdout.write("{\n" + ",\n".join(entries) + "\n}\n")
