"""Reading what a remote generator yields."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NoReturn, Self, TypeVar

from rpcbackends._group.peer import Peer
from rpcbackends._protocol import messages
from rpcbackends._runtime.agent import Agent
from rpcbackends._runtime.calling.streams import END, Entry, Inbox
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Guard
from rpcbackends._runtime.loops import until_done
from rpcbackends._runtime.requests import Request
from rpcbackends._scheduling.outcome import Outcome
from rpcbackends._scheduling.signals import shielded
from rpcbackends.errors import SerializationError
from rpcbackends.rpc.calls import Worker, make_request
from rpcbackends.rpc.timeouts import UNSET_RPC_TIMEOUT, seconds_for
from rpcbackends.rpc.workers import find_peer

T = TypeVar("T")

_STREAMS = messages.CallOptions(streams=True)


class Stream(Generic[T]):
    """The items of a remote generator, for `for` and `async for`.

    `rpc.stream` and `handle.method.stream` return one. Only the worker that opened it
    can read it. The generator is closed by `close()`, at the end of a `with` block,
    when the stream is dropped, or when its reader is lost.

    Each item is captured and sent as it is yielded, and the generator pauses when 128
    items or 16 MiB are unread. An error is raised after the items that came before it.
    After a caught Ctrl-C, reading goes on with the item that was next.

    A graceful shutdown, and `Pool.shrink`, wait for a stream while its reader waits for
    an item, and for 10 s after it last took one. A thread that shuts down first closes
    the streams that it was reading.
    """

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox

    def close(self) -> None:
        """Close the generator, and discard the items that were not read."""
        self._inbox.close()

    async def aclose(self) -> None:
        """The same as `close`, for `contextlib.aclosing` and its like."""
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        buffer: list[Entry] = []
        try:
            while not self._inbox.next_into(buffer):
                self._inbox.wait()
            if buffer[0][0] is not END:
                return buffer[0][0]
        except BaseException:
            self._inbox.give_back(buffer)
            raise
        raise _ending(buffer, StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        buffer: list[Entry] = []
        try:
            while not self._inbox.next_into(buffer):
                await self._inbox.wait_async()
            if buffer[0][0] is not END:
                return buffer[0][0]
        except BaseException:
            self._inbox.give_back(buffer)
            raise
        raise _ending(buffer, StopAsyncIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        call = self._inbox.call
        return f"Stream({call.function} on {call.peer.member.name})"

    def __reduce__(self) -> NoReturn:
        raise SerializationError(
            "a stream can be read only by the worker that opened it: to pass its "
            "items on, yield from it"
        )


class LateStream(Stream[T]):
    """A stream whose call waits for a pool's actor to be rebuilt."""

    def __init__(self, opening: Outcome) -> None:
        self._opening = opening  # of the stream itself
        self._is_over = False

    def close(self) -> None:
        self._is_over, opening = True, self._opening
        opening.when_done(lambda: opening.failure or opening.result().close())

    def __next__(self) -> T:
        if self._is_over:
            raise StopIteration
        self._opening.wait()
        return next(self._opened())

    async def __anext__(self) -> T:
        if self._is_over:
            raise StopAsyncIteration
        await until_done(self._opening)
        return await anext(self._opened())

    def __repr__(self) -> str:
        return "Stream(of a rebuilt actor)"

    def _opened(self) -> Stream[T]:
        self._is_over |= self._opening.failure is not None
        return self._opening.result()


def _ending(buffer: list[Entry], usual: type[Exception]) -> BaseException:
    error = buffer.pop()[1]  # popped, or its traceback's frame would hold it
    return usual() if error is None else error


def stream(
    to: Worker,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Stream[Any]:
    """Run a generator on the worker `to`, and return a `Stream` of what it yields.

    `func` is a generator function, an async one, or a plain function that returns any
    iterable. A paused generator keeps its thread, and so all of that thread's state,
    but does not count towards `num_worker_threads`. For thousands of open streams,
    write async generators, which hold no thread.

    `timeout` bounds each wait for an item, and ends the stream when it passes. The
    other arguments are those of `rpc_sync`.
    """
    agent = current_agent()
    request = make_request(messages.Call, func, args, kwargs)
    request = request._replace(options=_STREAMS)
    return open_stream(agent, find_peer(agent, to), request, timeout, None)


@shielded
def open_stream(
    agent: Agent, peer: Peer, request: Request, timeout: float, guard: Guard | None
) -> Stream[Any]:
    call = agent.calls.new_call(peer, request, seconds_for(agent, timeout))
    inbox = agent.streams.start(call, request, guard)
    opened: Stream[Any] = Stream(inbox)
    agent.references.when_dropped(opened, inbox.abandon)
    return opened
