"""Makes a broken copy of the runtime, or says why a variant no longer applies."""

import ast
import builtins
import keyword
import re
import shutil
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).resolve().parents[2] / "rpcbackends"


class Variant(NamedTuple):
    """One wrong edit to one function.

    `old` is matched against the function as `ast.unparse` prints it, so comments and
    formatting may change freely.
    """

    name: str
    topic: str  # tried first, to save time; the whole suite runs if it passes
    function: str  # "path/in/the/package.py:Class.method"
    old: str
    new: str
    backend: str = "grpc"

    @property
    def file(self):
        return self.function.partition(":")[0]


class StaleVariantError(Exception):
    """The runtime has changed, and the variant must be written anew."""

    def __init__(self, variant, problem):
        super().__init__(f"{variant.name}: in {variant.function}, {problem}")


def edited_source(variant, package=PACKAGE):
    try:
        module = ast.parse((package / variant.file).read_text())
    except FileNotFoundError:
        raise StaleVariantError(variant, "the file is gone") from None
    function = _find(variant, module)
    before = ast.unparse(function)
    if (count := before.count(variant.old)) != 1:
        raise StaleVariantError(variant, f"{variant.old!r} occurs {count} times")
    # An edit that only raises NameError would be caught, and would show nothing.
    known = _words(ast.unparse(module)) | {*dir(builtins), *keyword.kwlist}
    if unknown := _words(variant.new) - known:
        raise StaleVariantError(variant, f"nothing is called {sorted(unknown)}")
    try:
        (edited,) = ast.parse(before.replace(variant.old, variant.new)).body
    except SyntaxError as error:
        raise StaleVariantError(variant, f"the edit does not parse: {error}") from None
    if ast.dump(edited) == ast.dump(function):
        raise StaleVariantError(variant, "the edit changes nothing")
    vars(function).update(vars(edited))
    return ast.unparse(module)


def copy_runtime(folder, variant=None):
    """Copy the package into `folder`, with the variant's edit if there is one."""
    copy = folder / PACKAGE.name
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__"))
    if variant is not None:
        (copy / variant.file).write_text(edited_source(variant))
    return copy


def _find(variant, node):
    for name in variant.function.partition(":")[2].split("."):
        found = [child for child in node.body if getattr(child, "name", None) == name]
        if len(found) != 1:
            raise StaleVariantError(variant, f"{name} is defined {len(found)} times")
        (node,) = found
    return node


def _words(source):
    return set(re.findall(r"\b[A-Za-z_]\w*", source))
