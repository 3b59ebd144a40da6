"""The four ways to run a function, which must all give the same answer."""

import enum
from collections.abc import Callable
from typing import Any

from rpctest.cluster import current_cluster


class ExecMode(enum.Enum):
    """The four ways to run a function. The `exec_mode` fixture gives each in turn.

    Attributes:
        LOCAL: Call it in this process.
        SYNC: Use `rpc_sync`. `RPC_SYNC` is another name for this mode.
        ASYNC: Use `rpc_async`, then wait. `RPC_ASYNC` is another name for this mode.
        REMOTE: Use `remote`, then `to_here`.
    """

    LOCAL = "local"
    SYNC = "sync"
    ASYNC = "async"
    REMOTE = "remote"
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
