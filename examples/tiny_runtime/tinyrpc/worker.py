"""One member of a group. Each call is one connection, and one thread at each end."""

import contextlib
import pickle
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple

import torch.distributed
from tinyrpc.futures import Future
from tinyrpc.pickling import dumps


class WorkerInfo(NamedTuple):
    name: str
    id: int


class CallInfo(NamedTuple):
    direction: str
    peer: str
    function: str


class Worker:
    def __init__(self, me: WorkerInfo, world_size: int, store_file: str) -> None:
        self.me = me
        self.calls: dict[int, CallInfo] = {}
        self._store = torch.distributed.FileStore(store_file, -1)
        # Only this user can enter the folder, and so send us pickles.
        self._folder = tempfile.TemporaryDirectory()
        self._listener = Listener(f"{self._folder.name}/socket", backlog=128)
        self._is_closing = False
        self._store.set(f"address {me.id}", dumps((me, self._listener.address)))
        self.addresses: dict[WorkerInfo, str] = dict(
            pickle.loads(self._store.get(f"address {rank}"))
            for rank in range(world_size)
        )

    def start_serving(self) -> None:
        self._acceptor = _in_thread(self._accept)

    def call(self, to: WorkerInfo, func: Any, args: Any, kwargs: Any) -> Future:
        request, future = dumps((func, args, kwargs)), Future()
        name = getattr(func, "__qualname__", repr(func))
        self.calls[id(future)] = CallInfo("outgoing", to.name, name)

        def exchange() -> Any:
            try:
                with Client(self.addresses[to]) as connection:
                    connection.send_bytes(request)
                    error, value = connection.recv()
            except (EOFError, OSError) as cause:
                raise ConnectionError(f"{to.name} is gone") from cause
            finally:
                del self.calls[id(future)]
            if error:
                raise error
            return value

        _in_thread(future.settle, exchange)
        return future

    def wait_for_the_others(self) -> None:
        """Serve until every worker has got here with no call of its own left."""

        while self.calls:
            time.sleep(0.01)
        self._store.set(f"done {self.me.id}", "")
        while not self._store.check([f"done {info.id}" for info in self.addresses]):
            time.sleep(0.01)

    def close(self) -> None:
        self._is_closing = True
        Client(self._listener.address).close()  # wakes `accept`
        self._acceptor.join()
        self._listener.close()
        self._folder.cleanup()

    def _accept(self) -> None:
        while (connection := self._listener.accept()) and not self._is_closing:
            _in_thread(_serve, connection)


def _serve(connection: Connection) -> None:
    with connection:
        try:
            func, args, kwargs = connection.recv()
            value = func(*args, **kwargs)
            if getattr(func, "answers_with_a_future", False):
                value = value.wait()
            answer = dumps((None, value))
        except Exception as error:
            answer = dumps((error, None))
        with contextlib.suppress(OSError):  # the caller is gone
            connection.send_bytes(answer)


def _in_thread(func: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=func, args=args, name="tinyrpc", daemon=True)
    thread.start()
    return thread
