"""`rpc.spawn` and `rpcbackends worker`, in programs of their own."""

import os
import re
import subprocess
import sys
import textwrap

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from rpcbackends import rpc
from tests.launching import ROOT, run_python

FIRST_CELL = """
import torch
from rpcbackends import rpc

if __name__ == "__main__":
    with rpc.spawn(2) as pool:
        print(rpc.rpc_sync(pool.workers[0], torch.add, args=(torch.ones(2), 1)))
"""

HEAD = """
import multiprocessing, os, signal, sys, threading, time, pytest
from rpcbackends import errors, rpc

class Counter:
    def __init__(self, count):
        self.count = count
    def add(self):
        self.count += 1
        return self.count
    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def save(self):
        time.sleep(0.5)
        print("saved on", PLACE)

def set_up(word):
    global PLACE
    PLACE = f"{word} {os.environ['CUDA_VISIBLE_DEVICES']}"

def linger():
    time.sleep(600)

def keep_calling():
    with pytest.raises(errors.ShutdownError):
        while True:
            rpc.rpc_sync("worker0", time.sleep, (0.05,))

def add_through(handle):
    return handle.add().wait()

def speak():
    print("to out")
    os.write(2, b"to err\\nunfinished")

def pass_on(worker):
    time.sleep(0.2)
    rpc.rpc_async(worker, print, ("passed on",))

if __name__ == "__main__":
"""


def script(folder, body):
    path = folder / "program.py"
    path.write_text(HEAD + textwrap.indent(textwrap.dedent(body), "    "))
    return path


def wait_until_ended(pids):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for pid in pids:
        try:
            process = psutil.Process(pid)
        except psutil.NoSuchProcess:
            continue
        for _ in range(600):  # nobody may reap it, which `wait` would wait for
            if not is_running(process):
                break
            psutil.wait_procs([process], timeout=0.1)
        assert not is_running(process)


def test_the_life_of_a_pool(tmp_path):
    body = """
    with rpc.spawn(2, restarts=1) as pool:
        assert pool.workers == ["worker0", "worker1"]
        start_method = lambda: multiprocessing.get_start_method()
        assert rpc.rpc_sync("worker0", start_method) == start_method()
        first, second = pool.actors(Counter, args=(10,))
        assert [second.add().wait() for _ in range(2)] == [11, 12]
        for pid in pool.pids.values():
            os.kill(pid, signal.SIGINT)  # as Ctrl-C does
        for future in [second.die(), second.add()]:
            with pytest.raises(errors.WorkerLostError):
                future.wait()
        pool.wait()
        assert rpc.rpc_sync("worker1", os.getpid) == pool.pids["worker1"]
        assert rpc.rpc_sync("worker0", add_through, (second,)) == 11
        assert second.add().wait() == 12
        second.die().exception()
        with pytest.raises(errors.WorkerLostError, match="signal"):
            second.add().wait()
        assert pool.workers == ["worker0"] and first.add().wait() == 11

        killed = pool.pids["worker0"]
        os.kill(killed, signal.SIGKILL)
        pool.wait()
        assert rpc.rpc_sync("worker0", os.getpid) != killed

        assert pool.grow(1) == ["worker2"]
        rpc.rpc_sync("worker2", speak)
        slow = rpc.rpc_async("worker2", pass_on, ("worker0",))
        assert pool.shrink(1) == ["worker2"] and slow.wait() is None
        assert pool.workers == ["worker0"]
        rpc.rpc_async("worker0", pass_on, ("driver",))
        pids = pool.pids
    assert not rpc.is_initialized()
    assert not os.path.exists(f"/proc/{pids['worker0']}")
    """
    lines = run_python(script(tmp_path, body)).splitlines()
    labelled = {f"[worker2] {text}" for text in ("to out", "to err", "unfinished")}
    assert labelled | {"[worker0] passed on", "passed on"} <= set(lines)
    assert sum("replacing worker1" in line for line in lines) == 1


