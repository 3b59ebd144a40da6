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
    """Run `func(*args, **kwargs)` on another worker, and return its result.

    The function runs at most once, and separate calls may start in any order. It does
    not take this thread's grad or autocast mode (see `functions.in_these_modes`), and
    inherits no mode or context variable from an earlier call. An exception that it
    raises is raised here, with its type and the remote traceback.

    The result is captured when the function returns, unless this worker has hundreds of
    MiB of that callee's results unread. Then it is captured when its turn comes, and
    the call fails if one of its tensors has been changed in place meanwhile.

    Args:
        to: The worker's name, rank or `WorkerInfo`.
        func: Any callable, which may be an `async def` function.
        args: Its positional arguments, as a tuple or list. They are copied.
        kwargs: Its keyword arguments.
        timeout: Seconds to wait. 0 means no limit, and the default is the option
            `rpc_timeout`. A function that times out is not stopped.
        drop_expired: Whether to drop a call that times out before it starts. By default
            such a call still runs.

    Raises:
        RpcTimeoutError: The timeout passed.
        WorkerLostError: The worker died or left before it answered.
        SerializationError: The function, an argument or the result could not be sent.
        UnknownWorkerError: The group has never had such a worker.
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
    """Like `rpc_sync`, but return a future of the result without waiting for it.

    The future is a `torch.futures.Future` that can also be awaited and cancelled. The
    arguments are captured before this returns, so you may change them afterwards. It
    blocks, up to the timeout, only while 128 MiB of this worker's calls are waiting to
    start on that callee.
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
