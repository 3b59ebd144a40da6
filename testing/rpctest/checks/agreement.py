"""Compares the checksums of tensors that are declared equal across ranks.

A difference at one step is not yet a mistake: local SGD lets replicas drift and then
averages them, and `DistributedDataParallel.join` lets some ranks fall behind. So a set
of replicas is wrong only if it ends apart, and has never come back together. The steps
serve to tell that, and to say when the drift began.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from rpctest.checks.events import Checksums, Replicas
from rpctest.usercode import Stack, closest, format_stacks, name_ranks

_MOST_NAMES = 4


class _Difference(NamedTuple):
    steps: int  # that the optimizer had taken
    sums: dict[int, int]  # by rank
    is_at_the_end: bool = False


@dataclass
class _Set:
    """What is known of one set of replicas."""

    stacks: dict[int, Stack] = field(default_factory=dict)
    incomplete: dict[tuple[str, int], dict[int, int]] = field(default_factory=dict)
    first_differences: dict[str, _Difference] = field(default_factory=dict)
    has_come_back: bool = False
    lasts: dict[int, Checksums] = field(default_factory=dict)


class Agreement:
    """The replicas of one default process group. Ranks are that group's."""

    def __init__(self) -> None:
        self._sets: dict[tuple[Replicas, int], _Set] = defaultdict(_Set)
        self._counts: dict[Replicas, Counter[int]] = defaultdict(Counter)

    def add(self, rank: int, event: Checksums) -> None:
        replicas, key = event.replicas, (event.replicas, event.number)
        known, counts = self._sets[key], self._counts[replicas]
        counts[rank] = max(counts[rank], event.number + 1)
        known.stacks[rank] = event.stack
        if event.is_last:
            known.lasts[rank] = event
            if _has_ended(replicas, known) and not _mistake(replicas, known):
                del self._sets[key]
            return
        for name, (steps, checksum) in event.sums.items():
            sums = known.incomplete.setdefault((name, steps), {})
            sums[rank] = checksum
            if len(sums) == len(replicas.members):
                del known.incomplete[name, steps]
                if len(set(sums.values())) > 1:
                    known.first_differences.setdefault(name, _Difference(steps, sums))
                elif name in known.first_differences:
                    known.has_come_back = True

    def take_mistakes(self, is_over: bool) -> list[str]:
        """Describe the sets that have ended apart. With `is_over`, all have ended."""
        mistakes = []
        for (replicas, number), known in list(self._sets.items()):
            if not (is_over or _has_ended(replicas, known)):
                continue
            del self._sets[replicas, number]
            counts = {rank: self._counts[replicas][rank] for rank in replicas.members}
            # Otherwise the same number may mean other tensors on another rank.
            if len(set(counts.values())) == 1:
                mistakes.append(_mistake(replicas, known))
            elif replicas.is_explicit and number >= min(counts.values()):
                absent = (rank for rank, count in counts.items() if count <= number)
                where = closest(next(iter(known.stacks.values())))
                mistakes.append(
                    f"the replicas that are declared at {where} cannot be compared: "
                    f"{name_ranks(absent)} did not declare them"
                )
        return list(filter(None, mistakes))


def _has_ended(replicas: Replicas, known: _Set) -> bool:
    return len(known.lasts) == len(replicas.members)


def _mistake(replicas: Replicas, known: _Set) -> str:
    if known.has_come_back:
        return ""
    differences = known.first_differences
    lasts = known.lasts.values()
    is_same_moment = len({last.version for last in lasts}) == 1 or not any(
        last.is_untimely for last in lasts
    )
    if _has_ended(replicas, known) and is_same_moment and not _went_alone(lasts):
        names = [list(last.sums) for last in lasts]
        common = set(names[0]).intersection(*names)
        if replicas.is_explicit and (odd := set().union(*names) - common):
            return (
                f"the replicas that are declared at {closest(next(iter(lasts)).stack)} "
                f"cannot be compared: only some ranks have {min(odd)!r}"
            )
        differences = {}
        for name in filter(common.__contains__, names[0]):
            sums = {rank: last.sums[name][1] for rank, last in known.lasts.items()}
            if len(set(sums.values())) > 1:
                steps = max(last.sums[name][0] for last in lasts)
                at_the_end = _Difference(steps, sums, is_at_the_end=True)
                differences[name] = known.first_differences.get(name, at_the_end)
    return _describe(replicas, differences, known.stacks) if differences else ""


def _went_alone(lasts: Collection[Checksums]) -> bool:
    """Say whether, after training, a rank loaded or cast the model for its own use."""
    steps = {max((n for n, _ in last.sums.values()), default=0) for last in lasts}
    has_trained = len(steps) == 1 and steps != {0}
    return has_trained and len({last.changes for last in lasts}) > 1


def _describe(
    replicas: Replicas, differences: dict[str, _Difference], stacks: dict[int, Stack]
) -> str:
    name, first = min(differences.items(), key=lambda item: item[1].steps)
    if first.is_at_the_end:
        when = f" at the end, after optimizer step {first.steps}" * bool(first.steps)
    elif first.steps:
        when = f" since optimizer step {first.steps}"
    else:
        when = " since before the first optimizer step"
    ranks_by_sum: dict[int, list[int]] = {}
    for rank, checksum in sorted(first.sums.items()):
        ranks_by_sum.setdefault(checksum, []).append(rank)
    lines = [f"the replicas of {name} differ{when}", ""]
    for checksum, ranks in ranks_by_sum.items():
        lines.append(f"  {name_ranks(ranks)}  checksum {checksum:08x}")
    lines += ["", f"{replicas.declaration} declares them equal."]
    if others := [other for other in differences if other != name]:
        more = len(others) - _MOST_NAMES
        listed = ", ".join(others[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
        lines[-1] += f" These differ too: {listed}."
    return "\n".join([*lines, format_stacks(stacks, " when the check met them")])
