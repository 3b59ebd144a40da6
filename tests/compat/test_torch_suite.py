"""The runner's rules. `make test` runs the suite itself."""

import pytest

from tests.compat.test_run import GUIDE
from tests.compat.torch_suite.verdicts import find_problem, load_expected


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


def test_the_guide_lists_each_expected_failure_with_its_reason():
    rows = GUIDE.read_text().splitlines()
    for name, entry in load_expected(cuda=True).items():
        assert any(f"`{name}`" in row and entry["reason"] in row for row in rows), name
