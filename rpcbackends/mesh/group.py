"""The live members of the group, and the connections that make them so."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rpcbackends.errors import AuthenticationError
from rpcbackends.mesh.conversation import Conversation
from rpcbackends.mesh.lost_peer import LostPeer
from rpcbackends.mesh.peer import Deliver, Myself, Peer, RemotePeer
from rpcbackends.options import RpcBackendOptions
from rpcbackends.protocol import handshake
from rpcbackends.protocol.handshake import Hello, Purpose
from rpcbackends.protocol.members import Member
from rpcbackends.scheduling.timers import Timers
from rpcbackends.transports import Connection, Endpoint, Transport

logger = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 60.0
_MOST_HANDSHAKES = 2048
_REDIAL_SECONDS = 5.0
_REDIAL_PAUSE = 0.05
_LAST_WORDS_SECONDS = 2.0


class Group:
    def __init__(
        self,
        me: Member,
        transport: Transport,
        options: RpcBackendOptions,
        timers: Timers,
        deliver: Deliver,
    ) -> None:
        self.me = me
        self.timers = timers
        self.deliver = deliver
        self.address = ""
        self.myself = Myself(me, deliver)
        self.by_id: dict[int, Peer] = {me.incarnation: self.myself}
        self.by_name: dict[str, Peer] = {me.name: self.myself}
        self.by_rank: dict[int, Peer] = {me.rank: self.myself}
        # The lost stay in the tables above, to explain errors, but not in this one.
        self.live: dict[int, RemotePeer] = {}
        self.changed = threading.Condition()
        self.leaving = False
        self.on_join: Callable[[RemotePeer], None] = lambda peer: None
        self.on_loss: Callable[[RemotePeer], None] = lambda peer: None
        self.status: Callable[[], Any] = lambda: None
        self._transport = transport
        self._options = options
        self._secret = b""
        self._expected: frozenset[Member] | None = None
        self._remote: list[RemotePeer] = []
        # A peer that dialled us also redials. Its new connection is left here.
        self._redialled: dict[int, queue.SimpleQueue[Connection]] = {}
        self._handshakes: dict[Connection, Member | None] = {}  # with whom we dialled

    def listen(
        self, endpoint: Endpoint, secret: bytes, expected: frozenset[Member] | None
    ) -> str:
        """Start to accept the `expected` members, or any if that is None."""
        self._secret, self._expected = secret, expected
        self.address = self._transport.listen(endpoint, self._accept)
        return self.address

    def connect(self, member: Member, address: str, timeout: float) -> None:
        conversation = self.dial(member, address, "join", timeout)
        peer = self._admit(member, address)
        if peer is None:
            conversation.connection.close()
        else:
            peer.start(self._wrap(conversation.connection, peer), conversation.unread)

    def dial(
        self, member: Member, address: str, purpose: Purpose, timeout: float
    ) -> Conversation:
        connection = self._transport.connect(address, timeout)
        with self._handshaking(connection, timeout, member):
            conversation = Conversation(connection)
            hello = Hello(purpose, self.me, self.address, member.incarnation)
            handshake.introduce(conversation, hello, self._secret)
        return conversation

    def restore(self, peer: RemotePeer) -> Connection:
        """Try, for the grace period, to connect to a peer again."""
        grace = self._options.reconnect_grace
        deadline = time.monotonic() + grace
        offered = self._redialled.get(peer.member.incarnation)
        while peer.why_lost is None and not self.leaving:
            if offered is not None and not offered.empty():
                return self._wrap(offered.get(), peer)
            if (remaining := deadline - time.monotonic()) <= 0:
                raise ConnectionError(f"it broke and was not restored in {grace:g} s")
            try:
                # The side that waits dials too, only to learn at once of a death.
                purpose: Purpose = "resume" if offered is None else "check"
                timeout = min(remaining, _REDIAL_SECONDS)
                dialled = self.dial(peer.member, peer.address, purpose, timeout)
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

    def forget(self, peer: RemotePeer) -> None:
        with self.changed:
            del self.live[peer.member.incarnation]
            offered = self._redialled.pop(peer.member.incarnation, None)
        while offered is not None and not offered.empty():
            offered.get().close()
        self.on_loss(peer)
        member = peer.member
        with self.changed:
            self.by_id[member.incarnation] = lost = LostPeer(peer)
            if self.by_name[member.name] is peer:
                self.by_name[member.name] = lost
            if self.by_rank[member.rank] is peer:
                self.by_rank[member.rank] = lost
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self.leaving = True
            self.changed.notify_all()
        for connection in list(self._handshakes):
            connection.close()
        for peer in self._remote:
            peer.end("this worker shut down")
        for peer in self._remote:
            peer.join(_REDIAL_SECONDS)
        self.myself.credits.close()
        self._transport.close()

    def disown(self) -> None:
        self._transport.disown()

    def _wrap(self, connection: Connection, peer: RemotePeer) -> Connection:
        peer.connection_label = connection.label or type(connection).__name__
        wrap = self._options.wrap_connection
        return connection if wrap is None else wrap(connection, peer.member.name)

    def _admit(self, member: Member, address: str) -> RemotePeer | None:
        peer = RemotePeer(member, address, self, self._options.silence_timeout)
        with self.changed:
            if self.leaving or member.incarnation in self.by_id:
                return None
            # A joiner has made sure that whoever had its name or rank is gone.
            replaced = {self.by_name.get(member.name), self.by_rank.get(member.rank)}
            if self.myself in replaced:
                return None
            self.by_id[member.incarnation] = self.live[member.incarnation] = peer
            self.by_name[member.name] = self.by_rank[member.rank] = peer
            self._remote = [*filter(RemotePeer.is_running, self._remote), peer]
            self.changed.notify_all()
        for earlier in replaced:
            if isinstance(earlier, RemotePeer):
                self._retire(earlier)
        self.on_join(peer)
        return peer

    def _retire(self, earlier: RemotePeer) -> None:
        """End a peer, and see its loss reported before its successor's arrival."""
        earlier.end("a new worker has taken its place")
        for connection, dialled in list(self._handshakes.items()):
            if dialled == earlier.member:
                connection.close()
        earlier.join(_REDIAL_SECONDS)

    @contextlib.contextmanager
    def _handshaking(
        self, connection: Connection, timeout: float, dialled: Member | None = None
    ) -> Iterator[None]:
        """Close the connection if the block fails, takes too long or outlasts us."""
        self._handshakes[connection] = dialled
        timer = self.timers.call_later(timeout, connection.close)
        try:
            if self.leaving:
                raise ConnectionError("this worker is shutting down")
            yield
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError) and timer.callback is None:
                raise TimeoutError(f"no handshake within {timeout:.3g} s") from None
            raise
        finally:
            timer.cancel()
            del self._handshakes[connection]

    def _accept(self, connection: Connection) -> None:
        if len(self._handshakes) >= _MOST_HANDSHAKES:
            logger.warning("refused a connection: too many have yet to identify")
            connection.close()
            return
        threading.Thread(
            target=self._greet,
            args=(connection,),
            name="rpcbackends-handshake",
            daemon=True,
        ).start()

    def _greet(self, connection: Connection) -> None:
        conversation = Conversation(connection)
        try:
            with self._handshaking(connection, HANDSHAKE_SECONDS):
                try:
                    hello, proof = handshake.interview(
                        conversation, self.me, self._secret
                    )
                    if self._answer(conversation, hello, proof):
                        return
                except (OSError, AuthenticationError) as error:
                    if not self.leaving:
                        logger.warning("refused a connection: %s", error)
            with self._handshaking(connection, _LAST_WORDS_SECONDS):
                conversation.wait_for_hang_up()
        except OSError as error:
            logger.debug("a handshake ended: %s", error)
        connection.close()

    def _answer(self, conversation: Conversation, hello: Hello, proof: bytes) -> bool:
        """Give the verdict, and say whether the connection is now a peer's."""
        member, connection = hello.member, conversation.connection
        peer = self.live.get(member.incarnation)
        if hello.purpose == "status":
            conversation.say(proof=proof)
            conversation.say(status=self.status())
            conversation.wait_for_hang_up()  # a long answer may take a while
            return False
        if hello.purpose == "check" and (peer or member.incarnation not in self.by_id):
            conversation.say(proof=proof)
            return False
        offered = self._redialled.get(member.incarnation)
        if hello.purpose == "resume" and peer is not None and offered is not None:
            conversation.say(proof=proof)
            peer.break_connection()
            offered.put(connection)
            return True
        welcome = self._expected is None or member in self._expected
        may_join = hello.purpose == "join" and welcome
        if may_join and (peer := self._admit(member, hello.address)) is not None:
            self._redialled[member.incarnation] = queue.SimpleQueue()
            try:
                conversation.say(proof=proof)
            finally:
                peer.start(self._wrap(connection, peer), ())
            return True
        conversation.say(refused=f"{self.me.name} does not count it as a member")
        raise ConnectionRefusedError(f"{member.name} is not a member of this group")
