"""What all watchers share: the way to the judge, and the way to patch."""

import collections
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from rpctest.checks.events import Event, Released, Timed


class Reporter:
    """Stamps events and sends them, from any thread. Without `send`, it drops them."""

    def __init__(self) -> None:
        self.send: Callable[[Timed], None] | None = None
        self._queued: collections.deque[Event] = collections.deque()
        self._last: Event | None = None

    @property
    def is_open(self) -> bool:
        return self.send is not None

    def tell(self, event: Event) -> None:
        """Return once the event is on its way, so that a crash cannot lose it."""
        # A release carries nothing new if the rank has done nothing since the last.
        if type(event) is Released is type(self._last) and event == self._last:
            return
        self.flush()
        self._send(event)

    def tell_later(self, event: Event) -> None:
        """For a finalizer, which may have interrupted `tell` on its own thread."""
        self._queued.append(event)

    def flush(self) -> None:
        while self._queued:
            try:
                event = self._queued.popleft()
            except IndexError:  # another thread took it
                return
            self._send(event)

    def close(self) -> None:
        self.send = self._last = None
        self._queued.clear()

    def _send(self, event: Event) -> None:
        if send := self.send:
            self._last = event
            send(Timed(time.monotonic(), event))


def surround(
    owner: Any,
    name: str,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
) -> None:
    """Patch a function so that these see its arguments. `after` only if it returns."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if before:
            before(*args, **kwargs)
        result = original(*args, **kwargs)
        if after:
            after(*args, **kwargs)
        return result

    setattr(owner, name, surrounded)
    hide_from_compiler(surrounded)


def hide_from_compiler(*functions: Any) -> None:
    """Keep `torch.compile` from taking these, and what they call, for the model."""
    if torch := sys.modules.get("torch"):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        for function in functions:
            strategy = frames._FrameExecStrategy(skip, skip)
            frames.set_code_exec_strategy(function.__code__, strategy)
