"""All that the conformance suite needs to know about this runtime."""

from typing import Any

from rpctest import Errors, Runtime


class TinyRuntime(Runtime):
    package = "tinyrpc"
    topics = ("calls", "futures")
    thread_prefixes = ("tinyrpc",)

    @property
    def errors(self) -> Errors:
        return Errors(worker_lost=ConnectionError)

    def options(self, init_method: str, num_worker_threads: int = 0) -> Any:
        # Each call gets a thread of its own, so there is no pool to size.
        return self.module("rpc").Options(init_method)

    def is_initialized(self) -> bool:
        return self.is_imported() and self.module("rpc").is_initialized()

    def counters(self) -> dict[str, int]:
        return {"calls_in_flight": len(self.module("rpc").calls_in_flight())}
