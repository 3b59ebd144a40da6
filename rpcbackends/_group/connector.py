"""Makes and accepts a worker's connections, and hands each proven one to its peer.

A pair of workers must use exactly one connection at a time, though either end can
notice a break first, and either may be dead. So the two ends have fixed roles:

- The worker that joined later, or has the higher rank, dials. In a ring, either may
  dial on first use. If both do at once, the higher rank's connection is kept.
- After a break, the end that dialled dials again, with the purpose "resume". The other
  end waits for that, and meanwhile dials with the purpose "check".

A refusal proves that the worker at an address is gone, or has dropped this one, so the
peer is lost at once. Other failures are retried for `reconnect_grace` seconds.

A firewall that rejects new connections therefore looks like a dead process.

A truncated, oversized, wrong-version or malformed frame closes its connection, and the
worker goes on serving. A stranger's is logged as "refused a connection". A member's is
logged as "closing the connection to", and that member is lost.
"""

import contextlib
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rpcbackends._group.group import Group
from rpcbackends._group.remote_peer import RemotePeer
from rpcbackends._options import RpcBackendOptions
from rpcbackends._protocol import handshake
from rpcbackends._protocol.handshake import Conversation, Hello, Purpose
from rpcbackends._protocol.members import Member
from rpcbackends._scheduling.signals import shielded
from rpcbackends._scheduling.threads import start_thread
from rpcbackends.errors import AuthenticationError
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports import Connection, Endpoint, Frame, Transport

logger = RuntimeLogger(__name__)

HANDSHAKE_SECONDS = 60.0
_MOST_HANDSHAKES = 2048
_LONGEST_DIAL = 1e6  # seconds; sockets take no endless timeout
_REDIAL_SECONDS = 5.0
_REDIAL_PAUSE = 0.05
_HANG_UP_SECONDS = 2.0


