"""The blocks of docs/deploying.md and docs/security.md that need more than a shell."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rpcbackends import rpc
from tests.docs.pages import blocks_of, blocks_run_by
from tests.group.network import need
from tests.group.support import SECRET, leave, starts_itself
from tests.launching import ROOT

PRINTED = "worker0 has rank 0\nworker1 has rank 1\n"
SCONTROL = """#!/bin/bash
[ "$*" = "show hostnames nodes" ] && printf '127.0.0.1\\nother\\n'
"""
SRUN = """#!/bin/bash
shift
export SLURM_NTASKS=2
SLURM_PROCID=1 "$@" &
SLURM_PROCID=0 "$@" && wait $!
"""


@pytest.fixture
def start(tmp_path):
    """Start a script on a host, beside the page's program, with a home of its own."""
    program = blocks_of(ROOT / "docs/deploying.md")[0]
    (tmp_path / program.file_name).write_text(program.text)
    path = os.pathsep.join(map(str, [tmp_path, Path(sys.executable).parent]))

    def start(host, script, **variables):
        variables["PATH"] = path + os.pathsep + os.environ["PATH"]
        variables["XDG_CONFIG_HOME"] = str(tmp_path / host.address)
        # torchrun tells its peers the host's name. Ending the first process of a PID
        # namespace ends all the others.
        command = host.command(
            *("unshare", "--uts", "--pid", "--mount-proc", "--kill-child"),
            *("bash", "-ec", f"hostname {host.address}\n{script}"),
        )
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=os.environ | variables, **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def output_of(process):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    return output


def test_two_hosts(hosts, start, tmp_path, request):
    (block,) = blocks_run_by("docs/deploying.md", request)
    (tmp_path / "job.secret").write_text(SECRET)
    launches = [start(host, block.text, HEAD=hosts[0].address) for host in hosts[:2]]
    assert "".join(map(output_of, launches)) == PRINTED


def test_slurm(hosts, start, tmp_path, request):
    need("openssl")
    (block,) = blocks_run_by("docs/deploying.md", request)
    for name, script in ("scontrol", SCONTROL), ("srun", SRUN):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    assert output_of(start(hosts[0], block.text, SLURM_JOB_NODELIST="nodes")) == PRINTED


@pytest.mark.parametrize("backend", ["tcp", "grpc", "hybrid"])
@starts_itself()
def test_making_a_secret_and_certificates(cluster, backend, tmp_path, monkeypatch):
    need("bash", "openssl")
    if cluster.rank == 0:
        blocks = blocks_of(ROOT / "docs/security.md")
        script = "".join(block.text for block in blocks if block.language == "sh")
        command = ["bash", "-ec", script + "env | grep ^RPCBACKENDS_"]
        cluster.post("exported", subprocess.check_output(command, cwd=tmp_path))
    for line in cluster.wait("exported").decode().splitlines():
        monkeypatch.setenv(*line.split("=", 1))
    options = cluster.rpc_backend_options()
    assert options.tls.server_name and options.secret_file
    rpc.init_rpc(cluster.name(cluster.rank), backend, cluster.rank, 2, options)
    assert rpc.rpc_sync(1 - cluster.rank, abs, (-1,)) == 1
    leave()
