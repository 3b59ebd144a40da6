"""What libraries built on torch's RPC rely on. The cases are in programs.py."""

import os
import subprocess
import sys

import pytest

from tests.compat import programs


@pytest.fixture(scope="module")
def forker():
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, "-P", programs.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
    ) as process:
        yield process


def run_program(forker, name, folder):
    print(name, folder, file=forker.stdin, flush=True)
    statuses = forker.stdout.readline().split()
    output = (folder / "output").read_text()
    assert statuses == ["0", "0"], output
    return output


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_program(forker, name, tmp_path):
    run_program(forker, name, tmp_path)


def test_start_and_shutdown_print_nothing(forker, tmp_path):
    assert run_program(forker, "own_pickling_and_aliasing", tmp_path) == ""
