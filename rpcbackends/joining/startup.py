"""Joining a group: meet at the store, listen, then connect to every member."""

import dataclasses
import logging
import re
import socket
from collections.abc import Callable

from rpcbackends.errors import AuthenticationError, RpcError, WorkerLostError
from rpcbackends.joining import addresses
from rpcbackends.joining.rendezvous import (
    Record,
    Rendezvous,
    StartupDeadline,
    check_roster,
    name_ranks,
)
from rpcbackends.joining.secret import choose_secret, may_listen_anywhere
from rpcbackends.joining.store import StoreAddress
from rpcbackends.mesh.group import HANDSHAKE_SECONDS, Group
from rpcbackends.options import RpcBackendOptions
from rpcbackends.protocol.members import Member
from rpcbackends.transports import Endpoint

logger = logging.getLogger(__name__)

# A server that dislikes a client's certificate may only hang up.
_TLS_FAILURE = re.compile(
    r"ssl|tls|certificate|verification|socket closed|end of tcp|reset|broken pipe", re.I
)
_HIDDEN = (
    "it is on another host and listens only on loopback: start it with "
    "RPCBACKENDS_INTERFACE or the option bind_host"
)


class Startup:
    def __init__(
        self,
        group: Group,
        point: StoreAddress,
        backend: str,
        options: RpcBackendOptions,
    ) -> None:
        self._group = group
        self._options = options
        if not may_listen_anywhere(options):
            point = dataclasses.replace(point, has_far_side=False)
        self._point = point
        self._deadline = StartupDeadline(options.init_timeout)
        self._rendezvous = Rendezvous(point, self._deadline)
        self._configured_host = addresses.configured_host(options)
        route = addresses.route_to(point.host or addresses.LOOPBACK)
        # Checked now, so that a mistake does not first wait for the others.
        if not addresses.is_loopback(host := self._configured_host or route):
            choose_secret(options, host)
        self._record = Record(
            *group.me, point.world_size, backend, addresses.loopback_identity(), route
        )

    def close(self) -> None:
        self._rendezvous.close()

    def connect_to_fixed_group(self) -> None:
        group, mine = self._group, self._record
        records = self._rendezvous.gather(mine)

        def listen() -> str:
            check_roster(mine, records)
            return self._listen(records, frozenset(r.member for r in records))

        where = self._rendezvous.exchange(mine, listen)
        for record in records[: mine.rank]:
            self._connect_or_fail(record.member, where[record.rank])

        def absent() -> list[int]:
            for peer in list(group.by_id.values()):
                if peer.why_lost is not None:
                    raise peer.lost_error()
            return [record.rank for record in records if record.id not in group.by_id]

        self._wait_until_none(absent, "connect")
        # Nobody is ready until the store is closed, so its address is free for reuse
        # by the time that any `init_rpc` returns.
        self._rendezvous.close()

    def wait_until_all_ready(self, ready: set[int]) -> None:
        def unready() -> list[int]:
            peers = self._group.live.items()
            return [peer.member.rank for id_, peer in peers if id_ not in ready]

        self._wait_until_none(unready, "finish connecting")

    def connect_to_dynamic_group(self) -> None:
        address = self._listen([], None)
        mine = self._record._replace(address=address, route=self._reachable_host([]))
        earlier = self._rendezvous.enlist(mine)
        if not self._point.is_host:
            self._rendezvous.close()
        timeout = min(self._deadline.remaining, HANDSHAKE_SECONDS)
        others = []
        for record in earlier:
            if record.name != mine.name and record.rank != mine.rank:
                others.append(record)
            elif self._answers(record, timeout):
                taken = f"name {mine.name!r}" if record.name == mine.name else "rank"
                raise RpcError(f"the {taken} is not unique: {record.member} has it")
        self._connect_to_survivors(others, timeout)

    def _connect_to_survivors(self, records: list[Record], timeout: float) -> None:
        """The store also lists those who have left, and only a refusal proves that."""
        unreached = []
        for record in records:
            self._record.check_compatible(record)
            try:
                self._connect(record.member, record.address, timeout)
            except ConnectionRefusedError as error:
                logger.info("%s is no longer in the group: %s", record.name, error)
                is_far = record.loopback != self._record.loopback
                if is_far and addresses.is_loopback(record.route):
                    unreached.append((record, OSError(_HIDDEN)))
            except OSError as error:
                unreached.append((record, error))
        for record, problem in unreached:
            if not self._group.live:  # we would form a second group, unawares
                raise self._unreachable(record.member, record.address, problem)
            logger.warning("joining without %s: %s", record.name, problem)

    def _answers(self, record: Record, timeout: float) -> bool:
        try:
            dialled = self._group.dial(record.member, record.address, "check", timeout)
        except OSError:
            return False
        dialled.connection.close()
        return True

    def _connect_or_fail(self, member: Member, address: str) -> None:
        try:
            self._connect(member, address, self._deadline.remaining)
        except OSError as error:
            self._deadline.check(lambda: f"rank {member.rank} to answer")
            raise self._unreachable(member, address, error) from None

    def _unreachable(self, member: Member, address: str, error: OSError) -> RpcError:
        problem = f"cannot connect to {member.name} at {address}: {error}"
        if self._options.tls is not None and _TLS_FAILURE.search(str(error)):
            return AuthenticationError(f"{problem}. Check the certificates of both")
        return WorkerLostError(problem, member.name)

    def _connect(self, member: Member, address: str, timeout: float) -> None:
        try:
            self._group.connect(member, address, timeout)
        except AuthenticationError as error:
            raise AuthenticationError(f"cannot join {member.name}: {error}") from None

    def _wait_until_none(self, ranks: Callable[[], list[int]], to_do: str) -> None:
        with self._group.changed:
            while awaited := ranks():
                self._deadline.check(lambda: f"{name_ranks(awaited)} to {to_do}")
                self._group.changed.wait(min(self._deadline.remaining, 1))

    def _listen(self, records: list[Record], expected: frozenset[Member] | None) -> str:
        options = self._options
        reachable = self._reachable_host(records)
        host = self._configured_host or reachable
        advertised = reachable if addresses.is_wildcard(host) else host
        endpoint = Endpoint(
            host,
            options.advertised_host or advertised,
            options.ports or (0,),
            options.tls,
            options.silence_timeout,
        )
        return self._group.listen(endpoint, choose_secret(options, host), expected)

    def _reachable_host(self, records: list[Record]) -> str:
        """The way to the store, unless that is loopback and some peers are far."""
        mine = self._record
        far = [record for record in records if record.loopback != mine.loopback]
        configured = self._configured_host
        if configured is not None and not addresses.is_wildcard(configured):
            return configured
        if not far or not addresses.is_loopback(mine.route):
            return mine.route
        for record in far:
            if not addresses.is_loopback(record.route):
                return addresses.route_to(record.route)
        host = addresses.resolve(self._options.advertised_host or socket.gethostname())
        if addresses.is_loopback(host):
            raise ValueError(
                f"{far[0].name} is on another host, and this one's name resolves to "
                "loopback: set RPCBACKENDS_INTERFACE or the option bind_host"
            )
        return host
