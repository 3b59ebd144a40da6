"""Pairs the ranks' collectives and transfers, and decides when each reads and ends.

A call has three moments: its rank launches it, its input is read, and its result is
written. The last two come when the seed says, within the rules of the group's backend.
The manual lists the rules, each with its source.
"""

import collections
import functools
import random
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from rpctest.simulation import group_messages as messages
from rpctest.simulation.choices import HARNESS, RESULT, Freedom, Rules
from rpctest.simulation.conducting.network import Host, Network
from rpctest.simulation.conducting.reductions import reduce
from rpctest.simulation.conducting.timeline import Timeline, Timer
from rpctest.simulation.conducting.trace import Event, Topic, name_ranks, place
from rpctest.simulation.group_messages import TRANSFER, End, Flow
from rpctest.simulation.turns import Thread

_BARRIERS = messages.BARRIER, messages.MONITORED_BARRIER


@dataclass(eq=False)
class _Group:
    name: str
    rules: Rules
    members: list["_Member | None"]  # by position; None until that rank has made it
    rounds: dict[int, "_Round"] = field(default_factory=dict)
    unpaired: list["_Call"] = field(default_factory=list)  # transfers that have started

    @property
    def title(self) -> str:
        return "the default group" if self.name == "0" else f"group {self.name[:8]}"

    def rank_at(self, position: int) -> int:
        member = self.members[position]
        return position if member is None else member.host.number


@dataclass(eq=False)
class _Member:
    host: Host
    group: _Group
    position: int
    notices_loss: bool
    launched: int = 0  # collectives
    is_lost: bool = False  # it has ended, or its connections in this group have


@dataclass(eq=False)
class _Round:
    """The members' calls of one collective."""

    number: int
    calls: list["_Call | None"]
    reduced: dict[int | None, list[bytes]] = field(default_factory=dict)  # by target


@dataclass(eq=False)
class _Call:
    spec: messages.Call
    member: _Member
    batch: object | None
    thread: Thread | None  # that launched it
    launch: Event | None = None
    timer: Timer | None = None
    round: _Round | None = None
    partner: "_Call | None" = None  # of a transfer
    blocker: "_Call | None" = None  # which it is queued behind
    input: list[bytes] | None = None
    has_started: bool = False
    is_ending: bool = False  # its result is on the way
    has_succeeded: bool = False

    @property
    def title(self) -> str:
        spec, group = self.spec, self.member.group
        if spec.operation == messages.CONNECT:
            return f"the making of {group.title}"
        if self.round is not None:
            return f"{spec.operation} #{self.round.number} of {group.title}"
        word = "to" if spec.flow is Flow.SEND else "from"
        peer = "any rank" if spec.peer is None else f"rank {group.rank_at(spec.peer)}"
        return f"{spec.operation} {word} {peer}"


