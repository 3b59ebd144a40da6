"""Real launches. They run in namespaces, since torchrun listens on every interface."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading

from tests.group.network import need
from tests.group.support import SECRET
from tests.launching import ROOT

STEPS = 200
RESTARTING = """
import os
from rpcbackends import rpc

rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
with rpc.session(f"worker{rank}"):
    assert rpc.rpc_sync(1 - rank, os.getenv, ("TORCHELASTIC_RESTART_COUNT",)) == attempt
    if (rank, attempt) == (1, "0"):
        os._exit(1)
    if rank == 0:
        print("reached attempt", attempt)
"""


class Launch:
    """One torchrun on each of some hosts, and the lines that they print."""

    def __init__(self, stack, hosts, arguments, **environment):
        self.seen = []
        self._lines = queue.SimpleQueue()
        self._processes = []
        for host in hosts:
            command = host.command(
                *(sys.executable, "-m", "torch.distributed.run"),
                *(f"--nnodes={len(hosts)}", f"--node-rank={host.number}"),
                *(f"--master-addr={hosts[0].address}", "--master-port=29400"),
                *arguments,
            )
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.callback(process.wait)
            stack.callback(process.send_signal, signal.SIGTERM)  # it ends its ranks
            threading.Thread(target=self._read, args=(process,), daemon=True).start()
            self._processes.append(process)

    def _read(self, process):
        with process.stdout:
            for line in process.stdout:
                self._lines.put(line)
        self._lines.put(f"exit status {process.wait()}\n")

    def expect(self, text):
        """Read on to the next line with `text` in it."""
        while True:
            self.seen.append(line := self._lines.get(timeout=300))
            print(line, end="")
            if text in line:
                return line
            assert not line.startswith("exit status") or line == "exit status 0\n"

    def expect_success(self):
        while self.seen.count("exit status 0\n") < len(self._processes):
            self.expect("exit status 0")


def test_training_with_mutual_tls_through_a_cut_and_a_reset(hosts, certificates):
    need("nft")
    tls = certificates["member"]
    with contextlib.ExitStack() as stack:
        launch = Launch(
            stack,
            hosts,
            ["examples/parameter_server.py", f"--steps={STEPS}", "--log-level=INFO"],
            RPCBACKENDS_TLS_AUTHORITY=str(tls.authority),
            RPCBACKENDS_TLS_CERTIFICATE=str(tls.certificate),
            RPCBACKENDS_TLS_KEY=str(tls.key),
            RPCBACKENDS_PORTS="7000-7009",
            RPCBACKENDS_SILENCE_TIMEOUT="3",
        )
        launch.expect("step  0")
        with hosts[2].unplugged():
            launch.expect("reconnecting to trainer2")
        launch.expect("step ")
        with hosts[1].resetting("7000-7009"):
            launch.expect("reconnecting to trainer1")
        launch.expect("reconnected to trainer1")
        # Only if both cuts fell during training does its last step come after them.
        launch.expect(f"step {STEPS - 1}")
        launch.expect("2 trainers reached the same weights as one process")
        launch.expect_success()
    assert "reconnected to trainer2\n" in launch.seen


def test_a_restart_finds_the_old_group_in_the_store(hosts, tmp_path):
    script = tmp_path / "restarting.py"
    script.write_text(RESTARTING)
    arguments = ["--nproc-per-node=2", "--max-restarts=1", script]
    with contextlib.ExitStack() as stack:
        launch = Launch(stack, hosts[:1], arguments, RPCBACKENDS_SECRET=SECRET)
        launch.expect("reached attempt 1")
        launch.expect_success()
