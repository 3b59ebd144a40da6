"""The examples of docs/deploying.md, docs/security.md and docs/observing.md."""

import json
import subprocess

import pytest

from rpcbackends import rpc
from tests.group.network import need
from tests.group.support import leave, shared_port, starts_itself
from tests.kit.test_docs import blocks
from tests.launching import python_in
from tests.ranks import on_rank_zero

PROGRAMS = [*blocks("deploying.md", "python"), *blocks("security.md", "python")]
PRINTED = [
    "worker1 ",
    "here already: ['worker0'",
    "posix:getcwd is not on this worker's allowlist",
]


@pytest.mark.parametrize("number", range(len(PROGRAMS)))
@starts_itself()
def test_the_programs(cluster, number, monkeypatch, capsys):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(shared_port()))
    monkeypatch.setenv("RANK", str(cluster.rank))
    monkeypatch.setenv("WORLD_SIZE", "2")
    exec(PROGRAMS[number], {"input": lambda prompt: cluster.barrier()})
    if cluster.rank == 0:
        assert PRINTED[number] in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["tcp", "grpc", "hybrid"])
@starts_itself()
def test_making_a_secret_and_certificates(cluster, backend, tmp_path, monkeypatch):
    need("bash", "openssl")
    if cluster.rank == 0:
        script = "\n".join([*blocks("security.md", "sh"), "env | grep ^RPCBACKENDS_"])
        command = ["bash", "-ec", script]
        cluster.post("exported", subprocess.check_output(command, cwd=tmp_path))
    for line in cluster.wait("exported").decode().splitlines():
        monkeypatch.setenv(*line.split("=", 1))
    options = cluster.rpc_backend_options()
    assert options.tls.server_name and options.secret_file
    rpc.init_rpc(cluster.name(cluster.rank), backend, cluster.rank, 2, options)
    assert rpc.rpc_sync(1 - cluster.rank, abs, (-1,)) == 1
    leave()


@on_rank_zero()
def test_observing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(python_in("observing.md"), {})
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
