"""One call to many workers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rpcbackends._protocol import messages
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future
from rpcbackends._torch import never_compiled
from rpcbackends.rpc.calls import Worker, make_request
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT, seconds_for
from rpcbackends.rpc.workers import WorkerInfo, find_peer


@never_compiled
def broadcast(
    workers: Iterable[Worker],
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> list[Future[Any]]:
    """Make the same `rpc_async` call to each worker, and return a future for each.

    The arguments are encoded once. A dead worker fails only its own future.

    On the `hybrid` backend, the workers on this host map one copy of the tensors,
    copy-on-write, so each may write to them unseen by the rest. A tensor that is kept
    keeps the whole copy alive, so clone a small one. The sender reuses the memory if
    the receivers are done with it within 3 s. Each worker on another host is sent its
    own copy, and so is every worker while 32 broadcasts are unread or file descriptors
    are short.
    """
    agent = current_agent()
    if isinstance(workers, str | int | WorkerInfo):
        raise TypeError(f"workers must be a list; for one worker, write [{workers!r}]")
    request = make_request(messages.Call, func, args, kwargs)
    peers = [find_peer(agent, worker) for worker in workers]
    return agent.calls.call_each(peers, request, seconds_for(agent, timeout))
