"""`rpc_sync` and `rpc_async`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rpcbackends._protocol import messages
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future
from rpcbackends._runtime.requests import Request, function_request
from rpcbackends._torch import never_compiled
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT, seconds_for
from rpcbackends.rpc.workers import WorkerInfo, find_peer

Worker = str | int | WorkerInfo

_EXPIRES = messages.CallOptions(expires=True)


@never_compiled
def rpc_sync(
    to: Worker,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
    *,
    drop_expired: bool = False,
) -> Any:
    """Run `func(*args, **kwargs)` on the worker `to`, and return its result.

    An exception there is raised here, with its type and the remote traceback.
    `timeout` is in seconds: 0 means no limit, and the default is `rpc_timeout`.
    A call that times out before it starts still runs, unless `drop_expired`.
    """
    agent = current_agent()
    request = make_request(messages.Call, func, args, kwargs)
    if drop_expired:
        request = request._replace(options=_EXPIRES)
    peer = find_peer(agent, to)
    return agent.calls.call_and_wait(peer, request, seconds_for(agent, timeout))


@never_compiled
def rpc_async(
    to: Worker,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
    *,
    drop_expired: bool = False,
) -> Future[Any]:
    """Like `rpc_sync`, but return a `torch.futures.Future`, which can be awaited.

    The arguments are captured before this returns. It blocks only while the callee
    has too many of this worker's calls waiting to start.
    """
    agent = current_agent()
    request = make_request(messages.Call, func, args, kwargs)
    if drop_expired:
        request = request._replace(options=_EXPIRES)
    return agent.calls.call(find_peer(agent, to), request, seconds_for(agent, timeout))


def make_request(
    message: type[messages.Request], func: Any, args: Any, kwargs: Any
) -> Request:
    if not callable(func):
        raise TypeError(f"the function should be callable, but is {func!r}")
    if args is None:
        args = ()
    elif type(args) is not tuple:
        if isinstance(args, (str, bytes)) or not isinstance(args, Sequence):
            raise TypeError(
                f"args must be a tuple or list, not {type(args).__name__}; "
                "for one argument, write args=(value,)"
            )
        args = tuple(args)
    if kwargs is not None and type(kwargs) is not dict:
        if not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        kwargs = dict(kwargs)
    return function_request(message, func, args, kwargs)
