"""What the server imports once, so that no rank has to."""

import importlib
import importlib.util
from collections.abc import Iterable

from rpctest.runtimes import runtime_for

# torch imports these on the first backward pass or optimizer, which takes seconds.
_IMPORTED_LAZILY = (
    "torch._dynamo",
    "torch.fx.experimental.symbolic_shapes",
    "torch.profiler._cupti_monitor",
    "torch.testing",
)


class Preloaded:
    """Imports torch and the backends, without starting a thread."""

    def __init__(self, backends: Iterable[str]) -> None:
        for name in _IMPORTED_LAZILY:
            if importlib.util.find_spec(name):
                importlib.import_module(name)
        for backend in backends:
            runtime_for(backend).preload()
        self._seeds = _seeds()

    def reseed(self) -> None:
        """Give this rank its own random numbers, unless the tests chose a seed."""
        import numpy
        import torch

        torch_seed, numpy_seed = _seeds()
        if torch_seed == self._seeds[0]:
            torch.default_generator.seed()
        if numpy_seed == self._seeds[1]:
            numpy.random.seed()


def _seeds() -> tuple[int, bytes]:
    import numpy
    import torch

    return (
        torch.initial_seed(),
        numpy.random.get_state(legacy=False)["state"]["key"].tobytes(),
    )