class Collectives:
    def __init__(
        self, timeline: Timeline, network: Network, on_step: Callable[[], None]
    ) -> None:
        self._timeline = timeline
        self._network = network
        self._on_step = on_step
        self._groups: dict[object, list[_Group]] = collections.defaultdict(list)
        self._members: dict[Host, dict[int, _Member]] = collections.defaultdict(dict)
        # Each rank's calls that have not ended, by id, in the order of their launch.
        self._open: dict[Host, dict[int, _Call]] = collections.defaultdict(dict)

    def handle(self, host: Host, thread: Thread | None, message: object) -> None:
        match message:
            case messages.Join():
                self._join(host, message)
            case messages.Launch(specs, is_batch):
                for spec in specs:
                    self._launch(host, thread, spec, message if is_batch else None)
                self._start_those_due(host)
            case messages.Input(id, pieces) if id in self._open[host]:
                self._take_input(self._open[host][id], pieces)

    def lose(self, host: Host) -> None:
        """A process has ended."""
        for call in self._open.pop(host, {}).values():
            self._timeline.cancel(call.timer)
        for member in self._members.pop(host, {}).values():
            self._lose_member(member)

    def cut(self, ranks: Collection[int]) -> None:
        """Neither backend connects again, so this breaks each group of both ranks."""
        for group in (group for made in self._groups.values() for group in made):
            ends = [m for m in group.members if m and m.host.number in ranks]
            for member in ends if len(ends) == len(ranks) else ():
                self._lose_member(member)

    # Launching and queueing

    def _join(self, host: Host, join: messages.Join) -> None:
        _, name, size = join.key
        made = self._groups[join.key]  # a name comes again if the world is made anew
        group = next((g for g in made if g.members[join.position] is None), None)
        if group is None:
            made.append(group := _Group(name, join.rules, [None] * size))
        member = _Member(host, group, join.position, join.notices_loss)
        group.members[join.position] = self._members[host][join.group] = member

    def _launch(
        self,
        host: Host,
        thread: Thread | None,
        spec: messages.Call,
        batch: object | None,
    ) -> None:
        member = self._members[host][spec.group]
        call = self._open[host][spec.id] = _Call(spec, member, batch, thread)
        if not spec.flow & TRANSFER:
            group, is_counted = member.group, spec.operation != messages.CONNECT
            member.launched += is_counted
            number = member.launched * is_counted
            new = _Round(number, [None] * len(group.members))
            call.round = group.rounds.setdefault(number, new)
            call.round.calls[member.position] = call
            if all(call.round.calls):
                del group.rounds[number]
        call.launch = self._record(call, f"starts {call.title}{place(spec.site)}")
        deadline = self._timeline.now + spec.timeout
        call.timer = self._timeline.at(deadline, lambda: self._time_out(call))
        self._fail_if_hopeless(call)
        self._on_step()

    def _start_those_due(self, host: Host) -> None:
        heads: dict[object, _Call] = {}  # the earliest open call of each queue
        for call in list(self._open[host].values()):
            if not call.has_started:
                call.blocker = self._blocker_of(call, heads)
                if call.blocker is None:
                    self._start(call)
            for queue in _queues_of(call):
                heads.setdefault(queue, call)

    def _blocker_of(self, call: _Call, heads: dict[object, _Call]) -> _Call | None:
        own, *shared = _queues_of(call)
        if call.member.group.rules is Rules.GLOO:
            return heads.get(own) if call.spec.operation in _BARRIERS else None
        if (head := heads.get(own)) and (
            not call.batch or head.batch is not call.batch
        ):
            return head
        if shared and (head := heads.get(shared[0])):
            text = "runs the collectives of all its groups in one queue"
            rank = call.member.host.number
            return (
                head
                if self._timeline.takes(Freedom.ONE_QUEUE, "", rank, text)
                else None
            )
        return None

    def _start(self, call: _Call) -> None:
        call.has_started = True
        if call.spec.flow & TRANSFER:
            self._pair(call)
        if call.spec.dtypes:
            ask = functools.partial(
                call.member.host.deliver, messages.Read(call.spec.id)
            )
            self._after_latency(call, "read", f"reads the input of {call.title}", ask)
        else:
            self._take_input(call, [])

    def _pair(self, call: _Call) -> None:
        unpaired = call.member.group.unpaired
        for other in unpaired:
            is_send = call.spec.flow is Flow.SEND
            if _are_a_pair(*((call, other) if is_send else (other, call))):
                unpaired.remove(other)
                call.partner, other.partner = other, call
                return
        unpaired.append(call)

    # Moving the data

    def _take_input(self, call: _Call, pieces: list[bytes]) -> None:
        call.input = pieces
        if call.round is None:
            self._advance_transfer(call)
        else:
            self._advance_round(call, call.round)

    def _advance_transfer(self, call: _Call) -> None:
        is_send = call.spec.flow is Flow.SEND
        send, receive = (call, call.partner) if is_send else (call.partner, call)
        if send is None or send.input is None:
            return
        if receive is not None:
            self._finish(
                receive, End(receive.spec.id, send.input, send.member.position)
            )
        if receive is not None or self._is_buffered(send):
            self._finish(send, End(send.spec.id, []))

    def _is_buffered(self, send: _Call) -> bool:
        if send.member.group.rules is Rules.GLOO:
            return False
        rank, text = send.member.host.number, "waits in each send for its receive"
        return not self._timeline.takes(Freedom.UNBUFFERED, "", rank, text)

    def _advance_round(self, latest: _Call, round: _Round) -> None:
        ready = [call for call in round.calls if call and call.input is not None]
        if len(ready) < len(round.calls):
            ready = [call for call in ready if _has_all_it_needs(call, round)]
            key, text = latest.title, f"lets {latest.title} end without the others"
            rank = latest.member.host.number
            if not (ready and self._timeline.takes(Freedom.EARLY_END, key, rank, text)):
                return
        for call in ready:
            if not call.is_ending:
                self._finish(call, self._result_of(call, round))

    def _result_of(self, call: _Call, round: _Round) -> End:
        spec, position = call.spec, call.member.position
        sources = [c for c in _sources_of(call, round) if c]
        if odd := next((c for c in sources if not _agree(c.spec, spec)), None):
            rank, other = odd.member.host.number, odd.spec.operation
            error = f"{call.title} does not match the {other} of rank {rank}"
            return End(spec.id, [], error=error)
        shares = [source.input or [] for source in sources]
        if is_split := Flow.SPLIT in spec.flow:
            count = len(shares[0]) // len(round.calls)
            shares = [s[position * count : (position + 1) * count] for s in shares]
        if spec.reduction is None or not shares:
            return End(spec.id, [piece for share in shares for piece in share])
        if len({tuple(map(len, share)) for share in shares}) > 1:
            return End(spec.id, [], error=f"the tensors of {call.title} differ in size")
        if (target := position if is_split else None) not in round.reduced:
            self._put_in_order(call, shares)
            round.reduced[target] = reduce(spec.reduction, spec.dtypes, shares)
        return End(spec.id, round.reduced[target])

    def _put_in_order(self, call: _Call, shares: list[list[bytes]]) -> None:
        """One order serves all calls that look alike, as a real backend's would."""
        is_rounded = any("float" in dtype for dtype in call.spec.dtypes)
        if len(shares) > 2 and is_rounded:
            size, group = sum(map(len, shares[0])), call.member.group
            key = f"{call.spec.operation} of {size} bytes in {group.title}"
            rank, text = call.member.host.number, f"sums each {key} in another order"
            if self._timeline.takes(Freedom.SUM_ORDER, key, rank, text):
                random.Random(f"{self._timeline.seed} {key}").shuffle(shares)

    # Ending

    def _finish(self, call: _Call, end: End) -> None:
        if call.is_ending:
            return
        call.is_ending = True
        ranks = [call.member.host.number]
        ranks += [member.host.number for member, _ in _others_in(call)]

        def arrive() -> None:
            # A member that was lost before its own end may have had a part to pass on.
            error = end.error or _why_hopeless(call)
            if error is None:
                self._end(call, end)
            elif call.member.notices_loss or end.error:
                self._end(call, End(call.spec.id, [], error=error))

        when_connected = functools.partial(self._network.when_connected, ranks, arrive)
        self._after_latency(call, RESULT, f"awaits {call.title}", when_connected)

    def _end(self, call: _Call, end: End) -> None:
        host = call.member.host
        if self._open[host].pop(call.spec.id, None) is None:
            return
        self._timeline.cancel(call.timer)
        call.is_ending, call.has_succeeded = True, end.error is None
        if call in (unpaired := call.member.group.unpaired) and end.error:
            unpaired.remove(call)
        event = self._record(
            call, f"{'fails in' if end.error else 'ends'} {call.title}"
        )
        event.start = call.launch
        if call.spec.reduction:  # other data may have uninitialised padding
            event.checksum = zlib.crc32(b"".join(end.pieces))
        host.deliver(end)
        self._on_step()
        if end.error:
            self._lose_member(call.member)
        self._start_those_due(host)

    def _time_out(self, call: _Call) -> None:
        error = _timeout_text(call)
        self._end(call, End(call.spec.id, [], error=error, is_timeout=True))

    def _lose_member(self, lost: _Member) -> None:
        if lost.is_lost:
            return
        lost.is_lost = True
        for member in filter(None, lost.group.members):
            for call in list(self._open.get(member.host, {}).values()):
                if call.member is member:
                    self._fail_if_hopeless(call)

    def _fail_if_hopeless(self, call: _Call) -> None:
        if call.member.notices_loss and (error := _why_hopeless(call)):
            self._finish(call, End(call.spec.id, [], error=error))

    def _after_latency(
        self, call: _Call, kind: str, text: str, action: Callable[[], object]
    ) -> None:
        seconds, delay = self._timeline.latency(HARNESS, call.member.host.number, kind)
        if delay:
            self._record(call, text).choice = delay
        self._timeline.at(self._timeline.now + seconds, action)

    def _record(self, call: _Call, text: str) -> Event:
        rank = call.member.host.number
        event = Event(self._timeline.now, rank, Topic.CODE, text, thread=call.thread)
        self._timeline.events.append(event)
        return event