class Connector:
    """Runs the handshake on every connection, so that no stranger reaches a peer.

    Dialling blocks the calling thread: the one in `init_rpc`, or one of the peer's.
    Each incoming connection gets a thread until its handshake ends. Every handshake can
    be cut short by `abandon_handshakes`. There is no lock: two threads that race to
    choose a role meet in `dict.setdefault`.
    """

    def __init__(
        self,
        group: Group,
        transport: Transport,
        options: RpcBackendOptions,
        describe_worker: Callable[[bool], dict[str, Any]],
    ) -> None:
        self.address = ""
        self._group = group
        self._transport = transport
        self._options = options
        self._describe_worker = describe_worker
        self._secret = b""
        # For each peer that dialled us: its new connections, for its reader to take.
        self._reconnections: dict[int, queue.SimpleQueue[Connection]] = {}
        self._handshakes: set[Connection] = set()
        # In a ring: for each peer, whether this worker is the end that dials.
        self._we_dial: dict[int, bool] = {}

    def listen(self, endpoint: Endpoint, secret: bytes) -> str:
        self._secret = secret
        self.address = self._transport.listen(endpoint, self._accept)
        return self.address

    def join(
        self, member: Member, seniority: int, address: str, timeout: float
    ) -> None:
        """Make the first connection to a member, and start its peer."""
        if self._group.is_ring:
            if (peer := self._group.live.get(member.incarnation)) is not None:
                self._connect_in_ring(peer, timeout)
            return
        conversation = self.dial(member, address, "join", timeout)
        self._admit_and_start(conversation, member, seniority, address)

    def dial_on_demand(self, addresses: dict[int, str]) -> None:
        """Have each peer of a ring dialled when the first message is sent to it."""
        for worker, peer in list(self._group.live.items()):
            peer.dial_on_first_use(addresses[worker], self._connect_on_first_use)

    def _connect_in_ring(self, peer: RemotePeer, timeout: float) -> None:
        """Dial a peer of a ring, unless it has dialled us, or does so meanwhile."""
        worker, peer.is_linked = peer.member.incarnation, True
        if not self._we_dial.setdefault(worker, True):
            return
        try:
            conversation = self.dial(
                peer.member, peer.address, "join", timeout, peer.close_on_end
            )
        except handshake.CrossedError:
            return
        self._start(peer, peer.address, conversation.connection, conversation.unread)

    def _connect_on_first_use(self, peer: RemotePeer) -> None:
        # No timeout: a busy peer must not be lost, and its neighbours see it freeze.
        deadline = math.inf
        while peer.why_lost is None:
            try:
                self._connect_in_ring(peer, math.inf)
                return
            except OSError as error:
                now = time.monotonic()
                deadline = min(deadline, now + self._options.reconnect_grace)
                if not self._we_dial.get(peer.member.incarnation):
                    return  # it has dialled us meanwhile
                if isinstance(error, ConnectionRefusedError) or now >= deadline:
                    peer.end(f"it cannot be reached ({error})")
                else:
                    time.sleep(_REDIAL_PAUSE)
            except Exception as error:
                peer.end(f"it cannot be reached ({error})")

    def dial(
        self,
        member: Member,
        address: str,
        purpose: Purpose,
        timeout: float,
        on_open: Callable[[Connection], None] = lambda connection: None,
    ) -> Conversation[Connection]:
        """Connect and shake hands. `on_open` gets the connection in between."""
        group, timeout = self._group, min(timeout, _LONGEST_DIAL)
        hello = Hello(
            purpose,
            group.me,
            self.address,
            member.incarnation,
            group.seniority,
            address,
        )
        conversation = Conversation(self._transport.connect(address, timeout))
        with self._handshaking(conversation.connection, timeout):
            on_open(conversation.connection)
            handshake.introduce(conversation, hello, self._secret)
        return conversation

    def await_refusal(
        self, member: Member, address: str, seconds: float
    ) -> OSError | None:
        """Dial until a worker answers. If it refuses instead, return that error."""
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0:
            try:
                # Not "check", which a live worker refuses if it has dropped us.
                self.dial(member, address, "status", remaining).connection.close()
                break
            except ConnectionRefusedError as refusal:
                return refusal
            except OSError as error:
                logger.debug("cannot reach %s yet: %s", member.name, error)
            time.sleep(_REDIAL_PAUSE)
        return None

    def forget(self, worker: int) -> None:
        """Close the new connections that a lost worker's reader never took."""
        incoming = self._reconnections.pop(worker, None)
        while incoming is not None and not incoming.empty():
            incoming.get().close()

    def abandon_handshakes(self) -> None:
        for connection in list(self._handshakes):
            connection.close()

    def close(self) -> None:
        self._transport.close()

    def disown(self) -> None:
        self._transport.disown()

    @shielded
    def _admit_and_start(
        self,
        conversation: Conversation[Connection],
        member: Member,
        seniority: int,
        address: str,
    ) -> None:
        if (peer := self._group.admit(member, seniority)) is None:
            conversation.connection.close()
        else:
            self._start(peer, address, conversation.connection, conversation.unread)

    def _start(
        self, peer: RemotePeer, address: str, bare: Connection, unread: Sequence[Frame]
    ) -> None:
        try:
            connection = self._wrap(bare, peer)
        except BaseException as error:
            bare.close()
            peer.end(f"this worker's wrap_connection raised {error!r}")
            raise
        peer.start(
            connection,
            unread,
            address=address,
            label=bare.label or type(bare).__name__,
            reconnect=self._reconnect,
            silence_timeout=self._options.silence_timeout,
        )

    def _reconnect(self, peer: RemotePeer) -> Connection:
        """Return a new connection to a peer, or raise once the grace period is over."""
        grace = self._options.reconnect_grace
        deadline = time.monotonic() + grace
        incoming = self._reconnections.get(peer.member.incarnation)
        while peer.why_lost is None and not self._group.is_leaving:
            if incoming is not None and not incoming.empty():
                return self._wrap(incoming.get(), peer)
            if (remaining := deadline - time.monotonic()) <= 0:
                raise ConnectionError(f"it broke and was not restored in {grace:g} s")
            try:
                # The listening end dials too, only to learn at once of a death.
                purpose: Purpose = "resume" if incoming is None else "check"
                timeout = min(remaining, _REDIAL_SECONDS)
                dialled = self.dial(
                    peer.member, peer.address, purpose, timeout, peer.close_on_end
                )
                if incoming is None:
                    return self._wrap(dialled.connection, peer)
                dialled.connection.close()
            except ConnectionRefusedError:
                raise
            except AuthenticationError as error:
                raise ConnectionRefusedError(str(error)) from None
            except OSError as error:
                logger.debug("cannot reach %s yet: %s", peer.member.name, error)
            time.sleep(_REDIAL_PAUSE)
        raise ConnectionError("it broke")

    def _wrap(self, connection: Connection, peer: RemotePeer) -> Connection:
        wrap = self._options.wrap_connection
        return connection if wrap is None else wrap(connection, peer.member.name)

    @contextlib.contextmanager
    def _handshaking(self, connection: Connection, timeout: float) -> Iterator[None]:
        """Close the connection if the block fails or times out, or at shutdown."""
        self._handshakes.add(connection)
        timer = self._group.timers.call_later(timeout, connection.close)
        try:
            if self._group.is_leaving:
                raise ConnectionError("this worker is shutting down")
            yield
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError) and timer.callback is None:
                raise TimeoutError(f"no handshake within {timeout:.3g} s") from None
            raise
        finally:
            timer.cancel()
            self._handshakes.discard(connection)

    def _accept(self, connection: Connection) -> None:
        try:
            if len(self._handshakes) >= _MOST_HANDSHAKES:
                raise RuntimeError("too many have yet to identify")
            start_thread("handshake", self._serve_handshake, connection)
        except (RuntimeError, MemoryError) as error:
            logger.warning("refused a connection: %s", error)
            connection.close()

    def _serve_handshake(self, connection: Connection) -> None:
        conversation = Conversation(connection)
        try:
            with self._handshaking(connection, HANDSHAKE_SECONDS):
                try:
                    hello, proof = handshake.interview(
                        conversation, self._group.me, self.address, self._secret
                    )
                    if self._give_verdict(conversation, hello, proof):
                        return
                except (OSError, AuthenticationError) as error:
                    if not self._group.is_leaving:
                        logger.warning("refused a connection: %s", error)
            with self._handshaking(connection, _HANG_UP_SECONDS):
                conversation.wait_for_hang_up()
        except OSError as error:
            logger.debug("a handshake ended: %s", error)
        except Exception as error:
            logger.failure("a handshake failed in this worker", error)
        connection.close()

    def _give_verdict(
        self, conversation: Conversation[Connection], hello: Hello, proof: bytes
    ) -> bool:
        """Accept or refuse a proven dialler. Say whether a peer took the connection."""
        group, member, connection = self._group, hello.member, conversation.connection
        worker = member.incarnation
        if hello.purpose in ("status", "stacks"):
            conversation.say(proof=proof)
            conversation.say(status=self._describe_worker(hello.purpose == "stacks"))
            conversation.wait_for_hang_up()  # or the end of a long answer could be lost
            return False
        if hello.purpose == "check" and not (
            group.is_lost(worker) or group.why_expelled
        ):
            conversation.say(proof=proof)
            return False
        peer, incoming = group.live.get(worker), self._reconnections.get(worker)
        # In a ring, a worker whose first handshake broke off simply tries again.
        is_reconnecting = hello.purpose == "resume" or (
            hello.purpose == "join" and group.is_ring
        )
        if is_reconnecting and peer is not None and incoming is not None:
            conversation.say(proof=proof)
            peer.break_connection()
            incoming.put(connection)
            return True
        if hello.purpose != "join":
            peer = None
        elif not group.is_ring:
            peer = group.admit(member, hello.seniority)
        elif peer is None or peer.why_lost is not None:
            peer = None
        elif member.rank > group.me.rank:
            self._we_dial[worker] = False
        elif self._we_dial.setdefault(worker, False):
            conversation.say(crossed=f"{group.me.name} dials it instead")
            return False
        if peer is not None:
            peer.is_linked = True
            self._reconnections[worker] = queue.SimpleQueue()
            try:
                conversation.say(proof=proof)
            finally:
                self._start(peer, hello.address, connection, ())
            return True
        conversation.say(refused=f"{group.me.name} does not count it as a member")
        raise ConnectionRefusedError(f"{member.name} is not a member of this group")
