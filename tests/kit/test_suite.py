"""The conformance suite itself, on every backend."""

import shutil
import subprocess
import sys

import pytest

from rpcbackends.transports import DEFAULT_BACKEND, backend_names
from rpctest.runtimes import torch_has_tensorpipe
from tests.kit.backends import EXAMPLE, Conformance


@pytest.mark.parametrize("backend", backend_names())
def test_our_backends_pass(tmp_path, backend):
    run = Conformance(tmp_path, "--backend", backend)
    assert run.status == 0 and run.report["complete"]
    assert len(run.cases("passed")) >= 150
    assert not run.cases("known_failure")


@pytest.mark.skipif(not torch_has_tensorpipe(), reason="this torch has no TensorPipe")
def test_torchs_own_runtime_agrees_with_the_cases(tmp_path):
    run = Conformance(tmp_path, "--backend", "tensorpipe")
    assert run.status == 0 and run.report["complete"]
    assert len(run.cases("passed")) >= 100


def test_calls_rrefs_and_autograd_pass_under_chaos(tmp_path):
    topics = ["--topic=calls", "--topic=rrefs", "--topic=autograd"]
    run = Conformance(tmp_path, "--backend", DEFAULT_BACKEND, "--chaos=1", *topics)
    assert run.status == 0 and run.report["complete"]
    assert "chaos seed 1: of " in run.output


def test_the_example_backend_installs_and_passes(tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    site = tmp_path / "site"
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", *install, "--target", site, source], check=True
    )
    run = Conformance(tmp_path, "--backend", "tcp_example", path=[site])
    assert run.status == 0 and run.report["complete"]
    assert len(run.cases("passed")) >= 150
