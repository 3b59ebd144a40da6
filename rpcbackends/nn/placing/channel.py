"""The driver's side of one device of one worker.

Instructions queue up and leave in batches, so the driver runs ahead of its workers and
hears of an error only when it next waits. Any thread may use a channel.
"""

import itertools
import site
import sys
import sysconfig
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch

from rpcbackends import _torch, errors, rpc
from rpcbackends._runtime.current import current_agent
from rpcbackends._runtime.futures import Future
from rpcbackends._scheduling.signals import finalizer, shielded
from rpcbackends._wire.dense import dense_bytes
from rpcbackends.autograd.scope import Within
from rpcbackends.nn.placing.executor import Executor
from rpcbackends.nn.placing.instructions import (
    DESCRIBE,
    FETCH,
    PUT,
    RECEIVE,
    SEND,
    Failure,
    Form,
    Instruction,
    is_dense,
)
from rpcbackends.rpc.workers import find_peer

_BATCH_LENGTH = 256
_MOST_UNFINISHED_BATCHES = 512
_MOST_KEPT_UPLOADS = 8
_LARGEST_KEPT_UPLOAD = 16 << 20

_ids = itertools.count()


class Entry:
    """Something in a worker's table, which stays there for as long as this lives."""

    __slots__ = ("channel", "id")

    def __init__(self, channel: "Channel") -> None:
        self.channel, self.id = channel, next(_ids)

    @finalizer
    def __del__(self) -> None:
        self.channel.queue.append(self.id)


class Memory:
    """A storage on a worker, which views share."""

    writes = 0
    mirror: Any = None


class Value:
    """A tensor on a worker: one of its own, or a view of `base` that is made on use."""

    __slots__ = ("channel", "copies", "entry", "form", "id", "memory")

    def __init__(
        self,
        channel: "Channel",
        form: Form,
        memory: Memory | None = None,
        base: "Value | None" = None,
    ) -> None:
        self.channel, self.form, self.memory = channel, form, memory or Memory()
        self.entry: Entry = Entry(channel) if base is None else base.entry
        self.id: Any = self.entry.id if base is None else (self.entry.id, form[:3])
        # On other channels, each with the count of writes at which it was made.
        self.copies: dict[Channel, tuple[int, Entry]] | None = None


