"""Containers' limits, and systems that lack something."""

import math
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from rpcbackends import _environment, rpc
from rpcbackends.errors import SerializationError
from tests.group.support import join, leave, starts_itself
from tests.launching import run_python

MIB = 1 << 20
# The files of a pod with 1.5 cores and 400 MiB, which uses 300, 50 of them as cache.
CGROUPS = {
    "v2, limited from above": {
        "own": "0::/pod/container\n",
        "pod/container/cpu.max": "max 100000\n",
        "pod/container/memory.max": "max\n",
        "pod/container/memory.current": "1\n",
        "pod/cpu.max": "150000 100000\n",
        "pod/memory.max": f"{400 * MIB}\n",
        "pod/memory.current": f"{300 * MIB}\n",
        "pod/memory.stat": f"anon 1\nactive_file {MIB}\ninactive_file {49 * MIB}\n",
    },
    "v1, mounted at the root": {
        "own": "4:memory:/docker/a b\n2:cpu,cpuacct:/docker/a b\n1:name=systemd:/\n",
        "cpu/cpu.cfs_quota_us": "150000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "memory/memory.limit_in_bytes": f"{400 * MIB}\n",
        "memory/memory.usage_in_bytes": f"{300 * MIB}\n",
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {50 * MIB}\n",
    },
    "v1, unlimited": {
        "own": "4:memory:/\n2:cpu:/\n",
        "cpu/cpu.cfs_quota_us": "-1\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "memory/memory.limit_in_bytes": "9223372036854771712\n",
        "memory/memory.usage_in_bytes": "1\n",
    },
    "none": {},
}


@pytest.fixture
def enter_cgroup(tmp_path, monkeypatch):
    def forget():
        _environment.memory_limit.cache_clear()
        _environment._cpu_quota.cache_clear()

    def enter(layout):
        for name, text in CGROUPS[layout].items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(_environment, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(_environment, "_CGROUP_ROOT", tmp_path)
        forget()

    yield enter
    forget()


@pytest.mark.parametrize("layout", CGROUPS)
def test_cores_and_memory_follow_the_cgroup(layout, enter_cgroup, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(96), raising=False)
    enter_cgroup(layout)
    found = _environment.usable_cores(), _environment.memory_below_limit()
    is_limited = layout not in ("v1, unlimited", "none")
    assert found == ((2, 150 * MIB) if is_limited else (96, math.inf))


@pytest.mark.parametrize("backend, limited", [("tcp", 1), ("tcp", 0), ("hybrid", 0)])
@starts_itself()
def test_a_value_beyond_the_limit_fails_only_its_call(
    cluster, backend, limited, enter_cgroup
):
    if cluster.rank == limited:
        enter_cgroup("v2, limited from above")
    join(backend)
    if cluster.rank == 0:
        with pytest.raises(SerializationError, match="cgroup's limit"):
            rpc.rpc_sync(1, len, ([torch.empty(MIB) for _ in range(40)],))
        assert rpc.rpc_sync(1, len, (torch.empty(10 * MIB),)) == 10 * MIB
    leave()


def test_a_worker_ends_on_sigterm_as_a_containers_first_process(tmp_path):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a PID namespace")
    (tmp_path / "announce.py").write_text("print('joining', flush=True)")
    command = [sys.executable, "-m", "rpcbackends", "worker", "--import=announce"]
    command += ["--rank=1", "--world-size=2", f"--init-method=file://{tmp_path}/store"]
    with subprocess.Popen(
        container + command, cwd=tmp_path, stdout=subprocess.PIPE
    ) as outer:
        try:
            assert outer.stdout.readline() == b"joining\n"
            psutil.Process(outer.pid).children()[0].terminate()
            assert outer.wait(60) == 128 + signal.SIGTERM
        finally:
            outer.kill()


LIKE_MACOS = """
import ctypes, os, socket, sys, threading, time, psutil, torch

def linger():
    threading.Thread(target=time.sleep, args=(600,), daemon=False).start()
    return 'lingering'

def set_option(self, level, name, value, original=socket.socket.setsockopt):
    assert (level, name) != (socket.IPPROTO_TCP, socket.TCP_MAXSEG)
    original(self, level, name, value)

del socket.MSG_CMSG_CLOEXEC, socket.MSG_NOSIGNAL
socket.socket.setsockopt, ctypes.CDLL.prctl, sys.platform = set_option, None, "darwin"

if __name__ == "__main__":
    from rpcbackends import rpc

    pool = rpc.spawn(1)
    print(rpc.rpc_sync("worker0", linger), flush=True)
    os._exit(0)
"""


def test_a_pool_works_and_dies_with_its_driver_without_linuxs_calls(tmp_path):
    (tmp_path / "program.py").write_text(LIKE_MACOS)
    # This returns only when the worker has gone: until then the output stays open.
    output = run_python(tmp_path / "program.py", timeout=120, TMPDIR=str(tmp_path))
    assert output.startswith("lingering")


@pytest.mark.parametrize(
    "lack, message",
    [
        ("sys.platform = 'win32'", "does not run on Windows"),
        ("import torch; torch.distributed.is_available = bool", "built without it"),
    ],
)
def test_a_system_that_cannot_run_it_is_told_so(lack, message):
    program = f"import sys; {lack}; import rpcbackends.rpc"
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    )
    assert message in done.stderr.splitlines()[-1]
