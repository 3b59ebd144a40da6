"""The conformance suite itself, on every backend."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from rpcbackends.transports import DEFAULT_BACKEND, backend_names
from rpctest.runtimes import torch_has_tensorpipe
from tests.docs.pages import blocks_run_by
from tests.docs.runner import run_blocks
from tests.kit.backends import EXAMPLE, ROOT, Conformance, register_backend

# Raise it as cases are added, so that none can drop out of the suite unseen.
CASES = 543


def assert_every_case_passed(run):
    assert run.status == 0 and run.report["complete"]
    assert run.outcomes == {"passed": len(run.report["results"])}
    assert run.outcomes["passed"] >= CASES


def install(example, tmp_path):
    source, site = shutil.copytree(example, tmp_path / "source"), tmp_path / "site"
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", *install, "--target", site, source], check=True
    )
    return site


@pytest.fixture
def run_page(request, tmp_path, monkeypatch):
    """Runs a page's blocks, with a pip that stays offline and inside `tmp_path`."""
    for name in ("PIP_TARGET", "PYTHONPATH"):
        monkeypatch.setenv(name, str(tmp_path / "site"))
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip reads this one inverted
    return lambda page: run_blocks(blocks_run_by(page, request), tmp_path)


@pytest.mark.parametrize("backend", backend_names())
def test_our_backends_pass(tmp_path, backend):
    assert_every_case_passed(Conformance(tmp_path, "--backend", backend))


def test_nine_cases_in_ten_run_in_the_simulator_and_pass(tmp_path):
    run = Conformance(tmp_path, "--backend", "simulated")
    assert run.status == 0 and run.report["complete"]
    assert run.outcomes["passed"] >= 0.9 * CASES
    others = [r for r in run.report["results"] if r["outcome"] != "passed"]
    assert all(r["outcome"] == "unsupported" and r["reason"] for r in others)


@pytest.mark.skipif(not torch_has_tensorpipe(), reason="this torch has no TensorPipe")
def test_torchs_own_runtime_agrees_with_the_cases(tmp_path):
    run = Conformance(tmp_path, "--backend", "tensorpipe")
    assert run.status == 0 and run.report["complete"]
    assert len(run.report["results"]) >= CASES
    reasons = {
        r["reason"] for r in run.report["results"] if r["outcome"] == "unsupported"
    }
    assert all(
        reason.startswith(("the backend takes no", "the backend lacks"))
        for reason in reasons
    )


def test_calls_rrefs_and_autograd_pass_under_chaos(tmp_path):
    topics = ["--topic=calls", "--topic=rrefs", "--topic=autograd"]
    run = Conformance(tmp_path, "--backend", DEFAULT_BACKEND, "--chaos=1", *topics)
    assert run.status == 0 and run.report["complete"]
    assert "chaos seed 1: of " in run.output


def test_the_example_backend_installs_and_passes(tmp_path):
    site = install(EXAMPLE, tmp_path)
    assert_every_case_passed(
        Conformance(tmp_path, "--backend", "tcp_example", path=[site])
    )


def test_the_manuals_backend_installs_and_passes(run_page):
    run_page("docs/writing-a-backend.md")


def test_the_example_runtime_passes_its_topics_and_no_others(tmp_path, run_page):
    example, work = "examples/tiny_runtime", tmp_path / "work"
    shutil.copytree(ROOT / example, work / example)
    run_page("docs/writing-a-runtime.md")
    report = json.loads((work / "report.json").read_text())
    assert report["complete"] and len(report["results"]) >= CASES
    for result in report["results"]:
        applies = result["topic"] in ("calls", "futures") and result["mode"] != "remote"
        assert result["outcome"] == ("passed" if applies else "unsupported"), result


def test_an_entry_point_that_is_no_adapter_is_refused(tmp_path):
    register_backend(tmp_path, "odd", "json:loads", group="rpctest.runtimes")
    run = Conformance(tmp_path, "--backend", "odd", path=[tmp_path])
    assert run.status != 0 and "not a subclass of rpctest.Runtime" in run.output


def test_no_case_imports_a_runtime():
    for file in (ROOT / "testing/rpctest/conformance/cases").glob("*.py"):
        naming = r"^\s*(from|import) (rpcbackends|torch\.distributed\.rpc)\b"
        assert not re.search(naming, file.read_text(), re.MULTILINE), file.name