class Channel:
    def __init__(self, worker: str, device: str) -> None:
        self.name = f"{worker}/{device}"
        self.queue: deque[Instruction] = deque()
        self.plans: dict[Any, Any] = {}
        self._uploads: dict[Any, Entry] = {}
        self._unfinished: deque[Future[Any]] = deque()
        self._last_send: Future[Any] | None = None
        self._receives = False
        self._loss: str | None = None  # why a whole batch was not run
        with Within(None):
            self._executor = rpc.actor(worker, Executor, (device,))
            self._outbox = self._executor.outbox().wait()

    def __str__(self) -> str:
        return self.name

    def submit(self, instruction: Instruction) -> None:
        self.queue.append(instruction)
        if len(self.queue) >= _BATCH_LENGTH:
            self._flush()
            if len(self._unfinished) > _MOST_UNFINISHED_BATCHES:
                wait_for([self])

    def ask(self, action: str, results: Any, operands: Any, *details: Any) -> Any:
        """Run an instruction now, and return its answer."""
        batch = self._flush((action, current_site(), results, operands, *details))
        return _outcome_of({self: batch}, is_question=True)

    def fetch(self, values: Sequence[Value]) -> list[torch.Tensor]:
        return self.ask(FETCH, (), [value.id for value in values])

    def keep(self, action: str, count: int, *details: Any) -> list[Value]:
        """Have the worker make some tensors, and wait to hear of their forms."""
        unknown: Any = None
        values = [Value(self, unknown) for _ in range(count)]
        ids = [value.id for value in values]
        self.queue.append((action, current_site(), ids, (), *details))
        for value, (kept, _) in zip(values, self.ask(DESCRIBE, (), ids), strict=True):
            value.form, value.memory = kept.form, values[kept.view_of].memory
        return values

    def upload(self, tensor: torch.Tensor) -> Entry:
        """Return a copy of a local tensor as it is now, which nothing may change.

        A mask goes to layer after layer. It is known again by its bytes, since writes
        through `.data` or NumPy leave no other trace.
        """
        with _torch.without_dispatch():
            key = None
            if is_dense(tensor) and tensor.nbytes <= _LARGEST_KEPT_UPLOAD:
                data = bytes(dense_bytes(tensor.cpu()))
                key = tensor.shape, tensor.stride(), tensor.dtype, data
            if (entry := self._uploads.pop(key, None)) is None:
                entry = Entry(self)
                copy = _torch.without_subclass(tensor).to("cpu", copy=True)
                put = PUT, current_site(), (entry.id,), (), [copy]
                # At once, if it is large or is of a kind that may fail to be sent.
                self._flush(put) if key is None else self.queue.append(put)
        if key is not None:
            for old in list(self._uploads)[: -_MOST_KEPT_UPLOADS + 1]:
                self._uploads.pop(old, None)
            self._uploads[key] = entry
        return entry

    def receive(self, values: Iterable[Value]) -> dict[Value, Entry]:
        """Return copies, which nothing may change, of the values of other channels."""
        copies: dict[Value, Entry] = {}
        wanted: dict[Channel, list[Value]] = {}
        for value in dict.fromkeys(values):
            writes, copy = (value.copies or {}).get(self, (None, None))
            if copy is not None and writes == value.memory.writes:
                copies[value] = copy
            else:
                wanted.setdefault(value.channel, []).append(value)
        for source, group in wanted.items():
            copies.update(zip(group, self._transfer(source, group), strict=True))
        return copies

    @shielded
    def _transfer(self, source: "Channel", values: list[Value]) -> list[Entry]:
        key, site, copies = next(_ids), current_site(), [Entry(self) for _ in values]
        ids = [copy.id for copy in copies]
        with _lock:
            send = SEND, site, (), [value.id for value in values], key
            source._last_send = source._flush(send)
            self._receives = True
            self.queue.append((RECEIVE, site, ids, (), source._outbox, key))
        for value, copy in zip(values, copies, strict=True):
            value.copies = {**(value.copies or {}), self: (value.memory.writes, copy)}
        return copies

    @shielded
    def _flush(self, *last: Instruction) -> Future[Any]:
        with _lock, Within(None), _torch.without_dispatch():
            batch = [self.queue.popleft() for _ in range(len(self.queue))]
            myself = self._executor if self._receives else None
            try:
                # A batch that expired in the actor's queue would be dropped.
                done = self._executor.run.options(timeout=0)([*batch, *last], myself)
            except errors.ShutdownError as error:
                done = torch.futures.Future()  # type: ignore[assignment]
                done.set_exception(error)
            except BaseException:
                self.queue.extendleft(reversed(batch))
                raise
            self._receives = False
            self._collect()
            self._unfinished.append(done)
            return done

    @shielded
    def _collect(self) -> None:
        """Take the failures of the batches that have ended."""
        with _lock:
            while self._unfinished and self._unfinished[0].done():
                try:
                    failures, _ = self._unfinished.popleft().value()
                except Exception as error:
                    self._loss = self._loss or f"{type(error).__name__}: {error}"
                else:
                    _unreported.update(dict.fromkeys(failures))


_lock = threading.RLock()
_channels: weakref.WeakValueDictionary[Any, Channel] = weakref.WeakValueDictionary()
_unreported: dict[Failure, None] = {}


def channel_to(worker: str | int, device: str) -> Channel:
    agent = current_agent()
    member = find_peer(agent, worker).member
    key = agent.me.incarnation, member.incarnation, device
    if (channel := _channels.get(key)) is None:
        channel = Channel(member.name, device)
    with _lock:
        return _channels.setdefault(key, channel)


def wait_for(channels: Iterable[Channel]) -> None:
    """Wait until they have run everything, and raise what any thread has caused."""
    _outcome_of({channel: channel._flush() for channel in channels}, is_question=False)


