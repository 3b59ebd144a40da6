"""Seeds what the operating system would leave to chance: random bytes and hashes."""

import builtins
import functools
import itertools
import os
import random
import sys
import weakref
from typing import Any

from rpctest.simulation.rank.sites import Zone, zones

_source = random.Random(0)
_serials = itertools.count()
_hashes: dict[int, tuple[int, weakref.ref[Any]]] = {}


def reseed(text: str) -> None:
    """Start a process's random bytes and hashes afresh."""
    global _serials
    _source.seed(text)
    _serials = itertools.count(1 << 20)  # clear of those given out at import


def urandom(size: int, /) -> bytes:
    return _source.randbytes(size)


def serial_hash(self: object) -> int:
    """Hash by order of first use, so that a set's order owes nothing to addresses."""
    # A decorator such as `dataclass` may have added equality or slots, and kept this.
    if (kind := type(self)).__eq__ is not object.__eq__:
        return 0
    if not kind.__weakrefoffset__:
        return object.__hash__(self)
    if (key := id(self)) not in _hashes:
        forget = functools.partial(_hashes.pop, key)
        _hashes[key] = next(_serials), weakref.ref(self, forget)
    return _hashes[key][0]


def install() -> None:
    real_seed, real_build_class = random.Random.seed, builtins.__build_class__

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        real_seed(self, _source.getrandbits(128) if a is None else a, version)

    def build_class(*args: Any, **kwargs: Any) -> Any:
        made = real_build_class(*args, **kwargs)
        if (
            zones[sys._getframe(1).f_code.co_filename] in (Zone.TESTS, Zone.RUNTIME)
            and isinstance(made, type)
            and made.__hash__ is object.__hash__
            and made.__weakrefoffset__
            and not issubclass(made, type)
        ):
            type.__setattr__(made, "__hash__", serial_hash)
        return made

    urandom.__module__ = os.__name__
    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = random._inst.seed
    builtins.__build_class__ = build_class