def test_a_pool_is_protected_and_ends_with_a_killed_driver(tmp_path):
    body = """
    pool = rpc.spawn(1)
    rpc.rpc_async("worker0", pow, (9, 9**12))  # holds the GIL for good
    print(pool.pids["worker0"], rpc.get_address(), flush=True)
    time.sleep(600)
    """
    command = [sys.executable, script(tmp_path, body)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        try:
            pid, address = driver.stdout.readline().split()
            status = [sys.executable, "-m", "rpcbackends", "status", address]
            stranger = subprocess.run(status, capture_output=True, text=True)
        finally:
            driver.kill()
    wait_until_ended([int(pid)])
    assert stranger.returncode == 2 and "secret" in stranger.stderr


def test_an_exit_finishes_what_is_wanted_and_nothing_else(tmp_path):
    body = """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    pool = rpc.spawn(
        2,
        restarts=1,
        initializer=set_up,
        initargs=("device",),
        env=lambda number: {"CUDA_VISIBLE_DEVICES": str(number)},
    )
    print(pool.pids["worker0"], rpc.get_address(), flush=True)
    stuck = rpc.rpc_async("worker0", linger, timeout=0)
    input()
    stuck.cancel()
    threading.Thread(target=keep_calling, daemon=True).start()
    [counter] = pool.actors(Counter, (0,), workers=["worker1"], on_restart=id)
    pool.kill("worker1")
    counter.save()
    """
    variables = {**os.environ, "RPCBACKENDS_USE_LOCAL_SECRET": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, script(tmp_path, body)]
    with subprocess.Popen(command, env=variables, **pipes) as driver:
        try:
            pid, address = driver.stdout.readline().split()
            stacks = run_python("-m", "rpcbackends", "status", "--stacks", address)
            output = driver.communicate("\n", timeout=240)[0]
        finally:
            driver.kill()
    assert "worker0, thread rpcbackends-worker" in stacks and "in linger" in stacks
    assert driver.returncode == 0 and "[worker1] saved on device 1" in output
    assert not psutil.pid_exists(int(pid))


def test_a_script_with_no_guard_is_told_so(tmp_path):
    (path := tmp_path / "unguarded.py").write_text(
        "from rpcbackends import rpc\nrpc.spawn(1)\n"
    )
    with pytest.raises(AssertionError, match=r'under `if __name__ == "__main__"'):
        run_python(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": -1}, "count must be zero or more"),
        ({"count": "2"}, "count must be an integer"),
        ({"count": 1, "restarts": True}, "restarts must be an integer"),
        ({"count": 1, "env": {"A": 1}}, "env must give a dict of strings"),
        ({"count": 1, "initargs": "ab"}, "initargs must be a tuple"),
        ({"count": 1, "options": {}}, "must be an RpcBackendOptions"),
    ],
)
def test_bad_arguments_start_nothing(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rpc.spawn(**arguments)
    assert not rpc.is_initialized()


def test_the_first_example_in_a_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel(
        startup_timeout=240, kernel_name="python3", cwd=str(tmp_path)
    )

    def run_cell(source):
        shown = []
        reply = client.execute_interactive(
            source,
            timeout=240,
            output_hook=lambda message: shown.append(
                message["content"].get("text", "")
            ),
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(shown)

    try:
        assert "tensor([2., 2.])\n" in run_cell(FIRST_CELL)
        run_cell("pool = rpc.spawn(1)")
        manager.interrupt_kernel()
        run_cell("class Twice:\n async def of(self, x):\n  print('seen'); return 2 * x")
        assert "42" in run_cell("print(await pool.actors(Twice)[0].of(21))")
        pid = int(run_cell("print(pool.pids['worker0'])").split()[-1])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    wait_until_ended([pid])


def test_the_manuals_example_when_piped_to_python():
    page = (ROOT / "docs/pools.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    assert "rpc.spawn" in program
    subprocess.run([sys.executable], input=program, text=True, check=True, timeout=600)


@pytest.mark.parametrize("size", [2, None])
def test_the_worker_command_serves(tmp_path, size):
    meeting_point = f"file://{tmp_path}/rendezvous"
    launcher = {"SLURM_PROCID": "0", **({"SLURM_NTASKS": "1"} if size else {})}
    command = [sys.executable, "-m", "rpcbackends", "worker", "--first-rank=1"]
    with subprocess.Popen(
        [*command, f"--init-method={meeting_point}"],
        env={**os.environ, **launcher},
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:
        try:
            options = rpc.RpcBackendOptions(init_method=meeting_point, init_timeout=240)
            with rpc.session("driver", None, 0, size, options):
                assert worker.stdout.readline().startswith("worker1 serves at")
                assert rpc.rpc_sync("worker1", os.getpid) == worker.pid
            if size is None:
                worker.terminate()
            assert worker.wait(120) == 0
        finally:
            worker.kill()


@pytest.mark.parametrize("ranks", [[], ["--nproc=1"]])
def test_run_takes_a_module(tmp_path, ranks):
    (tmp_path / "shown.py").write_text("import sys; print(__name__, sys.argv[1:])")
    command = "-m", "rpcbackends", "run", *ranks, "-m", "shown", "--backend", "x"
    assert "__main__ ['--backend', 'x']" in run_python(
        *command, PYTHONPATH=str(tmp_path)
    )
