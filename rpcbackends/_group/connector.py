"""Makes and accepts a worker's connections, and hands each proven one to its peer."""

import contextlib
import math
import queue
import threading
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
from rpcbackends.errors import AuthenticationError
from rpcbackends.observe.logs import RuntimeLogger
from rpcbackends.transports import Connection, Endpoint, Frame, Transport

logger = RuntimeLogger(__name__)

HANDSHAKE_SECONDS = 60.0
_MOST_HANDSHAKES = 2048
_LONGEST_DIAL = 1e6  # seconds; sockets take no endless timeout
_REDIAL_SECONDS = 5.0
_REDIAL_PAUSE = 0.05
_LAST_WORDS_SECONDS = 2.0


class Connector:
    def __init__(
        self,
        group: Group,
        transport: Transport,
        options: RpcBackendOptions,
        describe_worker: Callable[[], Any],
    ) -> None:
        self.address = ""
        self._group = group
        self._transport = transport
        self._options = options
        self._describe_worker = describe_worker
        self._secret = b""
        # A peer that dialled us also redials. Its new connection is left here.
        self._redialled: dict[int, queue.SimpleQueue[Connection]] = {}
        self._handshakes: set[Connection] = set()
        # In a ring: whether each peer's connection is, or will be, one that we dial.
        self._is_ours: dict[int, bool] = {}

    def listen(self, endpoint: Endpoint, secret: bytes) -> str:
        self._secret = secret
        self.address = self._transport.listen(endpoint, self._accept)
        return self.address

    def join(
        self, member: Member, seniority: int, address: str, timeout: float
    ) -> None:
        if self._group.is_ring:
            if (peer := self._group.live.get(member.incarnation)) is not None:
                self._link_up(peer, timeout)
            return
        conversation = self.dial(member, address, "join", timeout)
        self._take_up(conversation, member, seniority, address)

    def dial_on_demand(self, addresses: dict[int, str]) -> None:
        for worker, peer in list(self._group.live.items()):
            peer.address = addresses[worker]
            peer.dial_on_first_use(self._link_up_or_lose)

    def _link_up(self, peer: RemotePeer, timeout: float) -> None:
        """Dial a peer of a ring. If two dial each other, the higher rank's counts."""
        worker, peer.is_linked = peer.member.incarnation, True
        if not self._is_ours.setdefault(worker, True):
            return
        try:
            conversation = self.dial(
                peer.member, peer.address, "join", timeout, peer.close_with_it
            )
        except handshake.CrossedError:
            return
        self._start(peer, peer.address, conversation.connection, conversation.unread)

    def _link_up_or_lose(self, peer: RemotePeer) -> None:
        # No timeout: a busy peer stays, and a frozen one is for its neighbours to find.
        deadline = math.inf
        while peer.why_lost is None:
            try:
                self._link_up(peer, math.inf)
                return
            except OSError as error:
                now = time.monotonic()
                deadline = min(deadline, now + self._options.reconnect_grace)
                if not self._is_ours.get(peer.member.incarnation):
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
        group, timeout = self._group, min(timeout, _LONGEST_DIAL)
        hello = Hello(
            purpose, group.me, self.address, member.incarnation, group.seniority
        )
        conversation = Conversation(self._transport.connect(address, timeout))
        with self._handshaking(conversation.connection, timeout):
            on_open(conversation.connection)
            handshake.introduce(conversation, hello, self._secret)
        return conversation

    def await_refusal(
        self, member: Member, address: str, seconds: float
    ) -> OSError | None:
        """Dial until a worker answers. Return the proof if it is gone instead."""
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0:
            try:
                # Any other purpose is also refused by one that has given us up.
                self.dial(member, address, "status", remaining).connection.close()
                break
            except ConnectionRefusedError as refusal:
                return refusal
            except OSError as error:
                logger.debug("cannot reach %s yet: %s", member.name, error)
            time.sleep(_REDIAL_PAUSE)
        return None

    def forget(self, worker: int) -> None:
        offered = self._redialled.pop(worker, None)
        while offered is not None and not offered.empty():
            offered.get().close()

    def abandon_handshakes(self) -> None:
        for connection in list(self._handshakes):
            connection.close()

    def close(self) -> None:
        self._transport.close()

    def disown(self) -> None:
        self._transport.disown()

    @shielded
    def _take_up(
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
        peer.address = address
        try:
            connection = self._wrap(bare, peer)
        except BaseException as error:
            bare.close()
            peer.end(f"this worker's wrap_connection raised {error!r}")
            raise
        peer.start(connection, unread, self._restore, self._options.silence_timeout)

    def _restore(self, peer: RemotePeer) -> Connection:
        """Try, for the grace period, to connect to a peer again."""
        grace = self._options.reconnect_grace
        deadline = time.monotonic() + grace
        offered = self._redialled.get(peer.member.incarnation)
        while peer.why_lost is None and not self._group.is_leaving:
            if offered is not None and not offered.empty():
                return self._wrap(offered.get(), peer)
            if (remaining := deadline - time.monotonic()) <= 0:
                raise ConnectionError(f"it broke and was not restored in {grace:g} s")
            try:
                # The side that waits dials too, only to learn at once of a death.
                purpose: Purpose = "resume" if offered is None else "check"
                timeout = min(remaining, _REDIAL_SECONDS)
                dialled = self.dial(
                    peer.member, peer.address, purpose, timeout, peer.close_with_it
                )
                if offered is None:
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
        peer.connection_label = connection.label or type(connection).__name__
        wrap = self._options.wrap_connection
        return connection if wrap is None else wrap(connection, peer.member.name)

    @contextlib.contextmanager
    def _handshaking(self, connection: Connection, timeout: float) -> Iterator[None]:
        """Close the connection if the block fails, takes too long or outlasts us."""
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
            threading.Thread(
                target=self._greet,
                args=(connection,),
                name="rpcbackends-handshake",
                daemon=True,
            ).start()
        except (RuntimeError, MemoryError) as error:
            logger.warning("refused a connection: %s", error)
            connection.close()

    def _greet(self, connection: Connection) -> None:
        conversation = Conversation(connection)
        try:
            with self._handshaking(connection, HANDSHAKE_SECONDS):
                try:
                    hello, proof = handshake.interview(
                        conversation, self._group.me, self._secret
                    )
                    if self._answer(conversation, hello, proof):
                        return
                except (OSError, AuthenticationError) as error:
                    if not self._group.is_leaving:
                        logger.warning("refused a connection: %s", error)
            with self._handshaking(connection, _LAST_WORDS_SECONDS):
                conversation.wait_for_hang_up()
        except OSError as error:
            logger.debug("a handshake ended: %s", error)
        except Exception as error:
            logger.failure("a handshake failed in this worker", error)
        connection.close()

    def _answer(
        self, conversation: Conversation[Connection], hello: Hello, proof: bytes
    ) -> bool:
        """Give the verdict, and say whether the connection is now a peer's."""
        group, member, connection = self._group, hello.member, conversation.connection
        worker = member.incarnation
        if hello.purpose == "status":
            conversation.say(proof=proof)
            conversation.say(status=self._describe_worker())
            conversation.wait_for_hang_up()  # a long answer may take a while
            return False
        if hello.purpose == "check" and not (
            group.is_lost(worker) or group.why_expelled
        ):
            conversation.say(proof=proof)
            return False
        peer, offered = group.live.get(worker), self._redialled.get(worker)
        # In a ring, a worker whose first handshake broke off simply tries again.
        is_back = hello.purpose == "resume" or (
            hello.purpose == "join" and group.is_ring
        )
        if is_back and peer is not None and offered is not None:
            conversation.say(proof=proof)
            peer.break_connection()
            offered.put(connection)
            return True
        if hello.purpose != "join":
            peer = None
        elif not group.is_ring:
            peer = group.admit(member, hello.seniority)
        elif peer is None or peer.why_lost is not None:
            peer = None
        elif member.rank > group.me.rank:
            self._is_ours[worker] = False
        elif self._is_ours.setdefault(worker, False):
            conversation.say(crossed=f"{group.me.name} dials it instead")
            return False
        if peer is not None:
            peer.is_linked = True
            self._redialled[worker] = queue.SimpleQueue()
            try:
                conversation.say(proof=proof)
            finally:
                self._start(peer, hello.address, connection, ())
            return True
        conversation.say(refused=f"{group.me.name} does not count it as a member")
        raise ConnectionRefusedError(f"{member.name} is not a member of this group")
