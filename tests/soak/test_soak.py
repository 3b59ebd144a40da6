"""A short soak. `make soak` runs the long one."""

import json
import subprocess
import sys

import pytest

from tests.launching import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="it measures through /proc")
def test_a_short_soak():
    command = [sys.executable, "-m", "tests.soak.run", "--calls=20000", "--rounds=12"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(run.stdout)
    assert sum(report["steady_calls"].values()) >= 20_000
    assert report["returned"] > 15_000
    assert min(report["raised"], report["timed_out"], report["lost"]) > 0
