"""Writes the reference from docstrings, `--help` and the kit's pytest options."""

import argparse
import inspect
import os
import textwrap
from collections.abc import Iterator
from typing import Any, cast
from unittest import mock

from docs.extension import names
from rpcbackends import cli
from rpctest import plugin


def generate(page: str) -> str:
    """Return the MyST text of a page."""
    if page == "commands":
        return "\n".join(f"## {p.prog}\n\n{_help(p)}" for p in command_parsers())
    if page == "pytest-options":
        options = PytestOptions()
        settings = (f"- `{name}`: {text}\n" for name, text in options.settings.items())
        return (
            f"## Command line\n\n{_help(options.parser)}\n"
            f"## Configuration file\n\n{''.join(settings)}"
        )
    entries = names.PAGES[page]
    return "\n".join(
        (f"## {entry}\n\n" if index and ":" not in entry else "")
        + "````{eval-rst}\n"
        + "\n\n".join(_directives(entry))
        + "\n````\n"
        for index, entry in enumerate(entries)
    )


def command_parsers() -> list[argparse.ArgumentParser]:
    parser = cli.build_parser()
    (commands,) = (a for a in parser._actions if isinstance(a.choices, dict))
    return [parser, *commands.choices.values()]


class PytestOptions:
    """Stands in for pytest's parser, to hold the kit's options alone."""

    def __init__(self) -> None:
        self.parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
        self.settings: dict[str, str] = {}
        plugin.pytest_addoption(cast(Any, self))

    def getgroup(self, name: str, description: str) -> Any:
        group = self.parser.add_argument_group(description)
        return argparse.Namespace(addoption=group.add_argument)

    def addini(self, name: str, help: str, default: str) -> None:
        self.settings[name] = f"{help} (default: {default})"


def _help(parser: argparse.ArgumentParser) -> str:
    with mock.patch.dict(os.environ, COLUMNS="88", NO_COLOR="1"):
        return f"```text\n{parser.format_help()}```\n"


def _directives(entry: str) -> Iterator[str]:
    module, _, only = entry.partition(":")
    yield f".. currentmodule:: {module}" if only else f".. automodule:: {module}"
    elsewhere = []
    for name in names.names_in(entry):
        home, first = names.home_of(name)
        if inspect.ismodule(name.value):
            elsewhere.append(f":py:mod:`{name}`")
        elif home != entry:
            elsewhere.append(f":py:obj:`{first}`")
        elif names.is_constant(name.value):
            comment = textwrap.indent(names.comment_of(name), "   ")
            yield f".. py:data:: {name.name}\n\n{comment}"
        elif inspect.isclass(name.value):
            yield _class(name)
        else:
            yield f".. autofunction:: {name.name}"
    if elsewhere:
        yield f"`{module}` also has {', '.join(elsewhere)}."


def _class(name: names.Name) -> str:
    cls = name.value
    if issubclass(cls, BaseException):
        lines = [f".. autoexception:: {name.name}\n   :show-inheritance:"]
    else:
        lines = [f".. autoclass:: {name.name}"]
    listed = names.listed_attributes(cls)
    for member in [*names.fields_of(cls), *names.members_of(cls)]:
        if member not in listed:
            lines.append(f"   .. auto{_kind(cls, member)}:: {member}")
    return "\n\n".join(lines)


def _kind(cls: type, member: str) -> str:
    if member in names.fields_of(cls):
        return "attribute"
    value = inspect.getattr_static(cls, member)
    return "property" if isinstance(value, names.PROPERTIES) else "method"
