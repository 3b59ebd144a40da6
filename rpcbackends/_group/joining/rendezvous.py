"""How workers learn of each other through the store. It holds only JSON.

A store can outlive a group, so any key may be stale. In a fixed group each rank
writes its record, then a digest of all the records that it sees. Its own record has
a new incarnation, so a rank whose digest is the same is certainly alive and current.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from rpcbackends._group.joining.store import StoreAddress
from rpcbackends._protocol.frames import PROTOCOL_VERSION
from rpcbackends._protocol.members import Member
from rpcbackends.errors import RpcError, RpcTimeoutError

logger = logging.getLogger(__name__)

_FIRST_REPORT_SECONDS = 10.0
_LINGER_SECONDS = 3.0
_MIXED_GROUP = (
    "RPC group mixes statically and dynamically initialized members which is not "
    "supported. The "
)


class WorkerRecord(NamedTuple):
    """What a worker writes of itself in the store."""

    name: str
    rank: int
    id: int
    world_size: int | None
    backend: str
    loopback: str  # equal for workers that can reach each other over loopback
    route: str  # its own address on the way to the store
    address: str = ""
    version: int = PROTOCOL_VERSION

    @property
    def member(self) -> Member:
        return Member(self.name, self.rank, self.id)

    def encode(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def decode(cls, data: bytes) -> "WorkerRecord":
        try:
            fields = json.loads(data)
            return cls(*(fields[name] for name in cls._fields))
        except (ValueError, KeyError, TypeError) as error:
            raise RpcError("the store holds a record that is no worker's") from error

    def check_compatible(self, other: "WorkerRecord") -> None:
        for setting in ("backend", "version"):
            if (ours := getattr(self, setting)) != (theirs := getattr(other, setting)):
                raise RpcError(
                    f"workers differ in {setting}: {self.name} has {ours} and "
                    f"{other.name} has {theirs}"
                )


class StartupDeadline:
    """The deadline of one start-up. It logs, and at last names, who is awaited."""

    def __init__(self, seconds: float, world_size: int | None = None) -> None:
        self._seconds = seconds
        # So that all ranks together ask the store no more often in a larger group.
        self._shortest_pause = max(world_size or 0, 4) / 4000
        self._start = time.monotonic()
        self._report_at = _FIRST_REPORT_SECONDS

    @property
    def remaining(self) -> float:
        return max(self._start + self._seconds - time.monotonic(), 0.001)

    def check(self, awaited: Callable[[], str]) -> None:
        elapsed = time.monotonic() - self._start
        if elapsed >= self._seconds:
            raise RpcTimeoutError(
                f"init_rpc timed out after {self._seconds:g} s waiting for {awaited()}"
            )
        if elapsed >= self._report_at:
            self._report_at = elapsed + min(elapsed, 60)
            logger.warning("after %.0f s, still waiting for %s", elapsed, awaited())

    def attempts(self, awaited: Callable[[], str]) -> Iterator[None]:
        start = time.monotonic()
        while True:
            yield
            self.check(awaited)
            pause = min((time.monotonic() - start) / 10, 0.25)
            time.sleep(self._shortest_pause + pause)


def name_ranks(ranks: Any) -> str:
    ranks = sorted(ranks)
    shown = ", ".join(map(str, ranks[:32])) + (" and more" if len(ranks) > 32 else "")
    return f"rank{'s' * (len(ranks) > 1)} {shown}"


class Rendezvous:
    """One worker's use of the store, on the thread in `init_rpc`.

    After `open`, a fixed group calls `gather` and then `exchange`; a dynamic one calls
    `register`. It polls, as torch's own waits ignore Ctrl-C, and every wait ends at the
    deadline.
    """

    def __init__(self, location: StoreAddress, deadline: StartupDeadline) -> None:
        self._location = location
        self._deadline = deadline
        self._store: Any = None
        self._route = self._problem = ""  # of the last attempt to open the store
        self._missing = set(range(location.world_size or 0)) - {location.rank}
        self._digest = ""

    def close(self) -> None:
        self._store = None

    def _awaited(self) -> str:
        if self._store is not None:
            return f"{name_ranks(self._missing)} to join at {self._location}"
        absent = f" ({name_ranks(self._missing)} did not join)" if self._missing else ""
        return (
            f"rank 0 to serve the rendezvous at {self._location}{absent}{self._problem}"
        )

    def open(self) -> str:
        """Wait until the store is open, and return our own address on the way to it."""
        for _ in self._deadline.attempts(self._awaited):
            try:
                if self._store is None:
                    self._store, self._route = self._location.open()
                break
            except (OSError, dist.DistError) as error:
                self._problem = f": {error}"
        return self._route

    def gather(self, mine: WorkerRecord) -> list[WorkerRecord]:
        """Return the record of every rank of a fixed group."""
        records: dict[int, WorkerRecord] = {}
        is_written = False
        for _ in self._deadline.attempts(self._awaited):
            try:
                if not is_written:
                    self.open()
                    records, self._digest, is_written = {}, "", True
                    self._store.set(f"rank/{mine.rank}", mine.encode())
                if self._agree(mine, records):
                    break
            except dist.DistError as error:
                logger.info("lost the rendezvous, and will try again: %s", error)
                self._store, is_written = None, False
        return [records[rank] for rank in sorted(records)]

    def _agree(self, mine: WorkerRecord, records: dict[int, WorkerRecord]) -> bool:
        """Read the records once, and say whether every rank has seen the same ones."""
        store, ranks = self._store, range(mine.world_size or 0)
        present = [r for r in ranks if r in records or store.check([f"rank/{r}"])]
        found = store.multi_get([f"rank/{rank}" for rank in present])
        for rank, record in zip(present, map(WorkerRecord.decode, found), strict=True):
            if record.world_size != mine.world_size and record != records.get(rank):
                # It may be stale, so the conflict counts only if it answers.
                store.set(f"conflict/{record.id}", mine.encode())
            records[rank] = record
        self._check_own_record(mine, records[mine.rank])
        self._missing = set(ranks) - records.keys()
        if self._missing:
            return False
        digest = hashlib.sha256(b"".join(found)).hexdigest()[:32]
        if digest != self._digest:
            self._digest = digest
            store.set(f"view/{mine.rank}", digest)
        views = self._read_each("view")
        self._missing = {rank for rank in ranks if views.get(rank) != digest}
        return not self._missing

    def _check_own_record(self, mine: WorkerRecord, stored: WorkerRecord) -> None:
        if stored != mine:
            raise RpcError(
                f"rank {mine.rank} is not unique: {stored.name!r} also claims it"
            )
        if self._store.check([key := f"conflict/{mine.id}"]):
            self._raise_conflict(mine, WorkerRecord.decode(self._store.get(key)))

    def _read_each(self, prefix: str) -> dict[int, str]:
        keys = {r: f"{prefix}/{r}" for r in range(self._location.world_size or 0)}
        if not self._store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        values = self._store.multi_get(list(keys.values())) if keys else []
        return {rank: value.decode() for rank, value in zip(keys, values, strict=True)}

    def _raise_conflict(self, mine: WorkerRecord, other: WorkerRecord) -> None:
        self._store.set(f"conflict/{other.id}", mine.encode())
        if self._location.is_host:
            time.sleep(0.5)  # the store ends with us, and the other must read that
        mixed = None in (mine.world_size, other.world_size)
        raise RpcError(
            f"{_MIXED_GROUP if mixed else ''}"
            f"workers differ in world_size: {mine.name} has {mine.world_size} and "
            f"{other.name} has {other.world_size}"
        )

    def exchange(self, mine: WorkerRecord, listen: Callable[[], str]) -> list[str]:
        """Return what `listen` gives on each rank. If it fails on one, all raise."""
        ranks = range(mine.world_size or 0)
        with self._reaching_the_store():
            try:
                self._announce({"address": listen()})
            except Exception as error:
                self._announce({"error": f"{mine.name}: {error}"})
                self._wait_until_all_are_told()
                raise
            for _ in self._deadline.attempts(self._awaited):
                answers = self._read_answers()
                for answer in answers.values():
                    if "error" in answer:
                        self._wait_until_all_are_told()
                        raise RpcError(f"the group cannot start. {answer['error']}")
                self._missing = set(ranks) - answers.keys()
                if not self._missing:
                    break
        return [answers[rank]["address"] for rank in ranks]

    def _announce(self, answer: dict[str, str]) -> None:
        self._store.set(f"{self._digest}/{self._location.rank}", json.dumps(answer))

    def _read_answers(self) -> dict[int, dict[str, str]]:
        return {r: json.loads(a) for r, a in self._read_each(self._digest).items()}

    def report_failure(self, why: str) -> None:
        """Tell rank 0, which would wait for a worker that cannot connect."""
        with contextlib.suppress(dist.DistError):  # then rank 0 has given up too
            self._store.set(f"{self._digest}/failed", why)

    def raise_if_any_failed(self) -> None:
        key = f"{self._digest}/failed"
        with self._reaching_the_store():
            if self._store.check([key]):
                why = self._store.get(key).decode()
                raise RpcError(f"the group cannot start. {why}")

    @contextlib.contextmanager
    def _reaching_the_store(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise RpcError(
                f"lost the rendezvous at {self._location}: {error}"
            ) from None

    def _wait_until_all_are_told(self) -> None:
        """Keep our store up until the others have read why the start failed."""
        key, deadline = f"{self._digest}/told", time.monotonic() + _LINGER_SECONDS
        told = self._store.add(key, 1)
        while self._location.is_host and told < (self._location.world_size or 0):
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
            told = self._store.add(key, 0)

    def register(
        self,
        mine: WorkerRecord,
        vet: Callable[[WorkerRecord], None],
        claim: Callable[[list[WorkerRecord]], None],
    ) -> list[WorkerRecord]:
        """Add our record to a dynamic group's, and return all earlier ones.

        `vet` sees each of those, and `claim` all, before ours is written. Either may
        raise.
        """
        earlier: list[WorkerRecord] = []
        with self._reaching_the_store():
            if self._store.check(["rank/0"]):  # or we would form a second group
                self._raise_conflict(
                    mine, WorkerRecord.decode(self._store.get("rank/0"))
                )
            for slot in itertools.count():
                if not self._store.check([key := f"member/{slot}"]):
                    claim(earlier)
                found = self._store.compare_set(key, "", mine.encode())
                if (record := WorkerRecord.decode(found)) == mine:
                    break
                vet(record)
                earlier.append(record)
        return earlier


def check_records(mine: WorkerRecord, records: list[WorkerRecord]) -> None:
    ranks_by_name = collections.defaultdict(list)
    for record in records:
        mine.check_compatible(record)
        ranks_by_name[record.name].append(record.rank)
    for name, ranks in ranks_by_name.items():
        if len(ranks) > 1:
            raise RpcError(
                f"the worker name {name!r} is not unique: {name_ranks(ranks)} have it"
            )