def _queues_of(call: _Call) -> list[object]:
    """Return the call's own queue, then any that it may share with other groups."""
    group, is_nccl = call.member.group, call.member.group.rules is Rules.NCCL
    if call.round is not None:
        return [group, Rules.NCCL] if is_nccl else [group]
    return [group if is_nccl and call.batch else (group, call.spec.peer)]


def _are_a_pair(send: _Call, receive: _Call) -> bool:
    return (
        (send.spec.flow, receive.spec.flow) == (Flow.SEND, Flow.RECEIVE)
        and send.spec.peer == receive.member.position
        and receive.spec.peer in (None, send.member.position)
        and (send.spec.tag == receive.spec.tag or send.member.group.rules is Rules.NCCL)
    )


def _agree(one: messages.Call, other: messages.Call) -> bool:
    return (one.flow, one.peer, one.reduction) == (
        other.flow,
        other.peer,
        other.reduction,
    )


def _sources_of(call: _Call, round: _Round) -> list[_Call | None]:
    flow, root = call.spec.flow, call.spec.peer or 0
    if Flow.TO_ROOT in flow and call.member.position != root:
        return []
    return [round.calls[root]] if Flow.FROM_ROOT in flow else round.calls


def _has_all_it_needs(call: _Call, round: _Round) -> bool:
    return all(c is not None and c.input is not None for c in _sources_of(call, round))


