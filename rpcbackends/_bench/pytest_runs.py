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

ONE_THREAD_ON_LOOPBACK = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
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
            env={**ONE_THREAD_ON_LOOPBACK, **(variables or {})},
            capture_output=True,
            text=True,
        )
        failed = MeasurementError(f"pytest failed:\n{process.stdout}{process.stderr}")
        if not (report := Path(folder, "report.xml")).exists():
            raise failed
        cases = {
            case.attrib["name"]: Case(
                case[0].tag if len(case) else "passed", float(case.attrib["time"])
            )
            for case in ElementTree.parse(report).iter("testcase")
        }
    if process.returncode > may_fail or not (
        may_fail or all(case.verdict == "passed" for case in cases.values())
    ):
        raise failed
    return cases
