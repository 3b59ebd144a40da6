import sys
import textwrap

import pytest

from tests.kit.reports import FEW_PLUGINS, PREAMBLE


@pytest.fixture
def write_tests(pytester, monkeypatch):
    """Write a test module. Its `plain` tests need no torch, so they start quickly."""
    monkeypatch.setenv("COLUMNS", "200")
    for name, value in FEW_PLUGINS.items():
        monkeypatch.setenv(name, value)

    def write(source):
        return pytester.makepyfile(test_it=PREAMBLE + textwrap.dedent(source))

    return write


@pytest.fixture
def run_tests(pytester, write_tests):
    """Run a test module as a user would."""

    def run(source, *arguments, **options):
        write_tests(source)
        command = [sys.executable, "-m", "pytest", "--basetemp=temp", *arguments]
        return pytester.run(*command, timeout=300, **options)

    return run
