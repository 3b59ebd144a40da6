"""Compares outcomes with the list of expected failures."""

import tomllib
from pathlib import Path

EXPECTED_FAILURES = Path(__file__).with_name("expected_failures.toml")


def load_expected(cuda):
    """Return the entries by test name: a `reason`, and whether it is `racy`."""
    groups = tomllib.loads(EXPECTED_FAILURES.read_text())["failure"]
    groups = [group for group in groups if cuda or not group.get("cuda")]
    return {name: group for group in groups for name in group["tests"]}


def find_problem(outcome, entry):
    """Say why an outcome fails the run, or return None. `entry` is None if unlisted."""
    if entry is None:
        return "failed" if outcome == "failed" else None
    if outcome == "passed" and not entry.get("racy"):
        return f"passed, so remove it from {EXPECTED_FAILURES.name}"
    return None
