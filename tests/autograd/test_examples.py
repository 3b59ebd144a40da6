import pytest

from rpcbackends.transports import backend_names
from tests.launching import python_in, run_python, torchrun
from tests.ranks import on_rank_zero

EXAMPLE = "examples/parameter_server.py"


def check_output(output, trainers):
    assert f"{trainers} trainers reached the same weights as one process" in output
    losses = [float(line.split()[-1]) for line in output.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 5


@pytest.mark.parametrize("backend", backend_names())
def test_parameter_server(backend):
    check_output(run_python(EXAMPLE, "--backend", backend), trainers=2)


def test_parameter_server_under_torchrun(tmp_path):
    check_output(torchrun(tmp_path, EXAMPLE, ranks=4), trainers=3)


@on_rank_zero()
def test_the_manual():
    exec(python_in("autograd.md"), {})
