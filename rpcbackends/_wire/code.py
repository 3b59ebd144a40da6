"""Code objects that travel by value: with their source, and only to a like Python."""

import functools
import hashlib
import importlib.util
import inspect
import linecache
import marshal
import platform
from collections.abc import Iterator
from types import CodeType
from typing import Any

from rpcbackends.errors import SerializationError

_BYTECODE = importlib.util.MAGIC_NUMBER
_PYTHON = f"{platform.python_implementation()} {platform.python_version()}"


def reduce_code(code: CodeType) -> tuple[Any, ...]:
    return _load_code, (_BYTECODE, _PYTHON, *_dump(code, code.co_filename))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions and classes defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=1024)
def _dump(code: CodeType, filename: str) -> tuple[bytes, str]:
    """Equal code can come from different files, so the name is part of the key."""
    try:
        lines = inspect.findsource(code)[0]
    except OSError:  # typed at a prompt that keeps no source
        lines = []
    ends = (end for part in nested_code(code) for _, end, _, _ in part.co_positions())
    last = max(filter(None, ends), default=0)
    return marshal.dumps(code), "".join(lines[max(code.co_firstlineno - 1, 0) : last])


@functools.lru_cache(maxsize=1024)
def _load_code(bytecode: bytes, python: str, data: bytes, source: str) -> CodeType:
    if bytecode != _BYTECODE:
        raise SerializationError(
            f"a function or class was sent by value from {python}, and its bytecode "
            f"cannot run on this worker's {_PYTHON}. Use one version of Python, or "
            "define it in a module that both can import, so that it goes by name"
        )
    code: CodeType = marshal.loads(data)
    skipped = max(code.co_firstlineno - 1, 0)
    lines = [f"{line}\n" for line in source.split("\n")[:-1]]
    if linecache.getlines(code.co_filename)[skipped : skipped + len(lines)] == lines:
        return code
    # Under a name of its own: this worker may have another file of the sender's name.
    digest = hashlib.sha256(f"{skipped} {source}".encode(errors="replace")).hexdigest()
    name = f"{code.co_filename} (sent as {digest[:8]})"
    linecache.cache[name] = len(source), None, ["\n"] * skipped + lines, name
    return _renamed(code, name)


def _renamed(code: CodeType, filename: str) -> CodeType:
    constants = tuple(
        _renamed(constant, filename) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    )
    return code.replace(co_filename=filename, co_consts=constants)
