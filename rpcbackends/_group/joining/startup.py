"""Joining a group: meet at the store, listen, then connect to every member.

In a fixed group all must start, or none. The ranks swap records, so that each can tell
which address the others can reach, then listen and swap addresses. Each dials the lower
ranks (in a ring, its neighbours), and `Ready` says that it has connected to all.

In a dynamic group, a worker listens first, adds its record, and dials every earlier
one. The store also lists workers that have left. Only a refused connection proves that,
so a joiner that reaches nobody fails rather than start a second group.

A joiner waits up to a minute for each worker whose host is silent, and fails if it
cannot reach one that the others can. One that is refused for its backend, name, rank or
secret leaves nothing in the store. In a fixed group, all listen on IPv6 if one rank can
reach the rendezvous only by that. A worker whose own options are invalid raises before
it joins, so the others wait for `init_timeout` unless their launcher stops them.
"""

import contextlib
import dataclasses
import errno
import logging
import re
import socket
from collections.abc import Callable, Iterator

from rpcbackends._group.connector import HANDSHAKE_SECONDS, Connector
from rpcbackends._group.directory import Directory
from rpcbackends._group.group import Group
from rpcbackends._group.joining import addresses
from rpcbackends._group.joining.relayed import RelayedRendezvous
from rpcbackends._group.joining.rendezvous import (
    Rendezvous,
    StartupDeadline,
    WorkerRecord,
    check_records,
    name_ranks,
)
from rpcbackends._group.joining.secret import (
    choose_secret,
    explain_mismatch,
    has_credentials,
)
from rpcbackends._group.joining.store import StoreAddress
from rpcbackends._group.router import Router
from rpcbackends._options import LONGEST_SILENCE, RpcBackendOptions
from rpcbackends._protocol.frames import ProtocolError
from rpcbackends._protocol.members import Member
from rpcbackends._protocol.messages import Ready
from rpcbackends._protocol.roster import Roster
from rpcbackends.errors import (
    AuthenticationError,
    RpcError,
    ShutdownError,
    WorkerLostError,
)
from rpcbackends.transports import Endpoint

logger = logging.getLogger(__name__)

# A server that dislikes a client's certificate may only hang up.
_TLS_FAILURE = re.compile(
    r"ssl|tls|certificate|verification|socket closed|end of tcp|reset|broken pipe", re.I
)
_LEAVING_SECONDS = 3.0  # from a worker's last handshake until it stops listening
_ONLY_ON_LOOPBACK = (
    "it is on another host and listens only on loopback: start it with "
    "RPCBACKENDS_INTERFACE or the option bind_host"
)


def _describe_wait(ranks: list[int], what: str) -> str:
    return f"{name_ranks(ranks)} to {what}" if ranks else ""


