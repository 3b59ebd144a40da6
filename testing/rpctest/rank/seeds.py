"""Gives each rank its own random numbers, which the run's seed repeats."""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from rpctest.imports import when_imported


class _Library(NamedTuple):
    read_seed: Callable[[Any], object]
    set_seed: Callable[[Any, int], object]


def _seed_torch(torch: Any, seed: int) -> None:
    # `torch.manual_seed` takes milliseconds for each kind of accelerator.
    torch.default_generator.manual_seed(seed)
    if torch.version.cuda or torch.version.hip:
        torch.cuda.manual_seed_all(seed)


_LIBRARIES = {
    "torch": _Library(lambda torch: torch.initial_seed(), _seed_torch),
    "numpy.random": _Library(
        lambda numpy: numpy.get_state(legacy=False)["state"]["key"].tobytes(),
        lambda numpy, seed: numpy.seed(seed),
    ),
}


class Generators:
    """Made before the tests are imported, to notice if they choose a seed."""

    def __init__(self) -> None:
        self._as_imported: dict[str, object] = {}
        for name in _LIBRARIES:
            when_imported(name, functools.partial(self._note, name))

    def _note(self, name: str, module: Any) -> None:
        self._as_imported[name] = _LIBRARIES[name].read_seed(module)

    def seed(self, source: str) -> None:
        random.seed(source)
        for name in _LIBRARIES:
            when_imported(
                name, functools.partial(self._seed, name, random.getrandbits(32))
            )

    def _seed(self, name: str, seed: int, module: Any) -> None:
        library = _LIBRARIES[name]
        if library.read_seed(module) == self._as_imported[name]:
            library.set_seed(module, seed)
