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
    """Like an `rpc_async` to each worker, with the arguments encoded once.

    Workers on this host read one shared copy, and may write to it unseen by the rest.
    """
    agent = current_agent()
    if isinstance(workers, str | int | WorkerInfo):
        raise TypeError(f"workers must be a list; for one worker, write [{workers!r}]")
    request = make_request(messages.Call, func, args, kwargs)
    peers = [find_peer(agent, worker) for worker in workers]
    return agent.calls.call_each(peers, request, seconds_for(agent, timeout))
