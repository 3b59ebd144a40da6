"""Turns what happened in the ranks into one outcome that explains itself."""

import signal
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pytest

from rpctest.messages import Problem, Snapshot, Verdict
from rpctest.usercode import name_ranks

# These decide a test only if no other rank goes on to fail.
SOFT_VERDICTS = (Verdict.SKIPPED, Verdict.XFAILED)
_STOPPED_LATE = (Verdict.ABORTED, "teardown")


class RankProblem(NamedTuple):
    """A rank's problem, with what tells a cause from a consequence."""

    rank: int
    problem: Problem
    after_the_end: bool  # the harness had begun to end the test
    in_a_collective: bool = False  # the rank has seen an error from one


class Hang(NamedTuple):
    phase: str
    ending: str  # as in "it timed out after 60 s"
    states: dict[int, list[str]]
    snapshots: dict[int, Snapshot]
    is_deadlock: bool = False


class Collectives(NamedTuple):
    """What the checks add to the report."""

    mistake: str = ""  # which fails the test, and explains any crash
    unmatched: str = ""  # which may explain a hang, or an error from a collective


def crash_problem(exit_code: int, phase: str, stack: str) -> Problem:
    if exit_code >= 0:
        summary = f"exited with code {exit_code} before the test ended"
    else:
        names = {known.value: known.name for known in signal.Signals}
        name = names.get(-exit_code, f"signal {-exit_code}")
        summary = f"killed by {name} ({signal.strsignal(-exit_code)})"
    # Below the test's own frames there are only pytest's.
    lines = stack.splitlines()
    end = next((i for i, line in enumerate(lines) if "/_pytest/" in line), len(lines))
    return Problem(Verdict.CRASHED, phase, summary, "\n".join(lines[:end]))


def outcome(
    problems: Sequence[RankProblem],
    hang: Hang | None,
    collectives: Collectives,
    footer: str,
) -> BaseException | None:
    """Return the exception that tells pytest the outcome, or None for a pass."""
    causes, consequences = _separate(problems, bool(collectives.mistake), bool(hang))
    verdicts = {found.problem.verdict: found.problem for found in causes[::-1]}
    failures = list(filter(_is_failure, causes))
    if hang or failures or collectives.mistake:
        parts = [collectives.mistake]
        parts += [format_hang(hang, collectives.unmatched)] if hang else []
        parts += map(_format_failure, _merge(failures))
        if not hang and not collectives.mistake and failures[0].in_a_collective:
            parts.append(collectives.unmatched)
        if collectives.mistake:  # one that only the end shows has cut nothing short
            consequences = [c for c in consequences if c.problem[:2] != _STOPPED_LATE]
        parts += [_format_consequences(consequences), footer]
        return pytest.fail.Exception("\n\n".join(filter(None, parts)), pytrace=False)
    if Verdict.XFAILED in verdicts:
        return pytest.xfail.Exception(verdicts[Verdict.XFAILED].summary)
    if Verdict.SKIPPED in verdicts:
        return skip(verdicts[Verdict.SKIPPED].summary)
    if problems:
        return pytest.fail.Exception(_format_consequences(problems), pytrace=False)
    return None


def skip(reason: str) -> BaseException:
    """Return a skip that pytest locates at the test, not in the harness."""
    return pytest.skip.Exception(reason, _use_item_location=True)


def _is_failure(found: RankProblem) -> bool:
    return found.problem.verdict in (Verdict.FAILED, Verdict.CRASHED)


def _separate(
    problems: Sequence[RankProblem], mistaken: bool, hung: bool
) -> tuple[list[RankProblem], list[RankProblem]]:
    """Split the problems into causes, and what merely follows from those."""
    early = [found for found in problems if not found.after_the_end]
    # Peers can notice a crash before the driver does, so their order says nothing.
    crashed = any(found.problem.verdict is Verdict.CRASHED for found in early)
    failed_alone = any(_is_failure(f) and not f.in_a_collective for f in early)
    skipped = any(found.problem.verdict in SOFT_VERDICTS for found in early)
    only_skipped = skipped and not (mistaken or hung or any(map(_is_failure, early)))

    def follows(found: RankProblem) -> bool:
        problem = found.problem
        if problem.verdict is Verdict.ABORTED:
            return True
        if found.after_the_end:
            return problem.may_follow_a_crash or not only_skipped
        if mistaken and problem.verdict is Verdict.CRASHED:
            return True
        return problem.may_follow_a_crash and (
            crashed or mistaken or (found.in_a_collective and (failed_alone or skipped))
        )

    return [f for f in problems if not follows(f)], list(filter(follows, problems))


def _merge(problems: Iterable[RankProblem]) -> list[list[RankProblem]]:
    groups: dict[tuple[str, ...], list[RankProblem]] = {}
    for found in problems:
        problem = found.problem
        key = problem.phase, problem.summary, problem.location
        groups.setdefault(key, []).append(found)
    return list(groups.values())


def _headline(group: list[RankProblem]) -> str:
    problem = group[0].problem
    verb = {Verdict.CRASHED: "crashed", Verdict.ABORTED: "stopped"}.get(
        problem.verdict, problem.verdict.name.lower()
    )
    phase = "" if problem.phase == "call" else f" in {problem.phase}"
    first_line = problem.summary.strip().partition("\n")[0]
    return f"{name_ranks(found.rank for found in group)} {verb}{phase}: {first_line}"


def _format_failure(group: list[RankProblem]) -> str:
    return f"{_headline(group)}\n\n{group[0].problem.detail}".rstrip()


def _format_consequences(problems: Sequence[RankProblem]) -> str:
    lines = [f"  {_headline(group)}" for group in _merge(problems)]
    return "\n".join(["As a result:", *lines]) if lines else ""


def format_hang(hang: Hang, unmatched: str) -> str:
    wholes = {"call": "the test", "run": "the run"}
    what = wholes.get(hang.phase, f"the test's {hang.phase}")
    lines = [
        f"{what} {'deadlocked' if hang.is_deadlock else 'hung'}: {hang.ending}",
        "",
    ]
    lines += [unmatched, ""] if unmatched else []
    ranks_by_stacks: dict[str, list[int]] = {}
    for rank, states in hang.states.items():
        calls, stacks = hang.snapshots.get(rank, Snapshot([], ""))
        lines += [f"rank {rank} {state}" for state in states + calls or ["is running"]]
        if stacks:
            ranks_by_stacks.setdefault(stacks, []).append(rank)
    for stacks, ranks in ranks_by_stacks.items():
        lines += ["", f"Stacks of {name_ranks(ranks)}:", stacks]
    return "\n".join(lines)
