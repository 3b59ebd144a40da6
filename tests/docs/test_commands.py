"""The pages' commands that take minutes, each run on a small part of its work."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest

from rpcbackends._bench.workers import has_tensorpipe
from tests.docs.pages import blocks_run_by
from tests.docs.runner import run_blocks
from tests.launching import ROOT


def test_make_conformance(request, tmp_path, monkeypatch):
    # An environment that make takes as set up: the one that runs these tests.
    venv, work = tmp_path / "venv", tmp_path / "work"
    venv.mkdir()
    (venv / "bin").symlink_to(Path(sys.executable).parent)
    (venv / ".runnable").touch()
    work.mkdir()
    for name in "Makefile", "pyproject.toml":
        (work / name).symlink_to(ROOT / name)
    monkeypatch.setenv("VENV", str(venv))
    monkeypatch.setenv("ARGS", "--backend hybrid --topic optimizer --jobs 1")
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    monkeypatch.delenv("MAKELEVEL", raising=False)
    run_blocks(blocks_run_by("README.md", request), tmp_path)
    assert re.search(r"\n-[ -]+\nall +\d+ passed\n\Z", (tmp_path / "0.log").read_text())


@pytest.mark.skipif(not has_tensorpipe(), reason="this torch has no TensorPipe")
def test_the_benchmark(request, tmp_path):
    (block,) = blocks_run_by("docs/performance.md", request)
    brief = f"{block.text.strip()} --rounds 1 --seconds 0.01 --workload empty"
    run_blocks([dataclasses.replace(block, text=brief)], tmp_path)
    fresh, saved = (
        json.loads((folder / "benchmarks/calls.json").read_text())["results"]
        for folder in (tmp_path / "work", ROOT)
    )
    assert {row["backend"] for row in fresh} == {row["backend"] for row in saved}
    assert fresh[0].keys() == saved[0].keys()