def _outcome_of(batches: dict[Channel, Future[Any]], is_question: bool) -> Any:
    """Wait for some batches, and return the answer in the last."""
    with _lock:
        channels = list(_channels.values())
    for channel in channels:
        if channel.queue and channel not in batches:
            channel._flush()
    own, answer = [], None
    for channel, batch in batches.items():
        try:
            own, answer = batch.wait()
        except errors.WorkerLostError as error:
            error.add_note(f"The tensors that were placed on {channel} are lost")
            forget_lost_transfers()
            raise
        except errors.ShutdownError as error:
            raise errors.ShutdownError(
                f"This tensor was placed on {channel}, and RPC has been shut down. "
                "Fetch what you need before that, with .cpu()"
            ) from error
    # A tensor that another worker sent may have missed a write that failed there.
    _settle(channels, [channel._last_send for channel in channels])
    for channel in batches:
        if channel._loss:
            raise errors.RpcError(f"The tensors on {channel} are lost: {channel._loss}")
    for failure in [*_unreported, *own]:
        thread = _sites[failure.site].thread
        is_mine = not is_question or thread == threading.get_ident()
        if is_mine or (answer is None and failure in own) or not _is_running(thread):
            _report(failure, channels)
    return answer


def forget_lost_transfers() -> None:
    """For a thread that knows of a worker's loss: do not raise that again, late.

    The workers that were to receive from the lost one fail too. Their skipped results
    still raise if they are used.
    """
    with _lock:
        channels = list(_channels.values())
    _settle(channels, [channel._flush() for channel in channels])
    for failure in list(_unreported):
        is_mine = _sites[failure.site].thread == threading.get_ident()
        if is_mine and issubclass(failure.kind, errors.WorkerLostError):
            _unreported.pop(failure, None)


def _is_running(thread: int) -> bool:
    return thread in sys._current_frames()


def _settle(channels: list[Channel], batches: list[Future[Any] | None]) -> None:
    for batch in batches:
        if batch is not None and not batch.done():
            batch.exception()
    for channel in channels:
        channel._collect()


def _report(failure: Failure, channels: list[Channel]) -> NoReturn:
    anchor_at(None)
    # The batches that are under way would bring the same failure again.
    _settle(channels, [channel._flush() for channel in channels])
    file, line, thread = _sites[failure.site]
    if thread == threading.get_ident() or not _is_running(thread):
        for other in list(_unreported):
            if _sites[other.site].thread == thread:
                _unreported.pop(other, None)
    _unreported.pop(failure, None)
    message = f"{failure.what} failed on the worker {failure.where}: {failure.message}"
    if failure.is_late:
        message += (
            f"\nIt was called from {file}, line {line}, and the program has gone on "
            "since. Whatever needed its result was skipped, writes in place too, and "
            "all else has run. So an update that was under way may be half made. A "
            "skipped result raises this again if it is used: drop such gradients with "
            "zero_grad(set_to_none=True)."
        )
    raise failure.kind(message)


class _Site(NamedTuple):
    file: str
    line: int
    thread: int


_LIBRARIES = (
    str(Path(__file__).parents[2]) + "/",
    str(Path(torch.__file__).parent) + "/",
    sysconfig.get_path("stdlib") + "/",
    *site.getsitepackages(),
)
_sites: list[_Site] = []
_site_numbers: dict[_Site, int] = {}
_is_library: dict[str, bool] = {}


class _Anchor(threading.local):
    """A running frame, by its id, whose site is known. It saves most of each walk."""

    frame_and_site = 0, 0


_anchor = _Anchor()


def anchor_at(frame: FrameType | None) -> None:
    """Give it None before that frame ends."""
    _anchor.frame_and_site = 0, 0
    if frame is not None:
        _anchor.frame_and_site = id(frame), current_site()


def current_site() -> int:
    """Return a number for the user's line in this thread's stack."""
    frame: FrameType = sys._getframe(2)
    anchor, known = _anchor.frame_and_site
    while id(frame) != anchor:
        file = frame.f_code.co_filename
        if (skips := _is_library.get(file)) is None:
            skips = _is_library[file] = file.startswith(_LIBRARIES)
        if not skips or (outer := frame.f_back) is None:
            return _number_of(_Site(file, frame.f_lineno, threading.get_ident()))
        frame = outer
    return known


def _number_of(site: _Site) -> int:
    if (number := _site_numbers.get(site)) is None:
        with _lock:
            _sites.append(site)
            number = _site_numbers[site] = len(_sites) - 1
    return number
