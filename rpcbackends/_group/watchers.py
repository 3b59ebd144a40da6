"""Tells subscribers, in order, of the workers that join and are lost."""

import collections
import threading
from collections.abc import Callable

from rpcbackends._protocol.members import Member
from rpcbackends._scheduling.executor import Executor
from rpcbackends._scheduling.waiting import blocking
from rpcbackends.observe.logs import RuntimeLogger

logger = RuntimeLogger(__name__)

Watcher = Callable[[Member, str | None], None]


class Watchers:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._watchers: dict[Watcher, None] = {}
        self._news: collections.deque[tuple[Watcher, Member, str | None]] = (
            collections.deque()
        )
        self._telling = threading.Lock()

    def add(self, watcher: Watcher) -> Callable[[], None]:
        self._watchers[watcher] = None
        return lambda: self._watchers.pop(watcher, None)

    def tell(self, member: Member, why_lost: str | None) -> None:
        for watcher in list(self._watchers):
            self._news.append((watcher, member, why_lost))
            self._executor.submit(self._tell_next)

    def _tell_next(self) -> None:
        with blocking(), self._telling:
            watcher, member, why_lost = self._news.popleft()
            try:
                if watcher in self._watchers:
                    watcher(member, why_lost)
            except BaseException as error:
                logger.failure("a membership callback failed", error)
