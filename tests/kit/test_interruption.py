"""No rank outlives pytest, however pytest ends."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

STUCK = """
    @pytest.fixture
    def resource(cluster):
        yield
        open(f"released-{cluster.rank}", "w").close()

    @plain
    def test_stuck(cluster, resource):
        child = subprocess.Popen(["sleep", "600"])
        cluster.post(f"pids {cluster.rank}", [os.getpid(), child.pid, os.getppid()])
        if cluster.rank == 0:
            pids = [pid for rank in range(3) for pid in cluster.wait(f"pids {rank}")]
            cluster.freeze(2)
            with open("pids", "w") as fifo:
                print(*pids, file=fifo)
        while True:
            time.sleep(0.01)

    @plain
    def test_next():
        pass
"""


def is_running(pid):
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return False
    return state != "Z"


def survivors(pids):
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(is_running, pids))


@pytest.fixture
def stuck_run(pytester, write_tests, monkeypatch):
    """A pytest process whose test is stuck, and the processes that it has started."""
    write_tests(STUCK)
    os.mkfifo("pids")
    monkeypatch.setenv("TMPDIR", str(pytester.mkdir("scratch")))
    with subprocess.Popen(
        [sys.executable, "-m", "pytest"],
        stdout=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            listed = subprocess.check_output(["cat", "pids"], timeout=120)
            yield process, list(map(int, listed.split()))
        finally:
            process.kill()


def test_ctrl_c_tears_fixtures_down_and_ends_every_process(stuck_run, pytester):
    process, pids = stuck_run
    process.send_signal(signal.SIGINT)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "KeyboardInterrupt" in output and "no tests ran" in output
    assert not survivors(pids)
    assert len(list(pytester.path.glob("released-*"))) == 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killing_pytest_ends_every_process(stuck_run, pytester, number):
    process, pids = stuck_run
    process.send_signal(number)
    assert not survivors(pids)
    assert not list(pytester.path.glob("scratch/rpctest-*"))


def test_the_run_goes_on_when_the_server_is_killed(stuck_run):
    process, pids = stuck_run
    os.kill(pids[-1], signal.SIGKILL)
    output, _ = process.communicate(timeout=120)
    assert "the process that starts ranks failed" in output
    assert "1 failed, 1 passed" in output
    assert not survivors(pids)
