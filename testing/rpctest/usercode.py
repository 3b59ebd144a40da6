"""Tells the user's code from libraries, so that a report can show the user's lines.

Asking the interpreter for its site-packages would name one folder, and an environment
may be several layers: a venv over conda, a container's Python, `pip --target`. So a
file is judged by the folder that it is in.
"""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_STANDARD = Path(os.path.realpath(sysconfig.get_path("stdlib")))
_KIT = Path(os.path.realpath(__file__)).parent
# These may be source checkouts, and are still not what a report is about.
_PACKAGES = ("torch", "rpcbackends")
_WATCHERS = ("rpctest.watching", "rpctest.usercode")


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.number}"


Stack = tuple[Line, ...]  # the innermost line first


@functools.cache
def is_library(file: str) -> bool:
    if file.startswith("<"):  # generated, or frozen
        return file not in ("<string>", "<stdin>")
    path = Path(os.path.realpath(file))
    if not _INSTALL_FOLDERS.isdisjoint(path.parts + Path(file).parts):
        return True
    folders = [_STANDARD, _KIT, *_install_folders(tuple(map(str, sys.path)))]
    for package in filter(None, map(sys.modules.get, _PACKAGES)):
        folders += (Path(os.path.realpath(folder)) for folder in package.__path__)
    return any(map(path.is_relative_to, folders))


@functools.cache
def _install_folders(import_path: tuple[str, ...]) -> list[Path]:
    """Return the entries of `sys.path` that an installer has put packages in."""
    folders = (Path(os.path.realpath(entry)) for entry in import_path)
    return [
        folder
        for folder in folders
        if folder != Path.cwd() and any(folder.glob("*.dist-info/RECORD"))
    ]


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Walk outwards from `frame`, as far as pytest."""
    while frame and "/_pytest/" not in frame.f_code.co_filename:
        yield frame
        frame = frame.f_back


def user_stack() -> Stack:
    """Return the calling thread's lines in the user's code, or else its closest line.

    A test function counts as the user's wherever it is installed.
    """
    lines = [
        Line(code.co_filename, frame.f_lineno, code.co_name)
        for frame in frames(sys._getframe(1))
        if not frame.f_globals.get("__name__", "").startswith(_WATCHERS)
        for code in [frame.f_code]
    ]
    users = (
        line
        for line in lines
        if line.function.startswith("test") or not is_library(line.file)
    )
    # multiprocessing starts a process from a string of its own.
    return tuple(line for line in users if line.file != "<string>") or tuple(lines[:1])


def closest(stack: Stack) -> str:
    return str(stack[0]) if stack else "a native thread"


def format_stacks(stacks: dict[int, Stack], when: str = "") -> str:
    """Show each rank's stack. Ranks in the same place share one."""
    ranks_by_stack: dict[Stack, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        if stack:
            ranks_by_stack.setdefault(stack, []).append(rank)
    return "\n".join(
        f"Stack of {name_ranks(ranks)}{when}, innermost last:\n"
        + "\n".join(f"  {line} in {line.function}" for line in reversed(stack))
        for stack, ranks in ranks_by_stack.items()
    )


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
