"""pdb in a rank, on the terminal of the pytest process."""

import io
import pdb
import sys
from types import TracebackType
from typing import Any

from rpctest import messages
from rpctest.control import Control


class _Terminal(io.TextIOBase):
    def __init__(self, control: Control) -> None:
        self._control = control

    def write(self, text: str) -> int:
        self._control.ask(messages.Prompt(text, wants_input=False))
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        return self._control.ask(messages.Prompt("", wants_input=True))


class Debugger:
    """Opens pdb in this rank."""

    def __init__(self, rank: int, control: Control) -> None:
        self._rank = rank
        self._terminal: Any = _Terminal(control)

    def install(self) -> None:
        """Make `breakpoint()`, `pdb.set_trace()` and `pytest.set_trace()` work."""
        import pytest

        def set_trace(*args: Any, **kwargs: Any) -> None:
            self.new().set_trace(sys._getframe(1))

        pdb.set_trace = pytest.set_trace = set_trace

    def post_mortem(self, traceback: TracebackType, failure: str) -> None:
        self._terminal.write(f"\nrank {self._rank} failed:\n{failure}\n")
        debugger = self.new()
        debugger.reset()
        debugger.interaction(None, traceback)

    def new(self) -> pdb.Pdb:
        debugger = pdb.Pdb(stdin=self._terminal, stdout=self._terminal, nosigint=True)
        debugger.prompt = f"(Pdb rank {self._rank}) "
        return debugger
