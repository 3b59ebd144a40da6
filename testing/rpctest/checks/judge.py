"""Takes the events of one run's ranks, and gives the findings of every check."""

from collections import defaultdict
from collections.abc import Callable, Collection

from rpctest.checks import Check, events
from rpctest.checks.agreement import Agreement
from rpctest.checks.order import Order
from rpctest.collectives import calls, tables
from rpctest.collectives.ledger import Ledger
from rpctest.usercode import Stack, closest, format_stacks

# One cause often shows in many places.
_MOST_OF_A_KIND = 3


class Judge:
    """The one place where a run is found wrong, whoever started its ranks.

    It does no I/O, and belongs to one thread. A rank's events must come in the order
    in which it told them; those of different ranks may come in any.

    `patience` is the timeout up to which a call may be meant to time out.
    """

    def __init__(
        self,
        world_size: int,
        checks: Collection[Check],
        patience: float,
        clock: Callable[[], float],
    ) -> None:
        self.ledger = Ledger(world_size, patience, clock)
        self._world_size = world_size
        self._checks = checks
        self._clock = clock
        self.muted: Collection[Check] = ()  # these run, but give no findings
        self._findings: list[tuple[Check | None, str]] = []
        self._told: dict[events.Finding, list[int]] = defaultdict(list)
        self._order = Order() if Check.FILES in checks else None
        self._agreements: dict[int, Agreement] = defaultdict(Agreement)
        self._may_differ = False
        self._joins: dict[int, list[calls.Joined]] = defaultdict(list)
        self._unwaited: dict[tuple[int, int], calls.Call] = {}
        self._rules: dict[tuple[int, int], events.FaultRule] = {}
        self._lost: set[int] = set()

    @property
    def has_findings(self) -> bool:
        is_any = self._findings or self._told or self.ledger.mismatch
        return bool(is_any and self.findings)

    @property
    def findings(self) -> list[str]:
        mismatch = self.ledger.mismatch
        found: list[tuple[Check | None, str]] = []
        if mismatch:
            found.append((Check.COLLECTIVES, tables.describe_mismatch(mismatch)))
        for (check, text, stack), ranks in list(self._told.items())[:_MOST_OF_A_KIND]:
            stacks = format_stacks(dict.fromkeys(ranks, stack))
            found.append((check, f"rank {min(ranks)} {text}\n{stacks}".rstrip()))
        return [
            text for check, text in found + self._findings if check not in self.muted
        ]

    def take_findings(self) -> list[str]:
        """Return the findings, and forget them, for ranks that outlive a test."""
        found, self._findings = self.findings, []
        self._told.clear()
        self.ledger.mismatch = None
        return found

    def add(self, rank: int, timed: events.Timed) -> None:
        time, event = timed
        match event:
            case events.Finding():
                self._told[event].append(rank)
            case events.Untraceable():
                self._order = None
            case events.ReplicasMayDiffer():
                self._may_differ = True
            case events.FaultRule():
                self._rules[rank, event.id] = event
            case events.Checksums():
                joins = self._joins[rank]
                if joins and joins[-1].world_size == self._world_size:
                    self._agreements[len(joins)].add(joins[-1].rank, event)
            case calls.Joined():
                self._joins[rank].append(event)
                if event.world_size != self._world_size:  # see `Ledger`
                    self._order = None
            case calls.Call(is_deferred=True):
                self._unwaited[rank, event.id] = event
            case calls.Waited(call) | calls.Refused(call):
                self._unwaited.pop((rank, call), None)
        if isinstance(event, calls.Event) and Check.COLLECTIVES in self._checks:
            self.ledger.add(rank, event)
        if self._order and not isinstance(event, events.Checksums | calls.Launched):
            self._order.add(rank, time, event)

    def note(self, rank: int, event: events.Released | events.Acquired) -> None:
        """Count a signal that the harness itself passes between ranks."""
        self.add(rank, events.Timed(self._clock(), event))

    def lose(self, rank: int) -> None:
        """Expect nothing more of a rank that has died, or left early."""
        self._lost.add(rank)
        self.ledger.lose(rank)

    def review(self) -> None:
        """Find what is already certain, while the ranks may still go on."""
        self._review(is_over=False)

    def conclude(self) -> None:
        """Find the rest, once no rank will do any more."""
        if groups := self.ledger.left_unmatched():
            self._keep(Check.COLLECTIVES, [tables.describe_left_unmatched(groups)])
        elif not (self._lost or self.ledger.saw_errors):
            self._keep(Check.BUFFERS, self._never_waited())
        self._review(is_over=True)
        self._keep(None, self._idle_rules())

    def _review(self, is_over: bool) -> None:
        # A collective that failed has left its tensors in any state.
        if not (self._may_differ or self.ledger.saw_errors):
            for agreement in self._agreements.values():
                mistakes = agreement.take_mistakes(is_over and not self._lost)
                self._keep(Check.REPLICAS, mistakes)
        if self._order:
            self._keep(Check.FILES, self._order.take_races(self._lost))

    def _keep(self, check: Check | None, texts: list[str]) -> None:
        self._findings += [(check, text) for text in texts[:_MOST_OF_A_KIND]]

    def _never_waited(self) -> list[str]:
        places: dict[tuple[str, str], dict[int, Stack]] = defaultdict(dict)
        for (rank, _), call in self._unwaited.items():
            places[call.signature.operation, closest(call.stack)][rank] = call.stack
        return [
            f"nobody waited for the asynchronous {operation} at {line}\n\n"
            "Until wait() has returned, the call may be unfinished.\n"
            + format_stacks(stacks)
            for (operation, line), stacks in places.items()
        ]

    def _idle_rules(self) -> list[str]:
        """Every rank may set a rule that is meant for the one that sends."""
        rules = self._rules.values()
        struck = {rule.stack for rule in rules if rule.hits != 0}
        return list(
            {
                rule.stack: f"the fault {rule.description} at {closest(rule.stack)} "
                "never struck, so the test has not met it\n\n"
                "If the rule need not strike, pass optional=True."
                for rule in rules
                if rule.stack not in struck
            }.values()
        )
