"""Turns what happened in the ranks into one outcome that explains itself."""

import signal
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pytest

from rpctest.messages import Problem, Snapshot, Verdict

# These decide a test only if no other rank goes on to fail.
SOFT_VERDICTS = (Verdict.SKIPPED, Verdict.XFAILED)


class Finding(NamedTuple):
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
    """What the ranks' collectives add to the report."""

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
    findings: Sequence[Finding],
    hang: Hang | None,
    collectives: Collectives,
    footer: str,
) -> BaseException | None:
    """Return the exception that tells pytest the outcome, or None for a pass."""
    causes, consequences = _separate(findings, bool(collectives.mistake), bool(hang))
    verdicts = {finding.problem.verdict: finding.problem for finding in causes[::-1]}
    failures = list(filter(_is_failure, causes))
    if hang or failures or collectives.mistake:
        parts = [collectives.mistake]
        parts += [format_hang(hang, collectives.unmatched)] if hang else []
        parts += map(_format_failure, _merge(failures))
        if not hang and not collectives.mistake and failures[0].in_a_collective:
            parts.append(collectives.unmatched)
        parts += [_format_consequences(consequences), footer]
        return pytest.fail.Exception("\n\n".join(filter(None, parts)), pytrace=False)
    if Verdict.XFAILED in verdicts:
        return pytest.xfail.Exception(verdicts[Verdict.XFAILED].summary)
    if Verdict.SKIPPED in verdicts:
        return skip(verdicts[Verdict.SKIPPED].summary)
    if findings:
        return pytest.fail.Exception(_format_consequences(findings), pytrace=False)
    return None


def skip(reason: str) -> BaseException:
    """Return a skip that pytest locates at the test, not in the harness."""
    return pytest.skip.Exception(reason, _use_item_location=True)


def _is_failure(finding: Finding) -> bool:
    return finding.problem.verdict in (Verdict.FAILED, Verdict.CRASHED)


def _separate(
    findings: Sequence[Finding], mistaken: bool, hung: bool
) -> tuple[list[Finding], list[Finding]]:
    """Split the findings into causes, and what merely follows from those."""
    early = [finding for finding in findings if not finding.after_the_end]
    # Peers can notice a crash before the driver does, so their order says nothing.
    crashed = any(finding.problem.verdict is Verdict.CRASHED for finding in early)
    failed_alone = any(_is_failure(f) and not f.in_a_collective for f in early)
    skipped = any(finding.problem.verdict in SOFT_VERDICTS for finding in early)
    only_skipped = skipped and not (mistaken or hung or any(map(_is_failure, early)))

    def follows(finding: Finding) -> bool:
        problem = finding.problem
        if problem.verdict is Verdict.ABORTED:
            return True
        if finding.after_the_end:
            return problem.may_follow_a_crash or not only_skipped
        if mistaken and problem.verdict is Verdict.CRASHED:
            return True
        return problem.may_follow_a_crash and (
            crashed
            or mistaken
            or (finding.in_a_collective and (failed_alone or skipped))
        )

    return [f for f in findings if not follows(f)], list(filter(follows, findings))


def _merge(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in findings:
        problem = finding.problem
        key = problem.phase, problem.summary, problem.location
        groups.setdefault(key, []).append(finding)
    return list(groups.values())


def _name(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _headline(group: list[Finding]) -> str:
    problem = group[0].problem
    verb = {Verdict.CRASHED: "crashed", Verdict.ABORTED: "stopped"}.get(
        problem.verdict, problem.verdict.name.lower()
    )
    phase = "" if problem.phase == "call" else f" in {problem.phase}"
    first_line = problem.summary.strip().partition("\n")[0]
    return f"{_name(finding.rank for finding in group)} {verb}{phase}: {first_line}"


def _format_failure(group: list[Finding]) -> str:
    return f"{_headline(group)}\n\n{group[0].problem.detail}".rstrip()


def _format_consequences(findings: Sequence[Finding]) -> str:
    lines = [f"  {_headline(group)}" for group in _merge(findings)]
    return "\n".join(["As a result:", *lines]) if lines else ""


def format_hang(hang: Hang, unmatched: str) -> str:
    what = "the test" if hang.phase == "call" else f"the test's {hang.phase}"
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
        lines += ["", f"Stacks of {_name(ranks)}:", stacks]
    return "\n".join(lines)
