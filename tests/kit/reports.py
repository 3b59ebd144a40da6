"""Runs one module of tests once, for many checks of what its user sees."""

import os
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

PREAMBLE = """\
import os, signal, subprocess, sys, threading, time, warnings
import pytest
from rpctest import ExecMode, RpcAgentTestFixture, current_cluster, dist_init

plain = dist_init(world_size=3, setup_rpc=False)
"""
# Whatever else is installed may reorder tests, and takes time to load.
FEW_PLUGINS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTEST_PLUGINS": "rpctest.plugin,xdist.plugin,pytest_cov.plugin",
}


def run_module(folder, source, *arguments, environment=FEW_PLUGINS):
    (folder / "test_it.py").write_text(PREAMBLE + textwrap.dedent(source))
    return Session(folder, arguments, environment)


class Session:
    """A finished run of pytest. Tests go by their name, less the default backend."""

    def __init__(self, folder, arguments, environment):
        self.folder, self._environment = folder, environment
        junit = folder / "junit.xml"
        junit.unlink(missing_ok=True)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        process = subprocess.run(
            [sys.executable, "-m", "pytest", f"--junitxml={junit}", *arguments],
            cwd=folder,
            env=inherited | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        self.output = process.stdout
        assert junit.exists(), self.output
        self.cases = {
            _without_backend(case.attrib["name"]): case
            for case in ElementTree.parse(junit).iter("testcase")
        }

    def again(self, *arguments):
        return Session(self.folder, arguments, self._environment)

    def failure(self, name):
        found = self._details(name, "failure", "error")
        assert found, f"{name} did not fail:\n{self._shown(name)}"
        print(found[0].text)
        return "\n".join(detail.text for detail in found)

    def skip_reason(self, name):
        found = self._details(name, "skipped")
        assert found, f"{name} was not skipped:\n{self._shown(name)}"
        return found[0].attrib["message"]

    def assert_passed(self, name):
        details = self._details(name, "failure", "error", "skipped")
        assert not details, self._shown(name)

    def line_of(self, ending):
        lines = (self.folder / "test_it.py").read_text().splitlines()
        (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(ending))
        return f"test_it.py:{number}"

    def _details(self, name, *tags):
        assert name in self.cases, self.output
        return [detail for detail in self.cases[name] if detail.tag in tags]

    def _shown(self, name):
        return "\n".join(detail.text or detail.tag for detail in self.cases[name])


def _without_backend(name):
    return name.replace("[hybrid]", "").replace("-hybrid]", "]")
