"""The runner's rules. `make test` runs the suite itself."""

import re

import pytest

from tests.compat.torch_suite.verdicts import find_problem, load_expected
from tests.docs.pages import ROOT


@pytest.mark.parametrize(
    ("outcome", "entry", "is_problem"),
    [
        ("passed", None, False),
        ("failed", None, True),
        ("failed", {}, False),
        ("passed", {}, True),
        ("passed", {"racy": True}, False),
    ],
)
def test_verdict(outcome, entry, is_problem):
    assert (find_problem(outcome, entry) is not None) == is_problem


def test_the_guides_totals_agree_with_the_expected_failures():
    guide = (ROOT / "docs/migrating.md").read_text()
    total, passed = re.search(r"Of the (\d+)\s[^,]+, (\d+) pass", guide).groups()
    assert int(total) - int(passed) == len(load_expected(cuda=False))