class Startup:
    """Joins one worker to its group, on the thread in `init_rpc`, or raises."""

    def __init__(
        self,
        directory: Directory,
        group: Group,
        router: Router,
        connector: Connector,
        location: StoreAddress,
        backend: str,
        options: RpcBackendOptions,
    ) -> None:
        self._directory = directory
        self._group = group
        self._router = router
        self._connector = connector
        self._options = options
        self._ready: set[int] = set()  # the peers that have connected to everyone
        self._unreached: dict[WorkerRecord, OSError] = {}
        router.route(Ready, self._on_ready)
        # Now, so that a mistake does not first wait for the others.
        self._secret = choose_secret(options)
        self._configured_host = addresses.configured_host(options)
        self._location = dataclasses.replace(
            location, expects_other_hosts=has_credentials(options)
        )
        self._deadline = StartupDeadline(options.init_timeout, location.world_size)
        kind = RelayedRendezvous if group.is_ring else Rendezvous
        self._rendezvous = kind(self._location, self._deadline)
        if backend == "hybrid" and options.between_hosts != "tcp":
            # In the backend's name, on which all must agree.
            backend += f" (with between_hosts={options.between_hosts})"
        if options.tls is not None and location.world_size is not None:
            backend += " (with TLS)"  # a dynamic group's records may be stale
        self._record = WorkerRecord(
            *group.me,
            location.world_size,
            backend,
            addresses.loopback_identity(),
            route="",  # known once the store is open
        )

    def close(self) -> None:
        self._rendezvous.close()

    def join(self) -> None:
        """Return when this worker can call every other, and has begun to serve."""
        self._record = self._record._replace(route=self._rendezvous.open())
        if self._location.world_size is None:
            self._join_dynamic_group()
        else:
            self._join_fixed_group()
        self._router.open()

    def _join_fixed_group(self) -> None:
        group, mine = self._group, self._record
        records = self._rendezvous.gather(mine)

        def listen() -> str:
            check_records(mine, records)
            group.expect([record.member for record in records])
            return self._listen(records)

        where = self._rendezvous.exchange(mine, listen)
        records = [record._replace(address=where[record.rank]) for record in records]
        if isinstance(self._rendezvous, RelayedRendezvous):
            self._join_ring(records, self._rendezvous)
            return
        for record in records[: mine.rank]:
            self._connect_or_fail(record)

        def absent() -> list[int]:
            self._raise_if_any_is_lost()
            return [
                r.rank for r in records if r.id != mine.id and r.id not in group.live
            ]

        def unready() -> list[int]:
            peers = list(group.live.items())
            return [peer.member.rank for id, peer in peers if id not in self._ready]

        self._wait_for(
            lambda: _describe_wait(absent(), "connect"), self._raise_reported_failure
        )
        # Nobody is ready until the store is closed, so its address is free for reuse
        # by the time that any `init_rpc` returns.
        self._rendezvous.close()
        for worker in list(group.live):
            self._router.tell(worker, Ready())
        self._wait_for(lambda: _describe_wait(unready(), "finish connecting"))

    def _join_ring(
        self, records: list[WorkerRecord], rendezvous: RelayedRendezvous
    ) -> None:
        group, rank = self._group, self._record.rank
        self._connector.dial_on_demand({r.id: r.address for r in records})
        for record in records[:rank]:
            if record.id in group.ring.neighbours:
                self._connect_or_fail(record)
        if rank:
            rendezvous.report_connected()
            rendezvous.close()
        else:
            self._await_the_ring(records[-1], rendezvous)

        def awaited() -> str:
            # Rank 0 alone judges a loss, so that all start or none does.
            is_first_lost = rank and records[0].id not in group.live
            if self._ready:
                return ""
            if is_first_lost:
                raise self._directory.lost_error(records[0].id)
            return "every rank to connect (rank 0 names those that have not)"

        self._wait_for(awaited)

    def _await_the_ring(
        self, last: WorkerRecord, rendezvous: RelayedRendezvous
    ) -> None:
        # Every other rank is dialled by the next, and any may be called later.
        with self._dialling(last) as timeout:
            place = last.member, last.address
            self._connector.dial(*place, "check", timeout).connection.close()
        rendezvous.report_connected()
        for _ in self._deadline.attempts(
            lambda: _describe_wait(rendezvous.unconnected(), "connect")
        ):
            self._raise_if_any_is_lost()
            self._raise_reported_failure()
            if not rendezvous.count_unconnected():
                break
        rendezvous.close()
        self._on_ready(self._group.me, Ready(), None)

    def _raise_reported_failure(self) -> None:
        """On rank 0, which keeps the store open, raise if a rank could not connect."""
        if self._record.rank == 0:
            self._rendezvous.raise_if_any_failed()

    def _raise_if_any_is_lost(self) -> None:
        for peer in list(self._directory.by_id.values()):
            if peer.why_lost is not None:
                raise peer.lost_error()

    def _on_ready(self, sender: Member, message: Ready, payload: object) -> None:
        if self._group.is_ring:
            self._group.update(lambda _: self._group.ring.pass_on_ready())
        self._ready.add(sender.incarnation)
        self._group.changed.notify()

    def _join_dynamic_group(self) -> None:
        group, address = self._group, self._listen([])
        mine = self._record._replace(address=address, route=self._reachable_host([]))
        is_admissible = False

        def vet(record: WorkerRecord) -> None:
            # All before our own record is written, so that a refusal leaves no trace.
            nonlocal is_admissible
            mine.check_compatible(record)
            if record.name != mine.name and record.rank != mine.rank:
                is_admissible = is_admissible or self._answers(record)
            elif self._answers(record):
                taken = f"name {mine.name!r}" if record.name == mine.name else "rank"
                raise RpcError(f"the {taken} is not unique: {record.member} has it")

        def claim(earlier: list[WorkerRecord]) -> None:
            if not is_admissible:
                self._raise_if_any_may_be_alive()
            group.update(lambda roster: roster.set_seniority(len(earlier)))

        earlier = self._rendezvous.register(mine, vet, claim)
        if not self._location.is_host:
            self._rendezvous.close()
        self._connect_to_survivors(earlier)
        self._wait_for(lambda: "" if group.is_settled() else "the others' views")
        if group.why_expelled is not None:
            problems = [
                str(self._unreachable(*item)) for item in self._possibly_alive()
            ]
            raise WorkerLostError("; ".join([group.why_expelled, *problems]))

    def _connect_to_survivors(self, records: list[WorkerRecord]) -> None:
        """Dial every earlier worker, and tell the roster which did not answer."""
        group = self._group
        for seniority, record in enumerate(records):
            if record in self._unreached or group.is_lost(record.id):
                continue
            try:
                with self._naming_refusal(record):
                    self._connector.join(
                        record.member, seniority, record.address, self._dial_timeout()
                    )
            except OSError as error:
                self._note_unreached(record, error)
        if not group.live:
            self._raise_if_any_may_be_alive()
        for record, problem in self._possibly_alive():
            logger.warning("joining without %s: %s", record.name, problem)

        def conclude(roster: Roster) -> None:
            for record, problem in self._unreached.items():
                why = f"it cannot be reached ({problem})"
                roster.lose(record.id, why, isinstance(problem, TimeoutError))
            roster.finish_dialling()

        group.update(conclude)

    def _note_unreached(self, record: WorkerRecord, error: OSError) -> None:
        """Record a failed dial. If it broke off, the worker may be leaving: redial."""
        is_answer = isinstance(error, ConnectionRefusedError | ProtocolError)
        # ENOTCONN is how a socket that was reset refuses to name its peer.
        is_broken = isinstance(error, ConnectionError) or error.errno == errno.ENOTCONN
        # A wrong certificate can look the same, and must not cost a wait for each.
        is_first = not any(self._possibly_alive())
        self._unreached[record] = error
        if is_broken and is_first and not is_answer:
            seconds = min(self._deadline.remaining, _LEAVING_SECONDS)
            place = record.member, record.address
            if refusal := self._connector.await_refusal(*place, seconds):
                self._unreached[record] = refusal

    def _possibly_alive(self) -> Iterator[tuple[WorkerRecord, OSError]]:
        """Yield the workers that we cannot reach, nor prove to be gone."""
        mine = self._record
        for record, error in self._unreached.items():
            if record.name == mine.name or record.rank == mine.rank:
                continue  # we are here to take its place
            if not isinstance(error, ConnectionRefusedError):
                yield record, error
            elif record.loopback != mine.loopback and addresses.is_loopback(
                record.route
            ):
                yield record, OSError(_ONLY_ON_LOOPBACK)

    def _raise_if_any_may_be_alive(self) -> None:
        for record, problem in self._possibly_alive():  # we would form a second group
            raise self._unreachable(record, problem)

    def _dial_timeout(self) -> float:
        return min(self._deadline.remaining, HANDSHAKE_SECONDS)

    def _answers(self, record: WorkerRecord) -> bool:
        try:
            with self._naming_refusal(record):
                dialled = self._connector.dial(
                    record.member, record.address, "check", self._dial_timeout()
                )
        except OSError as error:
            logger.info("%s does not answer: %s", record.name, error)
            self._note_unreached(record, error)
            return False
        dialled.connection.close()
        return True

    def _connect_or_fail(self, record: WorkerRecord) -> None:
        try:
            with self._dialling(record) as timeout:
                self._connector.join(
                    record.member, record.rank, record.address, timeout
                )
        except RpcError as error:
            # Or else rank 0 is a peer already, and hears our goodbye.
            if record.rank == 0 or self._group.is_ring:
                self._rendezvous.report_failure(f"{self._record.name}: {error}")
            raise

    @contextlib.contextmanager
    def _naming_refusal(self, record: WorkerRecord) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            problem = f"cannot join {record.name}: {error}"
            raise AuthenticationError(
                problem + explain_mismatch(self._options)
            ) from None

    @contextlib.contextmanager
    def _dialling(self, record: WorkerRecord) -> Iterator[float]:
        """Yield the seconds left for a dial, and explain its failure."""
        try:
            with self._naming_refusal(record):
                yield self._deadline.remaining
        except OSError as error:
            self._deadline.check(lambda: f"rank {record.rank} to answer")
            raise self._unreachable(record, error) from None

    def _unreachable(self, record: WorkerRecord, error: OSError) -> RpcError:
        problem = f"cannot connect to {record.name} at {record.address}: {error}"
        if self._options.tls is not None and _TLS_FAILURE.search(str(error)):
            return AuthenticationError(f"{problem}. Check the certificates of both")
        return WorkerLostError(problem, record.name)

    def _wait_for(
        self, awaited: Callable[[], str], each_second: Callable[[], None] = lambda: None
    ) -> None:
        group, deadline = self._group, self._deadline

        def is_done() -> bool:
            if group.is_leaving:
                raise ShutdownError("RPC was shut down while it was starting")
            return not awaited()

        while not group.changed.wait_for(is_done, min(deadline.remaining, 1)):
            each_second()
            deadline.check(awaited)

    def _listen(self, records: list[WorkerRecord]) -> str:
        options = self._options
        reachable = self._reachable_host(records)
        host = self._configured_host or reachable
        advertised = reachable if addresses.is_wildcard(host) else host
        endpoint = Endpoint(
            host,
            options.advertised_host or advertised,
            options.ports or (0,),
            options.tls,
            options.silence_timeout and min(options.silence_timeout, LONGEST_SILENCE),
            options.between_hosts,
            self._group.is_ring,
        )
        return self._connector.listen(endpoint, self._secret)

    def _reachable_host(self, records: list[WorkerRecord]) -> str:
        """Return the address of ours that all these workers can reach."""
        mine = self._record
        far = [record for record in records if record.loopback != mine.loopback]
        configured = self._configured_host
        if configured is not None and not addresses.is_wildcard(configured):
            return configured
        routes = [r.route for r in far if not addresses.is_loopback(r.route)]
        # Each rank prefers IPv4, so one that came by IPv6 may have nothing else.
        by_ipv6 = [route for route in routes if ":" in route and ":" not in mine.route]
        if by_ipv6 or (routes and addresses.is_loopback(mine.route)):
            return addresses.route_to((by_ipv6 or routes)[0])
        if not far or not addresses.is_loopback(mine.route):
            return mine.route
        host = addresses.resolve(self._options.advertised_host or socket.gethostname())
        if addresses.is_loopback(host):
            raise ValueError(
                f"{far[0].name} is on another host, and this one's name resolves to "
                "loopback: set RPCBACKENDS_INTERFACE or the option bind_host"
            )
        return host
