import sys
import textwrap

import pytest

PREAMBLE = """\
import os, signal, subprocess, sys, threading, time, warnings
import pytest
from rpctest import ExecMode, RpcAgentTestFixture, current_cluster, dist_init

plain = dist_init(world_size=3, setup_rpc=False)
"""


@pytest.fixture
def write_tests(pytester, monkeypatch):
    """Write a test module. Its `plain` tests need no torch, so they start quickly."""
    monkeypatch.setenv("COLUMNS", "200")
    # Whatever else is installed may reorder tests, and takes time to load.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv(
        "PYTEST_PLUGINS", "rpctest.plugin,xdist.plugin,pytest_cov.plugin"
    )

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
