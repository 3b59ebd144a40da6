"""A torch future that can be awaited, and interrupted by Ctrl-C."""

import asyncio
import threading
from collections.abc import Callable, Generator
from typing import Any

import torch


class Future(torch.futures.Future):
    def wait(self) -> Any:
        # torch's own wait is in C++, where signals go unseen.
        done = threading.Event()
        self.add_done_callback(lambda _: done.set())
        while not done.wait(0.1):  # the signal may have gone to another thread
            pass
        return super().wait()

    def then(self, callback: Callable[["Future"], Any]) -> "Future":
        chained, grad_mode = Future(), torch.is_grad_enabled()

        def run(done: Any) -> None:
            with torch.set_grad_enabled(grad_mode):
                chained.settle(lambda: callback(done))

        self.add_done_callback(run)
        return chained

    def settle(self, compute: Callable[[], Any]) -> None:
        """Complete this future with what `compute` returns or raises."""
        try:
            value = compute()
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(value)

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.to_thread(self.wait).__await__()
