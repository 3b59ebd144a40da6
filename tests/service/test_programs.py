"""The commands, the examples and the benchmark, as users run them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from grpc_tools import protoc

from rpcbackends.cli import main
from rpcbackends.service import Endpoint, Identity, ReturnCode
from tests.launching import run_python

ROOT = Path(__file__).parents[2]
OUTSIDE_CLIENT = (ROOT / "proto/example_client.py").read_text()


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_reference_explains_every_code():
    explained = re.findall(r"^ +([A-Z_]+): ", ReturnCode.__doc__, re.MULTILINE)
    assert sorted(explained) == sorted(code.name for code in ReturnCode)


def test_a_client_written_from_the_proto_file_calls_the_serve_command(tmp_path):
    options = [f"-I{ROOT / 'proto'}", f"--python_out={tmp_path}"]
    assert protoc.main(["protoc", *options, "service.proto"]) == 0
    without_us = "import sys; sys.modules.update(rpcbackends=None, torch=None)\n"
    (tmp_path / "client.py").write_text(without_us + OUTSIDE_CLIENT)
    (tmp_path / "models.py").write_text("import torch\nrelu = torch.nn.ReLU()\n")
    identity = Identity.generate()
    identity.save(tmp_path / "key")
    command = [sys.executable, "-m", "rpcbackends", "serve", "models:relu", "--key=key"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            endpoint = Endpoint.parse(server.stdout.readline())
            printed = python(tmp_path / "client.py", endpoint, "relu")
        finally:
            server.terminate()
    assert (endpoint.public_key, printed) == (identity.public_key, "[1.0, 0.0, 3.0]\n")
    assert server.returncode == 0


@pytest.mark.parametrize(
    "arguments, reason",
    [
        (["torch"], "not MODULE:ATTRIBUTE"),
        (["no_such_module:f"], "no module is named"),
        (["torch:no_such_thing"], "has no attribute"),
        (["torch:nn.ReLU"], "is a class"),
        (["torch:pi"], "must be callable"),
        (["torch:relu", "--key", "no-such.key"], "no-such.key"),
        (["torch:relu", "--allow", "bob"], "'bob' must be 64 hex digits"),
        (["torch:relu", "--rate", "0"], "rate must be positive"),
        (["torch:relu", "--tls-key", "key.pem"], "both a certificate and"),
    ],
)
def test_serve_names_what_is_wrong(arguments, reason, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["serve", *arguments]) == 1
    assert reason in capsys.readouterr().err


def test_the_mixture_keeps_learning_through_a_death_and_nan():
    printed = python(ROOT / "examples/mixture_of_experts.py", "--steps", 180)
    before, after = (
        re.findall(r"loss (\S+); (.*)", part) for part in printed.split("Killing")
    )
    assert {codes for _, codes in before} == {"SUCCESS SUCCESS SUCCESS SUCCESS"}
    assert after[0][1] == "UNAVAILABLE NON_FINITE SUCCESS SUCCESS"
    assert float(after[-1][0]) < 0.7 * min(float(loss) for loss, _ in before)


def test_the_benchmark_reports_every_part(tmp_path):
    options = "service", "--rounds=1", "--seconds=0.1", "--clients=2", "--width=8"
    output = run_python(
        "-m", "rpcbackends", "bench", *options, f"--json={tmp_path}/out.json"
    )
    report = json.loads((tmp_path / "out.json").read_text())
    assert all(row["ratio"] > 0 for row in report["latency"] + report["throughput"])
    assert len(report["overload"]) == 4 and "1 MiB" in output
