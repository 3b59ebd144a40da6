"""The generated reference has every public name and option, each with its text."""

import importlib
import inspect
import re

import pytest

from docs.extension import names, reference
from rpcbackends._bench import calls
from rpcbackends.cli import arguments
from rpcbackends.cli.commands import bench
from rpcbackends.transports import backend_names
from tests.launching import ROOT

ENTRIES = [entry for entries in names.PAGES.values() for entry in entries]
PARSERS = [*reference.command_parsers(), reference.PytestOptions().parser]


def undocumented(name):
    if names.is_constant(name.value):
        module = importlib.import_module(name.module)
        if not (names.comment_of(name) or f"`{name.name}`" in module.__doc__):
            yield str(name)
        return
    doc = name.value.__doc__ or ""
    if not doc or doc.startswith(f"{name.name}("):  # as a dataclass makes up
        yield str(name)
    if inspect.isclass(name.value):
        listed = names.listed_attributes(name.value)
        for field in names.fields_of(name.value):
            if field not in listed and f"`{field}`" not in doc:
                yield f"{name}.{field}"
        for member in names.members_of(name.value):
            if member not in listed and not inspect.getdoc(getattr(name.value, member)):
                yield f"{name}.{member}"


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_public_name_has_a_docstring(entry):
    assert [text for name in names.names_in(entry) for text in undocumented(name)] == []


@pytest.mark.parametrize("page", names.PAGES)
def test_every_public_name_is_on_its_page(page):
    directives = re.findall(
        r":: (\w+)$|:py:\w+:`.*?(\w+)`", reference.generate(page), re.M
    )
    shown = {defined or linked for defined, linked in directives}
    assert {n.name for e in names.PAGES[page] for n in names.names_in(e)} <= shown


def test_every_public_package_has_a_page():
    found = {f"rpcbackends.{path.stem}" for path in ROOT.glob("rpcbackends/[a-z]*")}
    assert found - set(ENTRIES) == {"rpcbackends.cli", "rpcbackends.py"}  # py.typed
    stubs = {path.stem for path in ROOT.glob("docs/reference/*.md")}
    assert stubs == {*names.PAGES, "commands", "pytest-options"}


@pytest.mark.parametrize("parser", PARSERS, ids=lambda parser: parser.prog)
def test_every_option_has_help(parser):
    options = [a for a in parser._actions if not isinstance(a.choices, dict)]
    assert [option.dest for option in options if not option.help] == []


def test_the_help_lists_the_real_choices():
    assert bench._WORKLOADS.split(", ") == list(calls.WORKLOADS)
    for part, listed in bench._SECTIONS.items():
        module = importlib.import_module(f"rpcbackends._bench.{part}")
        assert tuple(listed.split(", ")) == module.PARTS
    assert arguments.BACKENDS.split(", ")[:-1] == backend_names()
    assert "node_failure, " in reference.generate("commands").replace("\n", " ")
