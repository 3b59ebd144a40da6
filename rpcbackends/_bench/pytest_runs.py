"""Runs pytest on a file that a benchmark supplies, in a folder of its own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from rpcbackends._bench.workers import MeasurementError

ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # some reorder the tests, or slow them down
}


class Case(NamedTuple):
    verdict: str
    seconds: float  # of its set-up, call and teardown


def run_pytest(
    source: str,
    *options: str,
    variables: Mapping[str, str] | None = None,
    may_fail: bool = False,
) -> dict[str, Case]:
    """Return the cases by name, in the order in which they ran."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_timed.py").write_text(source)
        process = subprocess.run(
            [sys.executable, "-m", "pytest", "--junitxml=report.xml", *options],
            cwd=folder,
            env={**ENVIRONMENT, **(variables or {})},
            capture_output=True,
            text=True,
        )
        report = Path(folder, "report.xml")
        found = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        cases = {case.attrib["name"]: _read_case(case) for case in found}
    has_passed = all(case.verdict == "passed" for case in cases.values())
    if not (cases and process.returncode in (0, 1) and (has_passed or may_fail)):
        raise MeasurementError(f"pytest failed:\n{process.stdout}{process.stderr}")
    return cases


def _read_case(case: ElementTree.Element) -> Case:
    verdicts = (part.tag for part in case if part.tag != "properties")
    return Case(next(verdicts, "passed"), float(case.attrib["time"]))