def _others_in(call: _Call) -> Iterator[tuple[_Member, _Call | None]]:
    """Yield the other members that a call involves, each with its own call if known."""
    members = call.member.group.members
    if call.round is not None:
        pairs = list(zip(members, call.round.calls, strict=True))
    elif call.partner is not None:
        pairs = [(call.partner.member, call.partner)]
    else:
        pairs = [] if call.spec.peer is None else [(members[call.spec.peer], None)]
    return ((m, theirs) for m, theirs in pairs if m and m is not call.member)


def _why_hopeless(call: _Call) -> str | None:
    if call.member.is_lost:
        return f"Connection closed: an earlier failure has broken {call.title}"
    for member, theirs in _others_in(call):
        if member.is_lost and not (theirs and theirs.has_succeeded):
            rank = member.host.number
            return f"Connection closed by peer: rank {rank} left {call.title}"
    return None


def _timeout_text(call: _Call) -> str:
    group, milliseconds = call.member.group, round(call.spec.timeout * 1000)
    calls = call.round.calls if call.round else []
    absent = [group.rank_at(n) for n, other in enumerate(calls) if other is None]
    if call.spec.operation == messages.MONITORED_BARRIER and not call.member.position:
        if not (absent and milliseconds):
            return f"Rank 0 timed out in monitoredBarrier after {milliseconds} ms"
        who = f"Rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
        return f"{who} failed to pass monitoredBarrier in {milliseconds} ms"
    queued = next((c for c in (call, *calls) if c and not c.has_started), None)
    if queued and queued.blocker:
        rank = queued.member.host.number
        why = f"on rank {rank} it is queued behind {queued.blocker.title}"
    elif absent:
        why = f"{name_ranks(absent)} never called it"
    elif call.round is None and call.partner is None:
        why = "its other end has not started"
    else:
        why = "a rank in it does not answer"
    return f"Timed out waiting {milliseconds}ms for {call.title}: {why}"
