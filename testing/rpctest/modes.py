"""The four ways to run a function, which must all give the same answer."""

import enum
from collections.abc import Callable
from typing import Any

from rpctest.cluster import current_cluster


class ExecMode(enum.Enum):
    """How `call` runs a function."""

    LOCAL = "local"  # in this process
    SYNC = "sync"  # rpc_sync
    ASYNC = "async"  # rpc_async, then wait
    REMOTE = "remote"  # remote, then to_here
    RPC_SYNC = SYNC
    RPC_ASYNC = ASYNC

    def call(
        self, peer: Any, func: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Return `func(*args, **kwargs)`, run on `peer` unless the mode is LOCAL."""
        if self is ExecMode.LOCAL:
            return func(*args, **kwargs)
        rpc = current_cluster().rpc
        if self is ExecMode.SYNC:
            return rpc.rpc_sync(peer, func, args=args, kwargs=kwargs)
        if self is ExecMode.ASYNC:
            return rpc.rpc_async(peer, func, args=args, kwargs=kwargs).wait()
        return rpc.remote(peer, func, args=args, kwargs=kwargs).to_here()
